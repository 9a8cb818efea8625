"""The reference of the output steps.

A further output follows from `out` as it is stored. So once `out` has passed its own check, its very values
are the reference's input, and no error of the product widens these bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.bounds import (
    FLOAT32_ROUNDING,
    RSQRT_ERROR,
    activate,
    mean_error,
    slope,
    stored,
    times,
)
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.miniature import MATRICES
from warptune_runtime.reference.results import TENSOR_CORES, compare
from warptune_schemas.errors import WrongResultError
from warptune_schemas.heads import Heads
from warptune_schemas.steps import ALSO_ACTIVATED, GATE_GRADIENTS, STEP_ARGUMENTS, SUM_RUN
from warptune_schemas.workload import Workload

Bounded = tuple[Array, Array]
Read = Callable[[int, int, int], bytes]
"""Takes a tensor's place in the call, an offset and a count of bytes."""

_BAND_ELEMENTS = 2**17
_BAND_COLUMNS = 32
_TREE_ERROR = 64 * FLOAT32_ROUNDING
"""Of a sum whose terms are added in short runs, and those in a tree."""


def _norm(x: Array, weight: Array, bias: Array | None, epsilon: Array) -> list[Bounded]:
    """With a bias, the rows are centred first."""
    relative, mean, shift = mean_error(x.shape[-1]), 0.0, 0.0
    if bias is not None:
        mean, shift = x.mean(-1, keepdims=True), np.abs(x).mean(-1, keepdims=True) * relative
    deviation = np.sqrt(np.square(x - mean).mean(-1, keepdims=True) + epsilon)
    scaled, drift = (x - mean) / deviation * weight, shift / deviation
    errors = np.abs(scaled) * (relative + drift + RSQRT_ERROR) + np.abs(weight) * drift
    return [(scaled if bias is None else scaled + bias, errors)]


def _rms_weight(x: Array, weight: Array) -> list[Bounded]:
    means = np.square(x).reshape(len(x), -1, SUM_RUN).mean(-1)
    return [(x * weight, np.zeros_like(x)), (means, means * SUM_RUN * FLOAT32_ROUNDING)]


def _group_stats(x: Array, epsilon: Array) -> Bounded:
    """The mean and the inverse deviation, as a column. Kernels sum distances from one of the values."""
    mean, variance, reach = x.mean(), x.var() + epsilon.item(), np.ptp(x)
    shift = (abs(mean) + reach) * _TREE_ERROR
    slack = (reach * reach * _TREE_ERROR + 2 * reach * shift) / variance
    return np.array([[mean], [variance**-0.5]]), np.array([[shift], [variance**-0.5 * (slack + RSQRT_ERROR)]])


def _column_stats(x: Array) -> Bounded:
    """The means and the variances, as two rows."""
    means, reach = x.mean(0), np.ptp(x, 0)
    shift = (np.abs(means) + reach) * _TREE_ERROR
    return np.stack([means, x.var(0)]), np.stack(
        [shift, reach * reach * _TREE_ERROR + shift * (2 * reach + shift)]
    )


@cache
def _every_activation(name: str, dtype: str) -> Bounded:
    """By the bits of a 16-bit value."""
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(numpy_dtype(dtype)).astype(np.float64)
        return activate(name, x, np.zeros_like(x), TENSOR_CORES)


def _activated(name: str, dtype: str, x: Array) -> list[Bounded]:
    """NumPy has no erf, and a table takes a small part of the time that Python's does."""
    if numpy_dtype(dtype).itemsize != 2:
        return [activate(name, x.astype(np.float64), np.zeros(x.shape), TENSOR_CORES)]
    values, errors = _every_activation(name, dtype)
    return [(values[x.view(np.uint16)], errors[x.view(np.uint16)])]


def _gate_gradient(name: str, dtype: str, out: Array, gated: Array, gate: Array) -> list[Bounded]:
    """The sums come from dividing `out` by the activation, so nothing bounds them where that vanishes."""
    limits = ml_dtypes.finfo(numpy_dtype(dtype))
    factor, of_factor = activate(name, gate, np.zeros_like(gate), TENSOR_CORES)
    is_known = np.abs(factor) > 2 * of_factor
    factor = np.where(is_known, factor, 1.0)
    sums, rounding = out / factor, np.abs(out) * float(limits.eps) + float(limits.smallest_subnormal)
    errors = 2 * (rounding + np.abs(sums) * of_factor) / np.abs(factor)
    values, errors = times(sums * gated, errors * np.abs(gated), *slope(name, gate, TENSOR_CORES))
    return [(values, np.where(is_known, errors, np.inf))]


def _rotary(x: Array, cos: Array, sin: Array, weight: Array | None = None, epsilon: Any = None) -> Bounded:
    """`x` is [row, head, column], and the tables are [row, 1, column]."""
    [(x, errors)] = [(x, np.zeros_like(x))] if weight is None else _norm(x, weight, None, epsilon)
    half = x.shape[-1] // 2
    straight, crossed = x * cos, np.concatenate([-x[..., half:], x[..., :half]], -1) * sin
    errors = errors * np.abs(cos) + np.roll(errors, half, -1) * np.abs(sin)
    return straight + crossed, errors + (np.abs(straight) + np.abs(crossed)) * FLOAT32_ROUNDING


_STEPS: dict[str, Callable[..., list[Bounded]]] = {
    "rms_norm": lambda x, weight, epsilon: _norm(x, weight, None, epsilon),
    "layer_norm": _norm,
    "rms_weight": _rms_weight,
    "to_fp8": lambda x, scale: [(x / scale, np.abs(x / scale) * FLOAT32_ROUNDING)],
}


def _bands(most_elements: int | None, m: int, n: int) -> Iterator[range]:
    """Runs of rows: all of them, or some that are spread out and end with the last, ragged tiles."""
    height = max(1, _BAND_ELEMENTS // n)
    count = math.ceil(m / height)
    taken = min(count, max(2, most_elements // _BAND_ELEMENTS)) if most_elements else count
    for first in np.linspace(0, max(0, m - height), taken):
        yield range(math.ceil(first), min(m, math.ceil(first) + height))


class _Tensors:
    """A call's tensors, each as a matrix of its last axis."""

    def __init__(self, workload: Workload, read: Read) -> None:
        self._arguments, self._read = (*workload.inputs, workload.output), read
        self.places = places = workload.further_places
        self._operands = range(places.start - len(STEP_ARGUMENTS[workload.steps[-1]]), places.start)

    def operands(self, rows: range = range(1)) -> list[Array]:
        """The last step's. A vector has one row."""
        return [self.rows(at, rows).astype(np.float64) for at in self._operands]

    def named(self, name: str, rows: range = range(1)) -> Array:
        return self.rows([each.name for each in self._arguments].index(name), rows).astype(np.float64)

    def rows(self, at: int, rows: range) -> Array:
        dtype, width = numpy_dtype(self._arguments[at].dtype), self._arguments[at].shape[-1]
        row_bytes = width * dtype.itemsize
        content = self._read(at, rows.start * row_bytes, len(rows) * row_bytes)
        return np.frombuffer(content, dtype).reshape(-1, width)

    def compare(self, at: int, rows: range, result: Bounded, taken: tuple[Array, Array]) -> float:
        """`result` is for the rows and columns that `taken` picks from these rows."""
        argument, grid = self._arguments[at], np.ix_(*taken)
        indices = np.broadcast_arrays(rows.start + grid[0], grid[1])
        try:
            return compare(self.rows(at, rows)[grid], *stored(*result, argument.dtype), indices)
        except WrongResultError as error:
            raise WrongResultError(f"in {argument.name}, {error}") from None


def _row_errors(workload: Workload, m: int, tensors: _Tensors, most_elements: int | None) -> Iterator[float]:
    for rows in _bands(most_elements, *workload.output.shape_at(m)):
        out = (as_stored := tensors.rows(tensors.places.stop, rows)).astype(np.float64)
        # A row that has overflowed has no right norm.
        if len(known := np.flatnonzero(np.isfinite(out).all(-1))):
            if activation := GATE_GRADIENTS.get(workload.steps[-1]):
                operands = (each[known] for each in tensors.operands(rows))
                results = _gate_gradient(activation, workload.result_dtype, out[known], *operands)
            elif activation := ALSO_ACTIVATED.get(workload.steps[-1]):
                results = _activated(activation, workload.result_dtype, as_stored[known])
            else:
                results = _STEPS[workload.steps[-1]](out[known], *tensors.operands())
            for at, result in zip(tensors.places, results, strict=True):
                yield tensors.compare(at, rows, result, (known, np.arange(result[0].shape[1])))


def _group_errors(
    workload: Workload, m: int, tensors: _Tensors, most_elements: int | None
) -> Iterator[float]:
    """With a limit, it takes the first and the last group of the last image."""
    images, *sides, channels = workload.output.shape_at(m)
    pixels, count = math.prod(sides), getattr(workload, "norm_groups", 1)
    is_sampled = most_elements and images * pixels * channels > most_elements
    for image in range(images - 1 if is_sampled else 0, images):
        out = tensors.rows(tensors.places.stop, range(image * pixels, (image + 1) * pixels))
        for group in {0, count - 1} if is_sampled else range(count):
            columns = np.arange(channels).reshape(count, -1)[group]
            x = out[:, columns[0] : columns[-1] + 1].astype(np.float64)
            if np.isfinite(x).all():
                values, errors = _group_stats(x, *tensors.operands())
                result = values.repeat(len(columns), 1), errors.repeat(len(columns), 1)
                rows = range(2 * image, 2 * image + 2)
                yield tensors.compare(tensors.places.start, rows, result, (np.arange(2), columns))


def _columns(
    shape: Sequence[int], at: int, tensors: _Tensors, most_elements: int | None
) -> Iterator[tuple[Array, Array]]:
    """Bands of a tensor's finite columns, and their numbers. With a limit, only some that are spread out."""
    *leading, n = shape
    whole = tensors.rows(at, range(math.prod(leading)))
    count = min(n, max(2, most_elements // len(whole))) if most_elements else n
    chosen = np.linspace(0, n - 1, count).astype(int)
    for columns in np.array_split(chosen, math.ceil(count / _BAND_COLUMNS)):
        x = whole[:, columns].astype(np.float64)
        if len(known := np.flatnonzero(np.isfinite(x).all(0))):
            yield x[:, known], columns[known]


def _column_errors(
    workload: Workload, m: int, tensors: _Tensors, most_elements: int | None
) -> Iterator[float]:
    for x, columns in _columns(workload.output.shape_at(m), tensors.places.stop, tensors, most_elements):
        yield tensors.compare(tensors.places.start, range(2), _column_stats(x), (np.arange(2), columns))


def _bias_errors(workload: Workload, m: int, tensors: _Tensors, most_elements: int | None) -> Iterator[float]:
    shape = workload.inputs[0].shape_at(m)
    period = MATRICES * math.prod(shape[1:-1])
    for dy, columns in _columns(shape, 0, tensors, most_elements):
        relative = mean_error(len(dy))
        # A miniature's images repeat, and so do the rounding errors of all but whole numbers.
        if len(dy) > period and np.array_equal(dy[period:], dy[:-period]) and (dy % 1).any():
            relative *= math.sqrt(len(dy) / period)
        result = dy.sum(0, keepdims=True), np.abs(dy).sum(0, keepdims=True) * relative
        yield tensors.compare(tensors.places.start, range(1), result, (np.arange(1), columns))


def _heads_of(heads: Heads, tensors: _Tensors, rows: range) -> tuple[Array, list[Bounded]]:
    """The rows that have not overflowed, and their queries, keys and values, as [row, head, column]."""
    out = tensors.named("out", rows)
    known = np.flatnonzero(np.isfinite(out).all(-1))
    in_heads = out[known].reshape(len(known), out.shape[1] // heads.dim, heads.dim)
    *rotated, values = np.split(in_heads, [heads.query_heads, heads.rotated], 1)
    cos, sin = (tensors.named(name, rows)[known, None] for name in ("cos", "sin"))
    norms = ([f"{side}_weight", "epsilon_of_heads"] * heads.is_normed for side in "qk")
    results = [_rotary(x, cos, sin, *map(tensors.named, own)) for x, own in zip(rotated, norms, strict=True)]
    return known, [*results, (values, np.zeros_like(values))]


def _cache_error(heads: Heads, tensors: _Tensors, at: int, row: int, result: Bounded) -> float:
    """Every check fills a cache with NaN first, and the other positions must keep that."""
    assert heads.cache_length
    lines = heads.kv_heads * heads.cache_length
    own = range(row * lines, (row + 1) * lines)
    written = np.arange(int(tensors.named("cache_position").item()), lines, heads.cache_length)
    if not np.isnan(np.delete(tensors.rows(at, own), written, 0)).all():
        raise WrongResultError(f"the kernel wrote to another position of the cache of row {row}")
    return tensors.compare(at, own, result, (written, np.arange(heads.dim)))


def _head_errors(workload: Workload, m: int, tensors: _Tensors, most_elements: int | None) -> Iterator[float]:
    """With a limit, it reads the caches of only the last row of each band."""
    heads = workload.rotary_heads
    assert heads
    for rows in _bands(most_elements, *workload.output.shape_at(m)):
        known, results = _heads_of(heads, tensors, rows)
        for at, (values, errors) in zip(tensors.places if len(known) else (), results, strict=False):
            if heads.cache_length and at > tensors.places.start:
                for number in range(len(known) - 1 if most_elements else 0, len(known)):
                    own = values[number], errors[number]
                    yield _cache_error(heads, tensors, at, rows[known[number]], own)
            else:
                flat = values.reshape(len(known), -1), errors.reshape(len(known), -1)
                yield tensors.compare(at, rows, flat, (known, np.arange(flat[0].shape[1])))


def compare_further(workload: Workload, m: int, read: Read, most_elements: int | None = None) -> float:
    """The largest error in the further outputs, as a fraction of its bound. Raises `WrongResultError`."""
    if not workload.further_outputs:
        return 0.0
    by_step = {
        "group_stats": _group_errors,
        "column_stats": _column_errors,
        "rotary": _head_errors,
        "bias_grad": _bias_errors,
    }
    errors = by_step.get(workload.steps[-1], _row_errors)
    return max(errors(workload, m, _Tensors(workload, read), most_elements), default=0.0)


def compare_further_arrays(workload: Workload, m: int, arrays: Sequence[Array]) -> float:
    """The same for a call's dense arrays, with `out` as the last."""

    def read(at: int, offset: int, size: int) -> bytes:
        return arrays[at].reshape(-1).view(np.uint8)[offset : offset + size].tobytes()

    return compare_further(workload, m, read)
