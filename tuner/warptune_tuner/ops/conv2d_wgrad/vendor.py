"""The vendor's ways to compute a `conv2d_wgrad`."""

from warptune_tuner.ops.conv2d.gradient_vendor import backward, gradient_vendor

VENDOR = gradient_vendor(lambda conv, dy, x, out: backward(conv, dy, x, out, 1))
