"""The CPU kernel as a TVM function: one thread's share of the output blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cpu.blocking import Blocking
from warptune_tuner.kernels.cpu.blocks import Blocks, ceil_div, pointer_to, span
from warptune_tuner.kernels.cpu.further import write_further_outputs, write_group_values, write_heads
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import memory_dtype
from warptune_tuner.kernels.cpu.operands import Span, div, mod
from warptune_tuner.kernels.lowering import is_one_product, lowering_of
from warptune_tuner.ops import op_part


def parameters(workload: Workload) -> list[Expr]:
    """(inputs..., out, sizes..., scratch, m, thread). Only a workload with formulas has `sizes`."""
    tensors = [
        pointer_to(each.name, memory_dtype(each.dtype)) for each in (*workload.inputs, workload.output)
    ]
    sizes = [tirx.Var(name, "int64") for name in workload.ranges if workload.has_formulas]
    return [
        *tensors,
        *sizes,
        pointer_to("scratch", "float32"),
        tirx.Var("m", "int64"),
        tirx.Var("thread", "int64"),
    ]


def program(plan: Blocking, name: str) -> Any:
    params = parameters(plan.workload)
    kernel = Blocks(plan, params)
    if not is_one_product(plan.workload) or lowering_of(plan.workload).has_own_cpu:
        op_part(plan.workload.op, "cpu")(kernel, plan.workload, params[-1])
    elif kernel.gemm.groups:
        _visit_groups(kernel, params[-1])
    elif kernel.gemm.column_groups:
        _visit_images(kernel, params[-1], kernel.gemm.column_groups.images)
    elif kernel.gemm.further or kernel.gemm.rotary:
        _visit_rows(kernel, params[-1])
    else:
        _visit_blocks(kernel, params[-1])
    return tirx.PrimFunc(params, kernel.body.close()).with_attr("global_symbol", name)


@contextmanager
def row_blocks(kernel: Blocks, thread: Expr, m: Expr) -> Iterator[tuple[Span, Expr]]:
    """Loop over this thread's blocks. Yields a block's rows, and its place among the batches and columns."""
    plan, body = kernel.plan, kernel.body
    blocks_m = body.let(ceil_div(m, plan.tile_m), "blocks_m")
    blocks = blocks_m * (kernel.gemm.batch * plan.blocks_n)
    with body.loop("turn", ceil_div(blocks - thread, plan.threads)) as turn:
        block = body.let(turn * plan.threads + thread, "block")
        yield span(body, tirx.truncmod(block, blocks_m), plan.tile_m, m), tirx.truncdiv(block, blocks_m)


def _visit_blocks(kernel: Blocks, thread: Expr) -> None:
    with row_blocks(kernel, thread, kernel.m) as (rows, strip):
        batch = kernel.body.let(tirx.truncdiv(strip, kernel.plan.blocks_n), "batch")
        kernel.whole_block(batch, rows, tirx.truncmod(strip, kernel.plan.blocks_n))


def _visit_rows(kernel: Blocks, thread: Expr) -> None:
    with row_blocks(kernel, thread, kernel.m) as (rows, _):
        with kernel.body.loop("strip", ceil_div(kernel.gemm.n, kernel.plan.tile_n)) as strip:
            kernel.whole_block(index(0), rows, strip)
        with kernel.body.loop("row", rows.count) as row:
            write = write_heads if kernel.gemm.rotary else write_further_outputs
            write(kernel, kernel.body.let(rows.start + row))


def _visit_images(kernel: Blocks, thread: Expr, images: int) -> None:
    """A thread takes whole images, as it sums their columns afterwards."""
    plan, body, pixels = kernel.plan, kernel.body, kernel.gemm.max_m // images
    with body.loop("turn", ceil_div(images - thread, plan.threads)) as turn:
        image = body.let(turn * plan.threads + thread, "image")
        with (
            body.loop("block", ceil_div(pixels, plan.tile_m)) as block,
            body.loop("strip", ceil_div(kernel.gemm.n, plan.tile_n)) as strip,
        ):
            rows = span(body, block, plan.tile_m, index(pixels))
            kernel.whole_block(index(0), Span(image * pixels + rows.start, rows.count), strip)
        write_group_values(kernel, image)


def _visit_groups(kernel: Blocks, thread: Expr) -> None:
    """Threads take the blocks of all groups in turn. An offset that falls or passes m is clamped."""
    plan, body, groups = kernel.plan, kernel.body, kernel.gemm.groups
    assert groups
    ended, passed = (body.variable(name, index(0)) for name in ("ended", "passed"))
    with body.loop("group", groups.count) as group:
        start, offset = body.let(ended[0]), kernel.inputs[groups.routing.tensor][group].astype("int64")
        body.store(ended, 0, tirx.max(start, tirx.min(offset, kernel.m)))
        with body.loop("block", ceil_div(ended[0] - start, plan.tile_m) * plan.blocks_n) as block:
            with body.when(tirx.EQ(mod(passed[0], plan.threads), thread)):
                rows = span(body, div(block, plan.blocks_n), plan.tile_m, ended[0] - start)
                kernel.whole_block(group, Span(start + rows.start, rows.count), mod(block, plan.blocks_n))
            body.store(passed, 0, passed[0] + 1)
