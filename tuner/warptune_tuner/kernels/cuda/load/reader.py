"""Reading any operand from global memory by row and k, with zeros outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.load.parts import part_base
from warptune_tuner.kernels.views import GATE_RUN, Image, Operand


@dataclass(frozen=True)
class Row:
    address: Expr
    at: Sequence[Expr] = ()
    """In an image, the pixel under the filter's first tap, innermost axis first."""


@dataclass(frozen=True)
class Column:
    offset: Expr
    valid: Expr
    extra_bytes: int = 0
    """Kept apart from `offset`, so that it becomes the load's immediate."""
    at: Sequence[Expr] = (0, 0, 0)
    """In an image, how far this tap lies from the first."""


def first_pixel(image: Image, outputs: Sequence[Expr]) -> list[Expr]:
    """The input pixel under the first tap of an output pixel. Both have the innermost axis first."""
    places = reversed(list(zip(outputs, image.windows, strict=True)))
    return [ir.let(place * window.stride - window.padding) for place, window in places][::-1]


def tap_offsets(image: Image, tap: Expr) -> list[Expr]:
    """How far a tap lies from the first along each axis, innermost first."""
    places = ir.digits(tap, *(window.taps for window in image.windows[:-1]))
    return [place * window.dilation for place, window in zip(places, image.windows, strict=True)]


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
        *outputs, image = ir.digits(index, *(self.kernel.length(each.outputs) for each in operand.windows))
        at = first_pixel(operand, outputs)
        start = self._base + wide(image) * self.kernel.wide(operand.image_stride)
        return Row(ir.let(start + self._pixel(at)), at)

    def _pixel(self, at: Sequence[Expr]) -> Expr:
        assert isinstance(self.operand, Image)
        places = reversed(list(zip(at, self.operand.windows, strict=True)))
        return reduce(add, (wide(place) * self.kernel.wide(window.step_bytes) for place, window in places))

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
        at = tap_offsets(operand, tap)
        return Column(ir.let(offset + self._pixel(at)), ir.let(valid), 0, at)

    def locate(self, row: Row, column: Column) -> tuple[Expr, Expr]:
        """An address, and whether it may be read."""
        operand, valid = self.operand, column.valid
        if isinstance(operand, Image):
            for window, first, offset in reversed(
                list(zip(operand.windows, row.at, column.at, strict=False))
            ):
                if window.overhangs:
                    valid = ir.all_of(valid, ir.within(first + offset, self.kernel.length(window.size)))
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
