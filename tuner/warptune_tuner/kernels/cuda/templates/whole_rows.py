"""The knobs and the seeds of `wgmma` for a step that needs whole rows, which one cluster must then hold."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.steps import MAX_ROW_TILES, row_tile_widths
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import shared_limit
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div

_TEAMS = (64, 1), (128, 2), (192, 3), (256, 2)
"""A tile's rows, and its consumers."""


def whole_row_knobs(problem: Problem, knobs: Knobs) -> Knobs | Rejected:
    """Narrow the template's knobs. `tile_q` decides the cluster's size, so `cluster_q` goes."""
    step = problem.workload.steps[-1]
    if problem.workload.weights:
        return Rejected(f"{step} needs the rows along M, which quantised weights take")
    if not (widths := row_tile_widths(problem.n)):
        return Rejected(f"{step} needs a row that is at most {MAX_ROW_TILES} equal tiles of 8 to 256 columns")
    fixed = {"swap": (False,), "pingpong": (False,), "split_k": (1,), "cluster_p": (1,), "group": (1,)}
    kept = {name: values for name, values in knobs.items() if name not in ("cluster_q", "cp_async")}
    return kept | fixed | {"tile_q": widths, "multicast": (False, True)}


def whole_row_seeds(workload: Workload, device: Device, knobs: Knobs) -> Iterator[Schedule]:
    problem, values = problem_of(workload), dict[str, Any](knobs)
    first = {name: listed[0] for name, listed in values.items()}
    stores = [("tma", False), ("direct16", False), ("direct", False)]
    stores += [("tma", True), ("staged", True)] * ("stage_residual" in knobs)
    for (rows, consumers), width, multicast, (store, stages_residual), per_sm in product(
        _TEAMS, values["tile_q"][:4], (False, True), stores, (1, 2)
    ):
        if rows >= problem.max_m + 64:
            continue
        staging = 2 * rows * width if stages_residual else 8192 * consumers * (store == "tma")
        room = shared_limit(device, per_sm) - staging - 8 * rows * (problem.n // width) - 512
        most = min(room // ((rows + width) * 128), ceil_div(problem.k_bytes, 128))
        yield first | {
            **({"stage_residual": True} if stages_residual else {}),
            "template": "wgmma",
            "tile_p": rows,
            "tile_q": width,
            "tile_k_bytes": 128,
            "stages": max(count for count in values["stages"] if count <= max(1, most)),
            "consumers": consumers,
            "multicast": multicast,
            "blocks_per_sm": per_sm,
            "store": store,
            "trigger": "ready",
        }
