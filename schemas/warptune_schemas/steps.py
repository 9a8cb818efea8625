"""Epilogue steps: their names, and the arguments that each adds to a call."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from warptune_schemas.fields import AnyCase, at_most

Step = Literal[
    "scale", "row_scale", "tensor_scale", "bias", "residual", "scaled_residual", "batch_norm",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "relu2", "swiglu", "geglu", "clamped_swiglu",
]  # fmt: skip
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
Reach = Literal["column", "row", "tensor", "element"]
"""What one value of a step's operand applies to."""

GATES = frozenset({"swiglu", "geglu", "clamped_swiglu"})
"""The first half of the columns gates the second, which leaves half as many."""
MAX_STEPS = 16
MAX_OPERANDS = 32


@dataclass(frozen=True)
class StepArgument:
    name: str
    reach: Reach
    dtype: Literal["float32", "parameter", "result"] = "float32"
    """A `parameter` has the inputs' dtype if that has 16 bits, and else float32."""


_RESIDUAL = StepArgument("residual", "element", "result")
STEP_ARGUMENTS: dict[str, tuple[StepArgument, ...]] = {
    "scale": (StepArgument("scale", "column"),),
    "row_scale": (StepArgument("row_scale", "row"),),
    "tensor_scale": (StepArgument("tensor_scale", "tensor"),),
    "bias": (StepArgument("bias", "column", "parameter"),),
    "residual": (_RESIDUAL,),
    "scaled_residual": (_RESIDUAL, StepArgument("residual_scale", "tensor")),
    "batch_norm": (
        *(
            StepArgument(name, "column", "parameter")
            for name in ("mean", "variance", "norm_weight", "norm_bias")
        ),
        StepArgument("epsilon", "tensor"),
    ),
}


def _possible(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    if sum(step in GATES for step in steps) > 1:
        raise ValueError("an epilogue has at most one of swiglu, geglu and clamped_swiglu")
    if (count := sum(len(STEP_ARGUMENTS.get(step, ())) for step in steps)) > MAX_OPERANDS:
        raise ValueError(f"the steps may take at most {MAX_OPERANDS} arguments, not {count}")
    return steps


Epilogue = Annotated[
    tuple[Annotated[Step, AnyCase], ...],
    Field(max_length=MAX_STEPS),
    at_most(MAX_STEPS),
    AfterValidator(_possible),
]
