"""The scheduler for groups of rows whose sizes only the device knows. An empty group has no tile."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.scheduler.dense import TileScheduler, WorkTile
from warptune_tuner.kernels.cuda.scheduler.phases import PhaseScheduler
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import ceil_div

_RADIX = 4
"""Of the search for a tile's group. Each round's loads do not wait for one another."""


def before_lane(value: Expr, lane: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """The lower lanes' values combined, or 0 in the first lane."""

    def below(word: Expr, apart: int) -> Expr:
        return ir.select(lane >= apart, ir.cast("int32", isa.shuffle(word, (lane - apart) & 31)), 0)

    for apart in (1, 2, 4, 8, 16):
        value = ir.let(combine(value, below(value, apart)))
    return ir.let(below(value, 1))


def _signed(words: list[Expr]) -> list[Expr]:
    return [ir.cast("int32", word) for word in words]


class GroupedScheduler(TileScheduler):
    """Numbers the tiles of all groups down the rows, and finds each one's group in a table."""

    def __init__(self, kernel: Kernel, tiling: Tiling, table: Expr) -> None:
        self._rows = kernel.extent(tiling.rows)
        super().__init__(tiling, kernel.geometry.grid.blocks, kernel.block, self._rows)
        assert tiling.problem.groups
        self._kernel, self._groups, self._table = kernel, tiling.problem.groups, table
        self._row_tiles = self._rows
        self.persistent = True

    def prepare(self) -> None:
        self._kernel.wait_for_previous()
        if not self._groups.by_row:
            with ir.when(ir.equal(self._kernel.warp, 0)):
                self._fill_table()
            isa.sync_block()
            self._row_tiles = self._tiles_before(self._groups.count)

    def _fill_table(self) -> None:
        """An offset that falls or passes m is clamped, so groups never overlap or leave the tensor."""
        lane, count, tile_rows = self._kernel.lane, self._groups.count, self.tiling.cluster_rows
        share, source = ceil_div(count, 32), self._kernel.pointer(self._groups.routing)
        own = [ir.let(lane * share + at) for at in range(share)]
        loaded = _signed([isa.load_global(source + wide(group) * 4, 4, group < count)[0] for group in own])
        ends: list[Expr] = [0]
        for offset in loaded:
            ends.append(ir.let(T.max(ends[-1], T.min(offset, self._rows))))
        start = before_lane(ends[-1], lane, T.max)
        ends, tiles = [ir.let(T.max(start, end)) for end in ends], list[Expr]([0])
        for first, end in pairwise(ends):
            tiles.append(ir.let(tiles[-1] + ir.div(end - first + (tile_rows - 1), tile_rows)))
        earlier = before_lane(tiles[-1], lane, operator.add)
        with ir.when(ir.equal(lane, 0)):
            isa.store_shared(self._table, [u32(0), u32(0)], 8)
        for group, total, end in zip(own, tiles[1:], ends[1:], strict=True):
            isa.store_shared(self._table + 8 * (group + 1), [u32(earlier + total), u32(end)], 8)

    def _tiles_before(self, group: Expr) -> Expr:
        return ir.cast("int32", isa.load_shared(self._table + 8 * group, 4)[0])

    def _find(self, row_tile: Expr) -> tuple[Expr, Expr, Expr]:
        """A tile's group, its first row and the group's end."""
        count = self._groups.count
        if self._groups.by_row:
            address = self._kernel.pointer(self._groups.routing) + wide(row_tile) * 4
            return ir.cast("int32", isa.load_global(address, 4)[0]), row_tile, row_tile + 1
        group: Expr = 0
        for step in reversed([_RADIX**power for power in range(count.bit_length()) if _RADIX**power < count]):
            probes = [ir.minimum(group + far, count) for far in range(step, min(count, _RADIX * step), step)]
            passed = [ir.select(self._tiles_before(probe) <= row_tile, step, 0) for probe in probes]
            group = ir.let(sum(passed, group))
        (tiles, first), (_, end) = (
            _signed(isa.load_shared(self._table + 8 * (group + at), 8)) for at in (0, 1)
        )
        return group, ir.let(first + (row_tile - tiles) * self.tiling.cluster_rows), end

    @contextmanager
    def _work(self, index: Expr) -> Iterator[WorkTile]:
        tiling = self.tiling
        row_tile, column_tile = self._banded(index, self._row_tiles, tiling.column_clusters)
        group, first_row, end_row = self._find(ir.let(row_tile))
        m, n = self.rank_m, self.rank_n
        if tiling.swap:
            m = ir.let(column_tile * tiling.cluster_m + m)
        else:
            n = ir.let(column_tile * tiling.cluster_n + n)
        with ir.when(not self._groups.by_row or ir.within(group, self._groups.count)):
            yield WorkTile(group, m, n, self.first_step, self.end_step, first_row, end_row)

    @contextmanager
    def own_tile(self) -> Iterator[WorkTile]:
        exists = self.first_index < self._row_tiles * self.tiling.column_clusters
        with ir.when(exists), self._work(self.first_index) as tile:
            yield tile

    @contextmanager
    def tiles(self, turn: Expr = 0, turns: int = 1) -> Iterator[WorkTile]:
        first, total = self.first_index + turn * self._stride, self._row_tiles * self.tiling.column_clusters
        with ir.loop(first, total, turns * self._stride) as index, self._work(index) as tile:
            yield tile


def scheduler_for(kernel: Kernel, tiling: Tiling, table_at: int) -> TileScheduler:
    if tiling.problem.groups:
        return GroupedScheduler(kernel, tiling, kernel.shared + table_at)
    scheduler = PhaseScheduler if tiling.problem.phases else TileScheduler
    return scheduler(tiling, kernel.geometry.grid.blocks, kernel.block, kernel.extent(tiling.rows))
