"""Running an output step on the CPU."""

import math
from collections.abc import Callable
from contextlib import nullcontext

from tvm import tirx

from warptune_schemas.steps import SUM_RUN
from warptune_tuner.kernels.cpu.blocks import Blocks
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import Functions, decode, encode
from warptune_tuner.kernels.cpu.operands import div, mod
from warptune_tuner.kernels.steps import STEPS, Moments
from warptune_tuner.kernels.views import Address


def write_further_outputs(kernel: Blocks, row: Expr) -> None:
    """From a row of `out` that this thread has finished."""
    body, call, out, further = kernel.body, kernel.call, kernel.gemm.output, kernel.gemm.further
    assert further
    step, n = further.step, out.columns

    def value(column: Expr) -> Expr:
        return body.let(decode(kernel.out[call.position(out, index(0), row, column)], out.dtype))

    of_row = []
    if step.moments:
        mean = body.mean(n, value) if step.moments == "centred" else tirx.const(0, "float32")
        of_row = [Moments(mean, body.mean(n, lambda column: (x := value(column) - mean) * x))]
    with body.loop("column", n) as column:
        operands = [
            decode(call.buffers[each.address.tensor][column if each.reach == "column" else 0], each.dtype)
            for each in further.operands
        ]
        result = encode(
            body, step.apply(Functions(), value(column), *of_row, *operands), further.elements.dtype
        )
        body.store(call.buffers[further.elements.address.tensor], row * n + column, result)
    if further.run_means and (term := step.run_term):
        with body.loop("run", n // SUM_RUN) as run:
            mean = body.mean(SUM_RUN, lambda at: term(value(run * SUM_RUN + at)))
            body.store(call.buffers[further.run_means.tensor], row * (n // SUM_RUN) + run, mean)


def write_heads(kernel: Blocks, row: Expr) -> None:
    """From a row of `out` that this thread has finished."""
    body, rotary = kernel.body, kernel.gemm.rotary
    assert rotary
    heads, dtype = rotary.heads, kernel.gemm.output.dtype
    position = body.let(kernel.call.buffers[rotary.position.tensor][0]) if rotary.position else index(0)
    fits = tirx.all(position >= 0, position < (heads.cache_length or 1))
    groups = (0, heads.query_heads), (heads.query_heads, heads.kv_heads), (heads.rotated, heads.kv_heads)
    for side, (target, (first, count)) in enumerate(zip(rotary.targets, groups, strict=False)):
        with body.when(fits) if side else nullcontext(), body.loop("head", count) as head:
            value = _head_values(kernel, row, first + head, side)
            line = (row * count + head) * (heads.cache_length or 1) + position if side else row * count + head
            with body.loop("column", heads.dim) as column:
                result = encode(
                    body, tirx.Select(fits, value(column), tirx.const(math.nan, "float32")), dtype
                )
                body.store(kernel.call.buffers[target.tensor], line * heads.dim + column, result)


def _head_values(kernel: Blocks, row: Expr, head: Expr, side: int) -> Callable[[Expr], Expr]:
    """By column, what becomes of a head of the queries, the keys or the values."""
    body, call, out, rotary = kernel.body, kernel.call, kernel.gemm.output, kernel.gemm.rotary
    assert rotary
    dim = rotary.heads.dim

    def read(address: Address, at: Expr) -> Expr:
        return decode(call.buffers[address.tensor][at], out.dtype)

    def plain(column: Expr) -> Expr:
        return body.let(decode(kernel.out[call.position(out, index(0), row, head * dim + column)], out.dtype))

    if side == 2:
        return plain
    mean_square = body.mean(dim, lambda column: (x := plain(column)) * x) if rotary.epsilon else None

    def normed(column: Expr) -> Expr:
        if not rotary.epsilon:
            return plain(column)
        operands = read(rotary.weights[side], column), call.buffers[rotary.epsilon.tensor][0]
        return STEPS["rms_norm"].apply(Functions(), plain(column), Moments(0, mean_square), *operands)

    def rotated(column: Expr) -> Expr:
        other = body.let(normed(mod(column + dim // 2, dim)))
        turned = tirx.Select(column < dim // 2, -other, other)
        tables = (read(each, row * dim + column) for each in (rotary.cos, rotary.sin))
        return STEPS["rotary"].apply(Functions(), normed(column), turned, *tables)

    return rotated


def write_group_values(kernel: Blocks, image: Expr) -> None:
    """From an image of `out` that this thread has finished."""
    body, call, out, groups = kernel.body, kernel.call, kernel.gemm.output, kernel.gemm.column_groups
    assert groups
    pixels, width = kernel.gemm.max_m // groups.images, out.columns // groups.count
    with body.loop("group", groups.count) as group:

        def value(at: Expr) -> Expr:
            row, column = image * pixels + div(at, width), group * width + mod(at, width)
            return body.let(decode(kernel.out[call.position(out, index(0), row, column)], out.dtype))

        mean = body.mean(pixels * width, value)
        moments = Moments(mean, body.mean(pixels * width, lambda at: (x := value(at) - mean) * x))
        operands = [call.buffers[each.address.tensor][0] for each in groups.operands]
        values = [body.let(each) for each in groups.step.apply(Functions(), moments, *operands)]
        with body.loop("column", width) as column:
            for line, result in enumerate(values):
                at = (image * len(values) + line) * out.columns + group * width + column
                body.store(call.buffers[groups.target.tensor], at, result)
