"""A `conv2d_wgrad` on the CPU: a thread sums its block of the filter over all pixels."""

from functools import partial

from tvm import tirx

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.kernels.cpu.blocks import Blocks, ceil_div, span
from warptune_tuner.kernels.cpu.elements import by_element, divide, under_window
from warptune_tuner.kernels.cpu.ir import Expr
from warptune_tuner.kernels.cpu.numbers import decode, encode
from warptune_tuner.kernels.cpu.program import row_blocks
from warptune_tuner.kernels.views import Image
from warptune_tuner.ops.conv2d_wgrad.lowering import images_of


def _write(kernel: Blocks, conv: Conv2dWgrad, thread: Expr) -> None:
    body, gemm, (x, dy) = kernel.body, kernel.gemm, images_of(conv)
    with row_blocks(kernel, thread, kernel.m) as (rows, strip):
        group, strip = map(body.let, divide(strip, kernel.plan.blocks_n))

        def element(image: Image, row: Expr, pixel: Expr) -> Expr:
            tap, channel = (
                divide(row, image.depth) if conv.layout == "nhwc" else divide(row, image.taps)[::-1]
            )
            down, across = divide(tap, image.x.taps)
            offsets = down * image.y.dilation, across * image.x.dilation
            return under_window(kernel.call, image, group, pixel, offsets, channel)

        a, b = (by_element(partial(element, image)) for image in (x, dy))
        columns, pixels = span(body, strip, kernel.plan.tile_n, gemm.n), dy.rows.at(kernel.size)
        kernel.multiply(gemm, a, b, rows, columns, pixels, partial(kernel.store, group))
    if conv.further_outputs:
        _write_bias_gradient(kernel, conv, dy, thread)


def _write_bias_gradient(kernel: Blocks, conv: Conv2dWgrad, dy: Image, thread: Expr) -> None:
    body, buffers, threads = kernel.body, kernel.call.buffers, kernel.plan.threads
    with body.loop("turn", ceil_div(conv.groups - thread, threads)) as turn:
        channel, total = body.let(turn * threads + thread), body.variable("total", tirx.const(0, "float32"))
        with body.loop("pixel", dy.rows.at(kernel.size)) as pixel:
            body.store(total, 0, total[0] + decode(buffers[0][pixel * conv.groups + channel], conv.dtype))
        body.store(buffers[conv.further_places.start], channel, encode(body, total[0], conv.result_dtype))


CPU = _write
