"""Boosted trees that rank the schedules of a workload, as a correction to a score that exists already.

The loss is pairwise: for every two trials of one workload, the squared error in the logarithm of their
ratio of times. How long a workload takes cancels out, and a difference of scores remains a predicted ratio.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune_tuner.search.features import Floats, Matrix

_FAILURE_SLOWDOWN = 3.0
_WORST_SLOWDOWN = 8.0


@dataclass(frozen=True)
class Examples:
    features: Matrix
    base: Floats
    """The score to correct, in log time."""
    latencies_us: Floats
    """NaN for a failure. Every group has one success or more."""
    groups: NDArray[np.intp]


def train(examples: Examples, *, rounds: int, threads: int = 1, **parameters: float) -> Any:
    """An `xgboost.Booster` whose output is to be added to the base score."""
    import xgboost  # takes a second, so only those who need a model pay

    groups = examples.groups
    best = np.full(groups.max() + 1, np.inf)
    np.fmin.at(best, groups, examples.latencies_us)
    slowdown = np.nan_to_num(examples.latencies_us / best[groups], nan=_FAILURE_SLOWDOWN)
    # The order among the fast matters; the slow need only be known as slow.
    weights = np.maximum(slowdown**-2, 0.05)
    wanted = np.log(np.minimum(slowdown, _WORST_SLOWDOWN)) - examples.base
    group_weights = np.bincount(groups, weights)

    def objective(predicted: Floats, _: object) -> tuple[Floats, Floats]:
        errors = predicted - wanted
        errors -= (np.bincount(groups, errors * weights) / group_weights)[groups]
        return np.clip(errors, -0.5, 0.5) * weights, weights

    settings = {"tree_method": "hist", "base_score": 0.0, "nthread": threads, "seed": 0, "verbosity": 0}
    data = xgboost.DMatrix(examples.features, nthread=threads)
    booster = xgboost.train(
        settings | parameters | {"disable_default_eval_metric": 1}, data, rounds, obj=objective
    )
    booster.set_param({"nthread": 1})
    return booster


def correction(booster: Any, features: Matrix) -> Floats:
    return np.asarray(booster.inplace_predict(features, predict_type="margin"), np.float64)


def load(raw: bytes) -> Any:
    import xgboost

    # More threads only fight the builders: a prediction is a few hundred rows.
    booster = xgboost.Booster({"nthread": 1})
    booster.load_model(bytearray(raw))
    booster.set_param({"nthread": 1})
    return booster
