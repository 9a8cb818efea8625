"""One product with its error bounds, from plain or quantised operands."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, in_float32, rounded_to, sum_errors, through_epilogue
from warptune_runtime.reference.draws import Array, unpack
from warptune_schemas import dtypes
from warptune_schemas.experts import GroupedMatmul
from warptune_schemas.matmul import Matmul
from warptune_schemas.quantisable import GREATEST_FIXED_SCALE, LARGEST_CODE, LEAST_ROW_SCALE, SCALE_BLOCK
from warptune_schemas.workload import Workload


def decode(array: Array, dtype: str, k: int) -> Array:
    return (unpack(array, dtype, k) if dtypes.is_subbyte(dtype) else array).astype(np.float64)


def by_name(workload: Workload, inputs: Sequence[Array]) -> dict[str, Array]:
    return {argument.name: array for argument, array in zip(workload.inputs, inputs, strict=True)}


def plain_product(
    workload: Workload, multiply: Callable[[Array, Array], Array], a: Array, b: Array, arithmetic: Arithmetic
) -> tuple[Array, Array]:
    """Return the sums that `multiply` makes of the stored factors, and their errors."""
    dtype, k = workload.dtype, workload.extents[3]
    a, b = decode(a, dtype, k), decode(b, dtype, k)
    values = multiply(a, b)
    if dtypes.is_integer(dtype):
        return values, np.zeros_like(values)
    sizes = multiply(np.abs(a, dtype=np.float32), np.abs(b, dtype=np.float32))
    return values, sum_errors(a, b, sizes, arithmetic.sum_error(dtype, k))


def _through_fp8(values: Array, errors: Array) -> tuple[Array, Array]:
    """Each block is rounded to e4m3, in units of the least power of two that brings it within 448."""
    k = values.shape[1]

    def unit(sizes: Array) -> Array:
        largest = np.maximum.reduceat(sizes, range(0, k, SCALE_BLOCK), axis=1)
        return np.exp2(np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126)))).repeat(SCALE_BLOCK, 1)[:, :k]

    def rounded(x: Array, scale: Array) -> Array:
        return np.asarray(rounded_to(x / scale, "float8_e4m3fn") * scale)

    middle, bounds = rounded(values, unit(np.abs(values))), np.zeros_like(values)
    # An error may change the unit too, which moves only the smallest values.
    least, most = unit(np.abs(values) - errors), unit(np.abs(values) + errors)
    for sign in (-1, 1):
        bounds = np.maximum(bounds, np.abs(rounded(values + sign * errors, most) - middle))
    return middle, bounds + (least != most) * most * 2.0**-9


def _row_codes(values: Array, errors: Array, dtype: str, fixed: Array | None) -> tuple[Array, Array, Array]:
    """Return the codes, their bounds, and each row's scale.

    Both divisions are in float32, which settles ties. An error may move the scale as well as the code,
    so the bound covers both, in units of the returned scale.
    """

    def scale_for(sizes: Array) -> Array:
        if fixed is not None:
            is_sound = LEAST_ROW_SCALE <= abs(fixed.item()) <= GREATEST_FIXED_SCALE
            return np.full((len(sizes), 1), fixed.item() if is_sound else np.nan)
        return np.maximum(divided(sizes.max(1, keepdims=True), LARGEST_CODE[dtype]), LEAST_ROW_SCALE)

    def divided(x: Array, by: Array | int) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return (x.astype(np.float32) / np.asarray(by, np.float32)).astype(np.float64)

    sizes = np.abs(values)
    scales = np.where(np.isfinite(sizes).all(1, keepdims=True), scale_for(sizes), np.nan)
    codes, bounds = rounded_to(divided(values, scales), dtype), np.zeros_like(values)
    ends = (scale_for(sizes - errors), scale_for(sizes + errors)) if errors.any() else ()
    for x, divisor, factor in itertools.product((values - errors, values + errors), ends, ends):
        bounds = np.maximum(
            bounds, np.abs(rounded_to(divided(x, divisor), dtype) * (factor / scales) - codes)
        )
    return codes, bounds, scales


def scaled_product(
    workload: Matmul | GroupedMatmul,
    named: dict[str, Array],
    arithmetic: Arithmetic,
    carried: Array | None = None,
) -> tuple[Array, Array]:
    """One matrix of weights, with any scales. `carried` bounds the error that `a` already has."""
    a, b, k = named["a"].astype(np.float64), named["b"].astype(np.float64), workload.k
    carried = np.zeros_like(a) if carried is None else carried
    row_scales = None
    if workload.quantises_rows:
        a, carried, row_scales = _row_codes(a, carried, workload.dtype, named.get("input_scale"))
    elif workload.quantise_from:
        a, carried = _through_fp8(a, carried)
    elif workload.block_scale:
        a = a * named["a_scales"].repeat(SCALE_BLOCK, 1)[:, :k]
    if workload.block_scale:
        b = b * named["b_scales"].repeat(SCALE_BLOCK, 0).repeat(SCALE_BLOCK, 1)[: len(b), :k]
    errors = carried @ np.abs(b).T
    if not dtypes.is_integer(workload.dtype):
        sizes = (np.abs(a) + carried) @ np.abs(b).T
        relative = arithmetic.sum_error(workload.dtype, k)
        exact = not (workload.quantise_from or carried.any())
        errors += sum_errors(a, b, sizes, relative) if exact else sizes * relative
    values = a @ b.T
    if row_scales is not None:
        values, errors = values * row_scales, in_float32(values, errors) * np.abs(row_scales)
        errors = in_float32(values, errors)
    operands = [named[argument.name] for argument, _ in workload.step_arguments]
    return through_epilogue(workload, values, errors, operands, arithmetic)
