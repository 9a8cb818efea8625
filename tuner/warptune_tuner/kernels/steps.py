"""Epilogue steps, each defined once for every template. Values are float32 TVM expressions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from warptune_schemas.steps import GATES, STEP_ARGUMENTS, Reach

Expr = Any


class Functions(Protocol):
    """The functions that a target spells in its own way."""

    def relu(self, x: Expr) -> Expr:
        """max(x, 0), with NaN kept."""

    def at_most(self, x: Expr, limit: float) -> Expr:
        """min(x, limit), with NaN kept."""

    def normal_cdf(self, x: Expr) -> Expr: ...

    def normal_density(self, x: Expr) -> Expr: ...

    def sigmoid(self, x: Expr) -> Expr: ...

    def rsqrt(self, x: Expr) -> Expr: ...


@dataclass(frozen=True)
class Step:
    apply: Callable[..., Expr]
    """Takes the target's functions, the value (a gate takes two), and the step's operands."""
    cost: int
    """Rough instructions per element, for estimates."""


class Moments(NamedTuple):
    """Of one row of the output, or one group of its columns."""

    mean: Expr
    """0 unless the step asks for centred moments."""
    variance: Expr
    """The mean square of the distances from `mean`."""


@dataclass(frozen=True)
class OutputStep(Step):
    """A last step. `apply` takes an element of `out` as it is stored, and gives one of a further output."""

    moments: Literal["raw", "centred"] | None = None
    """If set, `apply` takes the `Moments` of the element's whole row before its operands."""
    run_term: Callable[[Expr], Expr] | None = None
    """If set, a second further output has the mean of this over each run of `SUM_RUN` columns."""


@dataclass(frozen=True)
class GroupStep(Step):
    """A last step. `apply` takes the `Moments` of a group of columns in one image, and gives two values."""


@dataclass(frozen=True)
class ForkStep(Step):
    """A last step. `apply` gives an element of `out`, and one of a further output."""


_LARGEST_FLOAT = 3.4e38
# (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision in the negative tail.
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _gelu(f: Functions, x: Expr) -> Expr:
    return x * f.normal_cdf(x)


def _gelu_tanh(f: Functions, x: Expr) -> Expr:
    return x * f.sigmoid(x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE))


def _gelu_and_slope(f: Functions, x: Expr) -> tuple[Expr, Expr]:
    gate = f.normal_cdf(x)
    return x * gate, gate + x * f.normal_density(x)


def _gelu_tanh_and_slope(f: Functions, x: Expr) -> tuple[Expr, Expr]:
    gate = f.sigmoid(x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE))
    return x * gate, gate + gate * (1.0 - gate) * x * (x * x * (3 * 0.044715 * _GELU_SLOPE) + _GELU_SLOPE)


def _silu_and_slope(f: Functions, x: Expr) -> tuple[Expr, Expr]:
    gate = f.sigmoid(x)
    return x * gate, gate + gate * (1.0 - gate) * x


def _gate_gradients(x: Expr, gated: Expr, activated: Expr, slope: Expr) -> tuple[Expr, Expr]:
    return x * activated, x * gated * slope


def _clamped_swiglu(f: Functions, gate: Expr, x: Expr) -> Expr:
    """gpt-oss's gate."""
    gate, x = f.at_most(gate, 7.0), f.at_most(-f.at_most(-x, 7.0), 7.0)
    return gate * f.sigmoid(gate * 1.702) * (x + 1.0)


def _batch_norm(
    f: Functions, x: Expr, mean: Expr, variance: Expr, weight: Expr, bias: Expr, epsilon: Expr
) -> Expr:
    return (x - mean) * (f.rsqrt(variance + epsilon) * weight) + bias


def _rms_norm(f: Functions, x: Expr, row: Moments, weight: Expr, epsilon: Expr) -> Expr:
    return x * f.rsqrt(row.variance + epsilon) * weight


def _layer_norm(f: Functions, x: Expr, row: Moments, weight: Expr, bias: Expr, epsilon: Expr) -> Expr:
    return _rms_norm(f, x - row.mean, row, weight, epsilon) + bias


def _to_fp8(f: Functions, x: Expr, scale: Expr) -> Expr:
    """An infinity is divided by another, and becomes NaN. Otherwise it would pass for the largest code."""
    finite = f.at_most(-f.at_most(-x, _LARGEST_FLOAT), _LARGEST_FLOAT)
    return x / (scale + (x - finite))


STEPS: dict[str, Step] = {
    "scale": Step(lambda f, x, scale: x * scale, 1),
    "row_scale": Step(lambda f, x, scale: x * scale, 1),
    "tensor_scale": Step(lambda f, x, scale: x * scale, 1),
    "bias": Step(lambda f, x, bias: x + bias, 1),
    "residual": Step(lambda f, x, other: x + other, 3),
    "scaled_residual": Step(lambda f, x, other, scale: x + other * scale, 3),
    "batch_norm": Step(_batch_norm, 6),
    "relu": Step(lambda f, x: f.relu(x), 1),
    "relu2": Step(lambda f, x: f.relu(x) * f.relu(x), 2),
    "gelu": Step(_gelu, 10),
    "gelu_tanh": Step(_gelu_tanh, 12),
    "silu": Step(lambda f, x: x * f.sigmoid(x), 10),
    "sigmoid": Step(lambda f, x: f.sigmoid(x), 9),
    "gelu_grad": Step(lambda f, x, z: x * _gelu_and_slope(f, z)[1], 16),
    "gelu_tanh_grad": Step(lambda f, x, z: x * _gelu_tanh_and_slope(f, z)[1], 18),
    "silu_grad": Step(lambda f, x, z: x * _silu_and_slope(f, z)[1], 15),
    "swiglu_grad": ForkStep(lambda f, x, gated, z: _gate_gradients(x, gated, *_silu_and_slope(f, z)), 22),
    "geglu_grad": ForkStep(lambda f, x, gated, z: _gate_gradients(x, gated, *_gelu_tanh_and_slope(f, z)), 25),
    "also_gelu": OutputStep(_gelu, 12),
    "also_gelu_tanh": OutputStep(_gelu_tanh, 14),
    "also_silu": OutputStep(lambda f, x: x * f.sigmoid(x), 12),
    "column_stats": GroupStep(lambda f, column: column, 4),
    "bias_grad": Step(lambda f, x: x, 0),  # Its op writes the further output, as that follows from `dy`.
    "swiglu": Step(lambda f, gate, x: gate * f.sigmoid(gate) * x, 5),
    "geglu": Step(lambda f, gate, x: _gelu_tanh(f, gate) * x, 6),
    "clamped_swiglu": Step(_clamped_swiglu, 8),
    "rms_norm": OutputStep(_rms_norm, 6, moments="raw"),
    "layer_norm": OutputStep(_layer_norm, 9, moments="centred"),
    # An RMSNorm's factor for a row commutes with the next product, so these two are its halves.
    "rms_weight": OutputStep(lambda f, x, weight: x * weight, 5, run_term=lambda x: x * x),
    "rms_scale": Step(lambda f, x, mean_square, epsilon: x * f.rsqrt(mean_square + epsilon), 1),
    "group_stats": GroupStep(lambda f, group, epsilon: (group.mean, f.rsqrt(group.variance + epsilon)), 4),
    "to_fp8": OutputStep(_to_fp8, 14),
    # `turned` is the value half a head away, with the sign that the rotation gives it.
    "rotary": Step(lambda f, x, turned, cos, sin: x * cos + turned * sin, 8),
}


def operand_reaches(steps: Sequence[str]) -> list[Reach]:
    """The reach of each epilogue operand, in calling order."""
    return [argument.reach for step in steps for argument in STEP_ARGUMENTS.get(step, ())]


def apply_steps(
    steps: Sequence[str],
    value: Expr | list[Expr],
    operands: Sequence[Expr],
    functions: Functions,
    bind: Callable[[Expr], Expr],
) -> Expr:
    """Run `steps` for one element of the output. `bind` names a result, so that no later step repeats it.

    With a gate, `value` is the element's two sums, and `operands` are in the order of `Gemm.step_operands`.
    After a `ForkStep`, the result is a tuple of its two values.
    """
    values, remaining = value if isinstance(value, list) else [value], iter(operands)
    for name in steps:
        step, arguments = STEPS[name], STEP_ARGUMENTS.get(name, ())
        if isinstance(step, ForkStep):
            return tuple(map(bind, step.apply(functions, *values, *remaining)))
        inputs = [values] if name in GATES else [[each] for each in values]
        values = [
            bind(step.apply(functions, *each, *(next(remaining) for _ in arguments))) for each in inputs
        ]
    (result,) = values
    return result
