"""A `conv3d` as an implicit GEMM, whose image has a third window."""

from warptune_tuner.ops.conv2d.lowering import LOWERING as LOWERING
