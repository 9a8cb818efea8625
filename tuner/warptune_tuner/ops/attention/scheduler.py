"""Which rows and keys a block works on next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.views import Address, Stride
from warptune_tuner.ops.attention.layout import Tiling


def tiles_of(count: Expr, size: int) -> Expr:
    return ir.let(ir.div(count + (size - 1), size))


@dataclass(frozen=True)
class Row:
    query: Expr
    head: Expr
    exists: Expr


@dataclass(frozen=True)
class RowTile:
    batch: Expr
    head_tile: Expr
    query_tile: Expr
    first_head: Expr
    key_head: Expr
    first_query: Expr
    key_end: Expr
    """No row of the tile sees this key, or any after it."""


class Scheduler:
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self.kernel, self.tiling = kernel, tiling
        self.batch, self.queries, self.keys = (
            ir.let(kernel.length(each)) for each in tiling.workload.lengths
        )
        self.query_tiles = tiles_of(self.queries, tiling.tile_queries)
        self.row_tiles = ir.let(self.batch * self.query_tiles * tiling.head_tiles)
        self.splits = ir.let(kernel.length(tiling.call_splits))
        self.persistent = tiling.work > kernel.geometry.grid.blocks

    def row_tile(self, batch: Expr, head_tile: Expr, query_tile: Expr) -> RowTile:
        tiling, key_end = self.tiling, self.keys
        first_head, first_query = ir.let(head_tile * tiling.pack), ir.let(query_tile * tiling.tile_queries)
        if tiling.workload.causal:
            key_end = ir.let(
                ir.minimum(ir.minimum(self.keys, self.queries), first_query + tiling.tile_queries)
            )
        key_head = ir.let(ir.div(first_head, tiling.workload.group))
        return RowTile(batch, head_tile, query_tile, first_head, key_head, first_query, key_end)

    def numbered(self, number: Expr) -> RowTile:
        """The `number`th tile in the order of work."""
        if self.tiling.longest_first:
            head_tile, batch, query_tile = ir.digits(number, self.tiling.head_tiles, self.batch)
        else:
            query_tile, head_tile, batch = ir.digits(number, self.query_tiles, self.tiling.head_tiles)
        if self.tiling.workload.causal:
            query_tile = ir.let(self.query_tiles - 1 - query_tile)
        return self.row_tile(batch, head_tile, query_tile)

    @contextmanager
    def work(self) -> Iterator[tuple[Expr, Expr]]:
        """Loop over this block's work. Yields a row tile's number, and a split of its keys."""
        kernel, splits = self.kernel, self.splits
        blocks, count = kernel.geometry.grid.blocks, self.row_tiles * splits
        if not self.persistent:
            with ir.when(ir.is_known(count) or kernel.block < count):
                split, number = ir.digits(kernel.block, splits)
                yield number, split
            return
        # Causal tiles shorten as they go, so every other wave runs backwards, which evens the blocks out.
        snakes = self.tiling.workload.causal
        index, step = ir.variable(kernel.block), ir.variable(2 * (blocks - kernel.block) - 1)
        with ir.T.While(index < count):
            split, number = ir.digits(ir.let(index), splits)
            yield number, split
            ir.assign(index, index + (step if snakes else blocks))
            ir.assign(step, 2 * blocks - step)

    def row(self, tile: RowTile, row: Expr) -> Row:
        tiling = self.tiling
        head, query = ir.digits(row, tiling.pack)
        query = ir.let(tile.first_query + query)
        whole = ir.is_known(self.queries) and self.queries % tiling.tile_queries == 0
        exists = ir.all_of(tiling.rows == tiling.tile_m or row < tiling.rows, whole or query < self.queries)
        return Row(query, tile.first_head + head, exists)

    def address(self, tensor: int, *indices: Expr) -> Expr:
        """Of an element of one of the call's tensors, by its first three indices."""
        kernel = self.kernel
        offsets = (ir.wide(at) * kernel.stride(Stride(tensor, 3 - axis)) for axis, at in enumerate(indices))
        return ir.let(sum(offsets, kernel.pointer(Address(tensor))))
