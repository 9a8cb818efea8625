"""A `matmul_chain` on the CPU: a thread takes its rows through every layer."""

from dataclasses import replace
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.workload import MatmulChain
from warptune_tuner.kernels.cpu import operands
from warptune_tuner.kernels.cpu.blocks import Blocks, Sink, span
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import Functions, decode, encode
from warptune_tuner.kernels.cpu.operands import Span
from warptune_tuner.kernels.cpu.program import row_blocks
from warptune_tuner.kernels.lowering import dense_matrix
from warptune_tuner.kernels.steps import apply_steps
from warptune_tuner.kernels.views import Linear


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


def _visit(kernel: Blocks, chain: MatmulChain, thread: Expr) -> None:
    with row_blocks(kernel, thread, kernel.m) as (rows, _):
        _chain(kernel, chain, rows)


CPU = _visit
