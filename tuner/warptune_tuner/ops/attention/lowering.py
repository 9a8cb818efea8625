"""`attention` as its two products."""

import itertools
import math
from collections.abc import Iterator

from warptune_schemas.workload import Attention
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Layers, Lowering, dense_matrix
from warptune_tuner.kernels.views import Address, Linear, Output


def _scores(attention: Attention) -> Gemm:
    """The first product of one head."""
    _, queries, keys, depth = attention.extents
    q = dense_matrix(0, attention.dtype, Linear(queries), depth)
    k = dense_matrix(1, attention.dtype, Linear(keys), depth)
    out = Output(Address(len(attention.inputs)), attention.dtype, depth, Linear(0), 2 * depth, 2)
    return Gemm(attention, 1, q, k, out)


def _features(attention: Attention) -> dict[str, float]:
    return {
        "attention": 8.0,
        "log_group": math.log2(attention.group) / 2,
        "causal": 2.0 * attention.causal,
        "masked": 2.0 * bool(attention.mask),
    }


def _shapes(attention: Attention) -> tuple[tuple[int, int], ...]:
    """A `cpu` thread holds the scores of one block of keys at a time, so only their product is blocked."""
    return ((attention.extents[2], attention.head_dim),)


def _scratch_words(attention: Attention) -> dict[str, int]:
    return {"weighted": attention.head_dim, "softmax": 2}


def _edges(attention: Attention) -> Iterator[int]:
    """Each length doubles from one to the next, starting at 64."""
    lengths = len(attention.ranges.keys() - {"batch"})
    return (2 ** (6 * lengths + step * max(1, lengths)) for step in itertools.count())


LOWERING = Lowering(_scores, _features, layers=Layers(_shapes, _scratch_words), edges=_edges)
