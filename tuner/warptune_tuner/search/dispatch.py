"""Which measured kernels contend for which sizes of a range.

A kernel's time rises in steps, as its tiles spill into another wave, and each tile has its steps at other
sizes. So a range is served in finer buckets than were searched, each by a kernel whose waves are full there.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate, Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.buckets import grid
from warptune_tuner.kernels.lowering import lowering_of
from warptune_tuner.kernels.space import Identity, identity, space_for
from warptune_tuner.search.bucket import BucketSearch, Model, first_of_each_sketch
from warptune_tuner.search.features import plan_point
from warptune_tuner.search.parallel_map import Map
from warptune_tuner.search.prior import Observation, Prior, fastest

_PER_BUCKET = 3
_SLOWDOWN = 1.15
"""A schedule that was further behind in its own bucket is not tried elsewhere."""
_REACH = 0.4, 4.0
"""The sizes at which a schedule is tried, as multiples of the one at which it was measured."""
_REFITTED = 14
_UNMEASURED = 0.01
"""Added to the score of a schedule that was never timed, so that a measured one wins a tie."""
_BELIEF = 0.7
"""How much of the prior's error on a schedule is expected to show at other sizes too."""
_CONTENDERS = 4
_OUTSIDER = 1.1
"""A schedule that is expected to be further behind the favourite does not contend."""
_WORTH_BUILDING = 1.03
"""The same for one that needs a build, which takes far longer than its turn in a contest."""
_MOST_CONTESTS = 80
_TOLERANCE = 0.0125
"""A bucket ends where its favourite is expected to fall this far behind another schedule."""
_CHALLENGERS = 3
_CHALLENGER_PLANS = 300

_Times = Mapping[int, Mapping[Identity, float]]
"""By size, each schedule's expected time."""


@dataclass(frozen=True)
class _Entrant:
    """A schedule that was measured or predicted at one size, and may serve others."""

    size: int
    schedule: Schedule
    correction: float
    """What to add to the prior's score of it."""


def _measured(seen: Mapping[Workload, Sequence[Observation]], prior: Prior) -> Iterator[_Entrant]:
    for bucket, observed in seen.items():
        if best := fastest(observed):
            errors = np.log([each.latency_us for each in best]) - prior.scores([each.point for each in best])
            for each, error in zip(best[:_PER_BUCKET], errors - np.median(errors), strict=False):
                if each.latency_us <= best[0].latency_us * _SLOWDOWN:
                    yield _Entrant(bucket.max_size, each.point.schedule, _BELIEF * error)


def _challengers(workload: Workload, device: Device, prior: Prior, size: int) -> list[_Entrant]:
    """The predictions for the start of a bucket.

    A bucket is searched where its waves are full. Just past the bucket before, quite another tile may win.
    """
    search = BucketSearch(space_for(workload.with_span(1, size), device), prior, [], random.Random(0))
    search.gather(_CHALLENGER_PLANS)
    return [_Entrant(size, schedule, _UNMEASURED) for schedule in search.pick(_CHALLENGERS, explore=0)]


@lru_cache(maxsize=1024)
def _shared(key: Identity) -> Identity:
    """One copy for all the sizes at which a schedule is tried, which is then pickled once."""
    return key


def _expected_us(
    workload: Workload,
    device: Device,
    prior: Prior,
    pool: Sequence[_Entrant],
    refits: Mapping[int, bool],
    size: int,
) -> dict[Identity, float]:
    """Of the schedules that are legal at `size`, each corrected by its nearest trial, or that of its like."""
    space, corrections = space_for(workload.with_span(1, size), device), dict[Identity, float]()
    near = [each for each in pool if _REACH[0] <= size / each.size <= _REACH[1]]
    near.sort(key=lambda each: max(size / each.size, each.size / size))
    for each in near:
        corrections.setdefault(identity(each.schedule), each.correction)
    for each in near[:_REFITTED] if refits[size] else ():
        for schedule in space.refits(each.schedule):
            corrections.setdefault(identity(schedule), _BELIEF * each.correction + _UNMEASURED)
    points = {key: point for key in corrections if (point := plan_point(space, dict(sorted(key))))}
    if not points:
        return {}
    scores = Model(prior, []).scores(list(points.values())) + [corrections[key] for key in points]
    # Scores compare only at one size. The roofline says how time grows from one size to the next.
    times = np.exp(scores - scores.min()) * min(point.plan.estimate_us for point in points.values())
    return dict(zip(map(_shared, points), times.tolist(), strict=True))


def _tops(expected: _Times, tolerance: float) -> list[int]:
    """The largest size of each part of one searched bucket, falling."""
    favourite: Identity = frozenset()
    tops, top_us = list[int](), 0.0
    for size in sorted(expected, reverse=True):
        times = expected[size]
        least_us = min(times.values(), default=top_us)
        own_us = times.get(favourite, top_us)
        # A contest is held at the top alone, and says less of sizes that take far less time.
        if not tops or own_us > least_us * (1 + tolerance) or top_us > least_us * (1 + 10 * tolerance):
            tops.append(size)
            favourite, top_us = min(times, key=times.__getitem__, default=favourite), least_us
    return tops


def _favourites(
    times: Mapping[Identity, float], measured: Collection[Identity], built: Collection[Identity]
) -> list[Schedule]:
    """A few that differ in more than their finishing knobs, with a runner-up and one that was measured."""
    least_us = min(times.values(), default=0.0)
    ranked = sorted(times, key=lambda key: times[key] * (1 if key in built else 1 + _TOLERANCE))
    close = (
        key for key in ranked if times[key] <= least_us * (_OUTSIDER if key in built else _WORTH_BUILDING)
    )
    chosen = first_of_each_sketch((dict(sorted(key)) for key in close), _CONTENDERS)
    if not any(identity(each) in measured for each in chosen):
        chosen += [dict(sorted(key)) for key in ranked if key in measured][:1]
    if len(chosen) == 1:
        # The only contender might fail its check, and with it the whole range.
        others = [key for key in ranked if key != identity(chosen[0])]
        chosen += [dict(sorted(key)) for key in sorted(others, key=lambda key: key not in built)[:1]]
    return chosen


def _cuts(expected: Mapping[Workload, _Times], thorough: Collection[Workload]) -> list[list[int]]:
    tolerance = _TOLERANCE
    while True:
        cuts = [_tops(sizes, tolerance * (1 if part in thorough else 2)) for part, sizes in expected.items()]
        if sum(map(len, cuts)) <= max(_MOST_CONTESTS, len(cuts)):
            return cuts
        tolerance *= 1.15


def contenders(
    workload: Workload,
    device: Device,
    seen: Mapping[Workload, Sequence[Observation]],
    finalists: Mapping[Workload, Sequence[Schedule]],
    thorough: Collection[Workload],
    prior: Prior,
    parallel: Map,
) -> list[Candidate]:
    """`seen` and `finalists` are by searched bucket. A bucket's own leader contends at its top.

    The `thorough` ones are cut finer, and schedules that were never measured contend in them too.
    """
    failed = {identity(each.point.schedule) for observed in seen.values() for each in observed if each.failed}
    pool = [each for each in _measured(seen, prior) if identity(each.schedule) not in failed]
    measured, per_size = {identity(each.schedule) for each in pool}, workload.rows_per_size
    grids = {part: list(grid(part.span.min, part.span.max, per_size)) for part in seen if part.span}
    if lowering_of(workload).edges:
        grids = {part: sizes[-1:] for part, sizes in grids.items()}
    refits = {size: bucket in thorough for bucket, sizes in grids.items() for size in sizes}
    starts = [sizes[0] for bucket, sizes in grids.items() if prior.model and bucket in thorough and sizes[1:]]
    found = parallel(partial(_challengers, workload, device, prior), starts)
    pool = pool + [each for own in found for each in own]
    times = parallel(partial(_expected_us, workload, device, prior, pool, refits), list(refits))
    by_size = {
        size: {key: us for key, us in own.items() if key not in failed}
        for size, own in zip(refits, times, strict=True)
    }
    expected = {bucket: {size: by_size[size] for size in sizes} for bucket, sizes in grids.items()}
    assert workload.span
    cuts = zip(expected, _cuts(expected, thorough), strict=True)
    tops = {top: bucket for bucket, own in cuts for top in reversed(own)}
    lows = dict(zip(tops, [workload.span.min, *(top + 1 for top in tops)], strict=False))
    chosen, built = list[Candidate](), set[Identity]()
    # A schedule is built for the largest size at which it contends, so at smaller ones it costs no build.
    for top, bucket in reversed(tops.items()):
        own = finalists[bucket] if top == bucket.max_size else []
        own = [each for each in own if identity(each) not in failed] or own
        built.update(map(identity, own))
        entered = _favourites(by_size[top], measured, built)
        entered += [each for each in own[: 1 if len(entered) > 1 else None] if each not in entered]
        part = workload.with_span(lows[top], top)
        if bucket in thorough and entered:
            entered += [
                each for each in space_for(part, device).unfavoured(entered[0]) if each not in entered
            ]
        built.update(map(identity, entered))
        chosen[:0] = [Candidate(workload=part, schedule=each) for each in entered]
    return chosen
