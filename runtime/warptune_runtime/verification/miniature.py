"""A small case that stands for a call of any size.

The call's inputs repeat the small case's along rows, columns, pixels and experts, but never along k. Each
element of its output then equals one of the small case's, which the reference works out in milliseconds.
Periods are prime, so a value that is read or written a whole number of tiles from its place still shows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warptune_runtime.reference.inputs import Array, make_case
from warptune_runtime.reference.results import Arithmetic, expected
from warptune_runtime.reference.routing import draw_routing
from warptune_schemas.arguments import Argument
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import UNIT_ROWS
from warptune_schemas.workload import Conv2d, Matmul, Workload

_ROWS, _ROUTED_ROWS, _COLUMNS, _PIXELS = 31, 13, 37, 5
_UNITS, _BLOCKS = 11, 3
"""The period of columns that come in units of prepared weights, or in blocks that share a scale."""
_MATRICES = 3
"""The period of a batch, of images and of experts."""


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Array]
    """In calling order. Each is repeated along every axis, or cut short, to fit its argument."""
    sources: Sequence[Array]
    """For each axis of the output, the place in the miniature's output that each index repeats."""


@dataclass(frozen=True)
class Miniature:
    values: Array
    bounds: Array
    call_at: Callable[[int], Call]
    """Takes the call's size."""


@dataclass(frozen=True)
class _Axis:
    """An extent that the small case has shortened to more than one period."""

    small: Mapping[str, Any]
    """The workload's fields that change, as the small case has them."""
    other: Mapping[str, Any]
    """Other values for them, which show the axes that they set in each argument."""
    period: Callable[[Argument], int]
    sources: Array


def _shortened(length: int, period: int, least: int) -> int:
    """No less than `least`, and a whole number of periods less than `length`."""
    return min(length, least + (length - least) % period)


def _columns(workload: Matmul | Conv2d | GroupedMatmul) -> _Axis:
    """Each part, and each half of a gate, keeps its place within the period."""
    field = "out_channels" if isinstance(workload, Conv2d) else "n"
    n, parts = getattr(workload, field), getattr(workload, "parts", ())
    period = _UNITS * UNIT_ROWS if workload.weights else _COLUMNS
    if getattr(workload, "block_scale", None):
        period = _BLOCKS * SCALE_BLOCK
    if isinstance(workload, Conv2d) and workload.groups > 1:
        period = n
    runs = parts or ((n // 2, n // 2) if workload.gated else (n,))
    kept = [_shortened(run, period, period) for run in runs] if len(runs) > 1 else [min(n, period)]
    sources = [
        sum(kept[:at]) + np.arange(run) % (run if run == kept[at] else period) for at, run in enumerate(runs)
    ]

    def period_of(argument: Argument) -> int:
        if workload.weights and argument.dtype == "uint8":
            return _UNITS
        return _BLOCKS if argument.name == "b_scales" else period

    return _Axis(
        {field: sum(kept)} | ({"parts": tuple(kept)} if parts else {}),
        {field: n} | ({"parts": parts} if parts else {}),
        period_of,
        sources[0] if workload.gated else np.concatenate(sources),
    )


def _pixels(conv: Conv2d, axis: int) -> _Axis:
    """The outputs that reach into the padding keep their distances from both edges."""
    field, stride, outputs = ("height", "width")[axis], conv.stride[axis], conv.out_size[axis]
    edge, places = -(-conv.padding[axis] // stride), np.arange(outputs)
    # A `row_scale` has one axis for all the pixels, along which they would not repeat.
    kept = outputs if "row_scale" in conv.steps else _shortened(outputs, _PIXELS, 2 * edge + _PIXELS + 1)
    inside = np.minimum(places, edge + (places - edge) % _PIXELS)
    return _Axis(
        {field: getattr(conv, field) - (outputs - kept) * stride},
        {field: getattr(conv, field)},
        lambda argument: _PIXELS * (stride if argument.name == "x" else 1),
        np.maximum(inside, places - (outputs - kept)),
    )


def _first_periods(small: Workload, axes: Sequence[_Axis], arrays: Sequence[Array]) -> list[Array]:
    periods = list(arrays)
    for axis in axes:
        others = small.model_copy(update=axis.other).inputs
        for at, (own, other) in enumerate(zip(small.inputs, others, strict=True)):
            extents = zip(own.shape, other.shape, strict=True)
            periods[at] = periods[at][tuple(slice(None if a == b else axis.period(own)) for a, b in extents)]
    return periods


def repeated(period: Array, shape: Sequence[int]) -> Array:
    for axis, extent in enumerate(shape):
        if extent != period.shape[axis]:
            period = period.take(np.arange(extent), axis, mode="wrap")
    return np.ascontiguousarray(period)


def _draw(
    workload: Workload, fields: Mapping[str, int], axes: Sequence[_Axis], small_integers: bool
) -> tuple[Workload, list[Array], list[Array]]:
    """The small workload, one period of each of the kernel's inputs, and the reference's inputs."""
    changes = {name: value for axis in axes for name, value in axis.small.items()}
    small = workload.model_copy(update={**fields, **changes})
    ours, theirs = make_case(small, small.max_size, np.random.default_rng(0), small_integers)
    plain = small.dequantised()
    periods = zip(_first_periods(plain, axes, theirs), plain.inputs, strict=True)
    return small, _first_periods(small, axes, ours), [repeated(each, like.shape) for each, like in periods]


def _dense(workload: Workload, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    batch, fields = getattr(workload, "batch", 1), {"m": min(workload.max_size, _ROWS)}
    axes: list[_Axis] = []
    if isinstance(workload, Conv2d):
        axes = [_pixels(workload, 0), _pixels(workload, 1)]
        axes.insert(2 if workload.layout == "nhwc" else 0, _columns(workload))
        fields = {"batch": min(workload.max_size, _MATRICES)}
    elif isinstance(workload, Matmul):
        axes = [_columns(workload)]
        fields["batch"] = min(batch, _MATRICES)
    small, periods, plain = _draw(workload, fields, axes, small_integers)
    values, bounds = expected(small, plain, arithmetic)

    def call_at(size: int) -> Call:
        # The output's other axes come first, and each is one period long in the small case.
        shape = workload.output.shape_at(size)[: values.ndim - len(axes)]
        leading = [np.arange(extent) % period for extent, period in zip(shape, values.shape, strict=False)]
        return Call(periods, [*leading, *(axis.sources for axis in axes)])

    return Miniature(values, bounds, call_at)


def _grouped(workload: GroupedMatmul, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    """The small case takes every row of the period through every group of the period."""
    groups, period = min(workload.groups, _MATRICES), min(workload.max_size, _ROUTED_ROWS)
    columns, at = _columns(workload), [each.name for each in workload.inputs].index("offsets")
    rows = _Axis({"m": groups * period}, {"m": groups * period + 1}, lambda _: period, np.arange(0))
    small, periods, plain = _draw(workload, {"groups": groups}, [rows, columns], small_integers)
    plain[at] = period * np.arange(1, groups + 1)

    def call_at(size: int) -> Call:
        offsets = draw_routing(workload, size, "skewed" if small_integers else "uniform")["offsets"]
        places = np.arange(size)
        sources = np.searchsorted(offsets, places, side="right") % groups * period + places % period
        return Call([*periods[:at], offsets, *periods[at + 1 :]], [sources, columns.sources])

    return Miniature(*expected(small, plain, arithmetic), call_at)


def _layer(layer: Moe, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    experts, tokens = min(layer.experts, _MATRICES), min(layer.max_size, _ROUTED_ROWS)
    names, columns = [each.name for each in layer.inputs], list(map(_columns, layer.products(tokens)))
    routes = draw_routing(layer, tokens, "uniform", small_integers)
    ids = routes["expert_ids"] = routes["expert_ids"] % experts
    pairs = {names.index(name): (array, array) for name, array in routes.items()}
    for number, product in enumerate(layer.products(tokens)):
        _, *drawn = _draw(product, {"groups": experts}, [columns[number]], small_integers)
        own = dict(zip((each.name for each in product.inputs), zip(*drawn, strict=True), strict=True))
        pairs |= {at: own[name] for name, at in layer.places(number).items()}
    periods, plain = ([pairs[at][side] for at in range(len(names))] for side in (0, 1))

    def call_at(size: int) -> Call:
        # Each token goes to any of the experts that repeat those of the small case.
        first, inputs = repeated(ids, (size, layer.top_k)), list(periods)
        skipped = np.random.default_rng(size).integers(0, -(-(layer.experts - first) // experts))
        inputs[names.index("expert_ids")] = (first + experts * skipped).astype(np.int32)
        return Call(inputs, [np.arange(size) % tokens, columns[1].sources])

    return Miniature(*expected(layer, plain, arithmetic, hidden_columns=columns[0].sources), call_at)


def miniature_of(workload: Workload, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    if isinstance(workload, Moe):
        return _layer(workload, small_integers, arithmetic)
    if isinstance(workload, GroupedMatmul):
        return _grouped(workload, small_integers, arithmetic)
    return _dense(workload, small_integers, arithmetic)
