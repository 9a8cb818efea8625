"""The reference of a `moe` on a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from warptune_runtime.reference.results import TENSOR_CORES
from warptune_runtime.reference.routing import group_rows
from warptune_schemas import dtypes
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_tuner.measure.cuda.draws import Draw, random_draws, small_integer_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, worked_out
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import type_code
from warptune_tuner.ops.grouped_matmul.oracle import expected_rows, uploaded

_LAYER_TOLERANCE = 2**-5
"""Of the error's norm. Bounds widen through a layer's two products, most of all in fp8."""
_RESCALED_FP8_TOLERANCE = 2**-4
"""One last bit of a hidden row's largest value changes its scale, which rounds the whole row anew."""


def layer_tolerance(layer: Moe) -> float:
    is_rescaled = layer.quantises_rows and not layer.fixed_scale
    return _RESCALED_FP8_TOLERANCE if is_rescaled and layer.dtype != "int8" else _LAYER_TOLERANCE


def _draws(layer: Moe, small_integers: bool) -> dict[int, Draw]:
    draws: dict[int, Draw] = {}
    for number, product in enumerate(layer.products()):
        # A layer's sums feed further sums, so each has few terms.
        own = small_integer_draws(product, 16) if small_integers else random_draws(product)
        places = layer.places(number)
        draws |= {places[each.name]: own[at] for at, each in enumerate(product.inputs) if each.name in places}
    return draws


def _strides(layer: Moe, product: GroupedMatmul) -> dict[str, Any]:
    return {"b_strides": (product.n * product.k, 1, 0, product.n)} if layer.b_layout == "kn" else {}


def _in_halves(gpu: Gpu, layer: Moe, addresses: Mapping[str, int]) -> dict[str, Memory]:
    """Copies of the first product's interleaved arguments, with the gating columns first."""
    up, copies = layer.products()[0], {}
    for argument in (each for each in up.inputs if each.name not in ("a", "offsets")):
        is_in_rows = argument.name == "b" and layer.b_layout == "nk"
        size, column = argument.bytes_at(0), dtypes.item_bytes(argument.dtype) * (up.k if is_in_rows else 1)
        copies[argument.name], own, run = Memory(size), Memory(size // 2), layer.intermediate * column
        for half in (0, 1):
            source, target = (
                addresses[argument.name] + half * column,
                copies[argument.name].address + half * run,
            )
            gpu.launch(
                "copy_rows",
                gpu.blocks_for(size),
                own.address,
                column,
                source,
                2 * column,
                column,
                size // (2 * column),
            )
            gpu.launch(
                "copy_rows", gpu.blocks_for(size), target, 2 * run, own.address, run, run, size // (2 * run)
            )
        gpu.synchronize()
    return copies


def _expectation(gpu: Gpu, layer: Moe, inputs: Sequence[int], exact: bool) -> Expectation:
    named, m = dict(zip((each.name for each in layer.inputs), inputs, strict=True)), layer.max_size
    ids = np.frombuffer(gpu.read(named["expert_ids"], 4 * m * layer.top_k), np.int32)
    served = np.flatnonzero((ids >= 0) & (ids < layer.experts))
    order = served[ids[served].argsort(kind="stable")]
    groups = group_rows(np.bincount(ids[served], minlength=layer.experts).cumsum(), len(order))
    up, down = layer.products()
    of_up, of_down = ({name: inputs[at] for name, at in layer.places(number).items()} for number in (0, 1))
    halves = _in_halves(gpu, layer, of_up) if layer.interleaved else {}
    of_up |= {name: memory.address for name, memory in halves.items()}
    hidden = expected_rows(
        gpu, up, of_up, groups, order // layer.top_k, exact, is_hidden=1, **_strides(layer, up)
    )
    error = TENSOR_CORES.sum_error(down.dtype, down.k)
    results = expected_rows(
        gpu,
        down,
        of_down | {"a": hidden.address},
        groups,
        np.arange(len(order)),
        exact,
        is_hidden=1,
        a_type=type_code("expected"),
        sum_error=error,
        **_strides(layer, down),
    )
    places = np.full(len(ids), -1)
    places[order] = np.arange(len(order))
    rows, expected = uploaded(gpu, places), Memory(8 * m * layer.hidden)
    expectation = worked_out(m, layer.hidden, layer.result_dtype, expected)
    (task,) = expectation.tasks
    task.a, task.a_rows = results.address, rows.address
    gpu.launch("weighted_sum", gpu.blocks_for(m * layer.hidden), task, named["expert_weights"], layer.top_k)
    gpu.synchronize()
    return expectation


ORACLE = DeviceReference(_draws, _expectation, layer_tolerance)
