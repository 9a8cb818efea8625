"""The `strips_wgrad` template: the gradient of a depthwise filter on the tensor cores.

Each strip is a slice. It multiplies every column of `x` by every column of `dy`, and keeps the diagonals.
"""

from collections.abc import Mapping
from functools import cached_property

from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.ops.conv2d.strips import StripPlan, StripTemplate
from warptune_tuner.ops.conv2d_wgrad.strip_layout import WgradStripLayout


class WgradStripPlan(WgradStripLayout, StripPlan):
    @cached_property
    def estimate_us(self) -> float:
        return super().estimate_us + self.slices.sum_us(self.device)

    def features(self) -> Mapping[str, float]:
        return {**super().features(), "slices": self.slices.count}

    def program(self) -> Program:
        from warptune_tuner.ops.conv2d_wgrad.strip_kernel import wgrad_strip_program

        return wgrad_strip_program(self)


class WgradStripTemplate(StripTemplate):
    name = "strips_wgrad"
    version = 1
    ops = ("conv2d_wgrad",)
    plan_type = WgradStripPlan
