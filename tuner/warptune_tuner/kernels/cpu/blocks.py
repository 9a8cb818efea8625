"""How a thread works out one block of a product."""

import itertools
from collections.abc import Callable
from functools import partial

import tvm
from tvm import tirx

from warptune_schemas import dtypes
from warptune_tuner.kernels.cpu import operands
from warptune_tuner.kernels.cpu.blocking import Blocking, layers
from warptune_tuner.kernels.cpu.ir import Body, Expr, index
from warptune_tuner.kernels.cpu.numbers import Functions, decode, encode, memory_dtype
from warptune_tuner.kernels.cpu.operands import Call, Loader, Span
from warptune_tuner.kernels.cpu.row_quantiser import codes_of, store_row_scales
from warptune_tuner.kernels.gemm import Gemm, StepOperand
from warptune_tuner.kernels.lowering import lower
from warptune_tuner.kernels.steps import apply_steps
from warptune_tuner.kernels.views import GATE_RUN, Stride, part_starts

Sink = Callable[[Expr, Expr, list[Expr]], None]
"""sink(row, column, sums) disposes of one finished element, which with a gate has two sums."""


def pointer_to(name: str, dtype: str) -> Expr:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))


def ceil_div(size: Expr, step: int) -> Expr:
    return tirx.truncdiv(index(size) + (step - 1), step)


def span(body: Body, position: Expr, step: int, extent: Expr) -> Span:
    start = body.let(position * step, "start")
    return Span(start, body.let(tirx.min(index(step), extent - start), "count"))


class Blocks:
    def __init__(self, plan: Blocking, params: list[Expr]) -> None:
        workload = plan.workload
        self.plan, self.body = plan, Body()
        *pointers, scratch, size, _ = params
        sizes = {name: pointers.pop() for name in reversed(workload.ranges) if workload.has_formulas}
        self.gemm, self.size = lower(workload), index(size)
        # A slice reaches further than its shape says, and no length is ever checked.
        buffers = [
            self.body.view(pointer, each.name, memory_dtype(each.dtype), size)
            for pointer, each in zip(pointers, (*workload.inputs, workload.output), strict=True)
        ]
        *self.inputs, self.out = buffers
        # Products of small integers are exact in float32 within one slice of k; bits are counted as words.
        self.panel_dtype = "int32" if workload.dtype == "int1" else "float32"
        self.sum_dtype = "int32" if dtypes.is_integer(workload.dtype) else "float32"
        self.scratch, offset = {}, 0
        whole = self.body.view(scratch, "scratch", "float32", plan.scratch_bytes // 4)
        for name, words in plan.scratch_words.items():
            dtype = {"sums": self.sum_dtype, "strides": "int64", "order": "int64"}.get(name, self.panel_dtype)
            if words:
                pointer = pointer_to(name + "_panel", dtype)
                self.body.emit(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, whole.ptr_to([offset]))))
                self.scratch[name] = self.body.view(pointer, name, dtype, words)
            offset += words
        given = {
            Stride(tensor, axis): self.body.let(self.scratch["strides"][index(4 * tensor + axis)], "stride")
            for tensor, axis in itertools.product(range(len(buffers) * bool(workload.strided)), range(4))
        }
        self.call = Call(buffers, size, given.__getitem__, sizes)
        self.m = self.call.length(self.gemm.a.rows.at(size))
        self.tile = self.body.registers("tile", f"{self.panel_dtype}x{plan.lanes}", plan.rows * plan.vectors)

    def finished(
        self, gemm: Gemm, call: Call, batch: Expr, row: Expr, column: Expr, sums: list[Expr]
    ) -> Expr:
        """An element after the epilogue's steps."""

        def read(operand: StepOperand) -> Expr:
            if terms := operand.terms:
                return self.body.mean(
                    terms, lambda at: call.buffers[operand.address.tensor][row * terms + at]
                )
            if operand.view:
                at = call.position(operand.view, batch, row, column)
            else:
                first = batch * operand.batch_items + operand.address.offset // operand.item_bytes
                at = first + {"column": column * operand.column_items, "row": row, "tensor": 0}[operand.reach]
            value = decode(call.buffers[operand.address.tensor][at], operand.dtype)
            for number, start in list(enumerate(part_starts(operand.parts)))[1:]:
                later = decode(call.buffers[operand.address.tensor + number][at - start], operand.dtype)
                value = tirx.if_then_else(at >= start, later, value)
            return value

        if not gemm.steps:
            return sums[0]
        values = [read(operand) for operand in gemm.step_operands]
        sums = [self.body.let(each.astype("float32")) for each in sums]
        return apply_steps(gemm.steps, sums, values, Functions(), self.body.let)

    def store(self, batch: Expr, row: Expr, column: Expr, sums: list[Expr]) -> None:
        """Finish an element of a workload that is one product, and write it to the output."""
        gemm, call = self.gemm, self.call
        total = self.finished(gemm, call, batch, row, column, sums)
        if fork := gemm.fork:
            total, other = total
            at = call.position(fork, batch, row, column)
            self.body.store(call.buffers[fork.address.tensor], at, self.convert(other))
        self.body.store(self.out, call.position(gemm.output, batch, row, column), self.convert(total))

    def whole_block(self, batch: Expr, rows: Span, strip: Expr) -> None:
        """Of a workload that is one product, from its inputs to its output."""
        gemm, call = self.gemm, self.call
        columns = span(self.body, strip, self.plan.tile_n, gemm.n)
        a, b = operands.loaders(call, gemm, batch)
        a = self.quantised_rows(gemm, call, batch, a, rows)
        self.multiply(gemm, a, b, rows, columns, layers(gemm.workload)[0][1], partial(self.store, batch))

    def quantised_rows(self, gemm: Gemm, call: Call, group: Expr, a: Loader, rows: Span) -> Loader:
        """If the product quantises its rows, store the scales of these and return a loader of their codes."""
        if not gemm.row_quantisation:
            return a
        address, scales = gemm.row_quantisation.fixed_scale, self.scratch["row_scales"]
        fixed = self.body.let(call.buffers[address.tensor][group], "fixed") if address else None
        store_row_scales(self.body, gemm, a, rows, fixed, scales)
        return codes_of(a, scales, gemm.dtype)

    def convert(self, total: Expr) -> Expr:
        workload = self.plan.workload
        if workload.result_dtype == "int32" and not (workload.steps or workload.quantises_rows):
            return total
        return encode(self.body, total.astype("float32"), workload.result_dtype)

    def multiply(
        self, gemm: Gemm, a: Loader, b: Loader, rows: Span, columns: Span, k: Expr, sink: Sink
    ) -> None:
        """One output block."""
        plan, body, sums = self.plan, self.body, self.scratch["sums"]
        row_tiles = body.let(ceil_div(rows.count, plan.rows), "row_tiles")
        column_tiles = body.let(ceil_div(columns.count, plan.columns), "column_tiles")
        with body.loop("i", row_tiles * plan.rows * plan.tile_n) as i:
            body.store(sums, i, tirx.const(0, self.sum_dtype))
        with body.loop("slice", ceil_div(k, plan.tile_k)) as position:
            depth = span(body, position, plan.tile_k, k)
            self.pack("a", a, rows, row_tiles * plan.rows, depth)
            self.pack("b", b, columns, column_tiles * plan.columns, depth)
            with body.loop("across", column_tiles) as across, body.loop("down", row_tiles) as down:
                self.register_tile(down * plan.rows, across, depth.count)
        parts, first, count = gemm.sums_per_output, columns.start, columns.count
        if parts > 1:
            first = body.let(tirx.truncdiv(first, parts))
            count = body.let(tirx.min(tirx.truncdiv(count, parts), gemm.output.columns - first))
        with body.loop("row", rows.count) as row, body.loop("column", count) as column:
            run = 1 if gemm.gates_neighbours else GATE_RUN
            at = row * plan.tile_n + column + tirx.truncdiv(column, run) * (run * (parts - 1))
            totals = [sums[at + run * part] for part in range(parts)]
            if gemm.row_quantisation:
                totals = [total.astype("float32") * self.scratch["row_scales"][row] for total in totals]
            sink(rows.start + row, first + column, totals)

    def pack(self, side: str, loader: Loader, lines: Span, padded: Expr, depth: Span) -> None:
        """A as [row, k]; B as [column tile, k, column]. Zeros pad them, as stale subnormals would be slow."""
        plan, body = self.plan, self.body

        def put(line: Expr, at: Expr, value: Expr) -> None:
            if side == "a":
                place = line * plan.a_stride + at
            else:
                tile, column = tirx.truncdiv(line, plan.columns), tirx.truncmod(line, plan.columns)
                place = (tile * plan.tile_k + at) * plan.columns + column
            body.store(self.scratch[side], place, value)

        loader(body, lines, depth, put)
        with body.loop("spare", padded - lines.count) as spare, body.loop("at", depth.count) as at:
            put(lines.count + spare, at, tirx.const(0, self.panel_dtype))

    def register_tile(self, first_row: Expr, across: Expr, depth: Expr) -> None:
        plan, body, tile = self.plan, self.body, self.tile
        a, b, sums = (self.scratch[name] for name in ("a", "b", "sums"))
        cells = list(enumerate(itertools.product(range(plan.rows), range(plan.vectors))))

        def vector(start: Expr) -> Expr:
            return tirx.Ramp(start, index(1), plan.lanes)

        for cell, _ in cells:
            body.store(tile, cell, tirx.Broadcast(tirx.const(0, self.panel_dtype), plan.lanes))
        with body.loop("at", depth) as at:
            a_at = body.let(first_row * plan.a_stride + at)
            b_at = body.let((across * plan.tile_k + at) * plan.columns)
            right = [body.let(b[vector(b_at + part * plan.lanes)], "right") for part in range(plan.vectors)]
            for cell, (row, part) in cells:
                if part == 0:
                    left = body.let(tirx.Broadcast(a[a_at + row * plan.a_stride], plan.lanes), "left")
                body.store(tile, cell, self.product(left, right[part]) + tile[cell])
        corner = body.let(first_row * plan.tile_n + across * plan.columns, "corner")
        for cell, (row, part) in cells:
            place = vector(corner + (row * plan.tile_n + part * plan.lanes))
            body.store(sums, place, sums[place] + tile[cell].astype(f"{self.sum_dtype}x{plan.lanes}"))

    def product(self, left: Expr, right: Expr) -> Expr:
        if self.gemm.bit_op:
            return tirx.popcount(left ^ right if self.gemm.bit_op == "xor" else left & right)
        return left * right
