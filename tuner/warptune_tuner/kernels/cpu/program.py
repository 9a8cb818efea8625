"""The CPU kernel as a TVM function: one thread's share of the output blocks."""

from dataclasses import replace
from typing import Any

from tvm import tirx

from warptune_schemas import dtypes
from warptune_schemas.experts import Moe
from warptune_schemas.workload import MatmulChain, Workload
from warptune_tuner.kernels.cpu import operands
from warptune_tuner.kernels.cpu.blocking import Blocking
from warptune_tuner.kernels.cpu.blocks import Blocks, Sink, ceil_div, pointer_to, span
from warptune_tuner.kernels.cpu.experts import expert_layer, visit_groups
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import Functions, decode, encode, memory_dtype
from warptune_tuner.kernels.cpu.operands import Span
from warptune_tuner.kernels.lowering import dense_matrix
from warptune_tuner.kernels.steps import apply_steps
from warptune_tuner.kernels.views import Linear


def parameters(workload: Workload) -> list[Expr]:
    """(inputs..., out, scratch, m, thread), as the launcher passes them."""
    tensors = [
        pointer_to(each.name, memory_dtype(each.dtype)) for each in (*workload.inputs, workload.output)
    ]
    return [*tensors, pointer_to("scratch", "float32"), tirx.Var("m", "int64"), tirx.Var("thread", "int64")]


def program(plan: Blocking, name: str) -> Any:
    params = parameters(plan.workload)
    kernel = Blocks(plan, params)
    (visit_groups if plan.workload.op == "grouped_matmul" else _visit_blocks)(kernel, params[-1])
    return tirx.PrimFunc(params, kernel.body.close()).with_attr("global_symbol", name)


def _visit_blocks(kernel: Blocks, thread: Expr) -> None:
    plan, body, workload = kernel.plan, kernel.body, kernel.plan.workload
    blocks_m = body.let(ceil_div(kernel.m, plan.tile_m), "blocks_m")
    blocks = blocks_m * (kernel.gemm.batch * plan.blocks_n)
    with body.loop("turn", ceil_div(blocks - thread, plan.threads)) as turn:
        block = body.let(turn * plan.threads + thread, "block")
        rows = span(body, tirx.truncmod(block, blocks_m), plan.tile_m, kernel.m)
        if isinstance(workload, MatmulChain):
            _chain(kernel, workload, rows)
        elif isinstance(workload, Moe):
            expert_layer(kernel, workload, rows)
        else:
            strip = tirx.truncdiv(block, blocks_m)
            batch = body.let(tirx.truncdiv(strip, plan.blocks_n), "batch")
            kernel.whole_block(batch, rows, tirx.truncmod(strip, plan.blocks_n))


def _chain(kernel: Blocks, chain: MatmulChain, rows: Span) -> None:
    a, own = (
        operands.matrix(kernel.call, dense_matrix(0, chain.dtype, Linear(chain.m), chain.k), index(0)),
        rows,
    )
    for layer, (n, k) in enumerate(chain.layers):
        between = kernel.scratch["odd" if layer % 2 else "even"]
        b = operands.matrix(kernel.call, dense_matrix(1 + layer, chain.dtype, Linear(n), k), index(0))

        def sink(
            row: Expr,
            column: Expr,
            sums: list[Expr],
            layer: int = layer,
            n: int = n,
            between: Any = between,
        ) -> None:
            (total,) = sums
            if layer + 1 == len(chain.layers):
                kernel.body.store(kernel.out, (rows.start + row) * n + column, kernel.convert(total))
            else:
                kernel.body.store(
                    between, row * n + column, _requantised(kernel, chain, layer, column, total)
                )

        with kernel.body.loop("strip", -(-n // kernel.plan.tile_n)) as strip:
            columns = span(kernel.body, strip, kernel.plan.tile_n, n)
            kernel.multiply(kernel.gemm, a, b, own, columns, k, _from_row(own.start, sink))
        hidden = dense_matrix(0, "float32", Linear(kernel.plan.tile_m), n)
        a = operands.matrix(replace(kernel.call, buffers=[between]), hidden, index(0))
        own = Span(index(0), rows.count)


def _requantised(kernel: Blocks, chain: MatmulChain, layer: int, column: Expr, total: Expr) -> Expr:
    steps: list[str] = [] if chain.activation == "none" else [chain.activation]
    scales = []
    if dtypes.is_integer(chain.dtype):
        steps, scales = ["scale", *steps], [kernel.inputs[1 + len(chain.layers) + layer][column]]
    value = apply_steps(steps, kernel.body.let(total.astype("float32")), scales, Functions(), kernel.body.let)
    return decode(encode(kernel.body, value, chain.dtype), chain.dtype)


def _from_row(first: Expr, sink: Sink) -> Sink:
    return lambda row, column, sums: sink(row - first, column, sums)
