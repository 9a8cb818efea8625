"""An input's gradient as a stencil over `dy`, and the taps that reach each of its pixels."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

from warptune_schemas.conv2d import Conv2d
from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_schemas.formula import Length, divisor
from warptune_schemas.operation import Range
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling


class Transposed(Conv2d):
    """A gradient as a stencil sees it: `dy` is the input, and the forward pass's input is the output."""

    gradient: Conv2dDgrad

    range_fields: ClassVar[tuple[str, ...]] = Conv2dDgrad.range_fields

    @property
    def dy_height(self) -> int | Range:
        return self.height

    @property
    def dy_width(self) -> int | Range:
        return self.width

    @property
    def in_size(self) -> tuple[Length, ...]:
        return self.gradient.out_size

    @property
    def out_size(self) -> tuple[Length, ...]:
        return self.gradient.in_size

    def with_sizes(self, sizes: Mapping[str, int]) -> "Transposed":
        return transposed(self.gradient.with_sizes(sizes))


@lru_cache(maxsize=256)
def transposed(conv: Conv2dDgrad) -> Transposed:
    sizes = {"height": conv.dy_height, "width": conv.dy_width, "stride": (1, 1)}
    channels = {"in_channels": conv.out_channels, "out_channels": conv.in_channels}
    fields: dict[str, Any] = dict(conv) | sizes | channels | {"op": "conv2d"}
    return Transposed.model_construct(**fields, gradient=conv)


class DgradTiling(StencilTiling):
    """A patch holds whole strides, so which taps reach each of its pixels is known in advance."""

    conv: Transposed

    @property
    def upsampling(self) -> tuple[int, int]:
        return self.conv.gradient.stride

    def source(self, axis: int, output: int, tap: int) -> int | None:
        conv = self.conv
        line, spare = divmod(output + conv.padding[axis] - tap * conv.dilation[axis], self.upsampling[axis])
        return None if spare else line

    @property
    def load_bytes(self) -> int:
        if not self.planar:
            return super().load_bytes
        return math.gcd(
            16, math.gcd(divisor(self.conv.in_size[1]), self.width // self.upsampling[1]) * self.item_bytes
        )
