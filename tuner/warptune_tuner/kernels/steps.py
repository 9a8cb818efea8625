"""Epilogue steps, each defined once for every template. Values are float32 TVM expressions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

Expr = Any
Reach = Literal["column", "row", "tensor", "element"]
"""What one value of a step's operand applies to."""


class Functions(Protocol):
    """The functions that a target spells in its own way."""

    def relu(self, x: Expr) -> Expr:
        """max(x, 0), with NaN kept."""

    def erf(self, x: Expr) -> Expr: ...

    def sigmoid(self, x: Expr) -> Expr: ...


@dataclass(frozen=True)
class Step:
    operands: tuple[Reach, ...]
    apply: Callable[..., Expr]
    cost: int
    """Rough instructions per element, for estimates."""


# (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision in the negative tail.
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

STEPS: dict[str, Step] = {
    "scale": Step(("column",), lambda f, x, scale: x * scale, 1),
    "row_scale": Step(("row",), lambda f, x, scale: x * scale, 1),
    "tensor_scale": Step(("tensor",), lambda f, x, scale: x * scale, 1),
    "bias": Step(("column",), lambda f, x, bias: x + bias, 1),
    "residual": Step(("element",), lambda f, x, other: x + other, 3),
    "scaled_residual": Step(("element", "tensor"), lambda f, x, other, scale: x + other * scale, 3),
    "relu": Step((), lambda f, x: f.relu(x), 1),
    "gelu": Step((), lambda f, x: x * 0.5 * (f.erf(x * math.sqrt(0.5)) + 1.0), 20),
    "gelu_tanh": Step(
        (), lambda f, x: x * f.sigmoid(x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)), 12
    ),
    "silu": Step((), lambda f, x: x * f.sigmoid(x), 10),
    "sigmoid": Step((), lambda f, x: f.sigmoid(x), 9),
}


def operand_reaches(steps: Sequence[str]) -> list[Reach]:
    """The reach of each epilogue operand, in calling order."""
    return [reach for step in steps for reach in STEPS[step].operands]


def apply_steps(
    steps: Sequence[str],
    value: Expr,
    operands: Sequence[Expr],
    functions: Functions,
    bind: Callable[[Expr], Expr],
) -> Expr:
    """Run `steps` on one element. `bind` names a result, so that a later step does not repeat it."""
    remaining = iter(operands)
    for name in steps:
        step = STEPS[name]
        value = bind(step.apply(functions, value, *(next(remaining) for _ in step.operands)))
    return value
