"""Shares a job's trials among its buckets, and names the finalists."""

import collections
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from warptune_schemas.device import Device
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.trial import Candidate, Schedule, Trial
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.registry import check_supported
from warptune_tuner.kernels.space import identity, space_for
from warptune_tuner.search.bucket import BucketSearch, first_of_each_sketch
from warptune_tuner.search.dispatch import contenders
from warptune_tuner.search.features import plan_point
from warptune_tuner.search.parallel_map import Map
from warptune_tuner.search.prior import Observation, Prior, fastest, observations

DEFAULT_TRIALS = 48
RANGE_TRIALS = 6
"""The default for each bucket of a range on a GPU, whose buckets lend each other their kernels."""
FEW_TRIALS = 3
"""For the buckets that hold none of the sizes that were asked for."""

_DENSE_BUCKETS = 16
_DENSE_TRIALS, _FEW_DENSE_TRIALS = 3, 2
"""In place of those two, for a range of one size with so many buckets. Its contests do most of the search."""

_PLANS_PER_BATCH = 1200
_PLANS_WITHOUT_MODEL = 2000
_PLANS_PER_PREDICTION = 300
_PLANS_FOR_FEW = 300
_LEAST_PLANS_TO_CLIMB = 75
_LEAST_BATCH = 4
_INHERITED = 4
_FINALISTS = 4
_ROUTED_SKETCHES, _ROUTED_FINALISTS = 6, 24
_MANY_ROUTED_ROWS = 1024
_FINALIST_SLOWDOWN = 1.15


def _by_bucket(device: Device, history: Sequence[Trial]) -> dict[Workload, list[Trial]]:
    trials = collections.defaultdict(list)
    for trial in history:
        if trial.device.key == device.key:
            trials[trial.workload].append(trial)
    return trials


def _seen(workload: Workload, device: Device, history: Sequence[Trial]) -> dict[Workload, list[Observation]]:
    trials = _by_bucket(device, history)
    return {part: observations(space_for(part, device), trials[part]) for part in buckets(workload, device)}


def _other_buckets_best(bucket: Workload, seen: dict[Workload, list[Observation]]) -> list[Schedule]:
    """Nearest bucket first."""
    own = [other.max_size for other in seen].index(bucket.max_size)
    others = sorted(enumerate(seen.values()), key=lambda other: abs(other[0] - own))[1:]
    return [best.point.schedule for _, observed in others for best in fastest(observed)[:1]]


def _is_dense(workload: Workload, device: Device) -> bool:
    return not workload.has_formulas and len(buckets(workload, device)) >= _DENSE_BUCKETS


def _few_trials(workload: Workload, device: Device) -> int:
    return _FEW_DENSE_TRIALS if _is_dense(workload, device) else FEW_TRIALS


def default_trials(workload: Workload, device: Device, sizes: Sequence[int] | None = None) -> int:
    if sizes or not (workload.span and device.is_gpu):
        return DEFAULT_TRIALS
    return _DENSE_TRIALS if _is_dense(workload, device) else RANGE_TRIALS


def budgets(workload: Workload, device: Device, trials: int, sizes: Sequence[int] | None = None) -> list[int]:
    """For each bucket. With `sizes`, only the buckets that hold one get all of `trials`."""

    def is_wanted(bucket: Workload) -> bool:
        return not (sizes and bucket.span) or any(
            bucket.span.min <= size <= bucket.span.max for size in sizes
        )

    few = min(trials, _few_trials(workload, device))
    return [trials if is_wanted(bucket) else few for bucket in buckets(workload, device)]


@dataclass(frozen=True)
class _Turn:
    """One bucket's part of a batch. It depends on no other bucket's part, so any process can search it."""

    bucket: Workload
    device: Device
    trials: Sequence[Trial]
    hints: Sequence[Schedule]
    count: int
    plans: int
    explore: float


def _search_turn(
    prior: Prior, seed: int, stop_early: bool, among: Sequence[Schedule] | None, turn: _Turn
) -> list[Schedule]:
    space = space_for(turn.bucket, turn.device)
    seen = observations(space, turn.trials)
    search = BucketSearch(space, prior, seen, random.Random(f"{seed} {turn.bucket.key} {len(seen)}"))
    if among is None:
        search.gather(turn.plans, turn.hints)
    else:
        search.add(among)
    return [] if stop_early and search.exhausted() else search.pick(turn.count, turn.explore)


def _inherited(workload: Workload, device: Device, relatives: Sequence[Trial]) -> list[Candidate]:
    """The plain workload's fastest schedules that are legal here as they stand."""
    if workload.span or not relatives:
        return []
    plain, space = space_for(workload.without_norms(), device), space_for(workload, device)
    ranked = (each.point.schedule for each in fastest(observations(plain, relatives))[: 2 * _INHERITED])
    legal = [schedule for schedule in ranked if plan_point(space, schedule)]
    return [Candidate(workload=workload, schedule=schedule) for schedule in legal[:_INHERITED]]


def propose(
    workload: Workload,
    device: Device,
    history: Sequence[Trial],
    *,
    trials: int,
    batch: int,
    seed: int,
    prior: Prior | None = None,
    stop_early: bool = False,
    explore: float = 0.125,
    among: Sequence[Schedule] | None = None,
    sizes: Sequence[int] | None = None,
    per_bucket: int | None = None,
    relatives: Sequence[Trial] = (),
    parallel: Map = map,
) -> list[Candidate]:
    """Up to `batch` new candidates; none when the search is done. Equal arguments give equal answers.

    `trials` is the budget of each bucket, and `explore` the share of a batch that ignores the model's choice.
    `among` limits the search to given schedules, for replaying recorded trials.
    `sizes` is as for `budgets`, and `per_bucket` the most candidates of one bucket.
    `relatives` are trials of `workload.without_norms()`, whose fastest schedules are tried first.
    `parallel` may search the buckets side by side, which changes no answer.
    """
    prior, seen = prior or Prior(), _seen(workload, device, history)
    if not any(seen.values()) and (inherited := _inherited(workload, device, relatives)):
        return inherited[: min(batch, trials)]
    untried = sum(not observed for observed in seen.values())
    # Every bucket gets a few trials first, so that a job which runs out of time has a kernel for each.
    share = max(2, batch // untried) if untried else batch
    allowed = dict(zip(seen, budgets(workload, device, trials, sizes), strict=True))
    own_trials, plans = _by_bucket(device, history), _PLANS_PER_BATCH if prior.model else _PLANS_WITHOUT_MODEL

    def turn_of(bucket: Workload, room: int) -> _Turn:
        # Even a small budget is spent in two batches, so that the second learns from the first.
        budget, few = allowed[bucket], len(seen) > 1 and allowed[bucket] <= RANGE_TRIALS
        left = (
            budget - len(seen[bucket]) if seen[bucket] else min(budget, max(_LEAST_BATCH - few, budget // 2))
        )
        return _Turn(
            bucket,
            device,
            own_trials[bucket],
            hints=_other_buckets_best(bucket, seen)[:2],
            count=min(share, left, per_bucket or batch, room),
            plans=_PLANS_FOR_FEW if few else plans // min(3, max(1, untried)),
            explore=explore * (not few),
        )

    waiting = collections.deque(sorted(seen, key=lambda part: len(seen[part])))
    proposed: list[Candidate] = []
    # A bucket whose search is done leaves its room to those that still wait.
    while waiting and (room := batch - len(proposed)) > 0:
        turns = []
        while waiting and room:
            if (turn := turn_of(waiting.popleft(), room)).count > 0:
                turns.append(turn)
                room -= turn.count
        picks = parallel(partial(_search_turn, prior, seed, stop_early, among), turns)
        for turn, schedules in zip(turns, picks, strict=True):
            proposed += [Candidate(workload=turn.bucket, schedule=each) for each in schedules]
    return proposed


def predict(
    workload: Workload, device: Device, prior: Prior | None = None, *, among: Sequence[Schedule] | None = None
) -> list[Candidate]:
    """The model's choice for each bucket, from a bounded number of plans."""
    parts = buckets(workload, device)
    chosen: list[Candidate] = []
    for bucket in parts:
        search = BucketSearch(space_for(bucket, device), prior or Prior(), [], random.Random(0))
        plans, hints = _PLANS_PER_PREDICTION // len(parts), [each.schedule for each in chosen[-1:]]
        if among is not None:
            search.add(among)
        elif plans < _LEAST_PLANS_TO_CLIMB:
            search.glance(plans, hints)
        else:
            search.gather(plans, hints)
        if (schedule := search.best()) is None:
            check_supported(workload, device)
            raise UnsupportedWorkloadError(f"no schedule serves {bucket} on {device.arch}")
        chosen.append(Candidate(workload=bucket, schedule=schedule))
    return chosen


def has_success(workload: Workload, history: Sequence[Trial]) -> bool:
    """Whether there would be finalists."""
    return bool(history) and any(map(fastest, _seen(workload, history[-1].device, history).values()))


def _for_skewed_routing(workload: Workload, ranked: Sequence[Observation]) -> list[Schedule]:
    """A contest of experts has a skewed routing too, which suits other schedules than the trials did."""
    limit_us = ranked[0].latency_us * _FINALIST_SLOWDOWN
    near = [each.point.schedule for each in ranked if each.latency_us < limit_us]
    sketches = first_of_each_sketch(near, _ROUTED_SKETCHES)
    if workload.span or workload.extents[1] < _MANY_ROUTED_ROWS:
        return sketches
    # With many rows, the best over both routings need not even be the fastest trial of its sketch.
    return sketches + near[:_ROUTED_FINALISTS]


def finalists(
    workload: Workload, history: Sequence[Trial], prior: Prior | None = None, parallel: Map = map
) -> list[Candidate]:
    """The fastest few of every bucket, on the device of the latest trial. Empty if no trial succeeded.

    A bucket with no success of its own enters untried schedules, which the contest checks like any other.
    On a GPU, a range is contested in finer buckets than it was searched in, and `prior` adds predictions.
    """
    if not history:
        return []
    device = history[-1].device
    seen = _seen(workload, device, history)
    if not any(map(fastest, seen.values())):
        return []
    chosen = {}
    for bucket, observed in seen.items():
        ranked = fastest(observed)
        if best := ranked[:_FINALISTS]:
            # The runner-up always enters, in case the winner fails the full check.
            close = [each for each in best[2:] if each.latency_us < best[0].latency_us * _FINALIST_SLOWDOWN]
            schedules = [each.point.schedule for each in best[:2] + close]
            if workload.routed and device.is_gpu:
                schedules += _for_skewed_routing(workload, ranked)
            schedules += space_for(bucket, device).unfavoured(schedules[0])
        else:
            search = BucketSearch(space_for(bucket, device), Prior(), observed, random.Random(0))
            search.gather(_PLANS_PER_PREDICTION, _other_buckets_best(bucket, seen)[:1])
            schedules = search.pick(_FINALISTS, explore=0)
        chosen[bucket] = list({identity(schedule): schedule for schedule in schedules}.values())
    if workload.span and device.is_gpu:
        few = _few_trials(workload, device)
        thorough = [bucket for bucket, observed in seen.items() if len(observed) > few]
        return contenders(workload, device, seen, chosen, thorough, prior or Prior(), parallel)
    return [Candidate(workload=bucket, schedule=each) for bucket, own in chosen.items() for each in own]
