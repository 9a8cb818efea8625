"""What the lowerings of a convolution's two gradients share."""

from dataclasses import replace

from warptune_schemas import dtypes
from warptune_schemas.conv2d_gradients import ConvGradient
from warptune_tuner.kernels.views import Address, Image, Linear, Window


def image_of(conv: ConvGradient, tensor: int, channels: int, y: Window, x: Window) -> Image:
    """One of the call's dense tensors under these windows, whose steps in bytes are filled in here."""
    item, depth, plane = dtypes.item_bytes(conv.dtype), channels // conv.groups, y.size * x.size
    pixel, channel = (channels * item, item) if conv.layout == "nhwc" else (item, plane * item)
    y, x = replace(y, step_bytes=x.size * pixel), replace(x, step_bytes=pixel)
    strides = Linear(depth * channel * (conv.groups > 1)), plane * channels * item, Linear(channel)
    by_batch = bool(conv.span) and not conv.has_formulas
    return Image(Address(tensor), conv.dtype, conv.images, y, x, depth, *strides, dynamic=by_batch)
