"""The tensors that a kernel takes."""

import math

from pydantic import BaseModel, ConfigDict

from warptune_schemas.dtypes import BITS

DYNAMIC = -1
"""Stands in a shape for an m that is known only at the call."""


class Argument(BaseModel):
    """A dense row-major tensor. `dtype` is the storage type: int32 for packed sub-byte values."""

    model_config = ConfigDict(frozen=True)

    name: str
    dtype: str
    shape: tuple[int, ...]

    def shape_at(self, m: int) -> tuple[int, ...]:
        return tuple(m if extent == DYNAMIC else extent for extent in self.shape)

    def bytes_at(self, m: int) -> int:
        return math.prod(self.shape_at(m)) * BITS[self.dtype] // 8
