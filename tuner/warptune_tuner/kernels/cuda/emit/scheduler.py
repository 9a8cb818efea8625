"""The tile scheduler: which output tile is next?"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warptune_tuner.kernels.cuda.emit import ir
from warptune_tuner.kernels.cuda.emit.ir import Expr
from warptune_tuner.kernels.cuda.plans.tiling import Tiling


@dataclass(frozen=True)
class Tile:
    """`p` and `q` count tiles. A cluster's last tiles may lie wholly outside the output."""

    batch: Expr
    p: Expr
    q: Expr


class Scheduler:
    """Blocks of one unit are consecutive: along p first, then along q, then along k."""

    def __init__(self, tiling: Tiling, blocks: int, block: Expr, m: Expr) -> None:
        self.tiling = tiling
        self._stride = blocks // tiling.unit_blocks
        self.persistent = self._stride < tiling.units
        self.rank_p, self.rank_q, self.rank_k, self.first_unit = ir.digits(
            block, tiling.cluster_p, tiling.cluster_q, tiling.split_k
        )
        self.first_step = ir.let(ir.div(self.rank_k * tiling.steps, tiling.split_k))
        self.end_step = ir.let(ir.div((self.rank_k + 1) * tiling.steps, tiling.split_k))
        rows = tiling.row_units
        if tiling.problem.dynamic:
            rows = ir.let(ir.div(m + (tiling.unit_rows - 1), tiling.unit_rows))
        self._p_units, self._q_units = (
            (tiling.column_units, rows) if tiling.swap else (rows, tiling.column_units)
        )

    def tile(self, unit: Expr) -> Tile:
        tiling, group = self.tiling, self.tiling.group
        batch = 0
        if tiling.problem.batch > 1:
            unit, batch = ir.digits(unit, self._p_units * self._q_units)
        inside, band = ir.digits(unit, self._q_units * group)
        whole_bands = group == 1 or (ir.is_known(self._p_units) and self._p_units % group == 0)
        height = group if whole_bands else ir.let(ir.minimum(group, self._p_units - band * group))
        down, q = ir.digits(inside, height)
        p = band * group + down
        if group > 1:
            # Turning back at the end of a band reuses what L2 has just seen.
            q = ir.select(ir.equal(ir.mod(band, 2), 0), q, self._q_units - 1 - q)
        return Tile(
            batch, ir.let(p * tiling.cluster_p + self.rank_p), ir.let(q * tiling.cluster_q + self.rank_q)
        )

    @contextmanager
    def tiles(self, turn: Expr = 0, turns: int = 1) -> Iterator[Tile]:
        """Loop over this block's tiles, or over every `turns`th of them starting at `turn`."""
        if not self.persistent and turns == 1:
            yield self.tile(self.first_unit)
            return
        # The launcher shrinks the grid for a small m only when every unit still gets its own blocks.
        units = self._p_units * self._q_units * self.tiling.problem.batch
        with ir.loop(self.first_unit + turn * self._stride, units, turns * self._stride) as unit:
            yield self.tile(unit)
