"""The reference of a `matmul_chain` on a GPU."""

from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_schemas.workload import MatmulChain
from warptune_tuner.measure.cuda.draws import Draw, typical_size, weight_draw
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, in_bands
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.tasks import type_code
from warptune_tuner.ops.matmul.oracle import matmul_task


def _draws(chain: MatmulChain, small_integers: bool) -> dict[int, Draw]:
    dtype, k = chain.dtype, chain.k
    if small_integers:
        first = Draw(dtype, density=min(0.75, 1024 / k), row_values=k)
        # A chain's sums feed further sums, so each has few terms.
        weights = [Draw(dtype, density=min(0.75, 4 / depth), row_values=depth) for _, depth in chain.layers]
        scales = [Draw(argument.dtype, density=1.0) for argument in chain.inputs[1 + len(weights) :]]
        return dict(enumerate([first, *weights, *scales]))
    layers = [weight_draw(dtype, depth) for _, depth in chain.layers]
    factors = [typical_size(dtype) / size for _, size in layers[:-1]] * dtypes.is_integer(dtype)
    scales = [Draw("float32", factor, factor / 4) for factor in factors]
    return dict(enumerate([Draw(dtype, row_values=k), *(draw for draw, _ in layers), *scales]))


def _expectation(gpu: Gpu, chain: MatmulChain, inputs: Sequence[int], exact: bool) -> Expectation:
    tasks, depth = [], len(chain.layers)
    for index in range(depth):
        scales = inputs[1 + depth + index :][:1]
        whole = exact and (index == 0 or chain.activation in ("none", "relu"))
        task = matmul_task(chain.layer(index), [inputs[0], inputs[1 + index], *scales], whole)
        if index:
            task.a_type, task.a_strides = type_code("expected"), (0, task.channels, 0, 0, 1)
            task.a_banded = True
        if index + 1 < depth:
            task.is_hidden, task.out_type = True, type_code(chain.dtype)
        tasks.append(task)
    return in_bands(gpu, chain, tasks)


ORACLE = DeviceReference(_draws, _expectation)
