"""The test inputs and the reference of a convolution."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, through_epilogue
from warptune_runtime.reference.draws import Array, product_case
from warptune_runtime.reference.miniature import MATRICES, Axis, column_axis, dense_miniature, shortened
from warptune_runtime.reference.ops import Miniature, Reference
from warptune_runtime.reference.products import plain_product
from warptune_runtime.reference.windows import windows
from warptune_schemas.workload import Conv

_PIXELS = 5
"""The period of a miniature's pixels."""


def _convolve(conv: Conv, x: Array, weights: Array) -> Array:
    """One product per filter tap, over the outputs for which the tap lies inside the image."""
    if conv.is_planar:
        x, weights = np.moveaxis(x, 1, -1), np.moveaxis(weights, 1, -1)
    for axis, factor in enumerate(conv.upsampling, 1):
        x = x.repeat(factor, axis) if factor > 1 else x
    groups, _, n, _ = conv.extents
    out = np.zeros((len(x), *conv.out_size, conv.out_channels), x.dtype)
    for place, outputs, inputs in windows(conv):
        window = x[:, *inputs]
        pixels = window.reshape(-1, groups, conv.in_channels // groups).transpose(1, 0, 2)
        tap = np.ascontiguousarray(weights[:, *place]).reshape(groups, n, -1).transpose(0, 2, 1)
        out[:, *outputs] += (pixels @ tap).transpose(1, 0, 2).reshape(*window.shape[:-1], -1)
    return np.ascontiguousarray(np.moveaxis(out, -1, 1)) if conv.is_planar else out


def _values(conv: Conv, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    values, errors = plain_product(conv, partial(_convolve, conv), inputs[0], inputs[1], arithmetic)
    if conv.is_planar:
        shapes = (-1, *(1 for _ in conv.axes)), (-1, 1, *conv.out_size)
        return through_epilogue(conv, values, errors, inputs[2:], arithmetic, *shapes)
    return through_epilogue(conv, values, errors, inputs[2:], arithmetic, (-1,), (-1, *conv.out_size, 1))


def _pixels(conv: Conv, axis: int) -> Axis:
    """The outputs that reach into the padding keep their distances from both edges."""
    field, stride, outputs = conv.axes[axis], conv.stride[axis], conv.out_size[axis]
    edge, places = -(-conv.padding[axis] // stride), np.arange(outputs)
    factor = conv.upsampling[axis]
    period = _PIXELS * factor
    # A `row_scale` has one axis for all the pixels, along which they would not repeat.
    kept = outputs if "row_scale" in conv.steps else shortened(outputs, period, 2 * edge + period + 1)
    inside = np.minimum(places, edge + (places - edge) % period)
    return Axis(
        {field: getattr(conv, field) - (outputs - kept) * stride // factor},
        {field: getattr(conv, field)},
        lambda argument: _PIXELS * stride if argument.name == "x" else period,
        np.maximum(inside, places - (outputs - kept)),
    )


def _miniature(conv: Conv, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    axes = [_pixels(conv, axis) for axis in range(len(conv.axes))]
    axes.insert(0 if conv.is_planar else len(axes), column_axis(conv, "out_channels", conv.groups == 1))
    return dense_miniature(conv, {"batch": min(conv.max_size, MATRICES)}, axes, small_integers, arithmetic)


REFERENCE = Reference(product_case, _values, _miniature)
