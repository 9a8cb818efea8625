"""What a kernel must compute, in NumPy float64, with a bound on each element's error.

Nothing here is shared with the templates. Integer sums stay below 2^31, so float64 holds them exactly.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.inputs import Array, unpack
from warptune_runtime.reference.routing import group_rows
from warptune_schemas import dtypes
from warptune_schemas.errors import WrongResultError
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.quantisable import GREATEST_FIXED_SCALE, LARGEST_CODE, LEAST_ROW_SCALE, SCALE_BLOCK
from warptune_schemas.steps import GATES
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain, Workload

_FLOAT32_ROUNDING = 2.0**-24
_STEEPEST_ACTIVATION = 1.13
_GATE_LIMIT, _GATE_SLOPE = 7.0, 1.702
_RSQRT_ERROR = 2.0**-21
_GATE_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu_tanh"}


@dataclass(frozen=True)
class Arithmetic:
    """How a device errs. A sum of k products is within `sum_error(dtype, k)` times the sum of their sizes."""

    addition: float
    """The relative error of one addition."""
    tfloat32: float = 0.0
    """The relative error of a product whose factors were cut to 10 bits."""
    fp8: float = 0.0
    """What short fp8 accumulators lose between promotions to float32."""
    activation: float = 2.0**-20
    """The error of erf or sigmoid, whose values lie within 1."""

    def sum_error(self, dtype: str, k: int) -> float:
        extra = self.tfloat32 if dtype == "tfloat32" else self.fp8 if dtypes.is_fp8(dtype) else 0.0
        # On random data rounding errors grow as sqrt(k). The worst case, k, would hide a dropped term.
        return self.addition * (8 + 2 * math.sqrt(k)) + extra


FLOAT32 = Arithmetic(addition=_FLOAT32_ROUNDING)
TENSOR_CORES = Arithmetic(addition=2.0**-22, tfloat32=2.0**-9, fp8=2.0**-10, activation=2.0**-17)


def expected(
    workload: Workload,
    inputs: Sequence[Array],
    arithmetic: Arithmetic = FLOAT32,
    hidden_columns: Array | slice = slice(None),
) -> tuple[Array, Array]:
    """(values, bounds) in the output's shape. Values are int64 for an integer output, else float64.

    Quantised weights are given as the 16-bit matrix that they stand for. Rows of no group are NaN.
    If a `moe`'s first weights are given in part, `hidden_columns` says which result each column repeats.
    """
    if (whole := workload.joined()) != workload:
        joined = [np.concatenate([inputs[at] for at in places]) for places in workload.input_places]
        return expected(whole, joined, arithmetic)
    if isinstance(workload, MatmulChain):
        values, errors = _chain(workload, inputs, arithmetic)
    elif isinstance(workload, Moe):
        values, errors = _layer(workload, inputs, arithmetic, hidden_columns)
    elif isinstance(workload, GroupedMatmul):
        values, errors = _grouped(workload, _named(workload, inputs), arithmetic)
    elif isinstance(workload, Matmul) and (workload.block_scale or workload.quantise_from):
        values, errors = _one_group(workload, _named(workload, inputs), arithmetic)
    else:
        values, errors = _product(workload, inputs[0], inputs[1], arithmetic)
        values, errors = _epilogue(workload, values, errors, inputs[2:], arithmetic)
    if workload.result_dtype != "int32":
        errors = _in_float32(values, errors)
    return _stored(values, errors, workload.result_dtype)


def compare(actual: Array, values: Array, bounds: Array, indices: Sequence[Array] = ()) -> float:
    """The largest error as a fraction of its bound. Raises `WrongResultError` if any is beyond it.

    For a sample of an output, `indices` gives each element's place along every axis.
    """
    got = actual.astype(values.dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = np.where(got == values, 0.0, np.abs(got - values) / bounds)
    ratios[np.isinf(bounds) & ~np.isnan(got)] = 0.0
    wrong = ~(ratios <= 1)
    if wrong.any():
        at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
        place = [int(axis[at]) for axis in indices] or list(at)
        raise WrongResultError(
            f"{int(wrong.sum())} of {wrong.size} elements are wrong; out{place} is {got[at]}, "
            f"not {values[at]} within {bounds[at]:.3g}"
        )
    return float(ratios.max())


def _decode(array: Array, dtype: str, k: int) -> Array:
    return (unpack(array, dtype, k) if dtypes.is_subbyte(dtype) else array).astype(np.float64)


def _product(workload: Matmul | Conv2d, a: Array, b: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    def multiply(x: Array, y: Array) -> Array:
        return _convolve(workload, x, y) if isinstance(workload, Conv2d) else _matmul(workload, x, y)

    dtype, k = workload.dtype, workload.extents[3]
    a, b = _decode(a, dtype, k), _decode(b, dtype, k)
    if isinstance(workload, Matmul) and dtype == "int1" and workload.bit_op == "xor":
        values = multiply(a, 1 - b) + multiply(1 - a, b)
    else:
        values = multiply(a, b)
    if dtypes.is_integer(dtype):
        return values, np.zeros_like(values)
    sizes = multiply(np.abs(a, dtype=np.float32), np.abs(b, dtype=np.float32))
    return values, _sum_errors(a, b, sizes, arithmetic.sum_error(dtype, k))


def _named(workload: Workload, inputs: Sequence[Array]) -> dict[str, Array]:
    return {argument.name: array for argument, array in zip(workload.inputs, inputs, strict=True)}


def _through_fp8(values: Array, errors: Array) -> tuple[Array, Array]:
    """Each block is rounded to e4m3, in units of the least power of two that brings it within 448."""
    k = values.shape[1]

    def unit(sizes: Array) -> Array:
        largest = np.maximum.reduceat(sizes, range(0, k, SCALE_BLOCK), axis=1)
        return np.exp2(np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126)))).repeat(SCALE_BLOCK, 1)[:, :k]

    def rounded(x: Array, scale: Array) -> Array:
        return np.asarray(_round(x / scale, "float8_e4m3fn") * scale)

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
    codes, bounds = _round(divided(values, scales), dtype), np.zeros_like(values)
    ends = (scale_for(sizes - errors), scale_for(sizes + errors)) if errors.any() else ()
    for x, divisor, factor in itertools.product((values - errors, values + errors), ends, ends):
        bounds = np.maximum(bounds, np.abs(_round(divided(x, divisor), dtype) * (factor / scales) - codes))
    return codes, bounds, scales


def _one_group(
    workload: Matmul | GroupedMatmul,
    named: dict[str, Array],
    arithmetic: Arithmetic,
    carried: Array | None = None,
) -> tuple[Array, Array]:
    """One matrix of weights, with any scales. `carried` bounds the error that `a` already has."""
    a, b, k = named["a"].astype(np.float64), named["b"].astype(np.float64), workload.k
    carried = np.zeros_like(a) if carried is None else carried
    if isinstance(workload, Matmul) and workload.b_layout == "kn":
        b = b.T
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
        errors += _sum_errors(a, b, sizes, relative) if exact else sizes * relative
    values = a @ b.T
    if row_scales is not None:
        values, errors = values * row_scales, _in_float32(values, errors) * np.abs(row_scales)
        errors = _in_float32(values, errors)
    operands = [named[argument.name] for argument, _ in workload.step_arguments]
    return _epilogue(workload, values, errors, operands, arithmetic)


def _share(
    product: GroupedMatmul, named: dict[str, Array], group: int, rows: Array | slice
) -> dict[str, Array]:
    """What one group reads of each input."""
    reaches = {"a": "row", "a_scales": "row", "b": "column", "b_scales": "column", "input_scale": "column"}
    reaches |= {argument.name: reach for argument, reach in product.step_arguments}
    parts = {"row": rows, "element": rows, "column": group, "tensor": slice(None)}
    return {name: array[parts[reaches[name]]] for name, array in named.items() if name in reaches}


def _grouped(workload: GroupedMatmul, named: dict[str, Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    shape = workload.output.shape_at(len(named["a"]))
    values, errors = np.full(shape, np.nan), np.zeros(shape)
    for group, rows in enumerate(group_rows(named["offsets"], shape[0])):
        if rows.stop > rows.start:
            values[rows], errors[rows] = _one_group(
                workload, _share(workload, named, group, rows), arithmetic
            )
    return values, errors


def _layer(
    layer: Moe, inputs: Sequence[Array], arithmetic: Arithmetic, hidden_columns: Array | slice
) -> tuple[Array, Array]:
    """Each product is rounded to 16 bits, and the weighted sum is in float32."""
    ids, weights = (_named(layer, inputs)[name] for name in ("expert_ids", "expert_weights"))
    totals, errors = np.zeros((2, len(ids), inputs[2].shape[1]))
    for expert in np.unique(ids[(ids >= 0) & (ids < layer.experts)]):
        tokens, slots = np.nonzero(ids == expert)
        hidden: dict[str, Array] = {}
        carried = None
        for number, product in enumerate(layer.products()):
            own = _share(
                product, {name: inputs[at] for name, at in layer.places(number).items()}, expert, tokens
            )
            values, carried = _one_group(product, own | hidden, arithmetic, carried)
            rounded = _rounded_interval(values, _in_float32(values, carried), layer.hidden_dtype)
            hidden["a"], carried = (each if number else each[:, hidden_columns] for each in rounded)
        assert carried is not None
        weight, sizes = weights[tokens, slots, None].astype(np.float64), np.abs(hidden["a"]) + carried
        np.add.at(totals, tokens, weight * hidden["a"])
        np.add.at(errors, tokens, np.abs(weight) * (carried + sizes * (layer.top_k + 1) * _FLOAT32_ROUNDING))
    return totals, errors


def _sum_errors(a: Array, b: Array, sizes: Array, relative: float) -> Array:
    """Sums of small whole numbers are exact in any order and in every accumulator."""
    exact = sizes.max() <= 2048 and all(np.array_equal(side, np.rint(side)) for side in (a, b))
    return sizes.astype(np.float64) * (0.0 if exact else relative)


def _matmul(workload: Matmul, a: Array, b: Array) -> Array:
    left = a if workload.a_layout == "mk" else a.swapaxes(-1, -2)
    right = b if workload.b_layout == "kn" else b.swapaxes(-1, -2)
    return np.asarray(left @ right)


def _convolve(conv: Conv2d, x: Array, weights: Array) -> Array:
    """One product per filter tap, over the outputs for which the tap lies inside the image."""
    if conv.layout == "nchw":
        x, weights = x.transpose(0, 2, 3, 1), weights.transpose(0, 2, 3, 1)
    groups, _, n, _ = conv.extents
    out = np.zeros((len(x), *conv.out_size, conv.out_channels), x.dtype)
    for (row, out_rows, in_rows), (column, out_columns, in_columns) in itertools.product(
        _taps(conv, 0), _taps(conv, 1)
    ):
        window = x[:, in_rows, in_columns]
        pixels = window.reshape(-1, groups, conv.in_channels // groups).transpose(1, 0, 2)
        tap = np.ascontiguousarray(weights[:, row, column]).reshape(groups, n, -1).transpose(0, 2, 1)
        out[:, out_rows, out_columns] += (pixels @ tap).transpose(1, 0, 2).reshape(*window.shape[:3], -1)
    return out if conv.layout == "nhwc" else np.ascontiguousarray(out.transpose(0, 3, 1, 2))


def _taps(conv: Conv2d, axis: int) -> list[tuple[int, slice, slice]]:
    """(tap, outputs, the pixels that they read) along one axis."""
    size, stride, taps = (conv.height, conv.width)[axis], conv.stride[axis], []
    for tap in range(conv.kernel[axis]):
        offset = tap * conv.dilation[axis] - conv.padding[axis]
        first, last = max(0, -(offset // stride)), min(conv.out_size[axis] - 1, (size - 1 - offset) // stride)
        if first <= last:
            pixels = slice(first * stride + offset, last * stride + offset + 1, stride)
            taps.append((tap, slice(first, last + 1), pixels))
    return taps


def _epilogue(
    workload: Workload, values: Array, errors: Array, operands: Sequence[Array], arithmetic: Arithmetic
) -> tuple[Array, Array]:
    remaining = (operand.astype(np.float64) for operand in operands)
    column_shape: tuple[int, ...] = (-1,)
    row_shape: tuple[int, ...] = (-1, 1)
    if isinstance(workload, Conv2d) and workload.layout == "nchw":
        column_shape, row_shape = (-1, 1, 1), (-1, 1, *workload.out_size)
    elif isinstance(workload, Conv2d):
        row_shape = (-1, *workload.out_size, 1)
    for step in workload.steps:
        errors = _in_float32(values, errors)
        if step in ("scale", "row_scale", "tensor_scale"):
            scale = next(remaining).reshape(row_shape if step == "row_scale" else column_shape)
            values, errors = values * scale, errors * np.abs(scale)
        elif step == "bias":
            values = values + next(remaining).reshape(column_shape)
        elif step in ("residual", "scaled_residual"):
            term = next(remaining) * (next(remaining) if step == "scaled_residual" else 1.0)
            values, errors = values + term, errors + 2 * _in_float32(term, np.zeros_like(term))
        elif step == "batch_norm":
            mean, variance, weight, bias, epsilon = (next(remaining).reshape(column_shape) for _ in range(5))
            factor, centred = weight / np.sqrt(variance + epsilon), values - mean
            errors = _in_float32(centred, errors) * np.abs(factor) + np.abs(centred * factor) * _RSQRT_ERROR
            values = centred * factor + bias
        elif step in GATES:
            (gate, gated), (of_gate, of_gated) = (
                np.split(x, 2, -len(column_shape)) for x in (values, errors)
            )
            if step == "clamped_swiglu":
                gate, of_gate = _activate(
                    "silu", np.minimum(gate, _GATE_LIMIT) * _GATE_SLOPE, of_gate * _GATE_SLOPE, arithmetic
                )
                gate, of_gate = gate / _GATE_SLOPE, of_gate / _GATE_SLOPE
                gated = gated.clip(-_GATE_LIMIT, _GATE_LIMIT) + 1
                of_gated = _in_float32(gated, of_gated)
            else:
                gate, of_gate = _activate(_GATE_ACTIVATIONS[step], gate, of_gate, arithmetic)
            values, errors = gate * gated, np.abs(gate) * of_gated + (np.abs(gated) + of_gated) * of_gate
        else:
            values, errors = _activate(step, values, errors, arithmetic)
    return values, _in_float32(values, errors) if workload.steps else errors


def _activate(name: str, x: Array, errors: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    if name == "none":
        return x, errors
    if name == "relu":
        return np.maximum(x, 0), np.where(x + errors <= 0, 0.0, errors)
    if name == "relu2":
        x, errors = _activate("relu", x, errors, arithmetic)
        return x * x, errors * (2 * x + errors)
    if name == "gelu":
        # NumPy has no erf, and the runtime does without SciPy.
        gate = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).flat), np.float64, x.size).reshape(x.shape) / 2
    elif name == "gelu_tanh":
        gate = 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    elif name in ("silu", "sigmoid"):
        gate = 0.5 * (1 + np.tanh(x / 2))
    else:
        raise ValueError(f"the reference has no epilogue step {name!r}")
    if name == "sigmoid":
        return gate, errors / 4 + arithmetic.activation
    return x * gate, errors * _STEEPEST_ACTIVATION + np.abs(x) * arithmetic.activation


def _chain(chain: MatmulChain, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    dtype, depth = chain.dtype, len(chain.layers)
    values = _decode(inputs[0], dtype, chain.k)
    errors = np.zeros_like(values)
    for index, (_, k) in enumerate(chain.layers):
        weights = _decode(inputs[1 + index], dtype, k).T
        carried = errors @ np.abs(weights)
        if not dtypes.is_integer(dtype):
            sizes = (np.abs(values) + errors) @ np.abs(weights)
            carried += _sum_errors(values, weights, sizes, arithmetic.sum_error(dtype, k))
        values, errors = values @ weights, carried
        if index + 1 == depth:
            break
        if dtypes.is_integer(dtype):
            scale = inputs[1 + depth + index].astype(np.float64)
            values, errors = values * scale, _in_float32(values, errors) * np.abs(scale)
        values, errors = _activate(chain.activation, values, _in_float32(values, errors), arithmetic)
        values, errors = _rounded_interval(values, _in_float32(values, errors), dtype)
    return values, errors


def _in_float32(values: Array, errors: Array) -> Array:
    """The errors after one more rounding to float32."""
    exact = (errors == 0) & (values.astype(np.float32) == values)
    return np.where(exact, 0.0, errors + (np.abs(values) + errors) * _FLOAT32_ROUNDING + 2.0**-126)


def _round(values: Array, dtype: str) -> Array:
    if dtypes.is_integer(dtype):
        return np.asarray(np.clip(np.rint(values), *dtypes.INTEGER_RANGE[dtype]))
    if dtypes.is_fp8(dtype):
        values = np.clip(values, -448, 448)
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)


def _rounded_interval(values: Array, errors: Array, dtype: str) -> tuple[Array, Array]:
    """Rounding removes an error unless it might cross a boundary, and then makes it a whole step."""
    middle = _round(values, dtype)
    below, above = _round(values - errors, dtype), _round(values + errors, dtype)
    return middle, np.maximum(middle - below, above - middle)


def _stored(values: Array, errors: Array, dtype: str) -> tuple[Array, Array]:
    if dtypes.is_integer(dtype):
        rounded, bounds = _rounded_interval(values, errors, dtype)
        return rounded.astype(np.int64), bounds
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    if dtypes.is_fp8(dtype):
        values = np.clip(values, -448, 448)
    largest = np.abs(values) + errors
    bounds = errors + np.maximum(largest, float(limits.smallest_normal)) * float(limits.eps) / 2
    if dtype == "float16":
        bounds[largest >= 65520] = np.inf
        errors = np.where(np.abs(values) - errors > 65520, 0.0, errors)
    exact = errors == 0
    return np.where(exact, _round(values, dtype), values), np.where(exact, 0.0, bounds)
