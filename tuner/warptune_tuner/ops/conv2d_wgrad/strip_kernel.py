"""A strip's share of a depthwise filter's gradient.

M is the columns of `x`, N those of `dy`, and k the images.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.mma.sync import Multiplier
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.ops.conv2d.strip_layout import COLUMNS, WARP_CHANNELS
from warptune_tuner.ops.conv2d.strip_walk import StripWalk, by_channel
from warptune_tuner.ops.conv2d_wgrad.slice_sum import around
from warptune_tuner.ops.conv2d_wgrad.strip_layout import WgradStripLayout

_ONES = {"float16": 0x3C003C00, "bfloat16": 0x3F803F80}


class _StripWgrad(StripWalk):
    plan: WgradStripLayout

    def write(self) -> None:
        plan, rows = self.plan, self.plan.conv.kernel[0]
        multiplier = Multiplier(plan.conv.dtype, 16, self.kernel.capability)
        sums, of_dy = multiplier.accumulator(rows, WARP_CHANNELS), plan.passes * plan.pass_bytes
        # The lines of `dy` whose windows have the step's line of `x` as each of their rows.
        held = [ir.zeros(2 * WARP_CHANNELS) for _ in range(rows)]
        place = self.place(self.lane_low, self.lane_high)
        loaders = self.loader(1, under_windows=True), self.loader(0, under_windows=False, offset=of_dy)
        with self.pipeline(loaders, lambda: None) as (step, stage):
            # Past a narrow filter's last pass lies `dy`, whose products are on no diagonal.
            x, dy = self._fragments(stage + place, (0, 8)), self._fragments(stage + place + of_dy, (0,))
            if plan.conv.further_outputs:
                x = list(map(self._with_ones, x))
            newer = [[word for words in dy for word in words], *held[:-1]]
            for row in reversed(range(rows)):
                for word, value in zip(held[row], newer[row], strict=True):
                    ir.assign(word, value)
            for row, words in enumerate(held):
                # A line of zeros would turn an infinity that no window holds into NaN.
                with ir.when(ir.within(step - row, self.lines)):
                    for at in range(WARP_CHANNELS):
                        multiplier.multiply(sums[row], at, [x[at]], [words[2 * at : 2 * at + 2]])
        self._lay_out_diagonals(sums)
        isa.sync_block()
        self._add_diagonals()

    def _fragments(self, first: Expr, columns: Sequence[int]) -> list[Sequence[Expr]]:
        """Of each channel. A lane's values of k are 4 images apart."""
        words = [
            by_channel(first + self.after(images, on), first + self.after(images + 4, on))
            for images, on in product((0, 8), columns)
        ]
        return list(zip(*words, strict=True))

    def _with_ones(self, words: Sequence[Expr]) -> list[Expr]:
        """No window reads the last column. With ones there, its products add up to the bias's gradient."""
        is_last, ones = ir.equal(self.lane_high, 7), u32(_ONES[self.plan.conv.dtype])
        return [ir.let(ir.select(is_last, ones, word)) if at % 2 else word for at, word in enumerate(words)]

    def _lay_out_diagonals(self, sums: Sequence[Sequence[Expr]]) -> None:
        """In shared memory, as [channel, weight or bias, column of `dy`]."""
        kernel, (rows, taps), count = self.kernel, self.plan.conv.kernel, self.plan.slices.rows

        def store(at: int, row: int, column: Expr, position: Expr) -> None:
            first = kernel.shared + 4 * ((kernel.warp * WARP_CHANNELS * count + position) * COLUMNS + column)
            for channel in range(WARP_CHANNELS):
                word = isa.as_word(sums[row][4 * channel + at])
                word = ir.select(self.first_x + column < self.width, word, u32(0))
                isa.store_shared(first + 4 * COLUMNS * count * channel, [word], 4)

        for at, (lower, odd) in enumerate(product((0, 8), (0, 1))):
            column = ir.let(2 * self.lane_low + odd)
            tap = ir.let(self.lane_high + lower - column)
            with ir.when(ir.within(tap, taps)):
                for row in range(rows):
                    store(at, row, column, row * taps + tap)
            if lower and self.plan.conv.further_outputs:
                with ir.when(ir.equal(self.lane_high, 7)):
                    store(at, 0, column, count - 1)

    def _add_diagonals(self) -> None:
        kernel, plan, count = self.kernel, self.plan, self.plan.slices.rows
        with ir.loop(kernel.thread, plan.channels * count, plan.threads) as weight:
            first = kernel.shared + 4 * COLUMNS * weight
            words = [word for on in range(0, 4 * COLUMNS, 16) for word in isa.load_shared(first + on, 16)]
            position, channel = ir.digits(weight, count)
            channel = ir.let(self.first_channel + channel)
            line = wide(channel) * wide(plan.slices.count) + wide(self.slice)
            address = kernel.pointer(plan.slices.partials) + (line * wide(count) + wide(position)) * wide(4)
            total = reduce(operator.add, map(isa.as_float, words))
            isa.store_global(address, [isa.as_word(total)], 4, channel < plan.conv.groups)


def wgrad_strip_program(plan: WgradStripLayout) -> Program:
    def write(kernel: Kernel) -> None:
        _StripWgrad(kernel, plan).write()

    launch = define("strips", plan.geometry, plan.device.capability, write)
    return around(plan.slices, plan.device, [launch], writes_output=False)
