"""How much of its weights a kernel asks L2 for while the kernel before it still runs.

In a model that kernel is often a norm or an attention, which leaves DRAM idle. Timing a kernel after
itself shows none of this gain, so the search is told to favour it.
"""

from dataclasses import dataclass

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.arch import rates
from warptune_tuner.kernels.cuda.load.layout import OperandLayout
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import Matrix, Quantised, ceil_div

FAVOUR = 0.98
_MEGABYTES = 6
"""About what DRAM delivers during a small kernel."""
_SHORT_US = 15
"""In a longer product that is bound by its multiplies, the first loads hardly count."""


@dataclass(frozen=True)
class Prefetch:
    steps: int
    """From the start of each block's first tile."""
    sharers: int
    """Clusters of the first wave that need the same weights. They take those steps in turn."""


def can_prefetch(problem: Problem) -> bool:
    plain = isinstance(problem.a, Matrix) and not isinstance(problem.b, Quantised)
    suits = dtypes.BITS[problem.dtype] == 16 or problem.quantise_rows is not None
    return problem.may_prefetch and plain and suits and problem.batch == 1 and not problem.groups


def can_prefetch_rows(problem: Problem) -> bool:
    """Whether a row quantiser can ask L2 for its row, in one run, before it may read any routing."""
    job = problem.quantise_rows
    return job is not None and job.source.vector_bytes == 16 and not problem.groups


def gains_by_prefetch(problem: Problem, device: Device) -> bool:
    peak = rates(device)
    math_us = problem.workload.flops / 2 / peak.macs_per_us(problem.dtype, device.cores)
    return math_us < max(_SHORT_US, problem.tensor_bytes / peak.dram_bytes_per_us)


def prefetch_sizes(problem: Problem, device: Device) -> tuple[int, ...]:
    """In megabytes over the whole grid, with the one to start from first."""
    if problem.quantise_rows:
        # The kernel before is the call's own quantiser, so trials show the gain and can choose the size.
        return _MEGABYTES, 0, 2 * _MEGABYTES
    return (_MEGABYTES, 0) if gains_by_prefetch(problem, device) else (0, _MEGABYTES)


def plan_prefetch(tiling: Tiling, weights: OperandLayout, clusters: int, megabytes: int) -> Prefetch | None:
    """None also for weights that TMA does not read where they lie."""
    copied = weights.operand.address.tensor > tiling.problem.output.address.tensor
    if not megabytes or copied or not weights.can_prefetch:
        return None
    # The first wave walks down a band of `group` tiles along M before it moves along N.
    reach = (
        ceil_div(clusters, tiling.group)
        if tiling.swap
        else max(tiling.group, clusters // tiling.column_clusters)
    )
    sharers = min(tiling.row_clusters, reach)
    step_bytes = clusters * tiling.cluster_size * weights.landing_bytes // (weights.sharers * sharers)
    return Prefetch(ceil_div(megabytes * 10**6, step_bytes), sharers)
