"""Epilogue steps: their names, and the arguments that each adds to a call."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from warptune_schemas.fields import AnyCase, at_most

Step = Literal[
    "scale", "row_scale", "tensor_scale", "bias", "residual", "scaled_residual", "batch_norm",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "relu2", "swiglu", "geglu", "clamped_swiglu",
    "gelu_grad", "gelu_tanh_grad", "silu_grad", "swiglu_grad", "geglu_grad",
    "also_gelu", "also_gelu_tanh", "also_silu", "column_stats", "bias_grad",
    "rms_norm", "layer_norm", "rms_weight", "rms_scale", "group_stats", "rotary", "to_fp8",
]  # fmt: skip
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
Reach = Literal["column", "row", "tensor", "element"]
"""What one value of a step's operand applies to."""

GATES = frozenset({"swiglu", "geglu", "clamped_swiglu"})
"""The first half of the columns gates the second, which leaves half as many."""
GRADIENT_STEPS = {"gelu_grad": "gelu", "gelu_tanh_grad": "gelu_tanh", "silu_grad": "silu"}
"""Each multiplies by the slope of this activation, at the inputs that it had in the forward pass."""
GATE_GRADIENTS = {"swiglu_grad": "silu", "geglu_grad": "gelu_tanh"}
"""Each turns the gradient of `activation(preactivation) * gated` into those of its two operands."""
ALSO_ACTIVATED = {"also_gelu": "gelu", "also_gelu_tanh": "gelu_tanh", "also_silu": "silu"}
"""Each writes this activation of `out` beside `out`, as a backward pass needs both."""
SUM_RUN = 16
"""The columns that one partial sum covers. Every tile holds whole runs, so they suit every schedule."""
MAX_ROW_TILES = 8
MAX_STEPS = 16
MAX_OPERANDS = 32


@dataclass(frozen=True)
class StepArgument:
    name: str
    reach: Reach
    dtype: Literal["float32", "float8_e4m3fn", "parameter", "result"] = "float32"
    """A `parameter` has the inputs' dtype if that has 16 bits, and else float32."""
    by_run: bool = False
    """Whether a row has a value for each run of `SUM_RUN` columns, instead of one."""


_RESIDUAL = StepArgument("residual", "element", "result")
_PREACTIVATION = StepArgument("preactivation", "element", "result")
_EPSILON = StepArgument("epsilon", "tensor")
_NORM_WEIGHT = StepArgument("norm_weight", "column", "result")
STEP_ARGUMENTS: dict[str, tuple[StepArgument, ...]] = {
    "scale": (StepArgument("scale", "column"),),
    "row_scale": (StepArgument("row_scale", "row"),),
    "tensor_scale": (StepArgument("tensor_scale", "tensor"),),
    "bias": (StepArgument("bias", "column", "parameter"),),
    "residual": (_RESIDUAL,),
    "scaled_residual": (_RESIDUAL, StepArgument("residual_scale", "tensor")),
    **dict.fromkeys(GRADIENT_STEPS, (_PREACTIVATION,)),
    **dict.fromkeys(GATE_GRADIENTS, (StepArgument("gated", "element", "result"), _PREACTIVATION)),
    "batch_norm": (
        *(
            StepArgument(name, "column", "parameter")
            for name in ("mean", "variance", "norm_weight", "norm_bias")
        ),
        _EPSILON,
    ),
    "rms_norm": (_NORM_WEIGHT, _EPSILON),
    "layer_norm": (_NORM_WEIGHT, StepArgument("norm_bias", "column", "result"), _EPSILON),
    "rms_weight": (_NORM_WEIGHT,),
    "rms_scale": (StepArgument("mean_squares", "row", by_run=True), _EPSILON),
    "group_stats": (_EPSILON,),
    "to_fp8": (StepArgument("codes_scale", "tensor"),),
    **dict.fromkeys([*ALSO_ACTIVATED, "column_stats", "bias_grad", "rotary"], ()),
}

_NORMED = StepArgument("out_normed", "element", "result")
STEP_OUTPUTS: dict[str, tuple[StepArgument, ...]] = {
    "rms_norm": (_NORMED,),
    "layer_norm": (_NORMED,),
    "rms_weight": (
        StepArgument("out_weighted", "element", "result"),
        StepArgument("out_mean_squares", "row", by_run=True),
    ),
    "group_stats": (StepArgument("out_stats", "column"),),
    "column_stats": (StepArgument("out_stats", "column"),),
    "bias_grad": (StepArgument("out_bias_grad", "column", "result"),),
    **dict.fromkeys(ALSO_ACTIVATED, (StepArgument("out_activated", "element", "result"),)),
    **dict.fromkeys(GATE_GRADIENTS, (StepArgument("out_preactivation_grad", "element", "result"),)),
    "to_fp8": (StepArgument("out_codes", "element", "float8_e4m3fn"),),
    "rotary": (),  # Its tensors depend on the workload's `Heads`.
}
"""The output steps. Each leaves `out` as it is, and writes these further outputs from its rounded values.

Only a gate's gradient makes both from the sums, and a bias's gradient follows from `dy`.
The launchers know a further output by the `out_` in its name.
"""
NORM_STEPS = frozenset({*STEP_OUTPUTS, "rms_scale"})
"""The steps that reduce or write further outputs, which only some ops have."""
ROW_STEPS = NORM_STEPS - {"group_stats", "column_stats", "bias_grad"}


def steps_of_out(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Those that `out` depends on."""
    return tuple(step for step in steps if step not in STEP_OUTPUTS or step in GATE_GRADIENTS)


def row_tile_widths(n: int) -> tuple[int, ...]:
    """The ways in which a GPU can hold a row of `n` columns, as `rms_norm` and `layer_norm` need it to."""
    return tuple(width for width in range(8, 257, 8) if n % width == 0 and n <= MAX_ROW_TILES * width)


def _possible(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    if sum(step in GATES for step in steps) > 1:
        raise ValueError("an epilogue has at most one of swiglu, geglu and clamped_swiglu")
    if late := [step for step in steps[:-1] if step in STEP_OUTPUTS]:
        raise ValueError(f"{late[0]} must be the last step")
    if (count := sum(len(STEP_ARGUMENTS.get(step, ())) for step in steps)) > MAX_OPERANDS:
        raise ValueError(f"the steps may take at most {MAX_OPERANDS} arguments, not {count}")
    return steps


Epilogue = Annotated[
    tuple[Annotated[Step, AnyCase], ...],
    Field(max_length=MAX_STEPS),
    at_most(MAX_STEPS),
    AfterValidator(_possible),
]
