"""The test inputs and the reference of `attention`.

No inputs make a softmax exact. So where other ops draw small integers, this one draws what is hard: scores
that would overflow a plain exponential, rows with no key, and NaN in the keys and values that no row sees.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.bounds import Arithmetic, stored
from warptune_runtime.reference.draws import Array, Case
from warptune_runtime.reference.miniature import MATRICES, ROWS
from warptune_runtime.reference.ops import Call, Miniature, Reference
from warptune_schemas.workload import Attention

HARD_SPREADS = 8.0, 4.0
"""Of q and of k. Scores then spread by 32, and a float32 exponential overflows at 89."""
_SCORES_AT_ONCE = 2**22
_LONGEST_REPEATED = 2**20
"""With more elements in a head's keys, a miniature has only one sequence and one such head."""


def relative_errors(attention: Attention, keys: int, arithmetic: Arithmetic) -> tuple[float, float]:
    """Of a score, over the sum of its terms' sizes; and of the ratio of two sums over the keys."""
    score_error = arithmetic.sum_error(attention.dtype, attention.head_dim) + 2.0**-22
    return score_error, 2 * arithmetic.sum_error(attention.dtype, keys)


def _hard_mask(batch: int, queries: int, keys: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Whether each query attends to each key, and the keys for which that varies from query to query.

    Sequences are filled to different lengths, with a wide gap and single holes. The second has empty rows.
    """
    sequence, query, key = np.ogrid[:batch, :queries, :keys]
    unused = (key >= keys - (sequence + 1) % 3 * keys // 3) | (key % 509 == 5) | ((key >= 300) & (key < 900))
    varies = (key < 40) | (key % 1024 >= 1000)
    dropped = varies & (rng.integers(3, size=(batch, queries, keys), dtype=np.int8) == 0)
    return ~(unused | dropped | ((sequence == 1) & (query % 7 == 0))), varies


def _case(
    attention: Attention, m: int, rng: np.random.Generator, hard: bool, routes: dict[str, Array]
) -> Case:
    shapes, dtype = [each.shape_at(m) for each in attention.inputs], numpy_dtype(attention.dtype)
    spreads = (*(HARD_SPREADS if hard else (1.0, 1.0)), 1.0)
    inputs = [
        rng.standard_normal(shape, np.float32) * spread
        for shape, spread in zip(shapes, spreads, strict=False)
    ]
    (batch, queries, *_), keys = shapes[0], shapes[1][1]
    attends, varies = np.ones((batch, 1, keys), bool), np.ones(keys, bool)
    if attention.mask and hard:
        attends, varies = _hard_mask(batch, queries, keys, rng)
    if hard:
        used = attends.any(axis=1) & (np.arange(keys) < (queries if attention.causal else keys))
        inputs[1][~used] = inputs[2][~used] = np.nan
    if attention.mask == "additive":
        inputs.append(
            np.where(attends, rng.standard_normal((batch, queries, keys)) * varies, -np.inf)[:, None]
        )
    inputs = [each.astype(dtype) for each in inputs]
    if attention.mask == "bool":
        inputs.append(np.broadcast_to(attends[:, None], shapes[3]).copy())
    return inputs, inputs


def _rows(
    attention: Attention, q: Array, k: Array, v: Array, bias: Array, arithmetic: Arithmetic
) -> tuple[Array, Array]:
    """Some queries of one head, and their errors."""
    hidden, limits = bias == -np.inf, ml_dtypes.finfo(numpy_dtype(attention.dtype))
    k, v = (np.where(hidden.all(axis=0)[:, None], 0.0, each) for each in (k, v))
    scores = np.where(hidden, -np.inf, q @ k.T * attention.scale + bias)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=np.finfo(np.float64).min))
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1.0)
    weights /= totals
    values, sizes = weights @ v, weights @ np.abs(v)

    score_error, sum_error = relative_errors(attention, len(k), arithmetic)
    # An error in a score, or in its exponential, is a relative error in its weight, and so in the total too.
    slack = np.abs(q) @ np.abs(k).T * (attention.scale * score_error) + (np.abs(bias) + 16) * 2.0**-22
    slack = np.where(hidden, 0.0, slack) * weights
    errors = 2 * (slack @ np.abs(v) + np.abs(values) * slack.sum(axis=1, keepdims=True)) + sum_error * sizes
    # Weights are rounded to 16 bits. Those errors add up at random, unless the weights are all alike.
    # Their worst case would hide a dropped key.
    at_random = 5 * np.sqrt(weights**2 @ v**2) + np.abs(values)
    errors += float(limits.eps) / 2 * np.minimum(sizes, at_random)
    return values, errors + float(limits.smallest_subnormal) / 2 * (~hidden @ np.abs(v)) / totals


def _values_at(
    attention: Attention, inputs: Sequence[Array], arithmetic: Arithmetic, queries: Array
) -> tuple[Array, Array]:
    (batch, length, heads, depth), keys = inputs[0].shape, inputs[1].shape[1]
    mask = np.broadcast_to(inputs[3] if attention.mask else True, (batch, heads, length, keys))
    values, errors = np.empty((2, batch, len(queries), heads, depth))
    step = max(1, _SCORES_AT_ONCE // keys)
    for sequence, head in np.ndindex(batch, heads):
        k, v = (each[sequence, :, head // attention.group].astype(np.float64) for each in inputs[1:3])
        for first in range(0, len(queries), step):
            rows, own = queries[first : first + step], np.s_[sequence, first : first + step, head]
            q, given = inputs[0][sequence, rows, head].astype(np.float64), mask[sequence, head, rows]
            bias = np.where(given, 0.0, -np.inf) if given.dtype == bool else given.astype(np.float64)
            if attention.causal:
                bias[np.arange(keys) > rows[:, None]] = -np.inf
            values[own], errors[own] = _rows(attention, q, k, v, bias, arithmetic)
    return values, errors


def _values(attention: Attention, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    return _values_at(attention, inputs, arithmetic, np.arange(inputs[0].shape[1]))


def _miniature(attention: Attention, hard: bool, arithmetic: Arithmetic) -> Miniature:
    """Sequences, heads and queries repeat. Causal queries cannot, so only a sample of them is known."""
    batch, queries, keys = attention.lengths
    period = MATRICES if keys * attention.head_dim <= _LONGEST_REPEATED else 1
    key_heads, length = min(attention.key_heads, period), queries if attention.causal else min(queries, ROWS)
    heads = {"heads": key_heads * attention.group, "kv_heads": key_heads}
    small = attention.model_copy(update={"batch": min(batch, period), "queries": length, **heads})
    inputs, _ = _case(small, small.max_size, np.random.default_rng(0), hard, {})
    known = np.unique(np.linspace(0, length - 1, 4 * ROWS).astype(int))
    # One more row, of NaN, stands for those that are not known.
    values, bounds = (
        np.insert(each, len(known), np.nan, axis=1)
        for each in stored(*_values_at(small, inputs, arithmetic, known), attention.dtype)
    )
    rows = np.full(length, len(known))
    rows[known] = np.arange(len(known))
    extents = zip(attention.output.shape, small.output.shape, strict=True)
    sources = [np.arange(extent) % short for extent, short in extents]
    return Miniature(values, bounds, lambda _: Call(inputs, [sources[0], rows[sources[1]], *sources[2:]]))


REFERENCE = Reference(_case, _values, _miniature)
