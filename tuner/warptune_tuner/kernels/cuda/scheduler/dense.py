"""The scheduler for products that all have one shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling


@dataclass(frozen=True)
class WorkTile:
    """`m` and `n` count tiles. A cluster's last tiles may lie wholly outside the output."""

    batch: Expr
    m: Expr
    n: Expr
    first_step: Expr
    end_step: Expr
    """The part of k that this block multiplies."""
    first_row: Expr = 0
    end_row: Expr = None
    """In a group, the row from which tiles count, and the group's end."""


class TileScheduler:
    """Blocks of one cluster are consecutive: along M first, then along N, then along k."""

    def __init__(self, tiling: Tiling, blocks: int, block: Expr, row_count: Expr) -> None:
        self.tiling = tiling
        self._stride = blocks // tiling.cluster_size
        self.persistent = self._stride < tiling.most_cluster_tiles
        self.rank_m, self.rank_n, self.rank_k, self.first_index = ir.digits(
            block, tiling.cluster_m, tiling.cluster_n, tiling.split_k
        )
        self.first_step = ir.let(ir.div(self.rank_k * tiling.steps, tiling.split_k))
        self.end_step = ir.let(ir.div((self.rank_k + 1) * tiling.steps, tiling.split_k))
        rows = tiling.row_clusters
        if tiling.problem.dynamic:
            rows = ir.let(ir.div(row_count + (tiling.cluster_rows - 1), tiling.cluster_rows))
        self.row_clusters = rows
        self._clusters_m, self._clusters_n = (
            (tiling.column_clusters, rows) if tiling.swap else (rows, tiling.column_clusters)
        )

    def prepare(self) -> None:
        """The whole block calls this, before it asks for a tile."""

    def _banded(self, index: Expr, tall: Expr, wide: Expr) -> tuple[Expr, Expr]:
        """A place in a grid that is walked down each band of `group` lines before it is walked across."""
        group = self.tiling.group
        inside, band = ir.digits(index, wide * group)
        whole_bands = group == 1 or (ir.is_known(tall) and tall % group == 0)
        height = group if whole_bands else ir.let(ir.minimum(group, tall - band * group))
        down, across = ir.digits(inside, height)
        if group > 1:
            # Turning back at the end of a band reuses what L2 has just seen.
            across = ir.select(ir.equal(ir.mod(band, 2), 0), across, wide - 1 - across)
        return band * group + down, across

    def steps_before(self, turn: Expr, turns: int) -> Expr:
        """Of the block's tiles before its `turn`th, where consumers take them in `turns`."""
        return turn * self.tiling.steps

    def steps_after(self, tile: WorkTile, turns: int) -> Expr:
        """Of the block's tiles between this one and the same consumer's next."""
        return (turns - 1) * self.tiling.steps

    @contextmanager
    def own_tile(self) -> Iterator[WorkTile]:
        """For a block that does not persist."""
        yield self.tile(self.first_index)

    def tile(self, index: Expr) -> WorkTile:
        tiling = self.tiling
        batch = 0
        if tiling.problem.batch > 1:
            index, batch = ir.digits(index, self._clusters_m * self._clusters_n)
        m, n = self._banded(index, self._clusters_m, self._clusters_n)
        m, n = ir.let(m * tiling.cluster_m + self.rank_m), ir.let(n * tiling.cluster_n + self.rank_n)
        return WorkTile(batch, m, n, self.first_step, self.end_step)

    @contextmanager
    def tiles(self, turn: Expr = 0, turns: int = 1) -> Iterator[WorkTile]:
        """Loop over this block's tiles, or over every `turns`th of them starting at `turn`."""
        if not self.persistent and turns == 1:
            yield self.tile(self.first_index)
            return
        # The launcher shrinks the grid for a small m only when every cluster tile still gets its own blocks.
        cluster_tiles = self._clusters_m * self._clusters_n * self.tiling.problem.products
        with ir.loop(self.first_index + turn * self._stride, cluster_tiles, turns * self._stride) as index:
            yield self.tile(index)


def patch_origin(kernel: Kernel, tiling: Tiling, tile: Expr) -> tuple[Expr, Expr, Expr]:
    """The output's plane among those of all images, and the y and x, at which a patch starts."""
    down, across = map(kernel.length, tiling.patches)
    x, y, image = ir.digits(tile, across, down)
    return image, y * (tiling.tile_rows // tiling.patch_width), x * tiling.patch_width
