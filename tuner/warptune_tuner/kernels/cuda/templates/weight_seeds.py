"""The knobs and the seeds of products with quantised weights.

The weights are the instruction's A, the only operand that registers can hold, so the tokens take N.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import shared_limit, usable_sms
from warptune_tuner.kernels.cuda.load.weight_stage import BLOCK_BYTES
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.cuda.templates.wgmma_seeds import table_room
from warptune_tuner.kernels.template import Knobs
from warptune_tuner.kernels.views import ceil_div, round_up

MMA_WEIGHT_KNOBS: Knobs = {"swap": (True,), "tile_k_bytes": (256, 512), "warps_p": (1, 2, 4, 8)}

_SHAPES = 14
_CONSUMERS = {64: (1,), 128: (2, 1), 192: (3,), 256: (2, 4)}
_LARGEST_TILE = 256 * 168
_FEW_ROWS = 64


def _shapes(problem: Problem, device: Device, knobs: Any) -> list[tuple[int, int, int, int]]:
    """(M, N, splits, waves) of the tiles whose busiest SM has the least to do."""
    m, k_blocks, timed = problem.usual_m, problem.k_bytes // BLOCK_BYTES, []
    widths = sorted(
        {round_up(ceil_div(m, count), 8) for count in range(1, 2 + m // 64)} & set(knobs["tile_q"])
    )
    for tile_m, tile_n, split_k in product(knobs["tile_p"], widths, knobs["split_k"]):
        tiles = problem.usual_batch * ceil_div(problem.n, tile_m) * ceil_div(m, tile_n)
        if tile_m >= problem.n + 64 or tile_m * tile_n > _LARGEST_TILE:
            continue
        if split_k > 1 and (tiles * split_k > 3 * device.cores or split_k > k_blocks):
            continue
        waves = ceil_div(tiles * split_k, usable_sms(device, split_k))
        step = max(tile_m / 8 * max(tile_n / 2, 24), (tile_m * problem.b_share + tile_n) * 5)
        after = tile_m * tile_n * (0.4 - 0.3 / split_k)
        timed.append((waves * (ceil_div(k_blocks, split_k) * step + after), tile_m, tile_n, split_k, waves))
    return [shape[1:] for shape in sorted(timed)[:_SHAPES]]


def wgmma_weight_seeds(workload: Workload, device: Device, knobs: Knobs) -> Iterator[Schedule]:
    problem, values = problem_of(workload), dict[str, Any](knobs)
    few = problem.usual_m <= _FEW_ROWS
    for tile_m, tile_n, split_k, waves in _shapes(problem, device, values):
        own_blocks = ceil_div(problem.k_bytes // BLOCK_BYTES, split_k)
        prefetch = max(count for count in values["prefetch"] if count <= min(16, own_blocks)) * few
        prefetch *= not problem.groups
        clusters = (
            (1, 2)
            if not problem.a.gathered and tile_n % 16 == 0 and split_k <= 2 and problem.n > tile_m
            else (1,)
        )
        # With a share of an SM's memory, the next kernel can start and prefetch while this one runs.
        shares = sorted({min(4, waves), min(4, 2 * waves)}) if few else (1,)
        for consumers, cluster, k_bytes, share in product(_CONSUMERS[tile_m], clusters, (256, 512), shares):
            stage = round_up(int(tile_m * problem.b_share * k_bytes), 1024) + tile_n * k_bytes
            reduction = ceil_div(4 * consumers, split_k) * (split_k - 1) * tile_m * tile_n // consumers
            room = (
                shared_limit(device, share)
                - reduction
                - 1024
                - table_room(problem)
                - 8192 * consumers * (not few)
            )
            most = min(
                room // stage, ceil_div(own_blocks * BLOCK_BYTES, k_bytes) * (waves if split_k == 1 else 1)
            )
            yield {
                "template": "wgmma",
                "swap": True,
                "tile_p": tile_m,
                "tile_q": tile_n,
                "tile_k_bytes": k_bytes,
                "stages": max(count for count in values["stages"] if count <= max(1, most)),
                "consumers": consumers,
                "pingpong": False,
                "split_k": split_k,
                "cluster_p": cluster,
                "cluster_q": 1,
                "group": 8 if waves > 1 and problem.usual_m > 4 * tile_n else 1,
                "blocks_per_sm": min(3, waves) if few and split_k == 1 and share > 1 else 1,
                "promotion_bytes": 128,
                "store": "direct" if few else "staged",
                "trigger": "ready",
                "k_steps": 4 if tile_n <= 96 else 2,
                "prefetch": prefetch,
            }
