"""What earlier workloads teach about a new one."""

import collections
import functools
import gzip
import io
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from warptune_runtime.processor import usable_cores
from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule, Trial
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.space import Identity, Space, identity
from warptune_tuner.kernels.template import favour
from warptune_tuner.search import archive, ranker
from warptune_tuner.search.features import Floats, Point, feature_names, matrix, plan_point, traits
from warptune_tuner.search.parallel_map import Map

MODEL_VERSION = 2
"""Raised when features or the format change. A stored prior of another version must be refitted."""

_LEAST_TRIALS = 24
_KEPT_PER_WORKLOAD = 3
_TREES = {
    "max_depth": 10, "min_child_weight": 3, "reg_lambda": 3, "subsample": 0.8, "colsample_bynode": 0.25,
    "max_bin": 64,
}  # fmt: skip
_CRITICS = 4
_LEAST_WORKLOADS_FOR_CRITICS = 20
_CAUTION = 2.0
"""How many standard deviations between the models count against a schedule."""


@dataclass(frozen=True)
class Observation:
    point: Point
    latency_us: float
    """NaN for a failure."""

    @property
    def failed(self) -> bool:
        return math.isnan(self.latency_us)


def observations(space: Space, trials: Iterable[Trial]) -> list[Observation]:
    """One for each schedule that still plans, and was measured with a comparable version of its template.

    A failure outweighs a success, and a later time replaces an earlier one.
    """
    found: dict[Identity, Observation] = {}
    for trial in trials:
        key = identity(trial.schedule)
        if not space.comparable(trial):
            continue
        if key in found and found[key].failed:
            continue
        if point := plan_point(space, trial.schedule):
            timed = trial.status == "ok" and trial.latency_us and 0 < trial.latency_us < math.inf
            found[key] = Observation(point, trial.latency_us if timed and trial.latency_us else math.nan)
    return list(found.values())


def fastest(seen: Iterable[Observation]) -> list[Observation]:
    """The successes, in order."""
    return sorted(
        (each for each in seen if not each.failed), key=lambda each: each.latency_us * favour(each.point.plan)
    )


@dataclass(frozen=True)
class Prior:
    """A ranking model for one arch, and the best schedules of the workloads that it was fitted on."""

    model: ranker.Ranker | None = None
    names: Sequence[str] = ()
    winners: Sequence[tuple[dict[str, float], list[Schedule]]] = field(default=(), repr=False)
    """A workload's traits, and its fastest schedules."""
    trial_count: int = 0
    critics: Sequence[tuple[bytes, float]] = field(default=(), repr=False)
    """The trees and the trust of smaller models, each fitted without a fifth of the workloads."""

    @classmethod
    def fit(cls, trials: Iterable[Trial], arch: str | None = None) -> Self:
        """Takes seconds for tens of thousands of trials. With too few, scores are the plans' estimates."""
        grouped: dict[tuple[Workload, Device], list[Trial]] = collections.defaultdict(list)
        for trial in trials:
            grouped[trial.workload, trial.device].append(trial)
        return cls._fit_blocks(_block(arch, group) for group in grouped.values())

    @classmethod
    def fit_archive(cls, text: str, arch: str | None = None, parallel: Map = map) -> Self:
        """As `fit`, from archived trials. Planning each one again takes nearly half the time on one core."""
        return cls._fit_blocks(parallel(functools.partial(_archived_block, arch), archive.groups(text)))

    @classmethod
    def _fit_blocks(cls, found: Iterable["_Block | None"]) -> Self:
        blocks = [block for block in found if block]
        winners = [block.winners for block in blocks if block.winners]
        count = sum(len(block.base) for block in blocks)
        if count < _LEAST_TRIALS:
            return cls(winners=winners, trial_count=count)
        names = sorted({name for block in blocks for name in block.names})
        rounds, threads = min(300, 40 + count // 20), min(4, max(1, usable_cores() // 2))

        def train(own: Sequence[_Block], rounds: int, **settings: float) -> ranker.Ranker:
            return ranker.train(_examples(own, names), rounds=rounds, threads=threads, **settings, **_TREES)

        def critic(number: int) -> tuple[bytes, float]:
            most = [each for at, each in enumerate(blocks) if at % 5 != number]
            trained = train(most, rounds // 3, eta=0.2, seed=1 + number)
            return trained.trees(), trained.trust

        # XGBoost gains little from more than four threads, so spare cores train several models at once.
        with ThreadPoolExecutor(max(1, usable_cores() // 5), "fit") as trainers:
            model = trainers.submit(train, blocks, rounds, eta=0.1)
            critics = trainers.map(critic, range(_CRITICS * (len(blocks) >= _LEAST_WORKLOADS_FOR_CRITICS)))
            return cls(model.result(), names, winners, count, list(critics))

    def scores(self, points: Sequence[Point]) -> Floats:
        """Predicted log time of one workload's points, up to a constant."""
        base: Floats = np.array([point.log_estimate for point in points])
        if self.model is None or not points:
            return base
        return self.model.scores(matrix(points, self.names), base)

    def pessimistic_scores(self, points: Sequence[Point]) -> Floats:
        """For a shortlist: the mean over all the models, made worse where they disagree.

        One model's favourite is often a schedule that it overrates, unlike any that were timed.
        """
        if self.model is None or not self.critics:
            return self.scores(points)
        features, base = matrix(points, self.names), np.array([point.log_estimate for point in points])
        scores = np.array([model.scores(features, base) for model in (self.model, *self._critics)])
        # Each model's scores hold only up to a constant of its own.
        scores -= scores.mean(axis=1, keepdims=True)
        return np.asarray(scores.mean(axis=0) + _CAUTION * scores.std(axis=0))

    @functools.cached_property
    def _critics(self) -> list[ranker.Ranker]:
        """Only predictions need them, so a process that searches never parses them."""
        return [ranker.load(trees, trust) for trees, trust in self.critics]

    def nearby(self, workload: Workload, count: int) -> list[list[Schedule]]:
        """The fastest schedules of each of the `count` most similar workloads, nearest first."""
        if not self.winners:
            return []
        (names, known), own = self._traits, traits(workload)
        distances = ((known - np.array([own.get(name, 0.0) for name in names])) ** 2).sum(axis=1)
        return [self.winners[at][1] for at in np.argsort(distances, kind="stable")[:count]]

    @functools.cached_property
    def _traits(self) -> tuple[list[str], Floats]:
        names = sorted({name for found, _ in self.winners for name in found})
        values = (found.get(name, 0.0) for found, _ in self.winners for name in names)
        return names, np.fromiter(values, float).reshape(len(self.winners), len(names))

    def dumps(self) -> bytes:
        header = {
            "version": MODEL_VERSION,
            "names": self.names,
            "trust": self.model.trust if self.model else 1.0,
            "winners": self.winners,
            "trial_count": self.trial_count,
            "critics": [(len(trees), trust) for trees, trust in self.critics],
        }
        trees = b"".join(own for own, _ in self.critics) + (self.model.trees() if self.model else b"")
        return gzip.compress(json.dumps(header).encode() + b"\n" + trees, compresslevel=3, mtime=0)

    @classmethod
    def loads(cls, data: bytes) -> Self:
        """Raises ValueError if the data is damaged or of another version."""
        try:
            stream = io.BytesIO(gzip.decompress(data))
            header = json.loads(stream.readline(), parse_float=functools.cache(float))
            if header["version"] != MODEL_VERSION:
                raise ValueError(f"the model has version {header['version']}, not {MODEL_VERSION}")
            winners = [(found, schedules) for found, schedules in header["winners"]]
            critics = [(stream.read(size), trust) for size, trust in header["critics"]]
            model = ranker.load(trees, header["trust"]) if (trees := stream.read()) else None
            prior = cls(model, header["names"], winners, header["trial_count"], critics)
        except (OSError, EOFError, zlib.error, KeyError, TypeError) as error:
            raise ValueError(f"the model is damaged: {error}") from error
        vars(prior)["_dumped"] = data
        return prior

    @functools.cached_property
    def _dumped(self) -> bytes:
        return self.dumps()

    def __reduce__(self) -> tuple[object, ...]:
        """A process that is sent the same prior with every batch parses it once."""
        return _received, (self._dumped,)


@functools.lru_cache(maxsize=2)
def _received(data: bytes) -> Prior:
    return Prior.loads(data)


@functools.lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy for the thousands of workloads that have the same features."""
    return names


class _Block:
    """One workload's observations as arrays."""

    def __init__(self, seen: Sequence[Observation], borrowed: bool) -> None:
        points = [each.point for each in seen]
        self.names = _shared((*feature_names(points), *traits(points[0].workload), *["borrowed"] * borrowed))
        self.features = matrix(points, self.names)
        if borrowed:
            # Lets the trees follow the arch's own trials where the two disagree.
            self.features[:, -1] = 1
        self.base = np.array([point.log_estimate for point in points])
        self.latencies_us = np.array([each.latency_us for each in seen])
        best = [each.point.schedule for each in fastest(seen)[:_KEPT_PER_WORKLOAD]]
        # Another arch's trials teach the model, but most of its schedules are not legal here.
        self.winners = None if borrowed else (traits(points[0].workload), best)


def _block(arch: str | None, trials: Sequence[Trial]) -> _Block | None:
    """From all the trials of one workload on one device. None if none of them succeeded."""
    workload, device = trials[0].workload, trials[0].device
    seen = observations(Space(workload, device), trials)
    return None if all(each.failed for each in seen) else _Block(seen, arch not in (None, device.arch))


def _archived_block(arch: str | None, text: str) -> _Block | None:
    return _block(arch, list(archive.decode(text)))


def _examples(blocks: Sequence[_Block], names: list[str]) -> ranker.Examples:
    groups = np.repeat(np.arange(len(blocks)), [len(block.base) for block in blocks])
    features = np.full((len(groups), len(names)), np.nan, np.float32)
    columns, start = {name: column for column, name in enumerate(names)}, 0
    for block in blocks:
        features[start : start + len(block.base), [columns[name] for name in block.names]] = block.features
        start += len(block.base)
    base = np.concatenate([block.base for block in blocks])
    return ranker.Examples(features, base, np.concatenate([block.latencies_us for block in blocks]), groups)
