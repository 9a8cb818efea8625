"""The vendor's ways to compute a `conv2d_dgrad`."""

from warptune_tuner.ops.conv2d.gradient_vendor import backward, gradient_vendor

VENDOR = gradient_vendor(lambda conv, dy, weights, out: backward(conv, dy, out, weights, 0))
