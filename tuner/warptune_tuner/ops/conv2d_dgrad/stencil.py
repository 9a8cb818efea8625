"""The stencil template for a `conv2d_dgrad` with narrow groups, as of a depthwise convolution."""

from collections.abc import Iterator

from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.ops.conv2d.stencil import StencilPlan, StencilTemplate
from warptune_tuner.ops.conv2d_dgrad.stencil_layout import DgradTiling, Transposed, transposed


class DgradStencilPlan(StencilPlan):
    def program(self) -> Program:
        from warptune_tuner.ops.conv2d_dgrad.stencil_kernel import dgrad_stencil_program

        return dgrad_stencil_program(self)


class DgradStencilTemplate(StencilTemplate):
    name = "stencil_dgrad"
    version = 2
    tiling_type, plan_type = DgradTiling, DgradStencilPlan

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        conv = transposed(workload) if isinstance(workload, Conv2dDgrad) else workload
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
        return super().seeds(transposed(workload), device) if isinstance(workload, Conv2dDgrad) else iter(())

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> StencilPlan | Rejected:
        assert isinstance(workload, Conv2dDgrad)
        return super().plan(transposed(workload), schedule, device)
