"""Random quantised weights, and what they stand for by the formats' definitions."""

import math
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warptune_schemas.preparing import prepare
from warptune_schemas.weights import WeightLayout

Array = NDArray[Any]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_TERMS_PER_SMALL_SUM = 64


def dequantise(layout: WeightLayout, codes: Array, scales: Array, zeros: Array | None = None) -> Array:
    """In the layout's `dtype`. A scale is converted to that first, and each weight is then rounded once."""
    dtype = np.dtype(ml_dtypes.bfloat16 if layout.dtype == "bfloat16" else np.float16)
    values = np.concatenate([_E2M1, -_E2M1])[codes] if layout.weight_dtype.endswith("fp4") else codes
    factors = np.exp2(scales - 127.0) if layout.weight_dtype == "mxfp4" else scales
    group = np.arange(layout.k) // layout.group_k
    values = values.astype(np.float32) - (0 if zeros is None else zeros[:, group])
    with np.errstate(over="ignore"):
        return np.asarray(values * factors.astype(dtype).astype(np.float32)[:, group]).astype(dtype)


def _random_codes(layout: WeightLayout, rng: np.random.Generator) -> tuple[Array, Array | None, float]:
    """Every code and zero point is equally likely. Also returns a weight's usual size at a scale of 1."""
    form = layout.format
    codes = rng.integers(0, 2**form.bits, (layout.n, layout.k), np.uint8)
    if layout.weight_dtype == "float8_e4m3fn":
        return (codes - (codes & 127 == 127)).view(ml_dtypes.float8_e4m3fn), None, 100.0
    if form.exponent_bias:
        return codes, None, 3.0
    if form.has_zeros:
        return codes, rng.integers(0, 2**form.bits, (layout.n, layout.groups), np.uint8), 0.4 * 2**form.bits
    return (codes - np.uint8(form.offset)).view(np.int8), None, 0.3 * 2**form.bits


def _small_codes(layout: WeightLayout, rng: np.random.Generator) -> tuple[Array, Array | None]:
    """For sparse weights of one and minus one, about every zero point."""
    shape, form = (layout.n, layout.k), layout.format
    kept = rng.random(shape, np.float32) < _TERMS_PER_SMALL_SUM / layout.k
    values = rng.integers(-1, 2, shape, np.int8) * kept
    if layout.weight_dtype == "float8_e4m3fn":
        return values.astype(np.float32).astype(ml_dtypes.float8_e4m3fn), None
    if form.exponent_bias:
        return np.array([0, 2, 10], np.uint8)[values], None
    if not form.has_zeros:
        return values, None
    zeros = rng.integers(0, 2**form.bits, (layout.n, layout.groups), np.uint8)
    codes = zeros[:, np.arange(layout.k) // layout.group_k].astype(np.int16) + values
    return codes.clip(0, 2**form.bits - 1).astype(np.uint8), zeros


def draw_weights(
    layout: WeightLayout, rng: np.random.Generator, small: bool = False
) -> tuple[Array, Array, Array | None]:
    """Codes, scales and zeros for products near 1; or if `small`, for small whole weights."""
    shape = layout.n, layout.groups
    if small:
        codes, zeros = _small_codes(layout, rng)
        scales = rng.choice([-1.0, 1.0, 2.0], shape)
    else:
        codes, zeros, size = _random_codes(layout, rng)
        # Each row has a scale of its own size, far below the others' in a few, so that no error hides.
        rows = np.exp2(rng.choice([0, 0, 0, 0, 1, -1, -3, -8], (layout.n, 1)))
        usual = max(1 / (size * math.sqrt(layout.k)), 2**-5 * (layout.weight_dtype == "nvfp4"))
        scales = usual * rows * np.exp2(rng.uniform(-1.5, 1, shape)) * rng.choice([-1, 1], shape)
    if layout.weight_dtype == "mxfp4":
        return codes, (np.rint(np.log2(np.abs(scales))) + 127).astype(np.uint8), None
    return codes, scales.astype(getattr(ml_dtypes, layout.scale_dtype, np.float16)), zeros


@lru_cache(maxsize=8)
def drawn_weights(
    layout: WeightLayout, small: bool, leading: tuple[int, ...] = (), part: int = 0
) -> tuple[Array, Array]:
    """The same random weights as a kernel takes them, and as a 16-bit matrix, or one for each expert."""
    rng = np.random.default_rng(layout.k + part)
    drawn = (draw_weights(layout, rng, small) for _ in range(math.prod(leading)))
    prepared, dense = zip(
        *((prepare(layout, *parts), dequantise(layout, *parts)) for parts in drawn), strict=True
    )
    return np.reshape(prepared, (*leading, *layout.shape)), np.reshape(dense, (*leading, layout.n, layout.k))
