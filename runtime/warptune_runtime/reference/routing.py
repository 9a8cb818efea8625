"""Random routings of rows to experts."""

from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Workload

Routing = Literal["uniform", "skewed", "all-to-one"]


def routings(workload: Workload) -> tuple[Routing, ...]:
    """Those that a winner is checked on."""
    return get_args(Routing) if workload.routed else ("uniform",)


def _popularity(experts: int, routing: Routing, rng: np.random.Generator) -> NDArray[np.float64]:
    """Skewed is Zipf's law, over the experts in a random order."""
    ranks = rng.permutation(experts) + 1.0
    shares = {"uniform": np.ones(experts), "skewed": 1 / ranks, "all-to-one": ranks == 1}
    return np.asarray(shares[routing], np.float64)


def draw_routing(
    workload: Workload, m: int, routing: Routing, small: bool = False
) -> dict[str, NDArray[Any]]:
    """The inputs that route, by name. All-to-one repeats an id within a token, and has ids of no expert."""
    rng = np.random.default_rng(m)
    if isinstance(workload, GroupedMatmul):
        shares = _popularity(workload.groups, routing, rng)
        return {"offsets": rng.multinomial(m, shares / shares.sum()).cumsum().astype(np.int32)}
    if not isinstance(workload, Moe):
        return {}
    shape, shares = (m, workload.top_k), _popularity(workload.experts, routing, rng)
    if routing == "all-to-one":
        strays = rng.choice([-1, workload.experts, -(2**31), 2**31 - 1], shape)
        ids = np.where(rng.random(shape) < 0.1, strays, shares.argmax())
    else:
        # The first to arrive of exponential clocks is a weighted draw without replacement.
        ids = (rng.exponential(size=(m, workload.experts)) / shares).argsort()[:, : workload.top_k]
    weights = rng.choice([-1.0, 1.0, 2.0], shape) if small else rng.uniform(0.1, 1.0, shape)
    return {"expert_ids": ids.astype(np.int32), "expert_weights": weights.astype(np.float32)}


def group_rows(offsets: NDArray[Any], m: int) -> list[slice]:
    """An offset counts as no less than the one before it, and no more than m."""
    ends = np.maximum.accumulate(offsets.clip(0, m)).tolist()
    return list(map(slice, [0, *ends], ends))
