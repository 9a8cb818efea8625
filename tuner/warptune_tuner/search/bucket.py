"""The search of one workload with a static m, or of one bucket: gather a pool, score it, pick from it."""

import itertools
import math
import random
from collections.abc import Iterable, Sequence

import numpy as np

from warptune_schemas.trial import Schedule
from warptune_tuner.kernels.space import Identity, Space, identity
from warptune_tuner.kernels.template import favour
from warptune_tuner.search import ranker
from warptune_tuner.search.features import Floats, Point, feature_names, matrix, plan_point
from warptune_tuner.search.prior import Observation, Prior, fastest

_LEAST_TO_REFIT = 4
_NEARBY_WORKLOADS = 16
_FINISHING_KNOBS = frozenset({
    "trigger", "store", "promotion_bytes", "group", "order", "stages", "streaming", "prefetch_mb", "prefetch",
    "rescale", "queries",
})  # fmt: skip
"""They move a time by a few percent, so schedules that differ only in them say little about the rest."""
_IMPLAUSIBLE = 0.15
"""A similar workload's best is not tried if it scores this much worse than the favourite."""
_PATIENCE = 16
"""Trials that must pass without a gain before a search may stop."""
_WORTHWHILE = 0.01
"""The least gain that counts, in log time."""
_SHORTLIST = 16
_FAMILY_DOUBT = 0.25
"""A family is tried unless its best score is this much worse than the best of all."""
_FAMILY_SLOWDOWN = 1.1
"""It then stays in the search while its best time is within this of the fastest."""
_LEAST_FOR_FAMILIES = 8
"""A search's first trials are better spent on the favourites."""

_Family = tuple[object, ...]


def _family(schedule: Schedule) -> _Family:
    """Families differ in several knobs at once, so no climb leads from one to another."""
    return schedule["template"], schedule.get("swap"), schedule.get("split_k", 1) != 1


def _sketch(schedule: Schedule) -> Identity:
    """What is left of a schedule without its finishing knobs."""
    return frozenset(knob for knob in schedule.items() if knob[0] not in _FINISHING_KNOBS)


def first_of_each_sketch(schedules: Iterable[Schedule], count: int) -> list[Schedule]:
    found: dict[Identity, Schedule] = {}
    for schedule in schedules:
        if len(found) == count:
            break
        found.setdefault(_sketch(schedule), schedule)
    return list(found.values())


class Model:
    """The prior, corrected by this workload's own trials. Lower scores are faster."""

    def __init__(self, prior: Prior, seen: Sequence[Observation]) -> None:
        self._prior, self._refitted = prior, None
        points = [each.point for each in seen]
        if len(seen) >= _LEAST_TO_REFIT and fastest(seen):
            self._names = feature_names(points)
            latencies_us = np.array([each.latency_us for each in seen])
            examples = ranker.Examples(
                matrix(points, self._names), prior.scores(points), latencies_us, np.zeros(len(seen), np.intp)
            )
            # Each split sees few features, which spreads credit when trials cannot tell features apart.
            self._refitted = ranker.train(
                examples,
                rounds=60,
                eta=0.2,
                max_depth=2,
                min_child_weight=0.1,
                reg_lambda=1,
                colsample_bynode=0.15,
            )

    def scores(self, points: Sequence[Point]) -> Floats:
        scores = self._prior.scores(points)
        if self._refitted is not None and points:
            scores = self._refitted.scores(matrix(points, self._names), scores)
        return scores + np.log([favour(point.plan) for point in points])


class BucketSearch:
    def __init__(self, space: Space, prior: Prior, seen: Sequence[Observation], rng: random.Random) -> None:
        self._space, self._prior, self._seen, self._rng = space, prior, seen, rng
        self._model = Model(prior, seen)
        self._visited: set[Identity] = {identity(each.point.schedule) for each in seen}
        self._points: list[Point] = []
        self._scores: Floats = np.zeros(0)
        self._hints: list[int] = []
        """Places in the pool of the very best schedule of each similar workload, nearest first."""

    def add(self, schedules: Iterable[Schedule], limit: int | None = None) -> None:
        """Plan up to `limit` schedules that are new, and score the legal ones."""
        points, planned = [], 0
        for schedule in schedules:
            if planned == limit:
                break
            if (key := identity(schedule)) not in self._visited:
                self._visited.add(key)
                planned += 1
                if point := plan_point(self._space, schedule):
                    points.append(point)
        self._points += points
        self._scores = np.concatenate([self._scores, self._model.scores(points)])

    def gather(self, plans: int, hints: Sequence[Schedule] = ()) -> None:
        """Fill the pool at the cost of about `plans` plans: similar workloads' best, seeds, then a climb."""
        space, nearby = self._space, self._prior.nearby(self._space.workload, _NEARBY_WORKLOADS)
        self.add(filter(None, map(space.adapt, [*hints, *(best[0] for best in nearby)])), plans // 4)
        self._hints = list(range(len(self._points)))
        self.add(filter(None, (space.adapt(other) for best in nearby for other in best[1:])), plans // 8)
        self.add(space.seeds, plans // 2)
        if not self._points:
            self.add(space.seeds)
        measured = first_of_each_sketch((each.point.schedule for each in fastest(self._seen)), 4)
        self.add(itertools.chain.from_iterable(map(space.neighbours, measured)))
        if len(self._seen) >= _LEAST_FOR_FAMILIES:
            self.add(itertools.chain.from_iterable(map(space.neighbours, self._close_rivals().values())))
        for _ in range(3):
            ranked = (self._points[at].schedule for at in np.argsort(self._scores))
            parents = measured[:2] + first_of_each_sketch(ranked, 4)
            if not parents:
                break
            steps = itertools.chain.from_iterable(map(space.neighbours, parents[len(measured[:2]) :]))
            leaps = (space.mutate(self._rng.choice(parents), self._rng) for _ in range(plans // 6))
            self.add(itertools.chain(itertools.islice(steps, plans // 12), leaps), plans // 7)

    def glance(self, plans: int, hints: Sequence[Schedule]) -> None:
        """For a budget too small to climb with: only similar workloads' best, if any of them is legal."""
        nearby = self._prior.nearby(self._space.workload, _NEARBY_WORKLOADS)
        ranked = filter(None, itertools.chain(*itertools.zip_longest(*nearby)))
        self.add(filter(None, map(self._space.adapt, ranked)), plans)
        if self._points:
            self.add(filter(None, map(self._space.adapt, hints)))
        else:
            self.gather(2 * plans, hints)

    def best(self) -> Schedule | None:
        """Of the best-scored few, the one that is safest to serve untimed."""
        ranked = np.argsort(self._scores, kind="stable")[:_SHORTLIST]
        if not (points := [self._points[int(at)] for at in ranked]):
            return None
        scores = self._prior.pessimistic_scores(points) + np.log([favour(point.plan) for point in points])
        return points[int(scores.argmin())].schedule

    def exhausted(self) -> bool:
        """Whether recent trials gained nothing, and the model expects no more from those that are left."""
        before, best = fastest(self._seen[:-_PATIENCE]), fastest(self._seen)
        if len(self._seen) < _PATIENCE + 8 or not before or self._untried_families():
            return False
        if math.log(before[0].latency_us / best[0].latency_us) > _WORTHWHILE:
            return False
        return (
            not self._points or self._scores.min() > self._model.scores([best[0].point])[0] - 2 * _WORTHWHILE
        )

    def pick(self, count: int, explore: float) -> list[Schedule]:
        """Similar workloads' best or the leader's neighbours, families, sketches, favourites, gambles."""
        count = min(count, len(self._points))
        if not count:
            return []
        gambles = max(int(count >= 4), int(count * explore + self._rng.random() * (count < 4)))
        # With no model the estimate is wrong in ways that near-twins share, so a batch spreads wider.
        spread = (0.02 if self._seen else 0.05) if self._prior.model else 0.08 if self._seen else 0.3
        picks = _Picks(self._points, self._scores, spread)
        picks.take_best()
        if not self._seen:
            limit = self._scores.min() + _IMPLAUSIBLE if self._prior.model else math.inf
            for at in [at for at in self._hints if self._scores[at] < limit][: count // 4]:
                picks.take(at)
        # Trees cannot credit a knob value that they have not seen, so the leader's neighbours get a share.
        steps = self._steps_from_leader()
        for _ in range(min(count // 4, len(steps))):
            picks.take_best(among=steps)
        if len(self._seen) >= _LEAST_FOR_FAMILIES:
            self._take_other_families(picks, min(count // 4, count - gambles - len(picks.taken)))
        self._take_new_sketches(
            picks, min(count * 3 // 8 if self._seen else count, count - gambles - len(picks.taken))
        )
        while len(picks.taken) < count - gambles:
            picks.take_best()
        order = [int(at) for at in np.argsort(self._scores)]
        while len(picks.taken) < count:
            # Log-uniform in rank: mostly plausible schedules, sometimes any at all.
            low = min(count, len(order) / 4)
            rank = math.exp(self._rng.uniform(math.log(low), math.log(len(order))))
            picks.take(next(at for at in order[int(rank) :] + order if at not in picks.taken))
        return [self._points[at].schedule for at in picks.taken]

    def _close_rivals(self) -> dict[_Family, Schedule]:
        """The fastest schedule of each family that its times have not ruled out."""
        best, found = fastest(self._seen), dict[_Family, Schedule]()
        for each in best:
            if each.latency_us <= best[0].latency_us * _FAMILY_SLOWDOWN:
                found.setdefault(_family(each.point.schedule), each.point.schedule)
        return found

    def _untried_families(self) -> set[_Family]:
        """Those that the model finds plausible."""
        leader = self._model.scores([each.point for each in fastest(self._seen)[:1]])
        limit = min(self._scores.min(initial=math.inf), leader.min(initial=math.inf)) + _FAMILY_DOUBT
        plausible = {_family(self._points[at].schedule) for at in np.flatnonzero(self._scores <= limit)}
        return plausible - {_family(each.point.schedule) for each in self._seen}

    def _take_other_families(self, picks: "_Picks", count: int) -> None:
        """The best of each family that is still alive, and that the batch lacks. Untried ones come first."""
        families = [_family(point.schedule) for point in self._points]
        untried, rivals = self._untried_families(), set(self._close_rivals())
        for _ in range(count):
            present = {families[at] for at in picks.taken}
            wanted = untried - present or rivals - present
            if members := [at for at, family in enumerate(families) if family in wanted]:
                picks.take_best(among=members)

    def _take_new_sketches(self, picks: "_Picks", count: int) -> None:
        """The model's favourites are near-twins, and would hide a better sketch that it has misjudged."""
        sketches = [_sketch(point.schedule) for point in self._points]
        tried = {_sketch(each.point.schedule) for each in self._seen}
        for _ in range(count):
            tried.update(sketches[at] for at in picks.taken)
            picks.take_best(among=[at for at, sketch in enumerate(sketches) if sketch not in tried])

    def _steps_from_leader(self) -> list[int]:
        leader = fastest(self._seen)[:1]
        steps = {identity(step) for each in leader for step in self._space.neighbours(each.point.schedule)}
        return [at for at, point in enumerate(self._points) if steps and identity(point.schedule) in steps]


class _Picks:
    """A batch in the making. Each pick makes the schedules that resemble it less attractive."""

    def __init__(self, points: Sequence[Point], scores: Floats, spread: float) -> None:
        self.taken: list[int] = []
        self._scores, self._spread = scores.copy(), spread
        names = sorted({name for point in points for name in point.schedule})
        codes: dict[object, int] = {}
        self._knobs = np.array(
            [[codes.setdefault(point.schedule.get(name), len(codes)) for name in names] for point in points]
        )
        self._original = scores
        self._weights = np.array([0.2 if name in _FINISHING_KNOBS else 1.0 for name in names])

    def take(self, at: int) -> None:
        if at in self.taken:
            return
        self.taken.append(at)
        differing = (self._knobs != self._knobs[at]) @ self._weights
        # Knobs that the model cannot tell apart are likelier to make no difference.
        alike = np.exp(-np.abs(self._original - self._original[at]) / 0.01)
        self._scores += self._spread * 0.5**differing * (1 + alike)
        self._scores[at] = np.inf

    def take_best(self, among: list[int] | None = None) -> None:
        self.take(among[self._scores[among].argmin()] if among else int(self._scores.argmin()))
