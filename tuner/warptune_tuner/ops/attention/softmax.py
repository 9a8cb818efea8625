"""The softmax of 16 rows, taken one tile of keys at a time in a warp's registers.

`wgmma` and `mma.sync` leave scores in the same places: of each four, a lane has two neighbouring
columns of row `lane // 4`, and then the same columns of the row eight further on.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from warptune_schemas.workload import Attention
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T

_LOWEST = -3.4028234663852886e38
"""Where a maximum starts. From minus infinity, a row that has had no key yet would turn to NaN."""
_LARGEST_FUSED = 2.0**10
"""Beyond this exponent, rounding the scaled maximum would show in the weights, and at last overflow them."""
_HEADROOM = 8
"""Weights may reach 2 to this power before a lazy maximum is raised."""


def minus_infinity() -> Expr:
    return isa.as_float(ir.u32(0xFF800000))


def row_of(values: Sequence[Expr], half: int) -> list[Expr]:
    return [value for index, value in enumerate(values) if index // 2 % 2 == half]


def exponent_factor(attention: Attention) -> Expr:
    """What turns a score into a power of two. An additive mask's scores have been scaled already."""
    return T.float32(math.log2(math.e) * (1 if attention.mask == "additive" else attention.scale))


def exp2(value: Expr) -> Expr:
    return isa.result("ex2.approx.ftz.f32", value, dtype="float32")


def inverse(total: Expr) -> Expr:
    """A row with no key has a total of 0, and gives zeros."""
    reciprocal = isa.result("rcp.approx.ftz.f32", total, dtype="float32")
    return ir.let(ir.select(ir.equal(total, T.float32(0)), T.float32(0), reciprocal))


def _fold(operation: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    """In two chains, so that an instruction seldom waits for the one before."""
    chains = (reduce(lambda a, b: ir.let(operation(a, b)), values[start::2]) for start in (0, 1))
    return ir.let(operation(*chains))


def _across_row(operation: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    for distance in (1, 2):
        value = ir.let(operation(value, isa.as_float(isa.shuffle(isa.as_word(value), distance, "bfly"))))
    return value


class Softmax:
    """Weights are relative to a row's `maxima`. If `lazy`, those lag until a score is far above them.

    If `once`, there is only one tile of keys, and nothing is ever rescaled.
    """

    def __init__(self, attention: Attention, once: bool, lazy: bool) -> None:
        self._dtype, self._factor = attention.dtype, exponent_factor(attention)
        self._once, self._lazy = once, lazy and not once
        self.maxima = [ir.variable(T.float32(_LOWEST), "float32") for _ in range(2)]
        self._limits = [ir.variable(minus_infinity(), "float32") for _ in range(2)]
        self._offsets, self._totals, self._decays = (ir.zeros(2, "float32") for _ in range(3))
        self._has_risen: Expr = True

    def weigh(self, scores: Sequence[Expr], first: bool = False) -> None:
        """Replace scores by their weights."""
        rows, first = [row_of(scores, half) for half in (0, 1)], first or self._once
        peaks = [_fold(T.max, row) for row in rows]
        if self._lazy and not first:
            self._has_risen = ir.let(isa.ballot(T.Or(*map(operator.gt, peaks, self._limits))) > ir.u32(0))
        with ir.when(first or self._has_risen):
            self._raise_maxima(rows, peaks, first)
        for index, score in enumerate(scores):
            ir.assign(score, exp2(score * self._factor - self._offsets[index // 2 % 2]))
        for row, total in zip(rows, self._totals, strict=True):
            ir.assign(total, _fold(operator.add, row if first else [total, *row]))

    def _raise_maxima(self, rows: Sequence[Sequence[Expr]], peaks: Sequence[Expr], first: bool) -> None:
        for half, (peak, maximum) in enumerate(zip(peaks, self.maxima, strict=True)):
            largest = _across_row(T.max, ir.let(T.max(peak, maximum)))
            if self._lazy and not first:
                # Another row may be what brought the warp here, and a tile's spare rows hold anything.
                largest = ir.let(ir.select(largest > self._limits[half], largest, maximum))
            if not first:
                ir.assign(self._decays[half], exp2((maximum - largest) * self._factor))
                ir.assign(self._totals[half], self._totals[half] * self._decays[half])
            ir.assign(maximum, largest)
            ir.assign(self._offsets[half], largest * self._factor)
            ir.assign(self._limits[half], largest + T.float32(_HEADROOM / self._factor.value))
        huge = [ir.let(T.fabs(offset) > T.float32(_LARGEST_FUSED)) for offset in self._offsets]
        with ir.when(T.Or(*huge)):
            # The maximum is subtracted first, and the limit brings every later tile here too.
            for half, row in enumerate(rows):
                shift = ir.let(ir.select(huge[half], self.maxima[half], T.float32(0)))
                for score in row:
                    ir.assign(score, score - shift)
                ir.assign(self._offsets[half], ir.select(huge[half], T.float32(0), self._offsets[half]))
                ir.assign(self._limits[half], ir.select(huge[half], minus_infinity(), self._limits[half]))

    def never(self) -> Expr:
        """A false condition that depends on every weight so far."""
        return self._totals[0] + self._totals[1] < T.float32(0)

    def rescale(self, sums: Sequence[Expr]) -> None:
        """Bring the sums of earlier tiles to the maxima of the last `weigh`."""
        if not self._once:
            with ir.when(self._has_risen):
                for index, value in enumerate(sums):
                    ir.assign(value, value * self._decays[index // 2 % 2])

    def pack(self, weights: Sequence[Expr], words: Sequence[Expr]) -> None:
        """Each four words are then the A operand of one multiply by 16 keys' values."""
        for word, packed in zip(words, convert.pack(weights, self._dtype), strict=True):
            ir.assign(word, packed)

    def totals(self) -> list[Expr]:
        """Each row's sum of weights. Until now, every lane has added up only its own columns."""
        return [_across_row(operator.add, total) for total in self._totals]
