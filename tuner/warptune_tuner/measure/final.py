"""The end of a job: a contest in each bucket, one library from the winners, and its full check."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warptune_schemas.trial import Candidate, Check, Trial, Vendor
from warptune_schemas.workload import Matmul, Range, Workload
from warptune_tuner.kernels.space import identity
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.bench import Contest, Timing
from warptune_tuner.measure.builder import Failure, choice, covers, outcome, result
from warptune_tuner.measure.outcome import NoKernelError, Outcome

if TYPE_CHECKING:
    from warptune_tuner.measure.runner import Runner

_INCUMBENT_EDGE = 0.995
"""A challenger must win by more than noise."""
VENDOR_SECONDS = 120
"""Importing PyTorch, and cuDNN's own search."""


@dataclass
class _Entry:
    candidate: Candidate
    built: Built
    incumbent: bool
    timing: Timing = Timing(0.0)  # noqa: RUF009 (frozen)


class Final:
    def __init__(
        self,
        runner: "Runner",
        workload: Workload,
        finalists: Sequence[Candidate],
        incumbent: Sequence[Candidate],
        vendor: bool,
        cancel: threading.Event,
    ) -> None:
        self._runner, self._workload, self._vendor, self._cancel = runner, workload, vendor, cancel
        self._buckets = sorted(
            {each.workload for each in finalists or incumbent}, key=lambda part: part.extents[1]
        )
        self._incumbent = {(each.workload, identity(each.schedule)) for each in incumbent}
        self._candidates = {
            (each.workload, identity(each.schedule)): each
            for each in (*incumbent, *finalists)
            if each.workload in self._buckets
        }
        self._rejected: list[Trial] = []
        self._last_contest = Contest(())

    def decide(self) -> Outcome:
        if not covers(self._workload, self._buckets):
            raise NoKernelError(f"no schedule passed its check for some or all of {self._workload}")
        entries = self._build()
        rankings = [
            self._rank(bucket, [entry for entry in entries if entry.candidate.workload == bucket])
            for bucket in self._buckets
        ]
        while all(rankings):
            winners = [ranking[0] for ranking in rankings]
            library = winners[0].built if len(winners) == 1 else self._link(winners)
            check = (
                self._verify(self._workload, library, self._buckets)
                if isinstance(library, Built)
                else library
            )
            if isinstance(library, Built) and isinstance(check, Check):
                return self._outcome(winners, library, check)
            assert isinstance(check, Failure)
            self._drop_culprits(rankings, check)
        cause = f"; the last: {self._rejected[-1].reason}" if self._rejected else ""
        raise NoKernelError(f"every finalist for {self._workload} failed{cause}", self._rejected)

    def _build(self) -> list[_Entry]:
        batch, entries = self._runner.start(list(self._candidates.values())), []
        try:
            for future, candidate in batch.builds.items():
                built = result(future, self._cancel)
                incumbent = (candidate.workload, identity(candidate.schedule)) in self._incumbent
                if isinstance(built, Built):
                    entries.append(_Entry(candidate, built, incumbent))
                elif not incumbent:
                    self._reject(candidate, built)
        finally:
            batch.abandon.set()
        return entries

    def _rank(self, bucket: Workload, entries: list[_Entry]) -> list[_Entry]:
        """Fastest first. If the contest fails, a trial of each shows whether one spoilt it or the vendor."""
        vendor = self._vendor and bucket == self._buckets[-1]
        while entries and not self._contest(bucket, entries, vendor):
            sound = [entry for entry in entries if self._retry(entry)]
            if len(sound) == len(entries):
                if not vendor:
                    break
                vendor = False
            entries = sound
        return sorted(entries, key=lambda entry: entry.timing.latency_us * _INCUMBENT_EDGE**entry.incumbent)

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
            self._last_contest = Contest(())
            return False
        self._last_contest = contest
        for entry, timing in zip(entries, contest.timings, strict=True):
            entry.timing = timing
        return True

    def _retry(self, entry: _Entry) -> bool:
        answer = self._runner.run("trial", entry.candidate.workload, entry.built, cancel=self._cancel)
        if isinstance(answer, Failure):
            self._reject(entry.candidate, answer)
            return False
        entry.timing = answer
        return True

    def _link(self, winners: list[_Entry]) -> Built | Failure:
        runner, abandon = self._runner, threading.Event()
        try:
            candidates = [winner.candidate for winner in winners]
            return result(
                runner.builder.submit(self._workload, candidates, runner.device, abandon), self._cancel
            )
        finally:
            abandon.set()

    def _verify(self, workload: Workload, built: Built, buckets: Sequence[Workload]) -> Check | Failure:
        sizes = [m for bucket in buckets for m in _sizes(bucket)]
        effort = 4 * max(1.0, sum(sizes) / workload.extents[1])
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

    def _outcome(self, winners: list[_Entry], library: Built, check: Check) -> Outcome:
        choices = [
            choice(each.candidate, each.timing.latency_us, each.timing.latency_serial_us) for each in winners
        ]
        contest, vendor = self._last_contest, None
        if contest.vendor_library and contest.vendor_us:
            speedup = contest.vendor_us / winners[-1].timing.latency_us
            vendor = Vendor(library=contest.vendor_library, latency_us=contest.vendor_us, speedup=speedup)
        return outcome(library, choices, self._runner.device).model_copy(
            update={
                "check": check,
                "vendor": vendor,
                "incumbent_won": all(winner.incumbent for winner in winners),
                "rejected": self._rejected,
            }
        )


def _sizes(bucket: Workload) -> list[int]:
    """Both ends of a range of m. A bucket starts just past a round number, so its first m is ragged."""
    if isinstance(bucket, Matmul) and isinstance(bucket.m, Range):
        return sorted({bucket.m.min, bucket.m.max})
    return []
