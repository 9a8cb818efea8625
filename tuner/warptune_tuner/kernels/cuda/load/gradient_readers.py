"""Readers of the operands of a convolution's gradients, for the `mma.sync` templates."""

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.load.reader import Column, Reader, Row
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.phases import PhaseTile
from warptune_tuner.kernels.pixels import BLOCK_PIXELS, Pixels
from warptune_tuner.kernels.views import Image, Operand


class PhaseReader(Reader):
    """k runs over the taps of one phase."""

    def __init__(self, kernel: Kernel, operand: Operand, tile: PhaseTile, pitch: int, reach: int) -> None:
        super().__init__(kernel, operand, tile.batch, pitch, reach)
        self._phase = tile.phase

    def column(self, k: Expr, extra: int = 0) -> Column:
        operand, (channel, tap) = self.operand, ir.digits(k + extra, self._pitch)
        in_depth = self._pitch == operand.depth or channel < operand.depth
        valid, offset = ir.let(ir.all_of(in_depth, tap < self._phase.taps)), wide(channel) * self._k_stride
        if not isinstance(operand, Image):
            return Column(
                ir.let(offset + wide(self._phase.filter_tap(tap)) * wide(operand.tap_stride)), valid
            )
        at = [ir.let(each) for each in reversed(self._phase.offsets(tap))]
        return Column(ir.let(offset + self._pixel(at)), valid, 0, at)


class PixelReader(Reader):
    """A row is one of the image's columns, and a column is one of its rows."""

    def __init__(self, kernel: Kernel, pixels: Pixels, batch: Expr) -> None:
        self._slice, group = ir.digits(batch, pixels.slices)
        self.kernel, self.operand, self.rows, self._pixels = kernel, pixels, pixels.rows.base, pixels
        self._image = Reader(kernel, pixels.image, group, pixels.image.depth, 0)

    def row(self, index: Expr, last: Expr | None = None) -> Row:
        """With `last`, it starts a run of eight. A row of padding reads the last channel or run again."""
        pixels, depth = self._pixels, self._pixels.image.depth
        channel, tap = ir.digits(ir.minimum(index, self.rows - 1), pixels.panels * pixels.panel_rows)
        channel = ir.minimum(channel, depth - 1)
        column = self._image.column(tap * depth + (channel if last is None else channel & -8))
        return Row(ir.let(column.offset), column.at)

    def column(self, k: Expr, extra: int = 0) -> Column:
        within, block = ir.digits(k + extra, BLOCK_PIXELS)
        pixel = ir.let((block * self._pixels.slices + self._slice) * BLOCK_PIXELS + within)
        row = self._image.row(pixel)
        return Column(row.address, ir.let(pixel < self._image.rows), 0, row.at)

    def locate(self, row: Row, column: Column) -> tuple[Expr, Expr]:
        return self._image.locate(row, column)


def reader_for(kernel: Kernel, operand: Operand, tile: WorkTile, pitch: int, reach: int) -> Reader:
    if isinstance(operand, Pixels):
        return PixelReader(kernel, operand, tile.batch)
    if isinstance(tile, PhaseTile):
        return PhaseReader(kernel, operand, tile, pitch, reach)
    return Reader(kernel, operand, tile.batch, pitch, reach)
