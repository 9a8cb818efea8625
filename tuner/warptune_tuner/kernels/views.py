"""Where a product's operands and output lie in memory. Strides are in bytes.

An operand is read as [batch, row, tap, k]. A matmul has one tap, and a convolution one for each
filter position. An item is one stored element: for sub-byte types, a whole 32-bit word.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from warptune_schemas import dtypes
from warptune_schemas.formula import Formula, Length, divisor
from warptune_schemas.weights import WeightLayout

GATE_RUN = 8
"""Gating columns and gated ones alternate in runs of this many, which puts each pair in one thread."""


def ceil_div(value: int, unit: int) -> int:
    """It takes a formula too."""
    return (value + (unit - 1)) // unit


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def part_starts(parts: tuple[int, ...]) -> list[int]:
    return list(itertools.accumulate(parts[:-1], initial=0))


@dataclass(frozen=True)
class Linear:
    """`base + per_m * m`: a size that may depend on the call's own, which is m or a convolution's batch.

    In a workload with several sizes, `base` may be a formula of them, and `per_m` is 0.
    """

    base: Length
    per_m: int = 0

    def __mul__(self, factor: Length) -> "Linear":
        return Linear(self.base * factor, self.per_m * factor)

    def at(self, m: Any) -> Any:
        return self.base + m * self.per_m if self.per_m else self.base

    @property
    def divisor(self) -> int:
        """What divides the size at every m."""
        return math.gcd(divisor(self.base), self.per_m)

    @property
    def varies(self) -> bool:
        return self.per_m != 0 or isinstance(self.base, Formula)


@dataclass(frozen=True)
class Address:
    """A place in one of the call's tensors: the inputs, then the output, then the workspace."""

    tensor: int
    offset: Length = 0


@dataclass(frozen=True)
class Stride:
    """A stride that the call gives: the dense one, or any larger multiple of 16 bytes."""

    tensor: int
    axis: int
    """Counted from the innermost: 1 for rows, and 2 for batches. With four axes, 3 is the outermost."""


@dataclass(frozen=True)
class _Tensor:
    address: Address
    dtype: str

    @cached_property
    def item_bytes(self) -> int:
        return dtypes.item_bytes(self.dtype)


def _given(view: "Matrix | Output", axis: int, dense: Linear) -> Linear | Stride:
    return Stride(view.address.tensor, axis) if view.strided and dense != Linear(0) else dense


@dataclass(frozen=True)
class Matrix(_Tensor):
    rows: Linear
    depth: int
    batch_stride: Linear
    row_stride: int
    k_stride: Linear
    taps: int = 1
    tap_stride: int = 0
    strided: bool = False
    """Whether the call gives the strides. Those above are a dense tensor's, and never better aligned."""
    gate_rows: int = 0
    """If set, `rows` alternate between the tensor's first `gate_rows` and the rest, padded to whole runs."""
    order: Address | None = None
    """If set, an int32 for each row says which row it stands for."""
    repeat: int = 1
    """This many consecutive rows are one stored row."""
    parts: tuple[int, ...] = ()
    """If set, the stored rows lie in consecutive tensors of the call, this many in each."""

    def part(self, number: int) -> "Matrix":
        """One of those tensors, as a matrix of its own."""
        address, rows = Address(self.address.tensor + number), Linear(self.parts[number])
        return replace(self, address=address, rows=rows, gate_rows=0, parts=())

    @property
    def gathered(self) -> bool:
        return self.order is not None or self.repeat > 1

    @property
    def row_step(self) -> Linear | Stride:
        return _given(self, 1, Linear(self.row_stride)) if self.k_major else Linear(self.row_stride)

    @property
    def k_step(self) -> Linear | Stride:
        return self.k_stride if self.k_major else _given(self, 1, self.k_stride)

    @property
    def batch_step(self) -> Linear | Stride:
        return _given(self, 2, self.batch_stride)

    @cached_property
    def k_major(self) -> bool:
        return self.k_stride == Linear(self.item_bytes)

    @cached_property
    def alignment(self) -> int:
        """Of the start of every contiguous run, up to 16."""
        across = self.row_stride if self.k_major else self.k_stride.divisor
        return math.gcd(16, self.batch_stride.divisor, across, self.tap_stride)

    @cached_property
    def vector_bytes(self) -> int:
        """The widest load along k."""
        return math.gcd(self.alignment, self.depth * self.item_bytes) if self.k_major else self.item_bytes

    @property
    def transposable(self) -> bool:
        """Whether rows are contiguous and the hardware can transpose them on the way to the multiply."""
        return (
            not (self.k_major or self.gate_rows)
            and self.row_stride == self.item_bytes == 2
            and self.alignment == 16
        )


@dataclass(frozen=True, kw_only=True)
class Quantised(Matrix):
    """Prepared weights. The depth and strides are those of the padded 16-bit matrix that they stand for."""

    layout: WeightLayout

    def part(self, number: int) -> "Quantised":
        whole = replace(self, layout=replace(self.layout, n=self.parts[number]))
        return cast(Quantised, Matrix.part(whole, number))


@dataclass(frozen=True)
class Window:
    """How a filter slides along one axis of an image."""

    size: Length
    step_bytes: Length
    outputs: Length
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    upsample: int = 1
    """The filter slides over this many copies of each pixel. Only `cpu` reads such a window."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhangs(self) -> bool:
        if self.padding > 0:
            return True
        beyond = (self.outputs - 1) * self.stride + self.span - self.padding - self.size
        if isinstance(beyond, Formula):
            return bool(self.outputs != (self.size - self.span) // self.stride + 1)
        return bool(beyond > 0)

    @property
    def copied(self) -> "Window":
        """The window that visits each pixel once."""
        return Window(self.size, self.step_bytes, self.size)


@dataclass(frozen=True)
class Image(_Tensor):
    """A convolution's input, with a row for every output pixel and a batch for every group."""

    images: Length
    y: Window
    x: Window
    depth: int
    batch_stride: Linear
    image_stride: Length
    k_stride: Linear
    dynamic: bool = False
    """Whether the call gives the number of images, up to `images`."""
    z: Window | None = None
    """Across the planes of a video or a volume."""

    transposable = False
    gate_rows = 0
    parts = ()
    gathered = False

    @property
    def count(self) -> Linear:
        return Linear(0, 1) if self.dynamic else Linear(self.images)

    @property
    def windows(self) -> tuple[Window, ...]:
        """Innermost first."""
        return (self.x, self.y, self.z) if self.z else (self.x, self.y)

    @property
    def planes(self) -> Linear:
        """Of the output, in all images."""
        return self.count * (self.z.outputs if self.z else 1)

    @cached_property
    def rows(self) -> Linear:
        rows: Linear = self.planes * (self.y.outputs * self.x.outputs)
        return rows

    @property
    def varies(self) -> bool:
        """Whether a call gives any of its sides."""
        return any(isinstance(window.size, Formula) for window in self.windows)

    @property
    def k_step(self) -> Linear:
        return self.k_stride

    @property
    def batch_step(self) -> Linear:
        return self.batch_stride

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows)

    @cached_property
    def k_major(self) -> bool:
        return self.k_stride == Linear(self.item_bytes)

    @cached_property
    def alignment(self) -> int:
        steps = self.image_stride, *(window.step_bytes for window in self.windows)
        return math.gcd(16, self.batch_stride.divisor, *map(divisor, steps))

    @cached_property
    def vector_bytes(self) -> int:
        return math.gcd(self.alignment, self.depth * self.item_bytes) if self.k_major else self.item_bytes


Operand = Matrix | Image


@dataclass(frozen=True)
class Output(_Tensor):
    """The output or a residual, as [batch, row, column]. In nchw a column's rows are contiguous."""

    columns: int
    batch_stride: Linear
    row_stride: int
    column_stride: Length
    plane_rows: Length = 0
    plane_stride: Length = 0
    """0 where a batch has only one plane."""
    strided: bool = False
    ragged: bool = False
    """Whether a tile may end at any row, with another group's rows after it."""

    @property
    def row_step(self) -> Linear | Stride:
        return _given(self, 1, Linear(self.row_stride))

    @property
    def batch_step(self) -> Linear | Stride:
        return _given(self, 2, self.batch_stride)

    @cached_property
    def vector_bytes(self) -> int:
        """The widest store."""
        if self.plane_rows:
            return math.gcd(16, divisor(self.plane_rows) * self.item_bytes)
        return math.gcd(16, self.batch_stride.divisor, self.row_stride, self.columns * self.item_bytes)

    @property
    def suits_tma(self) -> bool:
        return self.vector_bytes == 16 and not (self.plane_stride or self.ragged)
