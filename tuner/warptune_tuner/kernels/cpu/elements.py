"""Loaders that fetch one element at a time, for operands whose k lies in no simple order."""

from collections.abc import Callable

from tvm import tirx

from warptune_tuner.kernels.cpu.ir import Body, Expr
from warptune_tuner.kernels.cpu.numbers import decode
from warptune_tuner.kernels.cpu.operands import Call, Loader, Put, Span, div, mod
from warptune_tuner.kernels.views import Image


def divide(value: Expr, by: Expr) -> tuple[Expr, Expr]:
    return div(value, by), mod(value, by)


def by_element(element: Callable[[Expr, Expr], Expr]) -> Loader:
    """`element` takes a line and a k."""

    def load(body: Body, span: Span, depth: Span, put: Put) -> None:
        with body.loop("line", span.count) as line, body.loop("at", depth.count) as at:
            put(line, at, element(span.start + line, depth.start + at))

    return load


def under_window(
    call: Call, view: Image, group: Expr, pixel: Expr, offsets: tuple[Expr, Expr], channel: Expr
) -> Expr:
    """The value at these offsets from the start of an output pixel's window, or zero in the padding."""
    y, x = view.y, view.x
    line, column = divide(pixel, call.length(x.outputs))
    image, line = divide(line, call.length(y.outputs))
    down, across = line * y.stride - y.padding + offsets[0], column * x.stride - x.padding + offsets[1]
    strides = view.batch_stride.base, view.image_stride, y.step_bytes, x.step_bytes, view.k_stride.base
    places = zip((group, image, down, across, channel), strides, strict=True)
    at = sum(place * call.length(stride // view.item_bytes) for place, stride in places)
    inside = tirx.all(down >= 0, down < call.length(y.size), across >= 0, across < call.length(x.size))
    value = decode(call.buffers[view.address.tensor][at], view.dtype)
    return tirx.if_then_else(inside, value, tirx.const(0, "float32"))
