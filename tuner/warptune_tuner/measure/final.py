"""The end of a job: a contest in each bucket, one library from the winners, and its full check."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate, Check, Trial, Vendor
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.space import identity, space_for
from warptune_tuner.kernels.template import Built, Rejected, favour
from warptune_tuner.measure.bench import Timing
from warptune_tuner.measure.builder import Builder, Failure, choice, covers, outcome, result, shared_kernels
from warptune_tuner.measure.outcome import Choice, NoKernelError, Outcome

log = logging.getLogger(__name__)

_INCUMBENT_EDGE = 0.995
"""A challenger must win by more than noise."""
VENDOR_SECONDS = 120
"""Importing PyTorch, and cuDNN's own search."""


class Referee(Protocol):
    """What a final needs of its `Runner`."""

    builder: Builder
    device: Device

    def run(
        self,
        method: str,
        workload: Workload,
        *arguments: object,
        cancel: threading.Event,
        effort: float = 1,
        extra_seconds: float = 0,
    ) -> Any: ...

    def trial(self, candidate: Candidate, answer: Timing | Failure) -> Trial: ...


@dataclass
class _Entry:
    candidate: Candidate
    built: Built
    incumbent: bool
    timing: Timing = Timing(0.0)  # noqa: RUF009 (frozen)
    vendor: Vendor | None = None

    @property
    def choice(self) -> Choice:
        return choice(self.candidate, self.timing.latency_us, self.timing.latency_serial_us, self.vendor)


class Final:
    def __init__(
        self,
        runner: Referee,
        workload: Workload,
        finalists: Sequence[Candidate],
        incumbent: Sequence[Candidate],
        vendor: bool,
        cancel: threading.Event,
    ) -> None:
        self._runner, self._workload, self._vendor, self._cancel = runner, workload, vendor, cancel
        self._buckets = sorted(
            {each.workload for each in finalists or incumbent}, key=lambda part: part.max_size
        )
        defenders = [each for bucket in self._buckets for each in self._defender(bucket, incumbent)]
        self._incumbent = {(each.workload, identity(each.schedule)) for each in defenders}
        entered = {(each.workload, identity(each.schedule)): each for each in (*defenders, *finalists)}
        self._candidates = sorted(entered.values(), key=lambda each: each.workload.max_size)
        self._rejected: list[Trial] = []
        self._abandon = threading.Event()

    def _defender(self, bucket: Workload, incumbent: Sequence[Candidate]) -> list[Candidate]:
        """The stored schedule for a bucket's largest size, whatever the stored buckets' edges are."""
        above = [each for each in incumbent if each.workload.max_size >= bucket.max_size]
        if not above:
            return []
        schedule = min(above, key=lambda each: each.workload.max_size).schedule
        legal = not isinstance(space_for(bucket, self._runner.device).plan(schedule), Rejected)
        return [Candidate(workload=bucket, schedule=schedule)] * legal

    def decide(self) -> Outcome:
        if not covers(self._workload, self._buckets):
            raise NoKernelError(f"no schedule passed its check for some or all of {self._workload}")
        try:
            return self._decide()
        finally:
            self._abandon.set()

    def _decide(self) -> Outcome:
        builds = self._start(self._candidates)
        rankings = [self._rank(bucket, self._entries(bucket, builds)) for bucket in self._buckets]
        incumbent_us = next((entry.timing.latency_us for entry in rankings[-1] if entry.incumbent), None)
        while all(rankings):
            winners = [ranking[0] for ranking in rankings]
            library = self._link(winners) if self._workload.span else winners[0].built
            check = (
                self._verify(self._workload, library, self._buckets)
                if isinstance(library, Built)
                else library
            )
            if isinstance(library, Built) and isinstance(check, Check):
                return self._outcome(winners, library, check, incumbent_us)
            assert isinstance(check, Failure)
            self._drop_culprits(rankings, check)
        cause = f"; the last: {self._rejected[-1].reason}" if self._rejected else ""
        raise NoKernelError(f"every finalist for {self._workload} failed{cause}", self._rejected)

    def _start(self, candidates: Sequence[Candidate]) -> list[Future[Built | Failure]]:
        device = self._runner.device
        return self._runner.builder.submit_each(shared_kernels(candidates, device), device, self._abandon)

    def _entries(self, bucket: Workload, builds: Sequence[Future[Built | Failure]]) -> list[_Entry]:
        entries = []
        for candidate, future in zip(self._candidates, builds, strict=True):
            if candidate.workload == bucket:
                built = result(future, self._cancel)
                incumbent = (bucket, identity(candidate.schedule)) in self._incumbent
                if isinstance(built, Built):
                    entries.append(_Entry(candidate, built, incumbent))
                elif not incumbent:
                    self._reject(candidate, built)
        return entries

    def _rank(self, bucket: Workload, entries: list[_Entry]) -> list[_Entry]:
        """Fastest first. If the contest fails, a trial of each shows whether one spoilt it or the vendor."""
        vendor = self._vendor
        while entries and not self._contest(bucket, entries, vendor):
            sound = [entry for entry in entries if self._retry(entry)]
            if len(sound) == len(entries):
                if not vendor:
                    break
                vendor = False
            entries = sound
        space = space_for(bucket, self._runner.device)

        def ranked_us(entry: _Entry) -> float:
            edge = _INCUMBENT_EDGE**entry.incumbent * favour(space.plan(entry.candidate.schedule))
            return entry.timing.ranked_us * edge

        return sorted(entries, key=ranked_us)

    def _contest(self, bucket: Workload, entries: list[_Entry], vendor: bool) -> bool:
        contest = self._runner.run(
            "contest",
            bucket,
            [entry.built for entry in entries],
            vendor,
            cancel=self._cancel,
            effort=len(entries) + 2,
            extra_seconds=VENDOR_SECONDS * vendor + 2 * len(entries),
        )
        if isinstance(contest, Failure):
            log.warning(
                "the contest for %s failed%s: %.500s", bucket, " with the vendor" * vendor, contest.reason
            )
            return False
        for entry, timing in zip(entries, contest.timings, strict=True):
            entry.timing, entry.vendor = timing, None
            if contest.vendor_library and contest.vendor_us:
                speedup = contest.vendor_us / timing.latency_us
                entry.vendor = Vendor(
                    library=contest.vendor_library, latency_us=contest.vendor_us, speedup=speedup
                )
        return True

    def _retry(self, entry: _Entry) -> bool:
        answer = self._runner.run("trial", entry.candidate.workload, entry.built, cancel=self._cancel)
        if isinstance(answer, Failure):
            self._reject(entry.candidate, answer)
            return False
        entry.timing = answer
        return True

    def _link(self, winners: list[_Entry]) -> Built | Failure:
        runner, candidates = self._runner, [winner.candidate for winner in winners]
        library = result(
            runner.builder.submit(self._workload, candidates, runner.device, self._abandon), self._cancel
        )
        if isinstance(library, Built) and runner.device.is_gpu:
            # A schedule that lost at its largest size is planned anew, which may change its code.
            for winner, future in zip(winners, self._start(candidates), strict=True):
                if isinstance(built := result(future, self._cancel), Built) and _code(built) != _code(
                    winner.built
                ):
                    winner.built = built
                    self._contest(winner.candidate.workload, [winner], self._vendor)
        return library

    def _verify(self, workload: Workload, built: Built, buckets: Sequence[Workload]) -> Check | Failure:
        sizes = [m for bucket in buckets for m in _sizes(bucket)]
        effort = 4 * max(1.0, sum(sizes) / workload.max_size)
        answer: Check | Failure = self._runner.run(
            "verify", workload, built, sizes, cancel=self._cancel, effort=effort, extra_seconds=len(sizes)
        )
        return answer

    def _drop_culprits(self, rankings: list[list[_Entry]], failure: Failure) -> None:
        """Check each winner alone to learn which of them failed."""
        dropped = False
        for bucket, ranking in zip(self._buckets, rankings, strict=True):
            verdict = failure if len(rankings) == 1 else self._verify(bucket, ranking[0].built, [bucket])
            if isinstance(verdict, Failure):
                self._reject(ranking.pop(0).candidate, verdict)
                dropped = True
        if not dropped:
            raise NoKernelError(
                f"the buckets pass alone but not as one library: {failure.reason}", self._rejected
            )

    def _reject(self, candidate: Candidate, failure: Failure) -> None:
        self._rejected.append(self._runner.trial(candidate, failure))

    def _outcome(
        self, winners: list[_Entry], library: Built, check: Check, incumbent_us: float | None
    ) -> Outcome:
        return outcome(library, [winner.choice for winner in winners], self._runner.device).model_copy(
            update={
                "check": check,
                "vendor": winners[-1].vendor,
                "incumbent_won": all(winner.incumbent for winner in winners),
                "incumbent_us": incumbent_us,
                "rejected": self._rejected,
            }
        )


def _code(built: Built) -> bytes:
    return (built.folder / "kernel.cubin").read_bytes()


def _sizes(bucket: Workload) -> list[int]:
    """Both ends of a range. A bucket starts just past a round number, so its first size is ragged."""
    return sorted({bucket.span.min, bucket.span.max}) if bucket.span else []
