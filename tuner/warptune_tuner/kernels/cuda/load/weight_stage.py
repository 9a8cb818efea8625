"""How a tile of prepared weights lies in a stage, and what dequantising it costs."""

from dataclasses import dataclass

from warptune_schemas.weights import BLOCK_K, UNIT_ROWS, WeightLayout
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import Quantised, round_up

BLOCK_BYTES = 2 * BLOCK_K
"""Of k in a 16-bit row, for each k block of the weights."""


@dataclass(frozen=True)
class WeightStage:
    """[k block][half][unit], copied as it lies. Only a gate has a second half."""

    weights: Quantised
    rows: int
    k_blocks: int

    @property
    def halves(self) -> range:
        return range(2 if self.weights.gate_rows else 1)

    @property
    def tile_units(self) -> int:
        """From one tile to the next."""
        return self.rows // UNIT_ROWS // len(self.halves)

    def first_unit(self, half: int) -> int:
        return half * self.weights.gate_rows // UNIT_ROWS

    def skew(self, half: int) -> int:
        """The row within its unit at which a half starts."""
        return half * self.weights.gate_rows % UNIT_ROWS

    def half_bytes(self, half: int) -> int:
        return (self.tile_units + (self.skew(half) > 0)) * self.weights.layout.unit_bytes

    @property
    def k_block_bytes(self) -> int:
        return sum(map(self.half_bytes, self.halves))

    def at(self, k_block: int, half: int) -> int:
        return k_block * self.k_block_bytes + half * self.half_bytes(0)

    @property
    def size(self) -> int:
        return self.k_blocks * self.k_block_bytes


def looks_ahead(tiling: Tiling) -> bool:
    """Whether codes are read a turn early, as multiplies are too short to hide the wait for them."""
    return tiling.tile_n <= 64


def held_registers(layout: WeightLayout) -> int:
    """For a lane's share of 16 rows and one k block, while still packed."""
    scales = -(-layout.slots * layout.scale_bytes // 4)
    return 2 * (4 * layout.pieces + scales + layout.format.has_zeros * -(-layout.slots // 4))


def dequantising_cycles(layout: WeightLayout) -> float:
    """A warp's instructions for one 16 by 16 fragment."""
    codes = 19 if layout.format.exponent_bias or layout.format.bits == 8 else 15
    return 2 + codes + layout.slots * (0.75 if layout.format.has_zeros or layout.scale_bytes == 1 else 0.25)


def weight_objection(tiling: Tiling, prefetch: int) -> str | None:
    """Why a schedule does just what a simpler one does."""
    if tiling.tile_n > round_up(tiling.problem.max_m, 8 * tiling.cluster_m):
        return "a narrower tile holds all the rows"
    if prefetch >= 2 * max(4, tiling.problem.k_bytes / BLOCK_BYTES / tiling.split_k):
        return "a shorter prefetch covers all of k"
    return None
