"""A `Gemm` with the copies in the workspace that make its operands easy for a GPU to load."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

from warptune_schemas.formula import Length
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.gemm import Gemm, StepOperand
from warptune_tuner.kernels.lowering import lower
from warptune_tuner.kernels.views import (
    Address,
    Image,
    Linear,
    Matrix,
    Operand,
    Window,
    round_up,
)

_WORKSPACE_ALIGNMENT = 256
_LEAST_PLANE = 128
"""Smaller images leave tiles too empty unless they share them."""


@dataclass(frozen=True)
class Repack:
    """Copy `source` to dense [batch, row, tap, depth] rows, filling the extra depth with zeros."""

    source: Operand
    target: Address
    rows: Length
    depth: int
    batches: int

    @property
    def batch_bytes(self) -> Length:
        return self.rows * self.source.taps * self.depth * self.source.item_bytes

    @property
    def batch_stride(self) -> Linear:
        return Linear(self.batch_bytes * (self.batches > 1))

    @property
    def run(self) -> int:
        """Neighbouring rows that one load can take from a transposed source."""
        source, item = self.source, self.source.item_bytes
        if source.k_major or source.taps > 1:
            return 1
        if isinstance(source, Matrix):
            contiguous = source.row_stride == item and not source.rows.varies
            return math.gcd(8, source.alignment // item, self.rows, source.gate_rows) if contiguous else 1
        if source.varies:
            return 1
        x, y = source.x, source.y
        whole_planes = (x.step_bytes, y.step_bytes, x.outputs, x.padding) == (item, x.size * item, x.size, 0)
        return math.gcd(8, 16 // item, x.size * y.size) if whole_planes else 1


@dataclass(frozen=True)
class BitCount:
    """Write the number of set bits in each row of `source` to an int32 [batch, rows]."""

    source: Operand
    target: Address
    rows: int


@dataclass(frozen=True)
class Quantise:
    """Write `source` as fp8 in whole blocks of k, with a power of two as each block's scale."""

    source: Matrix
    target: Address
    scales: Address
    rows: int


@dataclass(frozen=True)
class QuantiseRows:
    """Write `source` as 8-bit `codes`, and each row's scale as a float32."""

    source: Matrix
    codes: Matrix
    scales: Address
    fixed_scale: Address | None
    workspace_bytes: int


@dataclass(frozen=True)
class ColumnPartials:
    """Where warps leave their columns' moments: 16 bytes each, as [image, column, run of rows]."""

    address: Address
    run_rows: int
    runs: int
    """In one image."""


@dataclass(frozen=True)
class Problem(Gemm):
    pitch: int = 0
    """Items along k from one tap to the next. An operand's own depth may be smaller."""
    repacks: tuple[Repack, ...] = ()
    bit_counts: tuple[BitCount, ...] = ()
    quantise: Quantise | None = None
    quantise_rows: QuantiseRows | None = None
    column_partials: ColumnPartials | None = None
    workspace_bytes: int = 0

    @property
    def steps(self) -> tuple[str, ...]:
        return ("row_scale",) * bool(self.quantise_rows) + super().steps

    @cached_property
    def tensor_bytes(self) -> int:
        """Those that the product moves, which after a row quantiser are codes and scales."""
        return self.workload.moved_bytes - self.max_m * (self.k - 4) * bool(self.quantise_rows)

    @property
    def copy_bytes(self) -> int:
        """The workspace, without the row quantiser's part."""
        return self.workspace_bytes - (self.quantise_rows.workspace_bytes if self.quantise_rows else 0)

    @property
    def k_bytes(self) -> int:
        return self.taps * self.pitch * self.b.item_bytes

    def reserve(self, size: int) -> tuple["Problem", Address]:
        """Set `size` bytes of the workspace aside."""
        start = self.workspace or Address(self.output.address.tensor + 1)
        address = Address(start.tensor, start.offset + self.workspace_bytes)
        return replace(
            self, workspace_bytes=self.workspace_bytes + round_up(size, _WORKSPACE_ALIGNMENT)
        ), address

    def _copy(self, source: Operand, depth: int) -> tuple["Problem", Repack]:
        job = Repack(source, Address(0), source.rows.at(self.max_size), depth, self.batches(source))
        problem, target = self.reserve(job.batches * self.sizes.most(job.batch_bytes))
        job = replace(job, target=target)
        return replace(problem, repacks=(*self.repacks, job)), job

    def _dense(self, source: Matrix, depth: int) -> tuple["Problem", Matrix]:
        problem, job = self._copy(source, depth)
        item, taps = source.item_bytes, source.taps
        strides = job.batch_stride, taps * depth * item, Linear(item)
        return problem, Matrix(
            job.target, source.dtype, source.rows, depth, *strides, taps, depth * item * (taps > 1)
        )

    def channels_last(self, source: Image, depth: int, x: Window) -> tuple["Problem", Image]:
        """Copy the pixels that the one-tap window `x` visits in each line."""
        z = source.z
        problem, job = self._copy(replace(source, z=z and z.copied, y=source.y.copied, x=x), depth)
        pixel_bytes = depth * source.item_bytes
        line_bytes = x.outputs * pixel_bytes
        plane_bytes = source.y.size * line_bytes
        return problem, replace(
            source,
            address=job.target,
            z=z and replace(z, step_bytes=plane_bytes),
            y=replace(source.y, step_bytes=line_bytes),
            x=replace(source.x, step_bytes=pixel_bytes),
            depth=depth,
            batch_stride=job.batch_stride,
            image_stride=plane_bytes * (z.size if z else 1),
            k_stride=Linear(source.item_bytes),
        )

    def repacked(self, copy_a: bool, copy_b: bool, alignment: int = 16) -> "Problem":
        """With the chosen operands copied to the workspace, k-major and in whole `alignment`s of bytes."""
        problem, a, b = self, self.a, self.b
        depth = round_up(self.pitch, alignment // b.item_bytes)
        if copy_a and isinstance(a, Image):
            problem, a = problem.channels_last(a, depth, a.x.copied)
        elif copy_a and isinstance(a, Matrix):
            problem, a = problem._dense(a, depth)
        if copy_b:
            problem, b = problem._dense(b, depth)
        return replace(problem, a=a, b=b, pitch=max(a.depth, b.depth))

    def folded(self) -> "Problem | None":
        """With each filter row as one tap, or None where that cannot help."""
        a = self.a
        if not isinstance(a, Image) or self.products > 1 or self.b.gate_rows:
            return None
        if not (folded := self.with_folded_lines(a)):
            return None
        return replace(folded[0].with_filter_rows(folded[1].depth // a.x.taps), a=folded[1])

    def with_folded_lines(self, a: Image) -> tuple["Problem", Image] | None:
        """With a copy of the image in which each filter row is one tap.

        Three channels fill a sliver of a multiply. But once a line of the image has its padding written
        out, the pixels under a filter row are one contiguous run, and neighbouring runs merely overlap.
        """
        item = a.item_bytes
        if a.x.taps == 1 or a.x.dilation > 1:
            return None
        channels = round_up(a.depth, max(4, 16 // math.gcd(16, a.x.stride)) // item)
        if channels * item >= 64:
            return None
        per_vector = 16 // math.gcd(16, channels * item)
        line_pixels = round_up((a.x.outputs - 1) * a.x.stride + a.x.taps, per_vector)
        if self.sizes.most(a.images * (a.z.size if a.z else 1) * a.y.size * line_pixels) >= 2**31:
            return None
        problem, image = self.channels_last(
            a, channels, Window(a.x.size, a.x.step_bytes, line_pixels, padding=a.x.padding)
        )
        depth = a.x.taps * channels
        return problem, replace(
            image, x=Window(a.x.outputs, a.x.stride * channels * item, a.x.outputs), depth=depth
        )

    def with_filter_rows(self, channels: int) -> "Problem":
        """With a copy of the filter that has each of its rows as one tap, and `channels` to a pixel."""
        a, b, item = self.a, self.b, self.b.item_bytes
        assert isinstance(a, Image)
        depth, per_vector = a.x.taps * channels, 16 // math.gcd(16, channels * item)
        rows = a.taps // a.x.taps
        filter_y = Window(rows, a.x.taps * b.tap_stride, rows)
        filter_x = Window(a.x.taps, b.tap_stride, round_up(a.x.taps, per_vector))
        pixels = Image(
            b.address, b.dtype, self.n, filter_y, filter_x, b.depth, Linear(0), b.row_stride, b.k_stride
        )
        problem, job = self._copy(pixels, channels)
        line = filter_x.outputs * channels * item
        weights = Matrix(job.target, b.dtype, b.rows, depth, Linear(0), rows * line, Linear(item), rows, line)
        return replace(problem, b=weights, pitch=depth)

    def quantised(self) -> "Problem":
        """With activations of 16 bits replaced by their fp8 copy and its scales."""
        if not self.scales or self.scales.a:
            return self
        assert isinstance(self.a, Matrix)
        rows, blocks, depth = self.a.rows, scale_blocks(self.k), round_up(self.k, 16)
        problem, codes = self.reserve(self.max_m * blocks * SCALE_BLOCK)
        problem, scales = problem.reserve(self.max_m * blocks * 4)
        return replace(
            problem,
            a=Matrix(codes, self.dtype, rows, depth, Linear(0), blocks * SCALE_BLOCK, Linear(1)),
            scales=replace(
                self.scales, a=Matrix(scales, "float32", rows, blocks, Linear(0), 4 * blocks, Linear(4))
            ),
            quantise=Quantise(self.a, codes, scales, self.max_m),
            pitch=depth,
        )

    def with_quantised_rows(self) -> "Problem":
        """Turn a product of 16-bit rows into one of their codes, whose first step is a `row_scale`."""
        if not self.row_quantisation:
            return self
        assert isinstance(self.a, Matrix)
        # TMA is fastest on rows that start a 128-byte line.
        depth, row_bytes = round_up(self.k, 16), round_up(self.k, 128)
        problem, target = self.reserve(self.max_m * row_bytes)
        problem, scales = problem.reserve(self.max_m * 4)
        codes = Matrix(target, self.dtype, self.a.rows, depth, Linear(0), row_bytes, Linear(1))
        reserved = problem.workspace_bytes - self.workspace_bytes
        return replace(
            problem,
            a=codes,
            step_operands=(StepOperand(scales, "float32", "row"),) * self.sums_per_output
            + self.step_operands,
            quantise_rows=QuantiseRows(self.a, codes, scales, self.row_quantisation.fixed_scale, reserved),
            pitch=depth,
        )

    def with_bit_counts(self) -> "Problem":
        """For xor from and: popc(a ^ b) = popc(a) + popc(b) - 2 popc(a & b)."""
        original = problem_of(self.workload)
        problem, of_a = self.reserve(4 * self.batch * self.max_m)
        problem, of_b = problem.reserve(4 * self.batch * self.n)
        counts = BitCount(original.a, of_a, self.max_m), BitCount(original.b, of_b, self.n)
        return replace(problem, bit_counts=counts)


@lru_cache(maxsize=1024)
def problem_of(workload: Workload) -> Problem:
    gemm = lower(workload)
    gemm = gemm.in_phases or gemm
    if (planes := gemm.by_plane) and planes.a.transposable and planes.b.alignment == 16:
        gemm = planes if planes.batch == 1 or planes.max_m >= _LEAST_PLANE else gemm
    inherited = {field.name: getattr(gemm, field.name) for field in fields(Gemm)}
    return Problem(**inherited, pitch=gemm.b.depth).quantised().with_quantised_rows()
