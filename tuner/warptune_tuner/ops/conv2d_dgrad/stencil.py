"""The stencil template for a `conv2d_dgrad` with narrow groups, as of a depthwise convolution."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar

from warptune_schemas.conv2d import Conv2d
from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_schemas.device import Device
from warptune_schemas.formula import Length, divisor
from warptune_schemas.operation import Range
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.ops.conv2d.stencil import StencilPlan, StencilTemplate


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
        return _transposed(self.gradient.with_sizes(sizes))


@lru_cache(maxsize=256)
def _transposed(conv: Conv2dDgrad) -> Transposed:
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


class DgradStencilPlan(StencilPlan):
    def program(self) -> Program:
        from warptune_tuner.ops.conv2d_dgrad.stencil_kernel import dgrad_stencil_program

        return dgrad_stencil_program(self)


class DgradStencilTemplate(StencilTemplate):
    name = "stencil_dgrad"
    version = 1
    tiling_type, plan_type = DgradTiling, DgradStencilPlan

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        conv = _transposed(workload) if isinstance(workload, Conv2dDgrad) else workload
        if not isinstance(conv, Transposed):
            return Rejected("not the gradient of a convolution's input")
        if isinstance(knobs := super().knobs(conv, device), Rejected):
            return knobs
        sides = {
            name: [size for size in knobs[name] if int(size) % stride == 0]
            for name, stride in zip(("thread_height", "thread_width"), conv.gradient.stride, strict=True)
        }
        return {**knobs, **sides} if all(sides.values()) else Rejected("no patch holds whole strides")

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        return super().seeds(_transposed(workload), device) if isinstance(workload, Conv2dDgrad) else iter(())

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> StencilPlan | Rejected:
        assert isinstance(workload, Conv2dDgrad)
        return super().plan(_transposed(workload), schedule, device)
