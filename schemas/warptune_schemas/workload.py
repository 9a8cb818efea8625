"""Workloads: what a kernel computes, in one canonical spelling."""

from collections.abc import Mapping, Sequence, Sized
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Discriminator,
    Tag,
    TypeAdapter,
    ValidationError,
)

from warptune_schemas.attention import Attention as Attention
from warptune_schemas.conv2d import Conv2d as Conv2d
from warptune_schemas.conv2d_gradients import Conv2dDgrad, Conv2dWgrad
from warptune_schemas.conv3d import Conv3d as Conv3d
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.matmul import Matmul as Matmul
from warptune_schemas.matmul_chain import MatmulChain as MatmulChain
from warptune_schemas.operation import lower_names
from warptune_schemas.problem import InvalidRequestError


def _op(value: Any) -> str | None:
    op = value.get("op") if isinstance(value, Mapping) else getattr(value, "op", None)
    return op if isinstance(op, str) else None


OpName = Literal[
    "matmul", "conv2d", "conv2d_dgrad", "conv2d_wgrad", "conv3d", "matmul_chain", "grouped_matmul", "moe",
    "attention",
]  # fmt: skip
OPS: tuple[str, ...] = get_args(OpName)

Workload = Annotated[
    Annotated[Matmul, Tag("matmul")]
    | Annotated[Conv2d, Tag("conv2d")]
    | Annotated[Conv2dDgrad, Tag("conv2d_dgrad")]
    | Annotated[Conv2dWgrad, Tag("conv2d_wgrad")]
    | Annotated[Conv3d, Tag("conv3d")]
    | Annotated[MatmulChain, Tag("matmul_chain")]
    | Annotated[GroupedMatmul, Tag("grouped_matmul")]
    | Annotated[Moe, Tag("moe")]
    | Annotated[Attention, Tag("attention")],
    Discriminator(
        _op,
        custom_error_type="unknown_op",
        custom_error_message=f"a workload is an object whose op is {', '.join(OPS[:-1])} or {OPS[-1]}",
    ),
    BeforeValidator(lower_names),
]

Conv = Conv2d | Conv3d

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(Workload)
_UNION_TAGS = {*OPS, "number", "range"}
_KINDS = {
    "tuple_type": "a list", "list_type": "a list", "model_": "an object", "dict_type": "an object",
    "int_": "a whole number", "float_": "a number", "bool_": "true or false", "string_type": "text",
}  # fmt: skip
"""What was wanted, by how the type of Pydantic's error begins."""


def describe_error(error: Mapping[str, Any]) -> tuple[str, str]:
    """The field and the cause of one Pydantic error, without Pydantic's own vocabulary."""
    path = [str(part) for part in error["loc"]]
    unknown = error["type"] == "extra_forbidden"
    named = [part for part in path[: -1 if unknown else None] if part not in _UNION_TAGS]
    if unknown:
        return ".".join([*named, path[-1][:60]]), "unknown field"
    if error["type"] == "unknown_op":
        named.append("op")
    kind, value, limits = error["type"], error.get("input"), error.get("ctx", {})
    if isinstance(ours := limits.get("error"), InvalidRequestError):
        field, cause = ours.problems[0]
        return ".".join([*named, field]), cause
    cause = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    if kind in ("too_short", "too_long") and isinstance(value, Sized):
        bound = f"least {limits['min_length']}" if kind == "too_short" else f"most {limits['max_length']}"
        cause = f"must have at {bound} item{'s' * (not bound.endswith(' 1'))}, not {len(value)}"
    elif limits.get("class_name") == "Range":
        cause = f"must be a range with a min and a max, not {value!r:.40}"
    elif wanted := next((text for start, text in _KINDS.items() if kind.startswith(start)), None):
        cause = f"must be {wanted}, not {value!r:.40}"
    elif kind in ("literal_error", "greater_than", "greater_than_equal", "less_than_equal"):
        cause += f", not {value!r:.40}"
    elif kind == "missing":
        cause = "is required"
    return ".".join(named), cause.replace("String should", "must")


def describe_errors(errors: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Pydantic also calls a list too short when it has only refused an item. That is left out."""
    parents = {tuple(error["loc"][:-1]) for error in errors}
    real = (each for each in errors if each["type"] != "too_short" or tuple(each["loc"]) not in parents)
    return list(dict.fromkeys(map(describe_error, real)))


def parse_workload(value: object) -> Workload:
    """Read any spelling of a workload, or raise `InvalidWorkloadError`."""
    try:
        return _ADAPTER.validate_python(value)
    except ValidationError as error:
        raise InvalidWorkloadError(describe_errors(error.errors())) from None
