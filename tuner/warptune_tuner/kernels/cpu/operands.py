"""Where each element of the equivalent matmul lies. conv2d is another loader, not another kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from warptune_schemas import dtypes
from warptune_schemas.workload import Conv2d, Matmul
from warptune_tuner.kernels.cpu.ir import Body, Expr, index
from warptune_tuner.kernels.cpu.numbers import decode

Put = Callable[[Expr, Expr, Expr], None]
"""put(line, k, value), with both coordinates counted from the start of the block."""


@dataclass(frozen=True)
class Span:
    start: Expr
    count: Expr


Loader = Callable[[Body, Span, Span, Put], None]
"""Hands every element of some lines (rows of A or columns of B) and a slice of k to `put`."""


def dense(buffer: Any, dtype: str, batch: Expr, lines: Expr, k: int, k_last: bool = True) -> Loader:
    """A matrix stored as [batch, lines, k] or [batch, k, lines], read in its order in memory."""

    def element(line: Expr, at: Expr) -> Expr:
        if not k_last:
            return decode(buffer[(batch * k + at) * lines + line], dtype)
        first = (batch * lines + line) * dtypes.storage_length(dtype, k)
        if dtype == "int1":
            return buffer[first + at]
        if dtypes.is_subbyte(dtype):
            nibble = (buffer[first + (at >> 3)] >> ((at & 7) * 4).astype("int32")) & 15
            return ((nibble ^ 8) - 8 if dtype == "int4" else nibble).astype("float32")
        return decode(buffer[first + at], dtype)

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        outer, inner = (span, depth) if k_last else (depth, span)
        with body.loop("i", outer.count) as i, body.loop("j", inner.count) as j:
            line, at = (i, j) if k_last else (j, i)
            put(line, at, element(span.start + line, depth.start + at))

    return load


def image(buffer: Any, conv: Conv2d, group: Expr) -> Loader:
    """The rows of the im2col matrix, with k in the filter's own order."""
    out_height, out_width = conv.out_size
    taps_high, taps_wide = conv.kernel
    channels = conv.in_channels // conv.groups
    div, mod = tirx.truncdiv, tirx.truncmod

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        # k is walked in runs that share the slower coordinates, so no element needs a division.
        run = channels if conv.layout == "nhwc" else taps_wide
        first_run = body.let(div(depth.start, run))
        runs = body.let(div(depth.start + depth.count - 1, run) - first_run + 1)
        with body.loop("line", span.count) as line:
            pixel = span.start + line
            picture = body.let(div(pixel, out_height * out_width), "picture")
            top = body.let(mod(div(pixel, out_width), out_height) * conv.stride[0] - conv.padding[0], "top")
            left = body.let(mod(pixel, out_width) * conv.stride[1] - conv.padding[1], "left")
            with body.loop("run", runs) as step:
                outer = body.let(first_run + step)
                begin = body.let(tirx.max(depth.start - outer * run, index(0)))
                end = tirx.min(depth.start + depth.count - outer * run, index(run))
                with body.loop("j", end - begin) as j:
                    value = element(picture, top, left, outer, begin + j)
                    put(line, outer * run + begin + j - depth.start, value)

    def element(picture: Expr, top: Expr, left: Expr, outer: Expr, inner: Expr) -> Expr:
        if conv.layout == "nhwc":
            tap_y, tap_x, channel = div(outer, taps_wide), mod(outer, taps_wide), inner
        else:
            channel, tap_y, tap_x = div(outer, taps_high), mod(outer, taps_high), inner
        y, x = top + tap_y * conv.dilation[0], left + tap_x * conv.dilation[1]
        channel = group * channels + channel
        if conv.layout == "nhwc":
            at = ((picture * conv.height + y) * conv.width + x) * conv.in_channels + channel
        else:
            at = ((picture * conv.in_channels + channel) * conv.height + y) * conv.width + x
        inside = tirx.all(y >= 0, y < conv.height, x >= 0, x < conv.width)
        return tirx.if_then_else(inside, decode(buffer[at], conv.dtype), tirx.const(0, "float32"))

    return load


def loaders(workload: Matmul | Conv2d, a: Any, b: Any, batch: Expr, m: Expr) -> tuple[Loader, Loader]:
    _, _, n, k = workload.extents
    if isinstance(workload, Conv2d):
        return image(a, workload, batch), dense(b, workload.dtype, batch, n, k)
    return (
        dense(a, workload.dtype, batch, m, k, k_last=workload.a_layout == "mk"),
        dense(b, workload.dtype, batch, n, k, k_last=workload.b_layout == "nk"),
    )


def output_position(
    workload: Matmul | Conv2d, batch: Expr, m: Expr, row: Expr, column: Expr
) -> tuple[Expr, Expr]:
    """(the index in the output, the index in a per-column operand)."""
    n = workload.extents[2]
    if isinstance(workload, Matmul):
        return (batch * m + row) * n + column, column
    channel = batch * n + column
    if workload.layout == "nhwc":
        return row * workload.out_channels + channel, channel
    pixels = workload.out_size[0] * workload.out_size[1]
    plane = tirx.truncdiv(row, pixels) * workload.out_channels + channel
    return plane * pixels + tirx.truncmod(row, pixels), channel
