"""A convolution that enlarges its image, as one ordinary convolution for each phase of its output.

The pixels at one remainder of the stride form a phase. In a transposed convolution only some taps reach them.
Each phase multiplies just those taps, so no work is spent on zeros, and no infinity meets one. After nearest
upsampling a phase has every tap, and neighbouring taps may read the same pixel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from warptune_schemas.formula import Length
from warptune_tuner.kernels.views import Image, Output, Window, ceil_div

Index = Any
"""An int, or a target's expression."""
Divide = Callable[[Index, Index], tuple[Index, Index]]
"""A target's quotient and remainder of a value that is not negative."""


class Taps(NamedTuple):
    """Those of one phase along one axis."""

    count: Index
    first: Index
    """In the mirrored filter."""
    offset: Index
    """Of the pixel that the first reads, from the start of the window."""


@dataclass(frozen=True)
class PhaseAxis:
    size: Length
    """Of the output."""
    taps: int
    stride: int
    dilation: int
    reach: int
    """How far before an output pixel the first tap lies, counted in output pixels."""

    @property
    def outputs(self) -> Length:
        """Of each phase. The last may lie past the output's end."""
        return ceil_div(self.size, self.stride)

    @property
    def is_whole(self) -> bool:
        """Whether no phase has a pixel past the output's end."""
        return bool(self.outputs * self.stride == self.size)

    @property
    def padding(self) -> int:
        """Of the window that all phases share."""
        return self.reach // self.stride

    @property
    def _common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def tap_step(self) -> int:
        return self.stride // self._common

    @property
    def offset_step(self) -> int:
        return self.dilation // self._common

    @property
    def most_taps(self) -> int:
        """Every phase has this many, one fewer, or none."""
        return ceil_div(self.taps, self.tap_step)

    @property
    def least_taps(self) -> int:
        return self.taps // self.stride * (self.tap_step == self.stride)

    def offset(self, taps: Taps, number: Index, divide: Divide) -> Index:
        """Of the pixel that one of a phase's taps reads, from the start of the window."""
        return taps.offset + number * self.offset_step

    def taps_of(self, phase: Index, divide: Divide = divmod) -> Taps:
        """Solve `phase - reach + tap * dilation = 0` modulo the stride."""
        common, step = self._common, self.tap_step
        gap = divide(self.reach % self.stride + self.stride - phase, self.stride)[1]
        multiple, spare = divide(gap, common)
        first = divide(multiple * pow(self.offset_step, -1, step), step)[1]
        is_solvable = divide(common - spare, common)[0]
        count = is_solvable * divide(self.taps + step - 1 - first, step)[0]
        return Taps(count, first, divide(phase + first * self.dilation, self.stride)[0])


class UpsampledAxis(PhaseAxis):
    """Its `stride` is the factor of the upsampling, and its taps' `offset` counts upsampled pixels."""

    @property
    def padding(self) -> int:
        return ceil_div(self.reach, self.stride)

    @property
    def tap_step(self) -> int:
        return 1

    @property
    def least_taps(self) -> int:
        return self.taps

    def offset(self, taps: Taps, number: Index, divide: Divide) -> Index:
        return divide(taps.offset + number * self.dilation, self.stride)[0]

    def taps_of(self, phase: Index, divide: Divide = divmod) -> Taps:
        return Taps(self.taps, 0, phase + (self.padding * self.stride - self.reach))


@dataclass(frozen=True)
class Phases:
    y: PhaseAxis
    x: PhaseAxis

    @property
    def count(self) -> int:
        return self.y.stride * self.x.stride

    @property
    def most_taps(self) -> int:
        return self.y.most_taps * self.x.most_taps

    @cached_property
    def _tap_counts(self) -> list[int]:
        """Of each phase, the most first."""
        y, x = ([axis.taps_of(phase).count for phase in range(axis.stride)] for axis in (self.y, self.x))
        return sorted((down * across for down in y for across in x), reverse=True)

    def mean_taps(self, tiles: int) -> float:
        """Of the tiles of the busiest block, which takes the phases in turn."""
        cycles, rest = divmod(tiles, self.count)
        return (cycles * sum(self._tap_counts) + sum(self._tap_counts[:rest])) / tiles

    @property
    def least_taps(self) -> int:
        return self.y.least_taps * self.x.least_taps


def upsampled_phases(image: Image) -> tuple[Phases, Image]:
    """With the image as it is stored, and a row for each pixel of one phase."""

    def split(window: Window) -> tuple[PhaseAxis, Window]:
        axis = UpsampledAxis(window.outputs, window.taps, window.upsample, window.dilation, window.padding)
        return axis, replace(window, outputs=axis.outputs, padding=axis.padding, upsample=1)

    (down, y), (across, x) = split(image.y), split(image.x)
    return Phases(down, across), replace(image, y=y, x=x)


class Phase:
    """One of the phases, whose number may be known only when the kernel runs."""

    def __init__(self, phases: Phases, number: Index, divide: Divide = divmod) -> None:
        self.phases, self.number, self._divide = phases, number, divide
        self._place = divide(number, phases.x.stride)
        self.y, self.x = phases.y.taps_of(self._place[0], divide), phases.x.taps_of(self._place[1], divide)
        self.taps = self.y.count * self.x.count

    def _split(self, tap: Index) -> tuple[Index, Index]:
        """Its row and column among the phase's taps. Both divisors are constants, which is far quicker."""
        most = self.phases.x.most_taps
        down = self._divide(tap, most)[0]
        if most > 1 and self.phases.x.taps % self.phases.x.tap_step:
            down += (most - self.x.count) * (self._divide(tap, most - 1)[0] - down)
        return down, tap - down * self.x.count

    def filter_tap(self, tap: Index) -> Index:
        (down, across), y, x = self._split(tap), self.phases.y, self.phases.x
        return (self.y.first + down * y.tap_step) * x.taps + self.x.first + across * x.tap_step

    def offsets(self, tap: Index) -> tuple[Index, Index]:
        """Of the pixel that a tap reads, down and across from the start of the window."""
        (down, across), y, x = self._split(tap), self.phases.y, self.phases.x
        return y.offset(self.y, down, self._divide), x.offset(self.x, across, self._divide)

    def pixel(self, row: Index, length: Callable[[Length], Index]) -> tuple[Index, list[Index]]:
        """The output's pixel for one of the phase's rows, and the conditions under which it exists."""
        y, x = self.phases.y, self.phases.x
        line, column = self._divide(row, length(x.outputs))
        image, line = self._divide(line, length(y.outputs))
        line, column = line * y.stride + self._place[0], column * x.stride + self._place[1]
        inside = [at < length(axis.size) for at, axis in ((line, y), (column, x)) if not axis.is_whole]
        return (image * length(y.size) + line) * length(x.size) + column, inside


class PhasedOutput(Output):
    """An output in which a tile's rows lie a stride apart."""

    @cached_property
    def vector_bytes(self) -> int:
        return self.item_bytes if self.plane_rows else super().vector_bytes

    @property
    def suits_tma(self) -> bool:
        return False
