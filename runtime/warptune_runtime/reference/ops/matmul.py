"""The test inputs and the reference of `matmul`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, through_epilogue
from warptune_runtime.reference.draws import Array, Case, product_case
from warptune_runtime.reference.miniature import MATRICES, ROWS, column_axis, dense_miniature
from warptune_runtime.reference.ops import Call, Miniature, Reference
from warptune_runtime.reference.products import by_name, plain_product, scaled_product
from warptune_schemas.matmul import Matmul
from warptune_schemas.preparing import split_prepared


def _in_parts(workload: Matmul, joined: list[Array]) -> list[Array]:
    """Each in memory of its own."""
    arrays = []
    for array, places in zip(joined, workload.input_places, strict=True):
        if len(places) == 1:
            arrays.append(array)
        elif places[0] in workload.prepared:
            arrays += split_prepared(array, list(workload.prepared.values()))
        else:
            arrays += [each.copy() for each in np.split(array, np.cumsum(workload.parts[:-1]))]
    return arrays


def _case(workload: Matmul, m: int, rng: np.random.Generator, small: bool, routes: dict[str, Array]) -> Case:
    ours, plain = product_case(workload.joined(), m, rng, small, routes)
    return _in_parts(workload, ours), _in_parts(workload.dequantised(), plain)


def _values(workload: Matmul, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    def multiply(a: Array, b: Array) -> Array:
        left = a if workload.a_layout == "mk" else a.swapaxes(-1, -2)
        right = b if workload.b_layout == "kn" else b.swapaxes(-1, -2)
        if workload.dtype == "int1" and workload.bit_op == "xor":
            return np.asarray(left @ (1 - right) + (1 - left) @ right)
        return np.asarray(left @ right)

    if workload.block_scale or workload.quantise_from:
        b = inputs[1].T if workload.b_layout == "kn" else inputs[1]
        return scaled_product(workload, by_name(workload, inputs) | {"b": b}, arithmetic)
    values, errors = plain_product(workload, multiply, inputs[0], inputs[1], arithmetic)
    return through_epilogue(workload, values, errors, inputs[2:], arithmetic)


def _with_heads(workload: Matmul, plain: Miniature) -> Miniature:
    """The operands of `rotary` change nothing in `out`, so they come from a case with one head of each."""
    assert workload.head_dim
    few = {"m": min(workload.max_size, ROWS), "n": 3 * workload.head_dim, "k": 16, "kv_heads": 1}
    heads = workload.model_dump(include={"head_dim", "head_norm", "cache_length"}) | few
    small = Matmul(**heads, dtype=workload.result_dtype, epilogue=("rotary",))
    periods = product_case(small, small.max_size, np.random.default_rng(0), False, {})[0][2:]

    def call_at(size: int) -> Call:
        call = plain.call_at(size)
        return replace(call, inputs=[*call.inputs, *periods])

    return replace(plain, call_at=call_at)


def _miniature(workload: Matmul, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    if workload.rotary_heads:
        return _with_heads(workload, _miniature(workload.without_rotary(), small_integers, arithmetic))
    fields = {"m": min(workload.max_size, ROWS), "batch": min(workload.batch, MATRICES)}
    return dense_miniature(workload, fields, [column_axis(workload)], small_integers, arithmetic)


REFERENCE = Reference(_case, _values, _miniature)
