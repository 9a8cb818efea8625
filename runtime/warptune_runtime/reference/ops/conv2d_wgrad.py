"""The test inputs and the reference of `conv2d_wgrad`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, through_epilogue
from warptune_runtime.reference.draws import Array, product_case
from warptune_runtime.reference.miniature import MATRICES, column_axis, draw_small
from warptune_runtime.reference.ops import Call, Miniature, Reference
from warptune_runtime.reference.products import plain_product
from warptune_runtime.reference.results import expected
from warptune_runtime.reference.windows import by_group, channels_last, windows
from warptune_schemas.conv2d_gradients import Conv2dWgrad


def _correlate(conv: Conv2dWgrad, dy: Array, x: Array) -> Array:
    """One product for each tap, over the pixels that it reads."""
    dy, x, out = channels_last(conv, dy), channels_last(conv, x), np.zeros(conv.output.shape, dy.dtype)
    for place, outputs, pixels in windows(conv):
        channels = np.ascontiguousarray(by_group(conv, dy[:, *outputs]).transpose(0, 2, 1))
        sums = channels @ np.ascontiguousarray(by_group(conv, x[:, *pixels]))
        channels_last(conv, out)[:, *place] = sums.reshape(conv.out_channels, -1)
    return out


def _values(conv: Conv2dWgrad, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    values, errors = plain_product(conv, partial(_correlate, conv), inputs[0], inputs[1], arithmetic)
    return through_epilogue(conv, values, errors, inputs[2:], arithmetic)


def _miniature(conv: Conv2dWgrad, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    """A call's images repeat a few, so each of those counts as often as the call has it."""
    outputs, inputs = (column_axis(conv, name, conv.groups == 1) for name in ("out_channels", "in_channels"))
    images = min(conv.max_size, MATRICES)
    small, periods, (dy, *others) = draw_small(conv, {"batch": images}, (outputs, inputs), small_integers)
    sources = [outputs.sources, *map(np.arange, conv.kernel)]
    sources.insert(3 if conv.layout == "nhwc" else 1, inputs.sources[: conv.in_channels // conv.groups])

    def call_at(size: int) -> Call:
        counts = np.bincount(np.arange(size) % images, minlength=images).reshape(-1, 1, 1, 1)
        whole = small.model_copy(update={"batch": size})
        # A product rounds the same way each time that it recurs, so those errors add up and do not cancel.
        growth = 1 if small_integers else math.sqrt(counts.max())
        repeating = replace(arithmetic, addition=arithmetic.addition * growth)
        return Call(periods, sources, expected(whole, [dy.astype(np.float64) * counts, *others], repeating))

    return Miniature(np.empty(0), np.empty(0), call_at)


REFERENCE = Reference(product_case, _values, _miniature)
