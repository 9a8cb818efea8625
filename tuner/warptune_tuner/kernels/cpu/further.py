"""Running an output step on the CPU."""

from tvm import tirx

from warptune_schemas.steps import SUM_RUN
from warptune_tuner.kernels.cpu.blocks import Blocks
from warptune_tuner.kernels.cpu.ir import Expr, index
from warptune_tuner.kernels.cpu.numbers import Functions, decode, encode
from warptune_tuner.kernels.cpu.operands import div, mod
from warptune_tuner.kernels.steps import Moments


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
        result = encode(body, step.apply(Functions(), value(column), *of_row, *operands), out.dtype)
        body.store(call.buffers[further.elements.address.tensor], row * n + column, result)
    if further.run_means and (term := step.run_term):
        with body.loop("run", n // SUM_RUN) as run:
            mean = body.mean(SUM_RUN, lambda at: term(value(run * SUM_RUN + at)))
            body.store(call.buffers[further.run_means.tensor], row * (n // SUM_RUN) + run, mean)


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
