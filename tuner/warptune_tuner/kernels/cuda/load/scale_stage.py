"""How a tile's block scales lie in a stage."""

import math
from dataclasses import dataclass

from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import GATE_RUN, Matrix, round_up

WIDE_BLOCKS = 4
"""The k blocks whose scales one 16-byte load brings."""


@dataclass(frozen=True)
class ScaleSide:
    """The scales along M or N, one slot for each `run` of a tile's positions that always share one."""

    scales: Matrix
    length: int
    run: int = 1
    parts: int = 1
    """2 where a gate's halves alternate, each with slots of its own."""

    @property
    def slots(self) -> int:
        return self.length // self.run


@dataclass(frozen=True)
class ScaleStage:
    """[k block][M's slots, then N's], in float32."""

    sides: tuple[ScaleSide, ScaleSide]
    k_blocks: int
    is_wide: bool = False
    """Whether they pass through the producer's registers, several k blocks at a time."""

    def at(self, k_block: int, side: int) -> int:
        of_m, of_n = (round_up(4 * each.slots, 8) for each in self.sides)
        return k_block * (of_m + of_n) + side * of_m

    @property
    def size(self) -> int:
        return self.at(self.k_blocks, 0)

    def registers(self, blocks: int, fragments: int) -> int:
        """That a lane holds for one k block."""
        along_n = self.sides[1]
        return 2 * blocks + (2 * fragments if along_n.run == 1 else min(fragments, along_n.slots))


def has_wide_scales(problem: Problem) -> bool:
    sides = (problem.scales.a, problem.scales.b) if problem.scales else (None,)
    return all(each and each.vector_bytes == 4 * WIDE_BLOCKS for each in sides)


def scale_stage(tiling: Tiling, k_blocks: int, is_wide: bool = False) -> ScaleStage | None:
    if not (scales := tiling.problem.scales):
        return None
    assert scales.a
    parts, length = tiling.problem.sums_per_output, tiling.tile_columns
    run = math.gcd(SCALE_BLOCK, length // parts, scales.b.gate_rows)
    rows = ScaleSide(scales.a, tiling.tile_rows)
    columns = ScaleSide(scales.b, length, run, parts) if run >= GATE_RUN else ScaleSide(scales.b, length)
    return ScaleStage((columns, rows) if tiling.swap else (rows, columns), k_blocks, is_wide)
