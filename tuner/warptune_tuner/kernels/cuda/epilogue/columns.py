"""The moments of groups of columns: each warp's in the epilogue, and then each image's in a small launch.

Every sum is about a nearby value, so nothing cancels when the mean is large, and has a fixed order.
"""

from collections.abc import Callable, Sequence
from itertools import product

from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.epilogue.axes import TileAxes
from warptune_tuner.kernels.cuda.epilogue.rows import ACROSS_QUADS, QUAD, lane_sum
from warptune_tuner.kernels.cuda.epilogue.stores import Chunk, WarpTile
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch
from warptune_tuner.kernels.cuda.scheduler.phases import PhaseTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.steps import Moments
from warptune_tuner.kernels.views import Image, ceil_div, round_up

_MOST_THREADS = 512
_LOADS_IN_FLIGHT = 8


def _has_whole_runs(tiling: Tiling) -> bool:
    """Whether every row exists in a run whose first row does."""
    image, partials = tiling.problem.a, tiling.problem.column_partials
    assert partials
    if tiling.patch_width and isinstance(image, Image):
        return tiling.max_rows == tiling.problem.max_m
    return tiling.problem.max_m % partials.run_rows == 0


class ColumnSums:
    """One tile's sums, which grow as its chunks are finished. The output's columns lie along M."""

    def __init__(self, kernel: Kernel, tiling: Tiling, span: WarpTile, axes: TileAxes) -> None:
        self._kernel, self._tiling, self._span, self._axes = kernel, tiling, span, axes
        self._quad, self._group = ir.digits(kernel.lane, 4)
        self._rows = None if _has_whole_runs(tiling) else axes.n(span.n + 2 * self._quad)
        self._count: Expr = T.float32(0 if self._rows else 2 * span.fragments)
        self._exists: dict[int, Expr] = {}
        self._sums: dict[tuple[int, int], tuple[Expr, Expr, Expr]] = {}
        """By block and half: the run's first value, the sum of distances from it, and of their squares."""

    def _has_row(self, row: int) -> Expr:
        if self._rows and row not in self._exists:
            self._exists[row] = exists = ir.let(self._rows(row).valid)
            self._count = ir.let(self._count + ir.select(exists, T.float32(1), T.float32(0)))
        return self._exists.get(row, True)

    def add(self, chunk: Chunk) -> None:
        dtype, zero = self._tiling.problem.output.dtype, T.float32(0)
        for half in (0, 1):
            words = [pair[half][0] for pair in chunk.pairs]
            if not chunk.first:
                first = isa.shuffle(words[0], 4 * self._group)
                self._sums[chunk.block, half] = ir.let(convert.to_float(first, dtype)), zero, zero
            pivot, total, squares = self._sums[chunk.block, half]
            for (fragment, word), e in product(enumerate(words, chunk.first), (0, 1)):
                exists = self._has_row(8 * fragment + e)
                distance = ir.let(ir.select(exists, convert.to_float(word, dtype, e) - pivot, zero))
                total, squares = ir.let(total + distance), ir.let(distance * distance + squares)
            self._sums[chunk.block, half] = pivot, total, squares

    def write(self) -> None:
        """For each column: its mean, the sum of its squared distances from that, and its count of rows."""
        span, problem = self._span, self._tiling.problem
        partials, groups = problem.column_partials, problem.column_groups
        assert partials and groups
        run, image = ir.digits(
            self._axes.tile.n * (self._tiling.tile_n // partials.run_rows)
            + ir.div(span.n, partials.run_rows),
            partials.runs // problem.phase_count,
        )
        if isinstance(tile := self._axes.tile, PhaseTile):
            run = run * problem.phase_count + tile.phase.number
        count = lane_sum([self._count], QUAD) if self._rows else self._count * 4.0
        share, columns = ir.let(1.0 / count), self._axes.m(span.m + self._group)
        for (block, half), (pivot, *sums) in self._sums.items():
            total, squares = (lane_sum([each], QUAD) for each in sums)
            offset, column = ir.let(total * share), columns(span.block_stride * block + 8 * half)
            record = pivot + offset, T.max(squares - total * offset, T.float32(0)), count, T.float32(0)
            at = (wide(image) * problem.n + wide(column.index)) * partials.runs + wide(run)
            writes = ir.all_of(ir.equal(self._quad, 0), column.valid, image < groups.images)
            address = self._kernel.pointer(partials.address) + at * 16
            isa.store_global(address, [isa.as_word(each) for each in record], 16, writes)


def _block_sum(kernel: Kernel, value: Expr, slots: Expr) -> Expr:
    every_lane, warps = (*QUAD, *ACROSS_QUADS), kernel.geometry.threads // 32
    value = lane_sum([value], every_lane)
    with ir.when(ir.equal(kernel.lane, 0)):
        isa.store_shared(slots + 4 * kernel.warp, [isa.as_word(value)], 4)
    isa.sync_block()
    (word,) = isa.load_shared(slots + 4 * ir.minimum(kernel.lane, warps - 1), 4)
    return lane_sum([ir.select(kernel.lane < warps, isa.as_float(word), T.float32(0))], every_lane)


def _join_groups(kernel: Kernel, problem: Problem) -> None:
    """A block takes one group of one image, whose records lie together."""
    partials, groups, threads = problem.column_partials, problem.column_groups, kernel.geometry.threads
    assert partials and groups
    width = problem.n // groups.count
    records, share = width * partials.runs, groups.images / (width * problem.max_m * problem.phase_count)
    loads = min(_LOADS_IN_FLIGHT, ceil_div(records, threads))
    start = ir.let(kernel.pointer(partials.address) + wide(kernel.block) * (16 * records))

    def averaged(term: Callable[..., Expr], slots: Expr) -> Expr:
        total = ir.variable(T.float32(0), "float32")
        with ir.loop(0, records, loads * threads) as first:
            places = [first + kernel.thread + load * threads for load in range(loads)]
            # A record past the end is zeros, so it counts no rows.
            found = [isa.load_global(start + wide(at) * 16, 16, at < records) for at in places]
            ir.assign(total, total + lane_sum([term(*map(isa.as_float, each[:3])) for each in found], ()))
        return ir.let(_block_sum(kernel, total, slots) * share)

    kernel.launch_next()
    kernel.wait_for_previous()
    operands = [isa.as_float(isa.load_global(kernel.pointer(each.address), 4)[0]) for each in groups.operands]
    mean = averaged(lambda own, _, count: own * count, kernel.shared)
    variance = averaged(
        lambda own, squares, count: squares + count * (own - mean) * (own - mean), kernel.shared + 128
    )
    values: Sequence[Expr] = groups.step.apply(convert.GpuFunctions(), Moments(mean, variance), *operands)
    group, image = ir.digits(kernel.block, groups.count)
    with ir.loop(kernel.thread, width, threads) as column:
        for line, value in enumerate(values):
            at = (wide(image) * len(values) + line) * problem.n + wide(group * width + column)
            isa.store_global(kernel.pointer(groups.target) + at * 4, [isa.as_word(value)], 4)


def group_launches(problem: Problem, device: Device) -> tuple[Launch, ...]:
    """The launch that follows the product, if its last step reduces along columns."""
    if not (partials := problem.column_partials) or not (groups := problem.column_groups):
        return ()
    threads = min(_MOST_THREADS, round_up(problem.n // groups.count * partials.runs, 32))
    geometry = Geometry(Grid(groups.images * groups.count), threads, 256)
    return (define("join", geometry, device.capability, lambda kernel: _join_groups(kernel, problem)),)
