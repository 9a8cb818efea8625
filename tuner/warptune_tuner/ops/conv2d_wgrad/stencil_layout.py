"""How the stencil of a filter's gradient shares out patches and filter rows, and what a thread holds."""

import math
from dataclasses import dataclass
from functools import cached_property

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.arch import resident_blocks
from warptune_tuner.kernels.cuda.program import Geometry, Grid
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.conv2d_wgrad.slices import Slices, in_place

SUMS_AT_ONCE = 32
"""Of each thread, that a block adds up through shared memory in one round."""
_WORKING_REGISTERS = 26
_WORDS_IN_FLIGHT = 48


@dataclass(frozen=True)
class WgradStencilLayout:
    conv: Conv2dWgrad
    tiling: StencilTiling
    """Of the forward pass, with only the filter rows that one block sums."""
    device: Device
    trigger: str

    @property
    def bands(self) -> int:
        """Of filter rows. A large filter's sums do not fit one thread."""
        return self.conv.kernel[0] // self.tiling.conv.kernel[0]

    @property
    def sums(self) -> int:
        return self.tiling.channels * self.tiling.k

    @property
    def dy_bytes(self) -> int:
        """The widest load."""
        tiling = self.tiling
        items = math.gcd(tiling.conv.out_size[1], tiling.width) if tiling.planar else tiling.channels
        return math.gcd(16, items * tiling.item_bytes)

    @cached_property
    def _line_words(self) -> int:
        tiling = self.tiling
        of_dy = tiling.width * tiling.channels * tiling.item_bytes // min(4, self.dy_bytes)
        return tiling.line_words + of_dy

    @property
    def lines_ahead(self) -> int:
        return max(1, min(len(self.tiling.reach(0)), _WORDS_IN_FLIGHT // self._line_words))

    @cached_property
    def registers(self) -> int:
        tiling = self.tiling
        held = min(
            tiling.height, ceil_div(tiling.conv.kernel[0] * tiling.conv.dilation[0], tiling.conv.stride[0])
        )
        values = held * tiling.width * tiling.channels + len(tiling.reach(1)) * tiling.groups
        values += tiling.channels * len(self.conv.further_outputs)
        return self.sums + values + self.lines_ahead * self._line_words + _WORKING_REGISTERS

    @cached_property
    def _residence(self) -> tuple[int, int]:
        """Shared bytes, and blocks on each SM."""
        threads = self.tiling.threads
        shared_bytes = 4 * min(self.sums, SUMS_AT_ONCE) * (threads + 1)
        fits = resident_blocks(self.device, threads, shared_bytes, self.registers)
        return shared_bytes, fits

    @cached_property
    def turns(self) -> int:
        """The patches of each thread, in one wave of blocks."""
        tiling = self.tiling
        room = max(1, self.device.cores * self._residence[1] // (tiling.channel_blocks * self.bands))
        return ceil_div(tiling.patches, room * tiling.block_patches)

    @cached_property
    def slices(self) -> Slices:
        count = ceil_div(self.tiling.patches, self.turns * self.tiling.block_patches)
        return Slices(self.conv, in_place(self.conv), count)

    @cached_property
    def geometry(self) -> Geometry:
        tiling, (shared_bytes, fits) = self.tiling, self._residence
        blocks = tiling.channel_blocks * self.bands * self.slices.count
        return Geometry(Grid(blocks), tiling.threads, shared_bytes, 1, fits)
