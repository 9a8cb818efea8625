"""The reference of a `conv3d` on a GPU."""

from warptune_tuner.ops.conv2d.oracle import ORACLE as ORACLE
