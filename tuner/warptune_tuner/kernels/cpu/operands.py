"""Where each element of a `Gemm` lies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from warptune_schemas import dtypes
from warptune_schemas.formula import Length, evaluate
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_tuner.kernels.cpu.ir import Body, Expr, index
from warptune_tuner.kernels.cpu.numbers import decode, encode, u32
from warptune_tuner.kernels.cpu.weights import sixteen_weights
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.views import (
    GATE_RUN,
    Image,
    Linear,
    Matrix,
    Output,
    Quantised,
    Stride,
    part_starts,
)

Put = Callable[[Expr, Expr, Expr], None]
"""put(line, k, value), with both coordinates counted from the start of the block."""

div, mod = tirx.truncdiv, tirx.truncmod
_FUNCTIONS = {"//": div, "min": tirx.min, "max": tirx.max}


@dataclass(frozen=True)
class Span:
    start: Expr
    count: Expr


Loader = Callable[[Body, Span, Span, Put], None]
"""Hands every element of some lines (rows of A or columns of B) and a slice of k to `put`."""


@dataclass(frozen=True)
class Call:
    """A call's flat buffers, its size, and the strides that it gives, in items."""

    buffers: Sequence[Any]
    size: Expr
    given: Callable[[Stride], Expr]
    sizes: Mapping[str, Expr] = field(default_factory=dict)
    """Of a workload with formulas."""

    def length(self, value: Length) -> Expr:
        return index(evaluate(value, self.sizes, _FUNCTIONS))

    def items(self, stride: Linear | Stride, item_bytes: int) -> Expr:
        if isinstance(stride, Stride):
            return self.given(stride)
        return self.length(Linear(stride.base // item_bytes, stride.per_m // item_bytes).at(self.size))

    def position(self, view: Output, batch: Expr, row: Expr, column: Expr) -> Expr:
        item = view.item_bytes
        at = batch * self.items(view.batch_step, item) + column * self.length(view.column_stride // item)
        if view.plane_stride:
            rows = self.length(view.plane_rows)
            at, row = at + div(row, rows) * self.length(view.plane_stride // item), mod(row, rows)
        return at + row * self.items(view.row_step, item) + self.length(view.address.offset // item)


def _stored_row(view: Matrix, line: Expr) -> Expr:
    if half := view.gate_rows:
        pair = div(line, 2 * GATE_RUN) * GATE_RUN + mod(line, GATE_RUN)
        line = tirx.min(pair, index(half - 1)) + mod(div(line, GATE_RUN), 2) * half
    return div(line, view.repeat) if view.repeat > 1 else line


def quantised(call: Call, view: Quantised, batch: Expr) -> Loader:
    start = batch * math.prod(view.layout.shape) if view.batch_stride.base else 0

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        # A slice of k starts at a multiple of 16, and may end inside one.
        with body.loop("line", span.count) as line, body.loop("run", div(depth.count + 15, 16)) as run:
            row, first = body.let(_stored_row(view, span.start + line)), body.let(depth.start + 16 * run)
            weights = sixteen_weights(body, call.buffers[view.address.tensor], view.layout, start, row, first)
            with body.loop("j", tirx.min(index(16), depth.count - 16 * run)) as j:
                put(line, 16 * run + j, weights(j))

    return load


def matrix(call: Call, view: Matrix, batch: Expr) -> Loader:
    """Read in its order in memory. A filter's taps and channels together are one contiguous k."""
    buffer, dtype, item = call.buffers[view.address.tensor], view.dtype, view.item_bytes
    k_last = view.k_major or view.taps > 1

    def element(line: Expr, at: Expr) -> Expr:
        line = _stored_row(view, line)
        first = batch * call.items(view.batch_step, item) + line * call.items(view.row_step, item)
        if dtype == "int1":
            return buffer[first + at]
        if dtypes.is_subbyte(dtype):
            nibble = (buffer[first + (at >> 3)] >> ((at & 7) * 4).astype("int32")) & 15
            return ((nibble ^ 8) - 8 if dtype == "int4" else nibble).astype("float32")
        return decode(buffer[first + (at if k_last else at * call.items(view.k_step, item))], dtype)

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        outer, inner = (span, depth) if k_last else (depth, span)
        with body.loop("i", outer.count) as i, body.loop("j", inner.count) as j:
            line, at = (i, j) if k_last else (j, i)
            put(line, at, element(span.start + line, depth.start + at))

    return load


def _digits(value: Expr, radices: Sequence[Expr]) -> list[Expr]:
    """Split an index, fastest part first. The last part takes the rest."""
    parts = []
    for radix in radices:
        parts.append(mod(value, radix))
        value = div(value, radix)
    return [*parts, value]


def image(call: Call, view: Image, group: Expr, channels_last: bool) -> Loader:
    """The rows of the im2col matrix, with k in the filter's own order."""
    buffer, windows = call.buffers[view.address.tensor], view.windows

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        # k is walked in runs that share the slower coordinates, so no element needs a division.
        run = view.depth if channels_last else view.x.taps
        first_run = body.let(div(depth.start, run))
        runs = body.let(div(depth.start + depth.count - 1, run) - first_run + 1)
        with body.loop("line", span.count) as line:
            *outputs, picture = _digits(span.start + line, [call.length(each.outputs) for each in windows])
            picture = body.let(picture, "picture")
            corner = [
                body.let(place * window.stride - window.padding, "corner")
                for place, window in zip(outputs, windows, strict=True)
            ]
            with body.loop("run", runs) as step:
                outer = body.let(first_run + step)
                begin = body.let(tirx.max(depth.start - outer * run, index(0)))
                end = tirx.min(depth.start + depth.count - outer * run, index(run))
                with body.loop("j", end - begin) as j:
                    value = element(picture, corner, outer, begin + j)
                    put(line, outer * run + begin + j - depth.start, value)

    def element(picture: Expr, corner: Sequence[Expr], outer: Expr, inner: Expr) -> Expr:
        if channels_last:
            *taps, channel = *_digits(outer, [each.taps for each in windows[:-1]]), inner
        else:
            *taps, channel = inner, *_digits(outer, [each.taps for each in windows[1:]])
        pixel = [first + tap * each.dilation for first, tap, each in zip(corner, taps, windows, strict=True)]
        strides = view.batch_stride.base, view.image_stride, view.k_stride.base
        steps = (window.step_bytes for window in windows)
        stored = [
            div(at, each.upsample) if each.upsample > 1 else at
            for at, each in zip(pixel, windows, strict=True)
        ]
        places = zip((group, picture, channel, *stored), (*strides, *steps), strict=True)
        at = sum(place * call.length(stride // view.item_bytes) for place, stride in places)
        below = (at < call.length(each.size * each.upsample) for at, each in zip(pixel, windows, strict=True))
        inside = tirx.all(*(place >= 0 for place in pixel), *below)
        return tirx.if_then_else(inside, decode(buffer[at], view.dtype), tirx.const(0, "float32"))

    return load


def _by_block(load_block: Callable[[Body, Expr, Expr, Span, Callable[[Expr, Expr], None]], None]) -> Loader:
    """`load_block` takes a line, the number of a block of k, and the part of that block to hand over."""

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        first, end = body.let(div(depth.start, SCALE_BLOCK)), body.let(depth.start + depth.count)
        with (
            body.loop("line", span.count) as line,
            body.loop("step", div(end - 1, SCALE_BLOCK) + 1 - first) as step,
        ):
            block = body.let(first + step)
            start = body.let(tirx.max(block * SCALE_BLOCK, depth.start))
            part = Span(start, body.let(tirx.min((block + 1) * SCALE_BLOCK, end) - start))
            load_block(
                body,
                span.start + line,
                block,
                part,
                lambda at, value: put(line, start - depth.start + at, value),
            )

    return load


def _scaled(codes: Loader, scales: Loader) -> Loader:
    def load_block(
        body: Body, line: Expr, block: Expr, part: Span, put: Callable[[Expr, Expr], None]
    ) -> None:
        def times(_: Expr, __: Expr, scale: Expr) -> None:
            scale = body.let(scale, "scale")
            codes(body, Span(line, index(1)), part, lambda _, at, value: put(at, value * scale))

        scales(body, Span(line, index(1)), Span(block, index(1)), times)

    return _by_block(load_block)


def largest_magnitude(body: Body, values: Loader, line: Expr, depth: Span) -> Expr:
    """The bits of a float32. They are compared as integers, so that a NaN is the largest."""
    largest = body.variable("largest", u32(0))

    def note(_: Expr, __: Expr, value: Expr) -> None:
        body.store(largest, 0, tirx.max(largest[0], tirx.reinterpret("uint32", value) & u32(0x7FFFFFFF)))

    values(body, Span(line, index(1)), depth, note)
    return largest[0]


def _through_fp8(values: Loader, k: int) -> Loader:
    """Each block is scaled by the least power of two that brings it within e4m3, and rounded to that."""

    def load_block(
        body: Body, line: Expr, block: Expr, part: Span, put: Callable[[Expr, Expr], None]
    ) -> None:
        whole = Span(block * SCALE_BLOCK, tirx.min(index(SCALE_BLOCK), k - block * SCALE_BLOCK))
        row, largest = Span(line, index(1)), largest_magnitude(body, values, line, whole)
        # The largest code is 1.75 * 2^8, so a mantissa above 1.75 carries.
        exponent = tirx.max((largest + u32(0x1FFFFF)) >> u32(23), u32(9)) - u32(8)
        bits = tirx.Select(largest < u32(0x7F800000), exponent << u32(23), u32(0x7FC00000))
        scale, fp8 = body.let(tirx.reinterpret("float32", bits), "scale"), "float8_e4m3fn"
        values(
            body,
            row,
            part,
            lambda _, at, value: put(at, decode(encode(body, value / scale, fp8), fp8) * scale),
        )

    return _by_block(load_block)


def _weights(call: Call, view: Matrix, batch: Expr) -> Loader:
    if not view.parts:
        return quantised(call, view, batch) if isinstance(view, Quantised) else matrix(call, view, batch)

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        with body.loop("line", span.count) as line:
            row = body.let(_stored_row(view, span.start + line), "row")
            for number, first in enumerate(part_starts(view.parts)):
                with body.when(tirx.all(row >= first, row < first + view.parts[number])):
                    _weights(call, view.part(number), batch)(
                        body, Span(row - first, index(1)), depth, lambda _, at, value: put(line, at, value)
                    )

    return load


def loaders(call: Call, gemm: Gemm, batch: Expr) -> tuple[Loader, Loader]:
    a, b = gemm.a, gemm.b
    of_a = image(call, a, batch, b.k_major) if isinstance(a, Image) else matrix(call, a, batch)
    of_b = _weights(call, b, batch)
    if not (scales := gemm.scales):
        return of_a, of_b
    of_a = _scaled(of_a, matrix(call, scales.a, batch)) if scales.a else _through_fp8(of_a, gemm.k)
    return of_a, _scaled(of_b, matrix(call, scales.b, batch))
