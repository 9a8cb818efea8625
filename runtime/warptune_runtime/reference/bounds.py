"""How error bounds pass through sums, epilogue steps and rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.draws import Array
from warptune_schemas import dtypes
from warptune_schemas.steps import GATE_GRADIENTS, GATES, GRADIENT_STEPS, steps_of_out
from warptune_schemas.workload import Workload

FLOAT32_ROUNDING = 2.0**-24
_STEEPEST_ACTIVATION = 1.13
_GATE_LIMIT, _GATE_SLOPE = 7.0, 1.702
RSQRT_ERROR = 2.0**-21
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


def mean_error(count: int) -> float:
    """The error of a float32 mean of so many terms, relative to the mean of their sizes."""
    return FLOAT32_ROUNDING * (8 + 2 * math.sqrt(count))


def sum_errors(a: Array, b: Array, sizes: Array, relative: float) -> Array:
    """Sums of small whole numbers are exact in any order and in every accumulator."""
    exact = sizes.max() <= 2048 and all(np.array_equal(side, np.rint(side)) for side in (a, b))
    return sizes.astype(np.float64) * (0.0 if exact else relative)


def through_epilogue(
    workload: Workload,
    values: Array,
    errors: Array,
    operands: Sequence[Array],
    arithmetic: Arithmetic,
    column_shape: tuple[int, ...] = (-1,),
    row_shape: tuple[int, ...] = (-1, 1),
) -> tuple[Array, Array]:
    """Apply the steps. The two shapes line up a column's and a row's operand with `values`."""
    remaining = (operand.astype(np.float64) for operand in operands)
    for step in steps_of_out(workload.steps):
        errors = in_float32(values, errors)
        if step in ("scale", "row_scale", "tensor_scale"):
            scale = next(remaining).reshape(row_shape if step == "row_scale" else column_shape)
            values, errors = values * scale, errors * np.abs(scale)
        elif step == "bias":
            values = values + next(remaining).reshape(column_shape)
        elif step in ("residual", "scaled_residual"):
            term = next(remaining) * (next(remaining) if step == "scaled_residual" else 1.0)
            values, errors = values + term, errors + 2 * in_float32(term, np.zeros_like(term))
        elif step in GRADIENT_STEPS:
            values, errors = times(values, errors, *slope(GRADIENT_STEPS[step], next(remaining), arithmetic))
        elif step in GATE_GRADIENTS:
            _, gate = next(remaining), next(remaining)
            values, errors = times(
                values, errors, *activate(GATE_GRADIENTS[step], gate, 0 * gate, arithmetic)
            )
        elif step == "batch_norm":
            mean, variance, weight, bias, epsilon = (next(remaining).reshape(column_shape) for _ in range(5))
            factor, centred = weight / np.sqrt(variance + epsilon), values - mean
            errors = in_float32(centred, errors) * np.abs(factor) + np.abs(centred * factor) * RSQRT_ERROR
            values = centred * factor + bias
        elif step == "rms_scale":
            terms, epsilon = next(remaining), next(remaining)
            variance = terms.mean(-1, keepdims=True) + epsilon
            slack = (np.abs(terms).mean(-1, keepdims=True) + epsilon) * mean_error(terms.shape[-1]) / variance
            values, errors = values / np.sqrt(variance), errors / np.sqrt(variance)
            errors = errors + np.abs(values) * (slack + RSQRT_ERROR)
        elif step in GATES:
            (gate, gated), (of_gate, of_gated) = (
                np.split(x, 2, -len(column_shape)) for x in (values, errors)
            )
            if step == "clamped_swiglu":
                gate, of_gate = activate(
                    "silu", np.minimum(gate, _GATE_LIMIT) * _GATE_SLOPE, of_gate * _GATE_SLOPE, arithmetic
                )
                gate, of_gate = gate / _GATE_SLOPE, of_gate / _GATE_SLOPE
                gated = gated.clip(-_GATE_LIMIT, _GATE_LIMIT) + 1
                of_gated = in_float32(gated, of_gated)
            else:
                gate, of_gate = activate(_GATE_ACTIVATIONS[step], gate, of_gate, arithmetic)
            values, errors = gate * gated, np.abs(gate) * of_gated + (np.abs(gated) + of_gated) * of_gate
        else:
            values, errors = activate(step, values, errors, arithmetic)
    return values, in_float32(values, errors) if workload.steps else errors


def activate(name: str, x: Array, errors: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    if name == "none":
        return x, errors
    if name == "relu":
        return np.maximum(x, 0), np.where(x + errors <= 0, 0.0, errors)
    if name == "relu2":
        x, errors = activate("relu", x, errors, arithmetic)
        return x * x, errors * (2 * x + errors)
    gate = _gate(name, x)
    if name == "sigmoid":
        return gate, errors / 4 + arithmetic.activation
    return x * gate, errors * _STEEPEST_ACTIVATION + np.abs(x) * arithmetic.activation


def _gate(name: str, x: Array) -> Array:
    """The factor between 0 and 1 by which a smooth activation multiplies."""
    if name == "gelu":
        # NumPy has no erf, and the runtime does without SciPy.
        gate = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).flat), np.float64, x.size).reshape(x.shape) / 2
    elif name == "gelu_tanh":
        gate = 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    elif name in ("silu", "sigmoid"):
        gate = 0.5 * (1 + np.tanh(x / 2))
    else:
        raise ValueError(f"the reference has no epilogue step {name!r}")
    return np.asarray(gate)


def slope(name: str, x: Array, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """An activation's derivative, and its error."""
    gate = _gate(name, x)
    rate = math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x) if name == "gelu_tanh" else np.ones_like(x)
    rise = np.exp(-x * x / 2) / math.sqrt(2 * math.pi) if name == "gelu" else gate * (1 - gate) * rate
    return gate + x * rise, (1 + np.abs(x) * rate) * arithmetic.activation


def times(x: Array, errors: Array, factor: Array, of_factor: Array) -> tuple[Array, Array]:
    """The product of two values that both have errors."""
    return x * factor, errors * (np.abs(factor) + of_factor) + np.abs(x) * of_factor


def in_float32(values: Array, errors: Array) -> Array:
    """The errors after one more rounding to float32."""
    exact = (errors == 0) & (values.astype(np.float32) == values)
    return np.where(exact, 0.0, errors + (np.abs(values) + errors) * FLOAT32_ROUNDING + 2.0**-126)


def rounded_to(values: Array, dtype: str) -> Array:
    if dtypes.is_integer(dtype):
        return np.asarray(np.clip(np.rint(values), *dtypes.INTEGER_RANGE[dtype]))
    if dtypes.is_fp8(dtype):
        values = np.clip(values, -448, 448)
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)


def rounded_interval(values: Array, errors: Array, dtype: str) -> tuple[Array, Array]:
    """Rounding removes an error unless it might cross a boundary, and then makes it a whole step."""
    middle = rounded_to(values, dtype)
    below, above = rounded_to(values - errors, dtype), rounded_to(values + errors, dtype)
    return middle, np.maximum(middle - below, above - middle)


def stored(values: Array, errors: Array, dtype: str) -> tuple[Array, Array]:
    """Return the values and bounds of an output in `dtype`."""
    if dtype != "int32":
        errors = in_float32(values, errors)
    if dtypes.is_integer(dtype):
        rounded, bounds = rounded_interval(values, errors, dtype)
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
    return np.where(exact, rounded_to(values, dtype), values), np.where(exact, 0.0, bounds)
