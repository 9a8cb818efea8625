"""A depthwise convolution of a strip, as products of its lines and banded matrices.

M is the images, N the output's columns, and k the input's. A lane's values of k are 4 columns apart.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

from warptune_schemas import dtypes
from warptune_schemas.steps import Reach
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.neighbourhood import Neighbourhood, finish
from warptune_tuner.kernels.cuda.mma.sync import Multiplier
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.steps import operand_reaches
from warptune_tuner.kernels.views import Address
from warptune_tuner.ops.conv2d.strip_layout import COLUMNS, PASS_COLUMNS, WARP_CHANNELS, StripLayout
from warptune_tuner.ops.conv2d.strip_walk import StripWalk, by_channel

_VECTOR = [(channel, 0, 0) for channel in range(8)]


class _StripConv(StripWalk):
    def __init__(self, kernel: Kernel, plan: StripLayout) -> None:
        super().__init__(kernel, plan)
        self._conv, (self._rows, self._taps) = plan.conv, plan.conv.kernel
        self._multiplier = Multiplier(plan.conv.dtype, 16, kernel.capability)
        self._bands = [[ir.registers(2) for _ in range(WARP_CHANNELS)] for _ in range(self._rows)]

    def write(self) -> None:
        place = self.place(self.lane_high, self.lane_low)
        # Each row holds the output line that has passed that many rows of the filter.
        sums = self._multiplier.accumulator(self._rows, WARP_CHANNELS)
        with self.pipeline([self.loader(0, under_windows=True)], self._load_bands) as (step, stage):
            with ir.when(step >= self._rows):
                self._store_line(step - self._rows)
            fragments = self._fragments(stage + place)
            for row in reversed(range(self._rows)):
                for at, total in enumerate(sums[row]):
                    ir.assign(total, sums[row - 1][at] if row else 0)
                for channel, (line, band) in enumerate(zip(fragments, self._bands[row], strict=True)):
                    self._multiplier.multiply(sums[row], channel, [line], [band])
            with ir.when(step >= self._rows - 1):
                self._hand_over(step - (self._rows - 1), sums[-1])
        with ir.when(self.steps > 0):
            self._store_line(self.lines - 1)

    def _weight(self, channel: Expr, row: Expr, tap: Expr, valid: Expr = True) -> Expr:
        position, count = row * self._taps + tap, self._rows * self._taps
        position = count - 1 - position if self.plan.is_mirrored else position
        items = wide(channel) * wide(count) + wide(position)
        return isa.load_global(self.kernel.pointer(Address(1)) + items * wide(2), 2, valid)[0]

    def _load_bands(self) -> None:
        """A lane has at most two weights of a row, which are neighbours among its four values of k."""
        upper, lower = ir.digits(self.lane_high, 2)
        column = lower + PASS_COLUMNS * upper
        tap = ir.let(ir.mod(self.lane_low + COLUMNS - column, 4))
        shift = ir.variable(4 * (column + tap - self.lane_low), "uint64")
        first = self.first_channel + WARP_CHANNELS * self.kernel.warp
        first = ir.let(ir.minimum(first, self._conv.groups - WARP_CHANNELS))
        for row, channel in product(range(self._rows), range(WARP_CHANNELS)):
            low, high = (
                self._weight(first + channel, row, tap + on, on < self._taps and tap < self._taps - on)
                for on in (0, 4)
            )
            values = ir.let(ir.cast("uint64", low | (high << u32(16))) << shift)
            for word, bits in zip(self._bands[row][channel], (0, 32), strict=True):
                ir.assign(word, u32(values >> ir.cast("uint64", bits)))

    def _fragments(self, first: Expr) -> list[Sequence[Expr]]:
        """Of each channel. A narrow filter has no fourth pass, so the third stands in under zero weights."""
        last = PASS_COLUMNS * (self.plan.passes - 1)
        words = [
            by_channel(*(first + self.after(images, min(columns + on, last)) for on in (0, PASS_COLUMNS)))
            for columns, images in product((0, 8), (0, 8))
        ]
        return list(zip(*words, strict=True))

    def _sums_of(self, line: Expr, warp: Expr) -> Expr:
        """Lines take turns in two buffers, each with 16 bytes for a warp's channels of every pixel."""
        plan = self.plan
        buffers = self.kernel.shared + plan.stages * plan.stage_bytes
        return ir.let(buffers + (ir.mod(line, 2) * plan.warps + warp) * plan.sums_pitch)

    def _hand_over(self, line: Expr, sums: Sequence[Expr]) -> None:
        first = self._sums_of(line, self.kernel.warp) + 16 * self.kernel.lane
        for at, (images, columns) in enumerate(product((0, 1), (0, 1))):
            words = [isa.as_word(total) for total in sums[at::4]]
            isa.store_shared(first + 1024 * columns + 512 * images, words, 16)

    def _store_line(self, line: Expr) -> None:
        first = self._sums_of(line, 2 * self.piece) + 16 * (PASS_COLUMNS * self.image_in_block + self.column)
        for number in range(COLUMNS // PASS_COLUMNS):
            y, x = self.y + line, self.x + PASS_COLUMNS * number
            places = (first + 1024 * number + warp * self.plan.sums_pitch for warp in (0, 1))
            words = [word for place in places for word in isa.load_shared(place, 16)]
            sums = [ir.variable(isa.as_float(word), "float32") for word in words]
            with ir.when(ir.all_of(self.exists, x < self.width)):
                # An infinity or a NaN times a band's zeros spoils pixels whose windows do not hold it.
                magnitude = isa.as_word(reduce(operator.add, sums)) & u32(0x7FFFFFFF)
                with ir.when(magnitude > u32(0x7F800000)):
                    self._sum_again(sums, y, x)
                self._finish(sums, ir.let(self.pixel(self.plan.sizes[1], y, x)))

    def _sum_again(self, sums: Sequence[Expr], y: Expr, x: Expr) -> None:
        """Slowly, from global memory, with only the products that belong."""
        size, dtype = self.plan.sizes[0], self._conv.dtype
        for total in sums:
            ir.assign(total, 0)
        with ir.loop(0, self._rows * self._taps) as position:
            tap, row = ir.digits(position, self._taps)
            at = y + row - self.plan.padding[0], x + tap - self.plan.padding[1]
            inside = ir.all_of(*map(ir.within, at, map(self.kernel.length, size)))
            words = isa.load_global(self.address(0, self.pixel(size, *at)), 16, inside)
            for channel, total in enumerate(sums):
                weight = convert.to_float(self._weight(self.channel + channel, row, tap), dtype)
                ir.assign(total, total + weight * convert.to_float(words[channel // 2], dtype, channel % 2))

    def _tensor(self, number: int, dtype: str, reach: Reach, pixel: Expr) -> Neighbourhood:
        item, by_channel = dtypes.item_bytes(dtype), reach in ("element", "column")
        if by_channel:
            address = self.address(number, pixel if reach == "element" else wide(0), item)
        else:
            address = self.kernel.pointer(Address(number)) + pixel * wide(item * (reach == "row"))
        strides = int(by_channel), 0, 0
        return Neighbourhood(self.kernel, address, dtype, strides, 0, min(16, 8 * item), lambda y, x: True)

    def _finish(self, sums: Sequence[Expr], pixel: Expr) -> None:
        conv = self._conv
        operands = [
            self._tensor(number, conv.inputs[number].dtype, reach, pixel)
            for number, reach in enumerate(operand_reaches(conv.steps), 2)
        ]
        out = self._tensor(len(conv.inputs), conv.result_dtype, "element", pixel)
        finish(conv.steps, dict(zip(_VECTOR, sums, strict=True)), operands, out)


def strip_program(plan: StripLayout) -> Program:
    launch = define(
        "strips", plan.geometry, plan.device.capability, lambda kernel: _StripConv(kernel, plan).write()
    )
    return Program(plan.conv, (launch,))
