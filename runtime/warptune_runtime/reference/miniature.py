"""A small case that stands for a call of any size.

The call's inputs repeat the small case's along rows, columns, pixels and experts, but never along k. Each
element of its output then equals one of the small case's, which the reference works out in milliseconds.
Periods are prime, so a value that is read or written a whole number of tiles from its place still shows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.inputs import make_case
from warptune_runtime.reference.ops import Call, Miniature, reference_of
from warptune_runtime.reference.results import expected
from warptune_schemas.arguments import Argument
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import UNIT_ROWS
from warptune_schemas.workload import Workload

ROWS, ROUTED_ROWS, _COLUMNS = 31, 13, 37
_UNITS, _BLOCKS = 11, 3
"""The period of columns that come in units of prepared weights, or in blocks that share a scale."""
MATRICES = 3
"""The period of a batch, of images and of experts."""


@dataclass(frozen=True)
class Axis:
    """An extent that the small case has shortened to more than one period."""

    small: Mapping[str, Any]
    """The workload's fields that change, as the small case has them."""
    other: Mapping[str, Any]
    """Other values for them, which show the axes that they set in each argument."""
    period: Callable[[Argument], int]
    sources: Array


def shortened(length: int, period: int, least: int) -> int:
    """No less than `least`, and a whole number of periods less than `length`."""
    return min(length, least + (length - least) % period)


def column_axis(workload: Workload, field: str = "n", is_periodic: bool = True) -> Axis:
    """Each part, and each half of a gate, keeps its place within the period."""
    n, parts = getattr(workload, field), getattr(workload, "parts", ())
    period = _UNITS * UNIT_ROWS if workload.weights else _COLUMNS
    if getattr(workload, "block_scale", None):
        period = _BLOCKS * SCALE_BLOCK
    if not is_periodic:
        period = n
    runs = parts or ((n // 2, n // 2) if workload.gated else (n,))
    kept = [shortened(run, period, period) for run in runs] if len(runs) > 1 else [min(n, period)]
    sources = [
        sum(kept[:at]) + np.arange(run) % (run if run == kept[at] else period) for at, run in enumerate(runs)
    ]

    def period_of(argument: Argument) -> int:
        if workload.weights and argument.dtype == "uint8":
            return _UNITS
        return _BLOCKS if argument.name == "b_scales" else period

    return Axis(
        {field: sum(kept)} | ({"parts": tuple(kept)} if parts else {}),
        {field: n} | ({"parts": parts} if parts else {}),
        period_of,
        sources[0] if workload.gated else np.concatenate(sources),
    )


def _first_periods(small: Workload, axes: Sequence[Axis], arrays: Sequence[Array]) -> list[Array]:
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


def draw_small(
    workload: Workload, fields: Mapping[str, int], axes: Sequence[Axis], small_integers: bool
) -> tuple[Workload, list[Array], list[Array]]:
    """The small workload, one period of each of the kernel's inputs, and the reference's inputs."""
    changes = {name: value for axis in axes for name, value in axis.small.items()}
    small = workload.model_copy(update={**fields, **changes})
    ours, theirs = make_case(small, small.max_size, np.random.default_rng(0), small_integers)
    plain = small.dequantised()
    periods = zip(_first_periods(plain, axes, theirs), plain.inputs, strict=True)
    return small, _first_periods(small, axes, ours), [repeated(each, like.shape) for each, like in periods]


def dense_miniature(
    workload: Workload,
    fields: Mapping[str, int],
    axes: Sequence[Axis],
    small_integers: bool,
    arithmetic: Arithmetic,
) -> Miniature:
    """`axes` are the output's last axes, and `fields` shorten those before them to one period."""
    small, periods, plain = draw_small(workload, fields, axes, small_integers)
    values, bounds = expected(small, plain, arithmetic)

    def call_at(size: int) -> Call:
        shape = workload.output.shape_at(size)[: values.ndim - len(axes)]
        leading = [np.arange(extent) % period for extent, period in zip(shape, values.shape, strict=False)]
        return Call(periods, [*leading, *(axis.sources for axis in axes)])

    return Miniature(values, bounds, call_at)


def miniature_of(workload: Workload, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    return reference_of(workload).miniature(workload, small_integers, arithmetic)
