"""The reference of the output steps.

A further output follows from `out` as it is stored. So once `out` has passed its own check, its very values
are the reference's input, and no error of the product widens these bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.bounds import FLOAT32_ROUNDING, RSQRT_ERROR, mean_error, stored
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.results import compare
from warptune_schemas.errors import WrongResultError
from warptune_schemas.steps import STEP_ARGUMENTS, SUM_RUN
from warptune_schemas.workload import Workload

Bounded = tuple[Array, Array]
Read = Callable[[int, int, int], bytes]
"""Takes a tensor's place in the call, an offset and a count of bytes."""

_BAND_ELEMENTS = 2**17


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


_STEPS: dict[str, Callable[..., list[Bounded]]] = {
    "rms_norm": lambda x, weight, epsilon: _norm(x, weight, None, epsilon),
    "layer_norm": _norm,
    "rms_weight": _rms_weight,
}


def _bands(m: int, n: int, most_elements: int | None) -> Iterator[range]:
    """Runs of rows: all of them, or some that are spread out and end with the last, ragged tiles."""
    height = max(1, _BAND_ELEMENTS // n)
    count = math.ceil(m / height)
    taken = min(count, max(2, most_elements // _BAND_ELEMENTS)) if most_elements else count
    for first in np.linspace(0, max(0, m - height), taken):
        yield range(math.ceil(first), min(m, math.ceil(first) + height))


def compare_further(workload: Workload, m: int, read: Read, most_elements: int | None = None) -> float:
    """The largest error in the further outputs, as a fraction of its bound. Raises `WrongResultError`."""
    if not (places := workload.further_places):
        return 0.0
    arguments, step, worst = (*workload.inputs, workload.output), workload.steps[-1], 0.0

    def rows_of(at: int, rows: range | None = None) -> Array:
        dtype, width = numpy_dtype(arguments[at].dtype), arguments[at].shape[-1]
        rows, row_bytes = rows or range(1), width * dtype.itemsize
        content = read(at, rows.start * row_bytes, len(rows) * row_bytes)
        return np.frombuffer(content, dtype).reshape(-1, width).astype(np.float64)

    operands = [rows_of(at) for at in range(places.start - len(STEP_ARGUMENTS[step]), places.start)]
    for rows in _bands(workload.output.shape_at(m)[0], workload.output.shape[-1], most_elements):
        out = rows_of(places.stop, rows)
        # A row that has overflowed has no right norm.
        known = np.flatnonzero(np.isfinite(out).all(-1))
        for at, result in zip(
            places, _STEPS[step](out[known], *operands) if len(known) else (), strict=False
        ):
            values, bounds = stored(*result, arguments[at].dtype)
            indices: Sequence[Array] = np.broadcast_arrays(
                *np.ix_(rows.start + known, np.arange(values.shape[1]))
            )
            try:
                worst = max(worst, compare(rows_of(at, rows)[known], values, bounds, indices))
            except WrongResultError as error:
                raise WrongResultError(f"in {arguments[at].name}, {error}") from None
    return worst


def compare_further_arrays(workload: Workload, m: int, arrays: Sequence[Array]) -> float:
    """The same for a call's dense arrays, with `out` as the last."""

    def read(at: int, offset: int, size: int) -> bytes:
        return arrays[at].reshape(-1).view(np.uint8)[offset : offset + size].tobytes()

    return compare_further(workload, m, read)
