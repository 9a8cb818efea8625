"""Reading any operand from global memory by row and k, with zeros outside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.load.parts import part_base
from warptune_tuner.kernels.views import GATE_RUN, Image, Operand


@dataclass(frozen=True)
class Row:
    address: Expr
    y: Expr = 0
    x: Expr = 0


@dataclass(frozen=True)
class Column:
    offset: Expr
    valid: Expr
    extra_bytes: int = 0
    """Kept apart from `offset`, so that it becomes the load's immediate."""
    y: Expr = 0
    x: Expr = 0


class Reader:
    """k runs over the taps, `pitch` items each. `reach` bounds the k that will be asked for."""

    def __init__(self, kernel: Kernel, operand: Operand, batch: Expr, pitch: int, reach: int) -> None:
        self.operand = operand
        self.rows = kernel.extent(operand.rows)
        self._pitch = pitch
        self._overruns = reach > operand.taps * pitch
        self._k_stride = kernel.stride(operand.k_step)
        self.kernel = kernel
        self._base = ir.let(kernel.pointer(operand.address) + wide(batch) * kernel.stride(operand.batch_step))

    def row(self, index: Expr, last: Expr | None = None) -> Row:
        """A row past the end reads the last one again: its products are never stored."""
        operand = self.operand
        index = ir.minimum(index, self.rows - 1 if last is None else last)
        if half := operand.gate_rows:
            within, second, run = ir.digits(index, GATE_RUN, 2)
            index = ir.minimum(run * GATE_RUN + within, half - 1) + second * half
        if not isinstance(operand, Image):
            if operand.order:
                # Rows that no group holds have no entry, so the value may be anything.
                (listed,) = isa.load_global(self.kernel.pointer(operand.order) + wide(index) * 4, 4)
                index = ir.cast("int32", ir.minimum(listed, ir.u32(self.rows - 1)))
            index, base = ir.div(index, operand.repeat), self._base
            if operand.parts:
                index = ir.let(index)
                base = part_base(self.kernel, operand.address, operand.parts, index, operand.row_stride)
            return Row(ir.let(base + wide(index) * self.kernel.stride(operand.row_step)))
        across, down, image = ir.digits(index, operand.x.outputs, operand.y.outputs)
        y = ir.let(down * operand.y.stride - operand.y.padding)
        x = ir.let(across * operand.x.stride - operand.x.padding)
        return Row(ir.let(self._base + wide(image) * wide(operand.image_stride) + self._pixel(y, x)), y, x)

    def _pixel(self, y: Expr, x: Expr) -> Expr:
        assert isinstance(self.operand, Image)
        return wide(y) * wide(self.operand.y.step_bytes) + wide(x) * wide(self.operand.x.step_bytes)

    def column(self, k: Expr, extra: int = 0) -> Column:
        """At item `k + extra`."""
        operand = self.operand
        if operand.taps == 1:
            valid = k + extra < operand.depth if self._overruns or self._pitch > operand.depth else True
            if operand.k_major:
                return Column(wide(k) * self._k_stride, valid, extra * operand.item_bytes)
            return Column(wide(k + extra) * self._k_stride, valid)
        channel, tap = ir.digits(k + extra, self._pitch)
        valid = ir.all_of(
            channel < operand.depth if self._pitch > operand.depth else True,
            tap < operand.taps if self._overruns else True,
        )
        offset = wide(channel) * self._k_stride
        if not isinstance(operand, Image):
            return Column(ir.let(offset + wide(tap) * wide(operand.tap_stride)), ir.let(valid))
        across, down = ir.digits(tap, operand.x.taps)
        y, x = down * operand.y.dilation, across * operand.x.dilation
        return Column(ir.let(offset + self._pixel(y, x)), ir.let(valid), 0, y, x)

    def locate(self, row: Row, column: Column) -> tuple[Expr, Expr]:
        """An address, and whether it may be read."""
        operand, valid = self.operand, column.valid
        if isinstance(operand, Image):
            for window, at in ((operand.y, row.y + column.y), (operand.x, row.x + column.x)):
                if window.overhangs:
                    valid = ir.all_of(valid, ir.within(at, window.size))
        return row.address + column.offset + wide(column.extra_bytes), valid

    def columns(self, k: Expr, size: int, extra: int = 0) -> list[Column]:
        """The loads that make up `size` bytes from item `k + extra`: as few as alignment allows."""
        item = self.operand.item_bytes
        width = min(size, self.operand.vector_bytes)
        return [self.column(k, extra + start // item) for start in range(0, size, width)]

    def fetch(
        self, row: Row, columns: Sequence[Column], size: int, streaming: bool = False, last_use: bool = False
    ) -> list[Expr]:
        """`size` bytes as words. They are merged where they are used, so the loads do not wait."""
        width = size // len(columns)
        located = [self.locate(row, column) for column in columns]
        pieces = [
            word for at, valid in located for word in isa.load_global(at, width, valid, streaming, last_use)
        ]
        if width >= 4:
            return pieces
        words = []
        for start in range(0, len(pieces), 4 // width):
            word = pieces[start]
            for place in range(1, 4 // width):
                word = word | (pieces[start + place] << ir.u32(8 * width * place))
            words.append(word)
        return words
