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


@dataclass(frozen=True)
class Ranker:
    booster: Any
    trust: float
    """How much of a difference in the base score shows in real times."""

    def scores(self, features: Matrix, base: Floats) -> Floats:
        correction = self.booster.inplace_predict(features, predict_type="margin")
        return np.asarray(self.trust * base + correction, np.float64)

    def trees(self) -> bytes:
        return bytes(self.booster.save_raw("ubj"))


def _trust(base: Floats, log_times: Floats, groups: NDArray[np.intp]) -> float:
    """The slope within groups, held near 1 until trials say otherwise. Trees learn a slope badly."""
    x = base - (np.bincount(groups, base) / np.bincount(groups))[groups]
    return float(np.clip((x @ log_times + 0.1) / (x @ x + 0.1), 0.2, 1.0))


def train(examples: Examples, *, rounds: int, threads: int = 1, **parameters: float) -> Ranker:
    import xgboost  # takes a second, so only those who need a model pay

    groups = examples.groups
    best = np.full(groups.max() + 1, np.inf)
    np.fmin.at(best, groups, examples.latencies_us)
    slowdown = np.nan_to_num(examples.latencies_us / best[groups], nan=_FAILURE_SLOWDOWN)
    # The order among the fast matters; the slow need only be known as slow.
    weights = np.maximum(slowdown**-2, 0.05)
    log_times = np.log(np.minimum(slowdown, _WORST_SLOWDOWN))
    trust = _trust(examples.base, log_times, groups)
    wanted = log_times - trust * examples.base
    group_weights = np.bincount(groups, weights)

    def objective(predicted: Floats, _: object) -> tuple[Floats, Floats]:
        errors = predicted - wanted
        errors -= (np.bincount(groups, errors * weights) / group_weights)[groups]
        return np.clip(errors, -0.5, 0.5) * weights, weights

    settings = {"tree_method": "hist", "base_score": 0.0, "nthread": threads, "seed": 0, "verbosity": 0}
    data = xgboost.QuantileDMatrix(
        examples.features, nthread=threads, max_bin=int(parameters.get("max_bin", 256))
    )
    booster = xgboost.train(
        settings | parameters | {"disable_default_eval_metric": 1}, data, rounds, obj=objective
    )
    booster.set_param({"nthread": 1})
    return Ranker(booster, trust)


def load(trees: bytes, trust: float) -> Ranker:
    import xgboost

    # More threads only fight the builders: a prediction is a few hundred rows.
    booster = xgboost.Booster({"nthread": 1})
    booster.load_model(bytearray(trees))
    booster.set_param({"nthread": 1})
    return Ranker(booster, trust)
