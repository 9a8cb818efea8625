"""From a position in a tile to a place in the output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile, patch_origin
from warptune_tuner.kernels.cuda.scheduler.phases import PhaseTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.phases import Phase
from warptune_tuner.kernels.views import Image, Output


@dataclass(frozen=True)
class Place:
    """A row or column of the output. It lies `offset + extra_bytes` into the tensor."""

    index: Expr
    valid: Expr
    offset: Expr
    extra_bytes: Expr = 0


Cursor = Callable[[int], Place]
"""The places at known distances from one that depends on the thread."""
Axis = Callable[[Expr], Cursor]


def _run(origin: Expr, extent: Expr, always_valid: bool, stride: Expr) -> Axis:
    def cursor(position: Expr) -> Cursor:
        index = ir.let(origin + position)
        offset, left = ir.let(wide(index) * stride), ir.let(extent - index)
        return lambda step: Place(index + step, always_valid or left > step, offset, stride * wide(step))

    return cursor


def _patch(kernel: Kernel, tiling: Tiling, tile: Expr) -> Callable[[Expr], tuple[Expr, Expr]]:
    source = tiling.problem.a
    assert isinstance(source, Image)
    height, width = kernel.length(source.y.outputs), kernel.length(source.x.outputs)
    image, top, left = patch_origin(kernel, tiling, tile)

    def pixel(position: Expr) -> tuple[Expr, Expr]:
        y, x = top + ir.div(position, tiling.patch_width), left + ir.mod(position, tiling.patch_width)
        return (image * height + y) * width + x, ir.all_of(
            image < kernel.extent(source.planes), y < height, x < width
        )

    return pixel


def _in_phase(kernel: Kernel, phase: Phase, origin: Expr, rows: Expr, position: Expr) -> tuple[Expr, Expr]:
    pixel, inside = phase.pixel(origin + position, kernel.length)
    return pixel, ir.all_of(origin + position < rows, *inside)


def _rows(kernel: Kernel, tiling: Tiling, work: WorkTile, output: Output) -> Axis:
    problem, tile = tiling.problem, work.n if tiling.swap else work.m
    origin, m = tile * tiling.tile_rows, kernel.extent(problem.a.rows)
    if problem.groups:
        return _run(work.first_row + origin, work.end_row, False, kernel.stride(output.row_step))
    if not (tiling.patch_width or output.plane_stride or problem.phases):
        return _run(
            origin, m, not problem.dynamic and m % tiling.cluster_rows == 0, kernel.stride(output.row_step)
        )
    pixel = _patch(kernel, tiling, tile) if tiling.patch_width else lambda at: (origin + at, origin + at < m)
    if isinstance(work, PhaseTile):
        pixel = partial(_in_phase, kernel, work.phase, origin, m)

    def place(position: Expr) -> Place:
        index, valid = pixel(position)
        row, plane = ir.digits(index, kernel.length(output.plane_rows)) if output.plane_stride else (index, 0)
        offset = wide(row) * wide(output.row_stride) + wide(plane) * kernel.wide(output.plane_stride)
        return Place(index, ir.let(valid), ir.let(offset))

    return lambda position: lambda step: place(position + step)


@dataclass(frozen=True)
class TileAxes:
    tile: WorkTile
    m: Axis
    n: Axis
    batch_offset: Expr

    @classmethod
    def of(cls, kernel: Kernel, tiling: Tiling, tile: WorkTile, output: Output) -> "TileAxes":
        """Of the output or a residual."""
        sums = tiling.problem.sums_per_output
        rows, column_tile = _rows(kernel, tiling, tile, output), tile.m if tiling.swap else tile.n
        whole = output.columns * sums % tiling.cluster_columns == 0
        columns = _run(
            column_tile * (tiling.tile_columns // sums),
            output.columns,
            whole,
            kernel.wide(output.column_stride),
        )
        m, n = (columns, rows) if tiling.swap else (rows, columns)
        return cls(tile, m, n, ir.let(wide(tile.batch) * kernel.stride(output.batch_step)))

    def locate(self, tensor: Expr, m: Place, n: Place) -> tuple[Expr, Expr]:
        """An element's address in a tensor laid out like this one, and whether it exists."""
        address = tensor + self.batch_offset + m.offset + n.offset + wide(m.extra_bytes + n.extra_bytes)
        return address, ir.all_of(m.valid, n.valid)
