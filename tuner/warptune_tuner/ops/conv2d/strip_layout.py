"""How a depthwise convolution is cut into strips, and what a block holds of one."""

from dataclasses import dataclass
from functools import cached_property

from warptune_schemas.conv2d import Conv2d
from warptune_schemas.conv2d_gradients import Conv2dDgrad, Conv2dWgrad
from warptune_schemas.device import Device
from warptune_schemas.formula import Length
from warptune_tuner.kernels.call_sizes import call_sizes
from warptune_tuner.kernels.cuda.arch import resident_blocks
from warptune_tuner.kernels.cuda.program import Geometry, Grid
from warptune_tuner.kernels.views import ceil_div

IMAGES, COLUMNS, WARP_CHANNELS = 16, 8, 4
PASS_COLUMNS = 4
"""Of every image, that the block's threads copy at once."""

_WORKING_REGISTERS = 60

Depthwise = Conv2d | Conv2dDgrad | Conv2dWgrad


@dataclass(frozen=True)
class StripLayout:
    conv: Depthwise
    device: Device
    warps: int
    bands: int
    """Blocks that share the lines of a strip."""
    stages: int
    trigger: str

    @property
    def is_mirrored(self) -> bool:
        return isinstance(self.conv, Conv2dDgrad)

    @property
    def sizes(self) -> tuple[tuple[Length, ...], tuple[Length, ...]]:
        """Of the images under the windows, and of those that have a pixel for each window."""
        conv = self.conv
        return (conv.out_size, conv.in_size) if self.is_mirrored else (conv.in_size, conv.out_size)

    @property
    def padding(self) -> tuple[int, ...]:
        margins = zip(self.conv.kernel, self.conv.padding, strict=True)
        return tuple(taps - 1 - margin if self.is_mirrored else margin for taps, margin in margins)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def channels(self) -> int:
        return WARP_CHANNELS * self.warps

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.conv.groups, self.channels)

    @cached_property
    def strips(self) -> Length:
        return ceil_div(self.sizes[1][1], COLUMNS)

    @cached_property
    def band_lines(self) -> Length:
        return ceil_div(self.sizes[1][0], self.bands)

    @cached_property
    def blocks(self) -> Length:
        return ceil_div(self.conv.images, IMAGES) * self.strips * (self.bands * self.channel_blocks)

    @property
    def passes(self) -> int:
        """That copy a line under the windows."""
        return ceil_div(COLUMNS + self.conv.kernel[1] - 1, PASS_COLUMNS)

    @property
    def pass_bytes(self) -> int:
        return 16 * self.threads

    @property
    def stage_bytes(self) -> int:
        return self.passes * self.pass_bytes

    @property
    def sums_pitch(self) -> int:
        """Of one warp's line of float32 sums. The spare bytes spread the readers over the banks."""
        return 4 * IMAGES * COLUMNS * WARP_CHANNELS + 128 // self.warps

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + 2 * self.warps * self.sums_pitch

    @property
    def registers(self) -> int:
        """For each channel and filter row, four sums and the two words that they are multiplied by."""
        return 6 * WARP_CHANNELS * self.conv.kernel[0] + _WORKING_REGISTERS

    @property
    def grid(self) -> Grid:
        conv, most = self.conv, call_sizes(self.conv).most(self.blocks)
        if conv.has_formulas:
            return Grid(most, needed=self.blocks)
        return Grid(most, IMAGES, self.strips * self.bands * self.channel_blocks) if conv.span else Grid(most)

    @cached_property
    def geometry(self) -> Geometry:
        fits = resident_blocks(self.device, self.threads, self.shared_bytes, self.registers)
        return Geometry(self.grid, self.threads, self.shared_bytes, 1, fits)
