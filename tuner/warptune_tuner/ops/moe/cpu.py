"""A `moe` on the CPU."""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from warptune_schemas.experts import Moe
from warptune_tuner.kernels.cpu import operands
from warptune_tuner.kernels.cpu.blocks import Blocks, Sink, ceil_div, span
from warptune_tuner.kernels.cpu.ir import Body, Expr, index
from warptune_tuner.kernels.cpu.numbers import decode, encode
from warptune_tuner.kernels.cpu.operands import Loader, Put, Span, div
from warptune_tuner.kernels.cpu.program import row_blocks
from warptune_tuner.kernels.lowering import dense_matrix, lower
from warptune_tuner.kernels.views import Linear
from warptune_tuner.ops.moe.lowering import as_stored


def _gathered(loader: Loader, source_row: Callable[[Expr], Expr]) -> Loader:
    def load(body: Body, lines: Span, depth: Span, put: Put) -> None:
        with body.loop("line", lines.count) as line:
            source = Span(body.let(source_row(lines.start + line)), index(1))
            loader(body, source, depth, lambda _, at, value: put(line, at, value))

    return load


def _product(
    kernel: Blocks,
    layer: Moe,
    number: int,
    expert: Expr,
    rows: Span,
    token: Callable[[Expr], Expr],
    sink: Sink,
) -> None:
    """`rows` count the expert's listed pairs, and `sink` takes them from 0, with one rounded value."""
    body, plan, product = kernel.body, kernel.plan, layer.products(kernel.plan.tile_m)[number]
    gemm, places = as_stored(lower(product), layer), layer.places(number)
    own = [
        kernel.inputs[places[each.name]] if each.name in places else kernel.scratch["hidden"]
        for each in product.inputs
    ]
    call = replace(kernel.call, buffers=own)
    if number:
        gemm = replace(gemm, a=dense_matrix(0, "float32", Linear(plan.tile_m), product.k))
    (a, b), listed = operands.loaders(call, gemm, expert), Span(index(0), rows.count)
    a = kernel.quantised_rows(gemm, call, expert, a if number else _gathered(a, token), listed)

    def finish(row: Expr, column: Expr, sums: list[Expr]) -> None:
        value = kernel.finished(gemm, call, expert, row, column, sums)
        sink(row, column, [decode(encode(body, value, layer.hidden_dtype), layer.hidden_dtype)])

    with body.loop("strip", -(-gemm.n // plan.tile_n)) as strip:
        columns = span(body, strip, plan.tile_n, gemm.n)
        kernel.multiply(gemm, a, b, listed, columns, product.k, finish)


def _layer(kernel: Blocks, layer: Moe, tokens: Span) -> None:
    """One thread takes these tokens through every expert in order, so threads share nothing."""
    plan, body, names = kernel.plan, kernel.body, [each.name for each in layer.inputs]
    ids, weights = (kernel.inputs[names.index(name)] for name in ("expert_ids", "expert_weights"))
    order, hidden, totals = (kernel.scratch[name] for name in ("order", "hidden", "totals"))
    with body.loop("i", tokens.count * layer.hidden) as i:
        body.store(totals, i, tirx.const(0, "float32"))
    with body.loop("expert", layer.experts) as expert:
        listed = body.variable("listed", index(0))
        with body.loop("pair", tokens.count * layer.top_k) as own:
            pair = body.let(tokens.start * layer.top_k + own)
            with body.when(tirx.EQ(ids[pair].astype("int64"), expert)):
                body.store(order, listed[0], pair)
                body.store(listed, 0, listed[0] + 1)
        with body.loop("part", ceil_div(listed[0], plan.tile_m)) as part:
            rows = span(body, part, plan.tile_m, listed[0])

            def token(row: Expr) -> Expr:
                return div(order[rows.start + row], layer.top_k)

            def keep(row: Expr, column: Expr, values: list[Expr]) -> None:
                body.store(hidden, row * layer.intermediate + column, values[0])

            def add(row: Expr, column: Expr, values: list[Expr]) -> None:
                at = body.let((token(row) - tokens.start) * layer.hidden + column)
                body.store(totals, at, totals[at] + weights[order[rows.start + row]] * values[0])

            for number, sink in enumerate((keep, add)):
                _product(kernel, layer, number, expert, rows, token, sink)
    with body.loop("i", tokens.count * layer.hidden) as i:
        body.store(kernel.out, tokens.start * layer.hidden + i, kernel.convert(totals[i]))


def _visit(kernel: Blocks, layer: Moe, thread: Expr) -> None:
    with row_blocks(kernel, thread, kernel.size) as (tokens, _):
        _layer(kernel, layer, tokens)


CPU = _visit
