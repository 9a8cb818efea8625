"""What a block holds of a strip, when it sums a depthwise filter's gradient."""

from functools import cached_property

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.kernels.cuda.program import Grid
from warptune_tuner.ops.conv2d.strip_layout import COLUMNS, PASS_COLUMNS, StripLayout
from warptune_tuner.ops.conv2d_wgrad.slices import Slices, in_place


class WgradStripLayout(StripLayout):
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
