"""The test inputs and the reference of `moe`."""

from collections.abc import Sequence

import numpy as np

from warptune_runtime.reference.bounds import (
    FLOAT32_ROUNDING,
    Arithmetic,
    in_float32,
    rounded_interval,
    stored,
)
from warptune_runtime.reference.draws import Array, Case
from warptune_runtime.reference.inputs import draw_routing, make_case
from warptune_runtime.reference.miniature import MATRICES, ROUTED_ROWS, column_axis, draw_small, repeated
from warptune_runtime.reference.ops import Call, Miniature, Reference
from warptune_runtime.reference.ops.grouped_matmul import group_share
from warptune_runtime.reference.products import by_name, scaled_product
from warptune_runtime.reference.routing import Routing, popularity
from warptune_schemas.experts import Moe


def _routing(layer: Moe, m: int, routing: Routing, small: bool) -> dict[str, Array]:
    """All-to-one repeats an id within a token, and has ids of no expert."""
    rng = np.random.default_rng(m)
    shape, shares = (m, layer.top_k), popularity(layer.experts, routing, rng)
    if routing == "all-to-one":
        strays = rng.choice([-1, layer.experts, -(2**31), 2**31 - 1], shape)
        ids = np.where(rng.random(shape) < 0.1, strays, shares.argmax())
    else:
        # The first to arrive of exponential clocks is a weighted draw without replacement.
        ids = (rng.exponential(size=(m, layer.experts)) / shares).argsort()[:, : layer.top_k]
    weights = rng.choice([-1.0, 1.0, 2.0], shape) if small else rng.uniform(0.1, 1.0, shape)
    return {"expert_ids": ids.astype(np.int32), "expert_weights": weights.astype(np.float32)}


def _as_stored(layer: Moe, inputs: Sequence[Array]) -> list[Array]:
    """The inputs of `layer.in_rows()` as the layer arranges them. Each may be a period of its argument."""
    stored = dict(by_name(layer, inputs))
    for name, array in stored.items():
        if layer.interleaved and name.startswith("gate_up"):
            gating = np.arange(min(layer.intermediate, array.shape[1]))
            array = array.take(np.stack([gating, gating + layer.intermediate], 1).ravel(), 1, mode="wrap")
        is_transposed = layer.b_layout == "kn" and name in ("gate_up", "down")
        stored[name] = np.ascontiguousarray(array.swapaxes(1, 2)) if is_transposed else array
    return list(stored.values())


def _in_rows(layer: Moe, inputs: Sequence[Array]) -> list[Array]:
    """The other way round."""
    plain = dict(by_name(layer, inputs))
    for name, array in plain.items():
        array = array.swapaxes(1, 2) if layer.b_layout == "kn" and name in ("gate_up", "down") else array
        is_paired = layer.interleaved and name.startswith("gate_up")
        plain[name] = np.concatenate([array[:, ::2], array[:, 1::2]], 1) if is_paired else array
    return list(plain.values())


def _case(
    layer: Moe, m: int, rng: np.random.Generator, small_integers: bool, routes: dict[str, Array]
) -> Case:
    names = [argument.name for argument in layer.inputs]
    pairs = {names.index(name): (array, array) for name, array in routes.items()}
    for number, product in enumerate(layer.products(m)):
        places, drawn = layer.places(number), make_case(product, m, rng, small_integers)
        for argument, ours, plain in zip(product.inputs, *drawn, strict=True):
            if argument.name in places:
                pairs[places[argument.name]] = ours, plain
    given, wide = (_as_stored(layer, [pairs[at][side] for at in range(len(names))]) for side in (0, 1))
    return given, wide


def _values(
    layer: Moe, inputs: Sequence[Array], arithmetic: Arithmetic, hidden_columns: Array | slice = slice(None)
) -> tuple[Array, Array]:
    """Each product is rounded to 16 bits, and the weighted sum is in float32.

    If the first weights are given in part, `hidden_columns` says which result each column repeats.
    """
    inputs = _in_rows(layer, inputs)
    ids, weights = (by_name(layer, inputs)[name] for name in ("expert_ids", "expert_weights"))
    totals, errors = np.zeros((2, len(ids), inputs[2].shape[1]))
    for expert in np.unique(ids[(ids >= 0) & (ids < layer.experts)]):
        tokens, slots = np.nonzero(ids == expert)
        hidden: dict[str, Array] = {}
        carried = None
        for number, product in enumerate(layer.products()):
            own = group_share(
                product, {name: inputs[at] for name, at in layer.places(number).items()}, expert, tokens
            )
            values, carried = scaled_product(product, own | hidden, arithmetic, carried)
            rounded = rounded_interval(values, in_float32(values, carried), layer.hidden_dtype)
            hidden["a"], carried = (each if number else each[:, hidden_columns] for each in rounded)
        assert carried is not None
        weight, sizes = weights[tokens, slots, None].astype(np.float64), np.abs(hidden["a"]) + carried
        np.add.at(totals, tokens, weight * hidden["a"])
        np.add.at(errors, tokens, np.abs(weight) * (carried + sizes * (layer.top_k + 1) * FLOAT32_ROUNDING))
    return totals, errors


def _miniature(layer: Moe, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    experts, tokens = min(layer.experts, MATRICES), min(layer.max_size, ROUTED_ROWS)
    names, columns = [each.name for each in layer.inputs], list(map(column_axis, layer.products(tokens)))
    routes = draw_routing(layer, tokens, "uniform", small_integers)
    ids = routes["expert_ids"] = routes["expert_ids"] % experts
    pairs = {names.index(name): (array, array) for name, array in routes.items()}
    for number, product in enumerate(layer.products(tokens)):
        _, *drawn = draw_small(product, {"groups": experts}, [columns[number]], small_integers)
        own = dict(zip((each.name for each in product.inputs), zip(*drawn, strict=True), strict=True))
        pairs |= {at: own[name] for name, at in layer.places(number).items()}
    periods, plain = ([pairs[at][side] for at in range(len(names))] for side in (0, 1))

    def call_at(size: int) -> Call:
        # Each token goes to any of the experts that repeat those of the small case.
        first, inputs = repeated(ids, (size, layer.top_k)), _as_stored(layer, periods)
        skipped = np.random.default_rng(size).integers(0, -(-(layer.experts - first) // experts))
        inputs[names.index("expert_ids")] = (first + experts * skipped).astype(np.int32)
        return Call(inputs, [np.arange(size) % tokens, columns[1].sources])

    values, errors = _values(layer.in_rows(), plain, arithmetic, hidden_columns=columns[0].sources)
    return Miniature(*stored(values, errors, layer.result_dtype), call_at)


REFERENCE = Reference(_case, _values, _miniature, _routing)
