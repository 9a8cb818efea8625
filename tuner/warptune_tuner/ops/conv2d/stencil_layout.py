"""What a stencil's threads keep in registers and in shared memory."""

from dataclasses import dataclass
from functools import cached_property

from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.arch import resident_blocks
from warptune_tuner.kernels.cuda.program import Geometry
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling

_WORKING_REGISTERS = 28
_HELD_WEIGHTS = 36
_WORDS_IN_FLIGHT = 64


@dataclass(frozen=True)
class StencilLayout:
    tiling: StencilTiling
    device: Device
    trigger: str

    @property
    def holds_weights(self) -> bool:
        """Whether they stay in registers, instead of being read from shared memory for each output line."""
        return self.tiling.height > 1 and self.tiling.k * self.tiling.channels <= _HELD_WEIGHTS

    @property
    def lines_ahead(self) -> int:
        """Lines of the input whose loads are in flight together."""
        return max(1, min(len(self.tiling.reach(0)), _WORDS_IN_FLIGHT // self.tiling.line_words))

    @cached_property
    def registers(self) -> int:
        tiling = self.tiling
        values = len(tiling.reach(1)) * tiling.groups
        weights = tiling.channels * (tiling.k if self.holds_weights else 2)
        # The weights pass through registers before any sum begins.
        working = max(tiling.outputs + values + weights, tiling.staged)
        return self.lines_ahead * self.tiling.line_words + working + _WORKING_REGISTERS

    @cached_property
    def geometry(self) -> Geometry:
        tiling = self.tiling
        shared_bytes = 4 * tiling.k * tiling.weight_pitch
        fits = resident_blocks(self.device, tiling.threads, shared_bytes, self.registers)
        return Geometry(tiling.grid, tiling.threads, shared_bytes, 1, fits)
