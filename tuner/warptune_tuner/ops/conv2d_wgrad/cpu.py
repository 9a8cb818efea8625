"""A `conv2d_wgrad` on the CPU: a thread sums its block of the filter over all pixels."""

from functools import partial

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.kernels.cpu.blocks import Blocks, span
from warptune_tuner.kernels.cpu.elements import by_element, divide, under_window
from warptune_tuner.kernels.cpu.ir import Expr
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


CPU = _write
