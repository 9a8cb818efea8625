"""Field types that accept every spelling of a value and keep one."""

import numbers
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from warptune_schemas.dtypes import canonical_dtype

MAX_EXTENT = 2**31 - 2**16
"""Coordinates are 32-bit, and the last tile reaches past the end."""

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,30}(\.0*)?")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json`, which by itself keeps the last of two values."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r:.40} is given twice in one object")
        fields[name] = value
    return fields


def _whole_number(value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and _WHOLE_NUMBER.fullmatch(value.strip()):
        return int(value.strip().partition(".")[0])
    raise ValueError(f"must be a whole number, not {value!r:.40}")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return (value, value)
    if len(value) != 2:
        raise ValueError(f"must be a number or [h, w], not a list of {len(value)}")
    return value


def _triple(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return (value, value, value)
    if len(value) != 3:
        raise ValueError(f"must be a number or [d, h, w], not a list of {len(value)}")
    return value


def _out_dtype(value: Any) -> Any:
    if not isinstance(value, str) and type(value).__name__.lower().endswith("dtype"):
        value = str(value)
    return canonical_dtype(value) if isinstance(value, str) else value


def _in_dtype(value: Any) -> Any:
    name = _out_dtype(value)
    if name == "float32":
        raise ValueError(
            "tensor cores do not multiply float32; ask for tfloat32, "
            "which takes float32 tensors and keeps 10 bits of each mantissa"
        )
    return name


def at_most(limit: int) -> BeforeValidator:
    """Refuse a long list before any of its items is read."""

    def check(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) > limit:
            raise ValueError(f"must have at most {limit} items, not {len(value)}")
        return value

    return BeforeValidator(check)


AnyCase = BeforeValidator(_lower)
InSpelling = BeforeValidator(_in_dtype)
OutSpelling = BeforeValidator(_out_dtype)
Size = Annotated[int, Field(ge=1, le=MAX_EXTENT), BeforeValidator(_whole_number)]
Margin = Annotated[int, Field(ge=0, le=MAX_EXTENT), BeforeValidator(_whole_number)]
SizePair = Annotated[
    tuple[Size, Size], BeforeValidator(_pair, json_schema_input_type=Size | tuple[Size, Size])
]
MarginPair = Annotated[
    tuple[Margin, Margin], BeforeValidator(_pair, json_schema_input_type=Margin | tuple[Margin, Margin])
]
_Sizes = tuple[Size, Size, Size]
_Margins = tuple[Margin, Margin, Margin]
SizeTriple = Annotated[_Sizes, BeforeValidator(_triple, json_schema_input_type=Size | _Sizes)]
MarginTriple = Annotated[_Margins, BeforeValidator(_triple, json_schema_input_type=Margin | _Margins)]
