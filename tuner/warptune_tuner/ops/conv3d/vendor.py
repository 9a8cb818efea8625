"""The vendor's ways to compute a `conv3d`: cuDNN through PyTorch, channels-last."""

from warptune_tuner.ops.conv2d.vendor import VENDOR as VENDOR
