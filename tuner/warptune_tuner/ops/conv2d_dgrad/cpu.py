"""A `conv2d_dgrad` on the CPU: a thread takes its block of rows through every phase."""

from tvm import tirx

from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_tuner.kernels.cpu.blocks import Blocks, span
from warptune_tuner.kernels.cpu.elements import by_element, divide, under_window
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import decode
from warptune_tuner.kernels.cpu.program import row_blocks
from warptune_tuner.kernels.phases import Phase
from warptune_tuner.ops.conv2d_dgrad.lowering import dy_image, phases_of


def _write(kernel: Blocks, conv: Conv2dDgrad, thread: Expr) -> None:
    body, call, gemm = kernel.body, kernel.call, kernel.gemm
    phases, dy, weights = phases_of(conv), dy_image(conv), gemm.b
    with row_blocks(kernel, thread, kernel.m) as (rows, strip), body.loop("phase", phases.count) as number:
        group, strip = map(body.let, divide(strip, kernel.plan.blocks_n))
        phase = Phase(phases, number, divide)

        def of_dy(row: Expr, k: Expr) -> Expr:
            tap, channel = divide(k, dy.depth)
            return under_window(call, dy, group, row, phase.offsets(tap), channel)

        def of_filter(row: Expr, k: Expr) -> Expr:
            tap, channel = divide(k, dy.depth)
            places = group, row, phase.filter_tap(tap), channel, 1
            strides = weights.batch_stride.base, weights.row_stride, weights.tap_stride
            terms = zip(places, (*strides, weights.k_stride.base, weights.address.offset), strict=True)
            at = sum(place * index(stride // weights.item_bytes) for place, stride in terms)
            return decode(call.buffers[weights.address.tensor][at], weights.dtype)

        def sink(row: Expr, column: Expr, sums: list[Expr]) -> None:
            pixel, inside = phase.pixel(row, call.length)
            with body.when(tirx.all(tirx.const(True), *inside)):
                kernel.store(group, body.let(pixel), column, sums)

        columns, k = span(body, strip, kernel.plan.tile_n, gemm.n), body.let(phase.taps * dy.depth)
        kernel.multiply(gemm, by_element(of_dy), by_element(of_filter), rows, columns, k, sink)


CPU = _write
