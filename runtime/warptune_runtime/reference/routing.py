"""Random routings of rows to experts."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from warptune_schemas.workload import Workload

Routing = Literal["uniform", "skewed", "all-to-one"]


def routings(workload: Workload) -> tuple[Routing, ...]:
    """Those that a winner is checked on."""
    return get_args(Routing) if workload.routed else ("uniform",)


def popularity(experts: int, routing: Routing, rng: np.random.Generator) -> NDArray[np.float64]:
    """Skewed is Zipf's law, over the experts in a random order."""
    ranks = rng.permutation(experts) + 1.0
    shares = {"uniform": np.ones(experts), "skewed": 1 / ranks, "all-to-one": ranks == 1}
    return np.asarray(shares[routing], np.float64)


def group_rows(offsets: NDArray[Any], m: int) -> list[slice]:
    """An offset counts as no less than the one before it, and no more than m."""
    ends = np.maximum.accumulate(offsets.clip(0, m)).tolist()
    return list(map(slice, [0, *ends], ends))
