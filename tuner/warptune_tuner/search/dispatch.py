"""Which measured kernels contend for which sizes of a range.

A kernel's time rises in steps, as its tiles spill into another wave, and each tile has its steps at other
sizes. So a range is served in finer buckets than were searched, each by a kernel whose waves are full there.
"""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate, Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.buckets import grid
from warptune_tuner.kernels.lowering import lowering_of
from warptune_tuner.kernels.space import Identity, identity, space_for
from warptune_tuner.kernels.template import Rejected, favour
from warptune_tuner.search.bucket import BucketSearch, first_of_each_sketch
from warptune_tuner.search.features import plan_point
from warptune_tuner.search.parallel_map import Map
from warptune_tuner.search.prior import Observation, Prior, fastest

_PER_BUCKET = 3
_SLOWDOWN = 1.15
"""A schedule that was further behind in its own bucket is not tried elsewhere."""
_REACH = 0.4, 4.0
"""The sizes at which a schedule is tried, as multiples of the one at which it was measured."""
_REFITTED = 14
_UNMEASURED = 1.005
"""So that a measured schedule wins a tie."""
_CONTENDERS = 3
_MOST_CONTESTS = 80
_TOLERANCE = 0.0125
"""A bucket ends where its favourite is expected to fall this far behind another schedule."""
_CHALLENGER_PLANS = 300
_CHALLENGER_GAIN = 1.05
"""A predicted schedule joins the measured ones if the prior expects it to be this much faster."""

_Times = Mapping[int, Mapping[Identity, float]]
"""By size, each schedule's expected time."""


@dataclass(frozen=True)
class _Measured:
    """Or predicted, with the time that the prior expects beside the measured ones."""

    size: int
    schedule: Schedule
    correction: float
    """Its time over its estimate."""


def _pool(seen: Mapping[Workload, Sequence[Observation]]) -> Iterator[_Measured]:
    for bucket, observed in seen.items():
        best = fastest(observed)[:_PER_BUCKET]
        for each in best:
            if each.latency_us <= best[0].latency_us * _SLOWDOWN:
                yield _Measured(
                    bucket.max_size, each.point.schedule, each.latency_us / each.point.plan.estimate_us
                )


@lru_cache(maxsize=1024)
def _shared(key: Identity) -> Identity:
    """One copy for all the sizes at which a schedule is tried, which is then pickled once."""
    return key


def _expected_us(
    workload: Workload, device: Device, pool: Sequence[_Measured], refits: Mapping[int, bool], size: int
) -> dict[Identity, float]:
    """Of the schedules that are legal at `size`, each from its nearest trial, or from that of its like."""
    space, expected = space_for(workload.with_span(1, size), device), dict[Identity, float]()
    near = [each for each in pool if _REACH[0] <= size / each.size <= _REACH[1]]
    near.sort(key=lambda each: max(size / each.size, each.size / size))
    entries = [(each.schedule, each.correction) for each in near]
    for each in near[:_REFITTED] if refits[size] else ():
        entries += [(schedule, each.correction * _UNMEASURED) for schedule in space.refits(each.schedule)]
    for schedule, correction in entries:
        if (key := _shared(identity(schedule))) not in expected:
            plan = space.plan(schedule)
            expected[key] = (
                0.0 if isinstance(plan, Rejected) else plan.estimate_us * correction * favour(plan)
            )
    return {key: us for key, us in expected.items() if us}


def _challengers(
    workload: Workload, device: Device, pool: Sequence[_Measured], prior: Prior, size: int
) -> list[_Measured]:
    """The prediction for the start of a bucket, if the measured schedules seem to leave a cliff there.

    A bucket is searched where its waves are full. Just past the bucket before, quite another tile may win.
    """
    space = space_for(workload.with_span(1, size), device)
    times = _expected_us(workload, device, pool, {size: True}, size)
    rivals = _favourites(times, measured=())
    search = BucketSearch(space, prior, [], random.Random(0))
    search.gather(_CHALLENGER_PLANS, rivals)
    points = [point for each in (search.best(), *rivals) if each and (point := plan_point(space, each))]
    if len(points) < 2:
        return []
    own, *others = prior.scores(points)
    if (gain := math.exp(min(others) - own)) < _CHALLENGER_GAIN:
        return []
    return [_Measured(size, points[0].schedule, min(times.values()) / gain / points[0].plan.estimate_us)]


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


def _favourites(times: Mapping[Identity, float], measured: Collection[Identity]) -> list[Schedule]:
    """A few that differ in more than their finishing knobs, and always one that was measured."""
    ranked = sorted(times, key=times.__getitem__)
    chosen = first_of_each_sketch((dict(sorted(key)) for key in ranked), _CONTENDERS)
    if not any(identity(each) in measured for each in chosen):
        chosen += [dict(sorted(key)) for key in ranked if key in measured][:1]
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
    pool = [each for each in _pool(seen) if identity(each.schedule) not in failed]
    measured, per_size = {identity(each.schedule) for each in pool}, workload.rows_per_size
    grids = {part: list(grid(part.span.min, part.span.max, per_size)) for part in seen if part.span}
    if lowering_of(workload).edges:
        grids = {part: sizes[-1:] for part, sizes in grids.items()}
    refits = {size: bucket in thorough for bucket, sizes in grids.items() for size in sizes}
    starts = [sizes[0] for bucket, sizes in grids.items() if prior.model and bucket in thorough and sizes[1:]]
    found = parallel(partial(_challengers, workload, device, pool, prior), starts)
    pool = pool + [each for own in found for each in own]
    times = parallel(partial(_expected_us, workload, device, pool, refits), list(refits))
    by_size = dict(zip(refits, times, strict=True))
    expected = {bucket: {size: by_size[size] for size in sizes} for bucket, sizes in grids.items()}
    assert workload.span
    chosen, low = [], workload.span.min
    for (bucket, sizes), tops in zip(expected.items(), _cuts(expected, thorough), strict=True):
        for top in reversed(tops):
            entered = _favourites({key: us for key, us in sizes[top].items() if key not in failed}, measured)
            if top == bucket.max_size:
                own = finalists[bucket][: 1 if len(entered) > 1 else None]
                entered += [each for each in own if each not in entered]
            part = workload.with_span(low, top)
            if bucket in thorough and entered:
                entered += [
                    each for each in space_for(part, device).unfavoured(entered[0]) if each not in entered
                ]
            chosen += [Candidate(workload=part, schedule=each) for each in entered]
            low = top + 1
    return chosen
