"""The job loop. A job's state is its rows, so resuming is the same code as starting."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_schemas.problem import UnavailableError
from warptune_schemas.trial import Candidate, Trial
from warptune_service.jobs import records
from warptune_service.jobs.pool import Demand, Pool
from warptune_service.jobs.searcher import Searcher
from warptune_service.jobs.signals import Signals
from warptune_service.jobs.workers import Report, Stop, Task, WorkerHandle, describe_exception
from warptune_service.store import Store
from warptune_service.store.jobs import Claim, JobLostError, Progress
from warptune_service.store.kernels import Entry
from warptune_tuner import search
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.registry import check_supported
from warptune_tuner.measure.outcome import Outcome

log = logging.getLogger(__name__)
Result = TypeVar("Result")

MAX_WORKERS_LOST = 8
"""Losses in a row, with no trial between them, after which the job itself is suspected."""
REVALIDATED_PER_BUCKET = 4
_TICK_SECONDS = 0.1
_MOST_BATCHES = 6


class InterruptedJobError(Exception):
    """This server cannot go on with the job, but it or another may later."""


@dataclass(frozen=True)
class Context:
    store: Store
    pool: Pool
    searcher: Searcher
    signals: Signals
    trial_counts: Counter[str]
    """This process's trials, by status."""
    task_seconds: float


def _same(first: Candidate, second: Candidate) -> bool:
    return first.schedule == second.schedule and first.workload == second.workload


class JobRun:
    """One stretch of work on a claimed job."""

    def __init__(self, claim: Claim, context: Context) -> None:
        self.claim = claim
        self.stopped = threading.Event()
        self._context = context
        self._store = context.store
        self._request = claim.order.request
        self._workload = self._request.workload
        self._buckets = buckets(self._workload, claim.device)
        self._host_faults: dict[str, str] = {}
        self._demand = Demand(claim.id, claim.device, self._host_faults)
        self._seconds_used = claim.seconds_used
        self._workers_lost = claim.workers_lost
        self._history: list[Trial] = []
        self._own: list[Trial] = []
        self._vendor_us: float | None = None
        self._vendor_due = claim.device.is_gpu

    def run(self) -> None:
        """Work until the job ends or goes back to the queue. Raises only if that cannot be stored."""
        try:
            try:
                self._work()
            except JobLostError:
                raise
            except Exception as error:
                self._give_up(error)
        except JobLostError:
            log.info("job was cancelled or taken over", extra={"job": self.claim.id})

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, InterruptedJobError | UnavailableError) or self.stopped.is_set():
            self._patiently(partial(self._store.jobs.release, self.claim, self._workers_lost))
            log.info("job is back in the queue", extra={"job": self.claim.id})
            return
        expected, cause = isinstance(error, WarptuneError), describe_exception(error)
        log.error("job failed: %s", cause, extra={"job": self.claim.id}, exc_info=not expected)
        self._patiently(partial(self._store.jobs.fail, self.claim, cause))

    def _patiently(self, operation: Callable[[], Result]) -> Result:
        """Wait out a database restart, keeping in memory what has been measured."""
        while True:
            try:
                return operation()
            except UnavailableError:
                if self.stopped.wait(0.5):
                    raise

    def _best(self) -> Entry | None:
        return self._patiently(partial(self._store.kernels.best, self._workload, self.claim.device))

    def _work(self) -> None:
        check_supported(self._workload, self.claim.device)
        best = self._best()
        if best and self.claim.order.is_met_by(best):
            # Another job has tuned this workload while this one was queued.
            self._patiently(partial(self._store.jobs.succeed, self.claim, None, 0))
            return
        for worker in self._context.pool.idle(self._demand):
            worker.warm()
        stored = self._patiently(partial(self._store.trials.history, self._buckets, self.claim.device))
        self._own = [trial for job_id, trial in stored if job_id == self.claim.id]
        self._history = records.standing(stored, self.claim.id)
        if self.claim.order.kind == "revalidate":
            self._retime([trial for job_id, trial in stored if job_id != self.claim.id])
            self._conclude(self._own, trials_given=0)
        else:
            given = self._search()
            self._conclude(self._history, given)

    def _counts(self) -> list[int]:
        """The trials that each bucket has had."""
        tried = {(trial.workload, frozenset(trial.schedule.items())) for trial in self._history}
        counts = Counter(workload for workload, _ in tried)
        return [counts[bucket] for bucket in self._buckets]

    def _left(self, budget: int) -> int:
        budgets = search.budgets(self._workload, self.claim.device, budget, self._request.sizes)
        return sum(max(0, allowed - count) for allowed, count in zip(budgets, self._counts(), strict=True))

    def _budget(self) -> int:
        if self.claim.budget is not None:
            return self.claim.budget
        budget = self._request.trials or search.default_trials(
            self._workload, self.claim.device, self._request.sizes
        )
        # Earlier trials count towards the budget, unless all of them failed.
        if self._request.force or (not self._left(budget) and not self._can_conclude()):
            budget += max(self._counts())
        self._patiently(partial(self._store.jobs.plan, self.claim, budget, self._left(budget)))
        self._context.signals.send(self.claim.id)
        return budget

    def _can_conclude(self) -> bool:
        return search.has_success(self._workload, self._history)

    def _is_out_of_time(self) -> bool:
        seconds = self._request.seconds
        return seconds is not None and self._seconds_used >= seconds and self._can_conclude()

    def _relatives(self) -> list[Trial]:
        """For a layer with a norm fused in, the trials of the plain layer."""
        if (plain := self._workload.without_norms()) == self._workload:
            return []
        stored = self._patiently(partial(self._store.trials.history, [plain], self.claim.device))
        return [trial for _, trial in stored]

    def _search(self) -> int:
        """Measure batches until the budget is spent, and return the trials per bucket that were given."""
        budget, searcher = self._budget(), self._context.searcher
        self._patiently(partial(searcher.prior, self.claim.device.arch))
        relatives = self._relatives()
        while not self._is_out_of_time():
            workers = self._context.pool.idle(self._demand) or self._context.pool.fitting(self._demand)[:1]
            started = time.monotonic()
            capacity = sum(worker.batch for worker in workers) or 1
            batch = searcher.propose(
                self._workload,
                self.claim.device,
                self._history,
                trials=budget,
                # Buckets need not wait for each other's results, so many make a larger batch.
                batch=capacity * min(_MOST_BATCHES, 1 + len(self._buckets) // 5),
                per_bucket=capacity,
                sizes=self._request.sizes,
                relatives=() if self._history else relatives,
                seed=int(self._workload.key[:7], 16),
                stop_early=self._request.trials is None and not self._request.force,
            )
            self._seconds_used += time.monotonic() - started
            if not batch:
                return budget
            self._measure(batch)
        return min(budget, *self._counts())

    def _retime(self, earlier: Sequence[Trial]) -> None:
        """Measure the fastest few schedules again, whichever version of their template first ran them."""
        ranked = sorted((t for t in earlier if t.latency_us), key=lambda trial: trial.latency_us or 0)
        best = self._best()
        # A record's buckets may be finer than those that are searched, or from another release.
        stored = [
            Candidate(workload=bucket, schedule=each.schedule)
            for bucket in self._buckets
            for each in (best.record.candidates if best else ())
            if (each.workload.span.min if each.workload.span else 0)
            <= bucket.max_size
            <= each.workload.max_size
        ]
        wanted = [*stored, *ranked]
        chosen: list[Candidate] = []
        for each in wanted:
            full = sum(other.workload == each.workload for other in chosen) >= REVALIDATED_PER_BUCKET
            if each.workload in self._buckets and not full and not any(_same(each, c) for c in chosen):
                chosen.append(Candidate(workload=each.workload, schedule=each.schedule))
        self._patiently(partial(self._store.jobs.plan, self.claim, REVALIDATED_PER_BUCKET, len(chosen)))
        while left := [each for each in chosen if not any(_same(each, trial) for trial in self._own)]:
            self._measure(left)

    def _measure(self, batch: list[Candidate]) -> None:
        """Store trials as they arrive. Candidates that a fault leaves unmeasured are proposed again."""
        workers = self._acquire(len(batch))
        tasks = [Task(candidates=batch[index :: len(workers)]) for index in range(len(workers))]
        if self._vendor_due:
            tasks[0].vendor, self._vendor_due = self._buckets[-1], False
        started, before = time.monotonic(), self._seconds_used
        with closing(self._perform(workers, tasks)) as arrivals:
            for reports in arrivals:
                self._seconds_used = before + time.monotonic() - started
                for report in reports:
                    self._vendor_us = report.vendor_us or self._vendor_us
                if trials := [report.trial for report in reports if report.trial]:
                    self._record(trials)
                if self._is_out_of_time():
                    return

    def _record(self, trials: list[Trial]) -> None:
        self._history += trials
        self._own += trials
        self._workers_lost = 0
        largest = self._buckets[-1]
        times = [t.latency_us for t in self._history if t.latency_us and t.workload == largest]
        progress = Progress(self._seconds_used, min(times, default=None), self._vendor_us)
        self._patiently(partial(self._store.jobs.record, self.claim, trials, progress))
        self._context.trial_counts.update(trial.status for trial in trials)
        self._context.searcher.prepare(self.claim.device.arch)
        self._context.signals.send(self.claim.id)

    def _conclude(self, trials: Sequence[Trial], trials_given: int) -> None:
        """Time the finalists beside the stored best, on one device, and keep the winner."""
        if not (finalists := self._context.searcher.finalists(self._workload, trials)):
            failures = [trial for trial in trials if trial.status != "ok"]
            last = f"; the last was {failures[-1].status}: {failures[-1].reason}" if failures else ""
            raise WarptuneError(f"none of {len(trials)} trials gave a working kernel{last}")
        best = self._best()
        task = Task(
            candidates=finalists,
            finish=self._workload,
            incumbent=best.record.candidates if best else [],
        )
        outcome: Outcome | None = None
        while outcome is None:
            for reports in self._perform(self._acquire(1), [task]):
                for report in reports:
                    outcome = report.outcome
                    if report.rejected:
                        self._patiently(partial(self._store.jobs.reject, self.claim, report.rejected))
        # Revalidating renews the record, with today's binary and times, even if its schedule stays.
        # So does any win of a schedule whose stored binary is not the one that has just been timed.
        current = best and not records.is_stale(best, outcome.toolchain)
        stays = current and outcome.incumbent_won and self.claim.order.kind == "tune"
        winner = None if stays else records.measured_kernel(self._workload, self.claim.device, outcome, best)
        self._patiently(partial(self._store.jobs.succeed, self.claim, winner, trials_given))
        log.info("job succeeded", extra={"job": self.claim.id, "trials": len(self._own)})

    def _acquire(self, most: int) -> list[WorkerHandle]:
        if workers := self._context.pool.acquire(self._demand, most, self.stopped):
            return workers
        if self._host_faults and not self.stopped.is_set():
            raise HostFaultError("; ".join(self._host_faults.values()))
        raise InterruptedJobError

    def _perform(self, workers: list[WorkerHandle], tasks: list[Task]) -> Generator[list[Report], None, None]:
        """Run a task on each worker, and yield what has arrived at least every tick."""
        inbox: queue.SimpleQueue[tuple[WorkerHandle, Report]] = queue.SimpleQueue()
        busy: dict[WorkerHandle, Stop] = dict.fromkeys(workers, lambda: None)
        heard_at = dict.fromkeys(workers, time.monotonic())
        lost_before = self._workers_lost
        try:
            for worker, task in zip(workers, tasks, strict=True):
                busy[worker] = worker.start(task, partial(_post, inbox, worker))
            while busy:
                if self.stopped.is_set():
                    raise InterruptedJobError
                arrived = [(worker, report) for worker, report in _drain(inbox) if worker in busy]
                heard_at |= {worker: time.monotonic() for worker, _ in arrived}
                for worker, stop in busy.items():
                    if time.monotonic() - heard_at[worker] > (seconds := self._context.task_seconds):
                        stop()
                        cause = f"no result for {seconds:.0f} s, which is WARPTUNE_TASK_SECONDS"
                        arrived.append((worker, Report(fault="host", cause=cause)))
                endings = [(worker, report) for worker, report in arrived if report.trial is None]
                for worker, _ in endings:
                    del busy[worker]
                    self._context.pool.release(worker, self._demand)
                yield [report for _, report in arrived]
                for worker, report in endings:
                    self._note_fault(worker, report, lost_before)
        finally:
            for worker, stop in busy.items():
                stop()
                self._context.pool.release(worker, self._demand)

    def _note_fault(self, worker: WorkerHandle, report: Report, lost_before: int) -> None:
        if report.fault is None:
            return
        if report.fault == "job":
            raise WarptuneError(report.cause)
        log.warning(
            "worker fault: %s", report.cause, extra={"job": self.claim.id, "worker": worker.info.name}
        )
        if report.fault == "host":
            self._host_faults[worker.info.id] = f"{worker.info.name}: {report.cause}"
            return
        # One host takes all of its GPUs with it, so a round counts once.
        self._workers_lost = min(self._workers_lost, lost_before) + 1
        if self._workers_lost >= MAX_WORKERS_LOST:
            raise WarptuneError(
                f"{self._workers_lost} workers were lost while running this job: {report.cause}"
            )


def _post(
    inbox: queue.SimpleQueue[tuple[WorkerHandle, Report]], worker: WorkerHandle, report: Report
) -> None:
    inbox.put((worker, report))


def _drain(inbox: queue.SimpleQueue[Result]) -> Iterator[Result]:
    try:
        yield inbox.get(timeout=_TICK_SECONDS)
        while True:
            yield inbox.get_nowait()
    except queue.Empty:
        return
