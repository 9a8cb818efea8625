"""The scheduler for a product in phases, whose tiles differ in the length of k."""

import itertools
import math
from dataclasses import dataclass

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T
from warptune_tuner.kernels.cuda.scheduler.dense import TileScheduler, WorkTile
from warptune_tuner.kernels.phases import Phase


@dataclass(frozen=True, kw_only=True)
class PhaseTile(WorkTile):
    phase: Phase
    index: Expr


def _divide(value: Expr, by: Expr) -> tuple[Expr, Expr]:
    remainder, quotient = ir.digits(value, by)
    return quotient, remainder


class PhaseScheduler(TileScheduler):
    """A tile's phases are neighbours, so they share its pixels of `dy` in L2."""

    def _phase(self, index: Expr) -> tuple[Phase, Expr]:
        """With its steps. A phase with no taps takes one step of zeros."""
        phases = self.tiling.problem.phases
        assert phases
        number = ir.mod(index, phases.count)
        # A block must meet every phase in turn, or some blocks would get all the long ones.
        shift = next(each for each in itertools.count() if math.gcd(self._stride + each, phases.count) == 1)
        if shift and self.persistent:
            number = ir.mod(
                number + ir.div(ir.div(index, phases.count) * phases.count, self._stride) * shift,
                phases.count,
            )
        phase = Phase(phases, ir.let(number), _divide)
        steps = ir.div(phase.taps * self.tiling.steps + (phases.most_taps - 1), phases.most_taps)
        return phase, ir.let(T.max(steps, 1))

    def tile(self, index: Expr) -> WorkTile:
        (phase, steps), splits = self._phase(index), self.tiling.split_k
        own = super().tile(ir.let(ir.div(index, phase.phases.count)))
        first, end = (ir.let(ir.div((self.rank_k + more) * steps, splits)) for more in (0, 1))
        return PhaseTile(own.batch, own.m, own.n, first if splits > 1 else 0, end, phase=phase, index=index)

    def steps_before(self, turn: Expr, turns: int) -> Expr:
        steps = (self._phase(self.first_index + other * self._stride)[1] for other in range(turns - 1))
        return sum(ir.select(turn > other, each, 0) for other, each in enumerate(steps))

    def steps_after(self, tile: WorkTile, turns: int) -> Expr:
        assert isinstance(tile, PhaseTile)
        return sum(self._phase(tile.index + other * self._stride)[1] for other in range(1, turns))
