"""Block scales: to a stage by threads, as TMA cannot take four bytes of each row, and on to registers."""

from collections.abc import Callable
from functools import cache

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.load.reader import Reader
from warptune_tuner.kernels.cuda.load.scale_stage import WIDE_BLOCKS, ScaleSide, ScaleStage
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.views import GATE_RUN, round_up

Factors = Callable[[int, int], Expr]
"""For a warp's block, and a register of its sums: the product of both scales."""


class ScaleLoader:
    """For one tile, run by `threads` threads. `origins` are its first positions along M and N."""

    def __init__(
        self, kernel: Kernel, stage: ScaleStage, work: WorkTile, origins: list[Expr], threads: int
    ) -> None:
        self._stage, self._thread = stage, ir.let(ir.mod(kernel.thread, threads))
        self._shares = []
        for number, (side, origin) in enumerate(zip(stage.sides, origins, strict=True)):
            blocks = side.scales.depth
            reader = Reader(kernel, side.scales, work.batch, blocks, round_up(blocks, stage.k_blocks))
            for first in range(0, side.slots, threads):
                part, run = ir.digits(self._thread + first, side.parts)
                row = reader.row(origin + run * (side.run * side.parts) + part * GATE_RUN)
                mine = first + threads <= side.slots or self._thread < side.slots - first
                self._shares.append((number, first, reader, row, mine))

    def look_ahead(self, step: Expr) -> None:
        """Called before the step's stage is free."""

    def load(self, target: Expr, first_block: Expr) -> None:
        for side, first, reader, row, mine in self._shares:
            with ir.when(mine):
                for k_block in range(self._stage.k_blocks):
                    source, valid = reader.locate(row, reader.column(first_block, k_block))
                    place = target + 4 * self._thread + (self._stage.at(k_block, side) + 4 * first)
                    isa.copy_async(place, source, 4, valid)


class WideScaleLoader(ScaleLoader):
    """Every row's load is a request of its own, and those slow the multiply. This makes a quarter as many."""

    def __init__(
        self, kernel: Kernel, stage: ScaleStage, work: WorkTile, origins: list[Expr], threads: int
    ) -> None:
        super().__init__(kernel, stage, work, origins, threads)
        self._first_step = work.first_step
        self._held = [ir.zeros(WIDE_BLOCKS) for _ in self._shares]

    def look_ahead(self, step: Expr) -> None:
        within = ir.let(ir.mod(step, WIDE_BLOCKS))
        with ir.when(ir.equal(within * (step - self._first_step), 0)):
            for (_, _, reader, row, mine), held in zip(self._shares, self._held, strict=True):
                source, _ = reader.locate(row, reader.column(step - within))
                for word, loaded in zip(held, isa.load_global(source, 4 * WIDE_BLOCKS, mine), strict=True):
                    ir.assign(word, loaded)

    def load(self, target: Expr, first_block: Expr) -> None:
        within = ir.let(ir.mod(first_block, WIDE_BLOCKS))
        for (side, first, _, _, mine), (word, *later) in zip(self._shares, self._held, strict=True):
            for at, other in enumerate(later, 1):
                word = ir.select(ir.equal(within, at), other, word)
            with ir.when(mine):
                isa.store_shared(target + 4 * self._thread + (self._stage.at(0, side) + 4 * first), [word], 4)


def _slot(side: ScaleSide, position: Expr) -> Expr:
    run = ir.div(position, side.run * side.parts)
    return run * side.parts + ir.mod(ir.div(position, GATE_RUN), side.parts)


def read_factors(stage: ScaleStage, address: Expr, k_block: int, span: WarpTile, lane: Expr) -> Factors:
    """Starts the loads. Each product is worked out where it is first asked for."""
    (of_m, of_n), (quad, group) = stage.sides, ir.digits(lane, 4)
    values: list[Expr] = []
    known: dict[tuple[int, int], int] = {}

    def load(side: int, slot: Expr, count: int = 1) -> list[int]:
        """The numbers of the slots' values."""
        if ir.is_known(slot) and (side, slot) in known:
            return [known[side, slot]]
        words = isa.load_shared(address + stage.at(k_block, side) + 4 * slot, 4 * count)
        known.update({(side, slot): len(values)} if ir.is_known(slot) else {})
        values.extend(map(isa.as_float, words))
        return list(range(len(values) - count, len(values)))

    def halves(block: int) -> list[int]:
        first = span.m + span.block_stride * block + group
        upper = load(0, _slot(of_m, first))
        return upper + (upper if of_m.run >= 16 and of_m.parts == 1 else load(0, _slot(of_m, first + 8)))

    def pair(first: Expr) -> list[int]:
        return load(1, first + 2 * quad, 2) if of_n.run == 1 else 2 * load(1, _slot(of_n, first))

    along_m = [halves(block) for block in range(span.blocks)]
    along_n = [pair(span.n + 8 * fragment) for fragment in range(span.fragments)]
    product = cache(lambda first, second: ir.let(values[first] * values[second]))
    return lambda block, at: product(along_m[block][at // 2 % 2], along_n[at // 4][at % 2])
