"""The tensors that a kernel takes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from warptune_schemas.dtypes import BITS
from warptune_schemas.formula import Formula

DYNAMIC = -1
"""Stands in a shape for the size that is known only at the call: m, or a convolution's batch.

`n * DYNAMIC` stands for n times that size.
"""


class Argument(BaseModel):
    """A row-major tensor. `dtype` is the storage type: int32 for packed sub-byte values."""

    model_config = ConfigDict(frozen=True)

    name: str
    dtype: str
    shape: tuple[int, ...]
    formulas: tuple[str, ...] = Field(default=(), exclude_if=lambda texts: not texts)
    """With several sizes, each axis in terms of them, such as `width - 2`. Those that vary are `DYNAMIC`."""

    @model_validator(mode="before")
    @classmethod
    def _write_formulas(cls, fields: Any) -> Any:
        shape = fields.get("shape") if isinstance(fields, dict) else None
        if not isinstance(shape, tuple) or not any(isinstance(extent, Formula) for extent in shape):
            return fields
        marked = [DYNAMIC if isinstance(extent, Formula) else extent for extent in shape]
        return fields | {"shape": marked, "formulas": list(map(str, shape))}

    def shape_at(self, m: int) -> tuple[int, ...]:
        if self.formulas:
            raise TypeError(f"{self.name} has the shape {self.shape_text()}, which one size does not give")
        return tuple(extent * DYNAMIC * m if extent < 0 else extent for extent in self.shape)

    def shape_text(self, size: str = "m") -> str:
        """With a name for the dynamic size."""
        names = self.formulas or (
            str(extent) if extent >= 0 else f"{-extent} * {size}".removeprefix("1 * ")
            for extent in self.shape
        )
        return f"[{', '.join(names)}]"

    def bytes_at(self, m: int) -> int:
        return math.prod(self.shape_at(m)) * BITS[self.dtype] // 8


def size_places(arguments: Sequence[Argument], names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The first argument and axis whose formula is each of these sizes. A call gives the size there."""
    places: dict[str, tuple[int, int]] = {}
    for at, argument in enumerate(arguments):
        for axis, formula in enumerate(argument.formulas):
            places.setdefault(formula, (at, axis))
    return {name: places[name] for name in names}
