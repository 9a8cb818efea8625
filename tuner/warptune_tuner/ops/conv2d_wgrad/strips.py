"""The `strips_wgrad` template: the gradient of a depthwise filter on the tensor cores.

Each strip is a slice. It multiplies every column of `x` by every column of `dy`, and keeps the diagonals.
"""

from collections.abc import Mapping
from functools import cached_property

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.kernels.cuda.program import Grid, Program
from warptune_tuner.ops.conv2d.strips import COLUMNS, PASS_COLUMNS, StripPlan, StripTemplate
from warptune_tuner.ops.conv2d_wgrad.slices import Slices, in_place


class WgradStripPlan(StripPlan):
    @property
    def stage_bytes(self) -> int:
        return (self.passes + COLUMNS // PASS_COLUMNS) * self.pass_bytes

    @property
    def shared_bytes(self) -> int:
        """At the end, the diagonals take the place of the stages."""
        return max(self.stages * self.stage_bytes, 4 * COLUMNS * self.channels * self.slices.rows)

    @property
    def grid(self) -> Grid:
        """Every slice is added, so those that a smaller call does not need must write zeros."""
        return Grid(super().grid.blocks)

    @cached_property
    def slices(self) -> Slices:
        assert isinstance(self.conv, Conv2dWgrad)
        return Slices(self.conv, in_place(self.conv), self.grid.blocks // self.channel_blocks)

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
