"""What the cost model sees of a schedule: the plan's figures, the knobs, and the workload's proportions."""

import functools
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warptune_schemas import dtypes
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.lowering import lowering_of
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.template import Plan, Rejected

Floats = NDArray[np.float64]
Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class Point:
    """A legal schedule with its plan."""

    workload: Workload
    schedule: Schedule
    plan: Plan

    @functools.cached_property
    def log_estimate(self) -> float:
        return math.log(max(self.plan.estimate_us, 1e-3))

    @functools.cached_property
    def features(self) -> dict[str, float]:
        found = {**self.plan.features(), "log_estimate": self.log_estimate}
        for name, value in self.schedule.items():
            if isinstance(value, str):
                found[f"knob.{name}={value}"] = 1.0
            else:
                found[f"knob.{name}"] = value
        return found


def plan_point(space: Space, schedule: Schedule) -> Point | None:
    plan = space.plan(schedule)
    return None if isinstance(plan, Rejected) else Point(space.workload, schedule, plan)


@functools.lru_cache(maxsize=64)
def traits(workload: Workload) -> dict[str, float]:
    """Features of the workload alone, each scaled so that a difference of 1 matters about equally."""
    batch, m, n, k = workload.extents
    bits = dtypes.BITS[workload.dtype]
    lowering = lowering_of(workload)
    line = lowering.line_values(workload) if lowering.line_values else k
    # Once its rows are quantised, a product is one of codes with a `row_scale`, and should learn from those.
    steps = ("row_scale",) * workload.quantises_rows + workload.steps
    found = {
        "log_batch": math.log2(batch),
        "log_m": math.log2(m),
        "log_n": math.log2(n),
        "log_k_bytes": math.log2(k * bits / 8),
        "log_outputs": math.log2(batch * m * n) / 2,
        "log_intensity": math.log2(workload.flops / workload.moved_bytes) / 2,
        "log_bits": math.log2(bits),
        "log_out_bits": math.log2(dtypes.BITS[workload.result_dtype]) / 2,
        "subbyte": 4.0 * dtypes.is_subbyte(workload.dtype),
        "fp8": 1.0 * dtypes.is_fp8(workload.dtype),
        "ragged_k": 3.0 * bool(line * bits % 128),
        "ragged_n": 2.0 * bool(n % 8),
        "log_epilogue": math.log2(1 + sum(STEPS[step].cost for step in steps)) / 3,
    }
    found |= lowering.features(workload)
    if weights := workload.weights:
        found |= {
            "quantised": 6.0,
            "weight_bits": weights.format.bits / 2,
            "log_slots": math.log2(weights.slots) / 3,
        }
    return {sys.intern(f"workload.{name}"): value for name, value in found.items()}


def feature_names(points: Iterable[Point]) -> list[str]:
    names: set[str] = set()
    for point in points:
        names.update(point.features)
    return sorted(names)


def matrix(points: Sequence[Point], names: Sequence[str]) -> Matrix:
    """A row for each point of one workload. An absent feature is NaN, which XGBoost reads as missing."""
    shared = traits(points[0].workload) if points else {}
    defaults = [shared.get(name, math.nan) for name in names]
    rows = [list(map(point.features.get, names, defaults)) for point in points]
    with np.errstate(over="ignore"):
        return np.clip(np.array(rows, np.float32).reshape(len(points), len(names)), -1e30, 1e30)
