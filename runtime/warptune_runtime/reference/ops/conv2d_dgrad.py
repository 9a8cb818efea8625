"""The test inputs and the reference of `conv2d_dgrad`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, through_epilogue
from warptune_runtime.reference.draws import Array, product_case
from warptune_runtime.reference.miniature import MATRICES, Axis, column_axis, dense_miniature, shortened
from warptune_runtime.reference.ops import Miniature, Reference
from warptune_runtime.reference.products import plain_product
from warptune_runtime.reference.windows import by_group, channels_last, windows
from warptune_schemas.conv2d_gradients import Conv2dDgrad

_PIXELS = 5
"""The period of a miniature's `dy`."""


def _scatter(conv: Conv2dDgrad, dy: Array, weights: Array) -> Array:
    """Each tap hands `dy` back to the pixels that it read."""
    dy, weights = channels_last(conv, dy), channels_last(conv, weights)
    dx = np.zeros((len(dy), *conv.in_size, conv.in_channels), dy.dtype)
    for place, outputs, pixels in windows(conv):
        window = dy[:, *outputs]
        rows = np.ascontiguousarray(by_group(conv, window))
        tap = np.ascontiguousarray(weights[:, *place]).reshape(conv.groups, rows.shape[2], -1)
        dx[:, *pixels] += (rows @ tap).transpose(1, 0, 2).reshape(*window.shape[:3], -1)
    return np.ascontiguousarray(dx if conv.layout == "nhwc" else dx.transpose(0, 3, 1, 2))


def _values(conv: Conv2dDgrad, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    values, errors = plain_product(conv, partial(_scatter, conv), inputs[0], inputs[1], arithmetic)
    size = conv.in_size
    shapes = ((-1,), (-1, *size, 1)) if conv.layout == "nhwc" else ((-1, 1, 1), (-1, 1, *size))
    return through_epilogue(conv, values, errors, inputs[2:], arithmetic, *shapes)


def _pixels(conv: Conv2dDgrad, axis: int) -> Axis:
    """The pixels that some tap cannot reach keep their distances from both edges."""
    field, stride = ("height", "width")[axis], conv.stride[axis]
    size, period = getattr(conv, field), _PIXELS * stride
    edge, places = conv.dilation[axis] * (conv.kernel[axis] - 1) + stride, np.arange(size)
    # A `row_scale` has one axis for all the pixels, along which they would not repeat.
    kept = size if "row_scale" in conv.steps else shortened(size, period, 2 * edge + period)
    return Axis(
        {field: kept},
        {field: size},
        lambda argument: _PIXELS if argument.name == "dy" else period,
        np.maximum(np.minimum(places, edge + (places - edge) % period), places - (size - kept)),
    )


def _miniature(conv: Conv2dDgrad, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    axes = [_pixels(conv, 0), _pixels(conv, 1)]
    axes.insert(2 if conv.layout == "nhwc" else 0, column_axis(conv, "in_channels", conv.groups == 1))
    return dense_miniature(conv, {"batch": min(conv.max_size, MATRICES)}, axes, small_integers, arithmetic)


REFERENCE = Reference(product_case, _values, _miniature)
