"""`attention` on the CPU: a thread takes a block of one head's queries through all the keys."""

from typing import Any

from tvm import tirx

from warptune_schemas.workload import Attention
from warptune_tuner.kernels.cpu.blocks import Blocks, ceil_div, span
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import decode
from warptune_tuner.kernels.cpu.operands import Span, div, mod
from warptune_tuner.kernels.views import Stride
from warptune_tuner.ops.attention.layout import MASK, K, Q, V

_HIDDEN = float("-inf")


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


def _exp(value: Expr) -> Expr:
    return tirx.call_pure_extern("float32", "expf", value)


class _Head:
    """Each row keeps its largest score so far, the total of its weights, and its weighted values."""

    def __init__(self, kernel: Blocks, attention: Attention, sequence: Expr, head: Expr, rows: Span) -> None:
        self._kernel, self._body, self._attention = kernel, kernel.body, attention
        self._sequence, self._head, self._rows = sequence, head, rows
        self._key_head = kernel.body.let(div(head, attention.group))
        self._softmax, self._weighted = kernel.scratch["softmax"], kernel.scratch["weighted"]

    def _at(self, tensor: int, first: Expr, second: Expr, last: Expr) -> Expr:
        strides = [self._kernel.call.given(Stride(tensor, axis)) for axis in (3, 2, 1, 0)]
        last = last * strides[3] if tensor == MASK and self._attention.mask else last
        return self._sequence * strides[0] + first * strides[1] + second * strides[2] + last

    def _read(self, tensor: int, first: Expr, second: Expr, last: Expr) -> Expr:
        stored = self._kernel.inputs[tensor][self._at(tensor, first, second, last)]
        return decode(stored, self._attention.inputs[tensor].dtype)

    def _bias(self, query: Expr, key: Expr) -> Expr:
        bias = self._read(MASK, self._head, query, key) if self._attention.mask else _float(0)
        if self._attention.mask == "bool":
            bias = tirx.Select(bias > _float(0), _float(0), _float(_HIDDEN))
        return tirx.Select(key > query, _float(_HIDDEN), bias) if self._attention.causal else bias

    def _copy(self, target: Any, tensor: int, positions: Span, head: Expr, left: Expr, width: Expr) -> None:
        with (
            self._body.loop("position", positions.count) as position,
            self._body.loop("column", width) as column,
        ):
            value = self._read(tensor, positions.start + position, head, left + column)
            self._body.store(target, position * self._kernel.plan.tile_k + column, value)

    def write(self, keys: Expr) -> None:
        body, depth, plan = self._body, self._attention.head_dim, self._kernel.plan
        with body.loop("row", self._rows.count) as row:
            body.store(self._softmax, 2 * row, tirx.min_value("float32"))
            body.store(self._softmax, 2 * row + 1, _float(0))
            with body.loop("column", depth) as column:
                body.store(self._weighted, row * depth + column, _float(0))
        if self._attention.causal:
            keys = body.let(tirx.min(keys, self._rows.start + self._rows.count))
        with body.loop("block", ceil_div(keys, plan.tile_n)) as block:
            columns = span(body, block, plan.tile_n, keys)
            self._scores(columns)
            with body.loop("row", self._rows.count) as row:
                self._weigh(row, columns)
        with body.loop("row", self._rows.count) as row, body.loop("column", depth) as column:
            total = self._softmax[2 * row + 1]
            value = tirx.Select(
                tirx.EQ(total, _float(0)), total, self._weighted[row * depth + column] / total
            )
            at = self._at(len(self._attention.inputs), self._rows.start + row, self._head, column)
            body.store(self._kernel.out, at, self._kernel.convert(value))

    def _scores(self, columns: Span) -> None:
        body, plan, depth = self._body, self._kernel.plan, self._attention.head_dim
        a, b, scores = (self._kernel.scratch[name] for name in ("a", "b", "sums"))
        with body.loop("slice", ceil_div(depth, plan.tile_k)) as number:
            part = span(body, number, plan.tile_k, index(depth))
            self._copy(a, Q, self._rows, self._head, part.start, part.count)
            self._copy(b, K, columns, self._key_head, part.start, part.count)
            with body.loop("row", self._rows.count) as row, body.loop("key", columns.count) as key:
                at = row * plan.tile_n + key
                total = body.variable("total", tirx.Select(number > 0, scores[at], _float(0)))
                with body.loop("k", part.count) as k:
                    body.store(total, 0, total[0] + a[row * plan.tile_k + k] * b[key * plan.tile_k + k])
                body.store(scores, at, total[0])

    def _weigh(self, row: Expr, columns: Span) -> None:
        body, depth, scores = self._body, self._attention.head_dim, self._kernel.scratch["sums"]
        first, before = row * self._kernel.plan.tile_n, body.let(self._softmax[2 * row])
        with body.loop("key", columns.count) as key:
            bias = body.let(self._bias(self._rows.start + row, columns.start + key))
            score = scores[first + key] * _float(self._attention.scale) + bias
            body.store(scores, first + key, tirx.Select(tirx.EQ(bias, _float(_HIDDEN)), bias, score))
            body.store(self._softmax, 2 * row, tirx.max(self._softmax[2 * row], scores[first + key]))
        largest = body.let(self._softmax[2 * row])
        decay = body.let(_exp(before - largest))
        body.store(self._softmax, 2 * row + 1, self._softmax[2 * row + 1] * decay)
        with body.loop("column", depth) as column:
            body.store(self._weighted, row * depth + column, self._weighted[row * depth + column] * decay)
        # A hidden key's value may be NaN, so it is not even multiplied by 0.
        with (
            body.loop("key", columns.count) as key,
            body.when(tirx.Not(tirx.EQ(scores[first + key], _float(_HIDDEN)))),
        ):
            weight = body.let(_exp(scores[first + key] - largest))
            body.store(self._softmax, 2 * row + 1, self._softmax[2 * row + 1] + weight)
            with body.loop("column", depth) as column:
                term = weight * self._read(V, columns.start + key, self._key_head, column)
                body.store(self._weighted, row * depth + column, self._weighted[row * depth + column] + term)


def _visit(kernel: Blocks, attention: Attention, thread: Expr) -> None:
    body, plan = kernel.body, kernel.plan
    batch, queries, keys = map(kernel.call.length, attention.lengths)
    blocks = body.let(ceil_div(queries, plan.tile_m), "blocks")
    with body.loop("turn", ceil_div(blocks * batch * attention.heads - thread, plan.threads)) as turn:
        number = body.let(turn * plan.threads + thread)
        heads, rows = (
            body.let(tirx.truncdiv(number, blocks)),
            span(body, tirx.truncmod(number, blocks), plan.tile_m, queries),
        )
        sequence, head = body.let(div(heads, attention.heads)), body.let(mod(heads, attention.heads))
        _Head(kernel, attention, sequence, head, rows).write(keys)


CPU = _visit
