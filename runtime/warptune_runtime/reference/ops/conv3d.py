"""The test inputs and the reference of `conv3d`. Those of `conv2d` take any number of axes."""

from warptune_runtime.reference.ops.conv2d import REFERENCE as REFERENCE
