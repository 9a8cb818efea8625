"""What an expert layer launches round its two products: the sort by expert, and the weighted sum."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.experts import Moe
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch, Program
from warptune_tuner.kernels.cuda.scheduler.grouped import before_lane
from warptune_tuner.kernels.lowering import call_size
from warptune_tuner.kernels.views import ceil_div, round_up
from warptune_tuner.ops.moe.lowering import layer_memory

_IDS_AT_ONCE = 8
_SORT_THREADS = 1024
_SUM_THREADS = 128
_RESULTS_AT_ONCE = 8


def _sort(kernel: Kernel, layer: Moe) -> None:
    """A block for each expert counts the pairs below its own and lists its own, with no atomics."""
    memory, expert, threads = layer_memory(layer), kernel.block, kernel.geometry.threads
    pairs, lane = kernel.extent(call_size(layer)) * layer.top_k, kernel.lane
    at_once = min(_IDS_AT_ONCE, ceil_div(layer.extents[1], threads))

    def visit(act: Callable[[Expr, Expr, Expr], None]) -> None:
        with ir.loop(kernel.thread, pairs, at_once * threads) as first:
            own = [first + at * threads for at in range(at_once)]
            ids = [
                isa.load_global(kernel.pointer(memory.ids) + wide(pair) * 4, 4, pair < pairs)[0]
                for pair in own
            ]
            for pair, chosen in zip(own, ids, strict=True):
                act(
                    pair,
                    ir.all_of(pair < pairs, chosen < u32(expert)),
                    ir.all_of(pair < pairs, ir.equal(chosen, u32(expert))),
                )

    def count(_: Expr, is_below: Expr, is_own: Expr) -> None:
        for total, counts in ((below, is_below), (mine, is_own)):
            ir.assign(total, total + ir.select(counts, 1, 0))

    def place(pair: Expr, _: Expr, is_own: Expr) -> None:
        with ir.when(is_own):
            isa.store_global(kernel.pointer(memory.order) + wide(row) * 4, [u32(pair)], 4)
            isa.store_global(kernel.pointer(memory.rows) + wide(pair) * 4, [u32(row)], 4)
            ir.assign(row, row + 1)

    kernel.wait_for_previous()
    kernel.launch_next()
    below, mine = ir.variable(0), ir.variable(0)
    visit(count)
    lower_below, lower_mine = (before_lane(each, lane, operator.add) for each in (below, mine))
    with ir.when(ir.equal(lane, 31)):
        isa.store_shared(
            kernel.shared + 8 * kernel.warp, [u32(lower_below + below), u32(lower_mine + mine)], 8
        )
    isa.sync_block()
    row = ir.variable(lower_mine)
    for warp in range(threads // 32):
        of_below, of_mine = (ir.cast("int32", word) for word in isa.load_shared(kernel.shared + 8 * warp, 8))
        ir.assign(row, row + of_below + ir.select(kernel.warp > warp, of_mine, 0))
    end = kernel.pointer(memory.offsets) + wide(expert) * 4
    isa.store_global(end, [u32(row + mine)], 4, ir.equal(kernel.thread, threads - 1))
    with ir.when(mine > 0):
        visit(place)


def _sum_width(layer: Moe) -> int:
    return math.gcd(layer.hidden, 128 // dtypes.BITS[layer.result_dtype])


def _weighted_sum(kernel: Kernel, layer: Moe, by_pair: bool) -> None:
    """A thread adds a few columns of a token's results, in the order of its `expert_ids`."""
    memory, width, item = layer_memory(layer), _sum_width(layer), dtypes.item_bytes(layer.result_dtype)
    stretch, token = ir.digits(kernel.block, ceil_div(layer.hidden, width * _SUM_THREADS))
    column = ir.let((stretch * _SUM_THREADS + kernel.thread) * width)
    kernel.wait_for_previous()
    kernel.launch_next()
    with ir.when(column < layer.hidden):
        totals = ir.zeros(width, "float32")
        for first in range(0, layer.top_k, _RESULTS_AT_ONCE):
            pairs = [
                token * layer.top_k + at for at in range(first, min(layer.top_k, first + _RESULTS_AT_ONCE))
            ]
            tables = memory.ids, memory.weights, *[memory.rows] * (not by_pair)
            routes = [
                [isa.load_global(kernel.pointer(each) + wide(pair) * 4, 4)[0] for each in tables]
                for pair in pairs
            ]
            terms = []
            for pair, (chosen, weight, *row) in zip(pairs, routes, strict=True):
                served, start = chosen < u32(layer.experts), wide(row[0] if row else pair) * layer.hidden
                source = kernel.pointer(memory.results) + (start + wide(column)) * 2
                terms.append((ir.select(served, weight, u32(0)), isa.load_global(source, 2 * width, served)))
            for weight, words in terms:
                for at, total in enumerate(totals):
                    value = convert.to_float(words[at // 2], layer.hidden_dtype, at % 2)
                    ir.assign(total, total + isa.as_float(weight) * value)
        target = kernel.pointer(memory.out) + (wide(token) * layer.hidden + wide(column)) * item
        isa.store_global(target, convert.pack(totals, layer.result_dtype), width * item)


def _renamed(program: Program, prefix: str) -> list[Launch]:
    return [
        replace(
            each,
            function=each.function.with_attr(
                "global_symbol", f"{prefix}_{each.function.attrs['global_symbol']}"
            ),
        )
        for each in program.launches
    ]


def layer_program(layer: Moe, device: Device, by_pair: bool, products: Sequence[Program]) -> Program:
    launches, capability = (
        [*_renamed(products[0], "gate_up"), *_renamed(products[1], "down")],
        device.capability,
    )
    if not by_pair:
        threads = min(_SORT_THREADS, round_up(ceil_div(layer.extents[1], 4), 32))
        geometry = Geometry(Grid(layer.experts), threads, threads // 4)
        launches.insert(0, define("sort", geometry, capability, lambda kernel: _sort(kernel, layer)))
    across = ceil_div(layer.hidden, _sum_width(layer) * _SUM_THREADS)
    grid = Grid(layer.max_size * across, 1, across) if layer.span else Grid(layer.max_size * across)
    launches.append(
        define(
            "sum",
            Geometry(grid, _SUM_THREADS),
            capability,
            lambda kernel: _weighted_sum(kernel, layer, by_pair),
        )
    )
    # The products run in turn, so they share the rest of the workspace.
    return Program(
        layer,
        tuple(launches),
        layer_memory(layer).free.offset + max(each.workspace_bytes for each in products),
    )
