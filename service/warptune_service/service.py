"""Everything that the service does, as plain calls. The routes and the local command line share it."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self, get_args

from warptune_runtime.verification.known_faults import is_suspect, refuse_known_fault
from warptune_schemas.bundle import read_bundle
from warptune_schemas.errors import WarptuneError
from warptune_schemas.fleet import Scope, Token, Worker
from warptune_schemas.job import (
    IN_TURN,
    BatchRequest,
    BestRequest,
    ImportReport,
    Job,
    JobEvent,
    JobOptions,
    JobRequest,
    JobState,
    Page,
    RevalidateRequest,
    StoredTrial,
)
from warptune_schemas.model import ModelReport, ModelSummary
from warptune_schemas.problem import InvalidRequestError, NotFoundError, StorageError
from warptune_schemas.record import History, KernelFilter, KernelRecord
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest
from warptune_service import exchange, models, upkeep
from warptune_service.advice import how_to_join
from warptune_service.chooser import Chooser
from warptune_service.intake import Intake
from warptune_service.jobs import records
from warptune_service.jobs.dispatcher import Dispatcher
from warptune_service.jobs.executor import Executor, FleetExecutor, LocalExecutor
from warptune_service.jobs.loop import Context
from warptune_service.jobs.pool import Demand
from warptune_service.jobs.searcher import Searcher, ServerSearcher
from warptune_service.jobs.signals import POLL_SECONDS, Signals
from warptune_service.resolver import Resolver
from warptune_service.settings import Settings
from warptune_service.store import Store
from warptune_service.store.paging import DEFAULT_LIMIT, MAX_LIMIT
from warptune_service.targets import named
from warptune_tuner.kernels.buckets import buckets

_SOURCE_SUFFIXES = (".cu", ".ll", ".c")


class Service:
    """Runs jobs on this host's devices or, with `fleet`, on the workers that join. Safe across threads."""

    def __init__(self, settings: Settings | None = None, *, fleet: bool = False) -> None:
        self.settings = settings or Settings.from_env()
        self.fleet = fleet
        self.store = Store(self.settings.database)
        self.signals = Signals()
        self.trial_counts: Counter[str] = Counter()
        self.executor: Executor = FleetExecutor(self.store) if fleet else LocalExecutor(self.settings)
        self.searcher = (ServerSearcher if fleet else Searcher)(
            self.store, self.settings, self.executor.pool.is_busy
        )
        context = Context(
            self.store,
            self.executor.pool,
            self.searcher,
            self.signals,
            self.trial_counts,
            self.settings.task_seconds,
        )
        self._dispatcher = Dispatcher(context, self.settings, private=not fleet)
        self._builder = records.BundleBuilder(self.settings.cache_dir)
        self._resolver = Resolver(self.store, self.executor)
        self._chooser = Chooser(self.store, self.executor, self.searcher, self._resolver, fleet=fleet)
        self._intake = Intake(
            self.store,
            self.executor,
            self._dispatcher,
            self._resolver,
            self._chooser,
            self.settings.max_queue,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop_jobs(self) -> None:
        """Put running jobs back in the queue with their trials, and start no more."""
        self._dispatcher.close()

    def close(self) -> None:
        self.stop_jobs()
        self.searcher.close()
        self._builder.close()
        self.executor.close()
        self.store.close()

    def warm(self, options: JobOptions) -> None:
        """Begin what a database's first job for a GPU would wait for: the prior's fit, and the children.

        This is for a caller that has yet to find its workloads. Their jobs report any fault.
        """
        with suppress(WarptuneError):
            arch, device = self._resolver.resolve(options)
            if arch == "cpu" or self.searcher.has_prior(arch):
                return
            if device and options.trials != 0:
                self.executor.prepare(arch, device)
                for worker in self.executor.pool.fitting(Demand("", device)):
                    worker.warm()
            self.searcher.warm(arch)

    # Jobs

    def submit(self, request: JobRequest) -> Job:
        """The job is done at once if a stored or predicted kernel meets the request."""
        return self._explained([self._intake.submit(request)])[0]

    def submit_batch(self, batch: BatchRequest) -> list[Job]:
        """Queue all of the workloads, heaviest first, or none. The jobs come back in the batch's order."""
        return self._explained(self._intake.submit_batch(batch))

    def revalidate(self, request: RevalidateRequest) -> list[Job]:
        """Retime stale best kernels on the devices at hand, as many as the queue has room for."""
        return self._explained(self._intake.revalidate(request))

    def job(self, job_id: str) -> Job:
        return self._explained([self.store.jobs.get(job_id)])[0]

    def jobs(
        self, state: JobState | None = None, limit: int = DEFAULT_LIMIT, cursor: str | None = None
    ) -> Page[Job]:
        """Newest first."""
        page = self.store.jobs.page(state, limit, cursor)
        return Page[Job](items=self._explained(page.items), next=page.next)

    def trials(self, job_id: str, limit: int = DEFAULT_LIMIT, cursor: str | None = None) -> Page[StoredTrial]:
        """Oldest first."""
        self.store.jobs.get(job_id)
        return self.store.trials.of_job(job_id, limit, cursor)

    def reused_trials(self, job: Job) -> list[StoredTrial]:
        """The trials of earlier jobs that this job's search builds on, oldest first."""
        if job.kind != "tune" or job.trials_planned is None or not (device := self.store.jobs.device(job.id)):
            return []
        until = job.finished_at.timestamp() if job.finished_at else time.time()
        earlier = self.store.trials.before(buckets(job.workload, device), device, job.id, until)
        return [trial for trial in earlier if records.is_current(trial)]

    def cancel(self, job_id: str) -> Job:
        """The job's trials are kept for the next request."""
        job = self.store.jobs.cancel(job_id)
        self._stop(job_id)
        return job

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """The job when it ends or the time is up."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        changed = threading.Event()
        with self.signals.listen(job_id, changed.set, progress=False):
            while not (job := self.job(job_id)).done and (left := deadline - time.monotonic()) > 0:
                self._pause(changed, left)
        return job

    def event(self, job_id: str, previous: JobEvent | None, after_trial: int) -> JobEvent | None:
        """The job with its trials newer than `after_trial`; None if nothing has changed since `previous`."""
        job, trials = self.job(job_id), []
        cursor: str | None = str(after_trial)
        while cursor:
            page = self.store.trials.of_job(job_id, MAX_LIMIT, cursor)
            trials += page.items
            cursor = page.next
        if previous and not trials and all(getattr(previous, name) == value for name, value in job):
            return None
        return JobEvent(**dict(job), new_trials=trials)

    def events(self, job_id: str) -> Iterator[JobEvent]:
        """The job now, and after each change until it ends."""
        changed, after_trial = threading.Event(), 0
        previous: JobEvent | None = None
        with self.signals.listen(job_id, changed.set, progress=True):
            while True:
                if event := self.event(job_id, previous, after_trial):
                    yield event
                    if event.done:
                        return
                    previous = event
                    after_trial = event.new_trials[-1].id if event.new_trials else after_trial
                self._pause(changed, POLL_SECONDS)

    # Kernels

    def best(self, request: BestRequest) -> KernelRecord:
        """The workload's own kernel, else one whose range holds it, else a prediction if that is allowed."""
        return self._chooser.best(request)

    def kernels(
        self, wanted: KernelFilter | None = None, limit: int = DEFAULT_LIMIT, cursor: str | None = None
    ) -> Page[KernelRecord]:
        """Newest first."""
        return self.store.kernels.search(wanted or KernelFilter(), limit, cursor)

    def kernel(self, kernel_id: str) -> KernelRecord:
        return self.store.kernels.entry(kernel_id).record

    def bundle(self, kernel_id: str) -> bytes:
        """The zip. That of a predicted or imported kernel is built here when it is first asked for."""
        kernels = self.store.kernels
        entry = kernels.entry(kernel_id)
        content = kernels.bundle(kernel_id) or kernels.keep_bundle(kernel_id, self._builder.build(entry))
        if is_suspect(entry.record):
            refuse_known_fault(read_bundle(content))
        return content

    def source(self, kernel_id: str) -> str:
        files = read_bundle(self.bundle(kernel_id)).files
        for suffix in _SOURCE_SUFFIXES:
            if names := sorted(name for name in files if name.endswith(suffix)):
                return "\n".join(files[name].decode(errors="replace") for name in names)
        raise NotFoundError(f"the bundle of kernel {kernel_id} holds no source")

    def history(self, kernel_id: str) -> History:
        """Every kernel with this one's workload and device."""
        return self.store.kernels.history(kernel_id)

    def pin(self, kernel_id: str) -> History:
        """Serve this kernel, whatever is tuned later."""
        self.store.kernels.pin(kernel_id)
        return self.history(kernel_id)

    def unpin(self, kernel_id: str) -> History:
        self.store.kernels.unpin(kernel_id)
        return self.history(kernel_id)

    def rollback(self, kernel_id: str) -> History:
        """For this kernel's workload and device, serve the measured kernel before the present best."""
        self.store.kernels.roll_back(kernel_id)
        return self.history(kernel_id)

    def delete(self, kernel_id: str, *, dry_run: bool = False) -> Deletion:
        return upkeep.delete_kernel(self.store.database, kernel_id, dry_run=dry_run)

    # Models

    def add_model(self, batch: BatchRequest) -> ModelSummary:
        """Keep a batch's workloads as a model. Nothing is tuned."""
        return self.store.models.add(batch.name or "", models.layers_of(self._resolver.resolve_batch(batch)))

    def models(self, limit: int = DEFAULT_LIMIT, cursor: str | None = None) -> Page[ModelSummary]:
        """Newest first."""
        return self.store.models.page(limit, cursor)

    def model(self, model_id: str, size: int | None = None) -> ModelReport:
        report = models.report(self.store, model_id, size)
        explained = {job.id: job for job in self._explained([each.job for each in report.layers if each.job])}
        for layer in report.layers:
            layer.job = explained[layer.job.id] if layer.job else None
        return report

    def cancel_model(self, model_id: str) -> list[Job]:
        """Cancel the queued and running jobs for a model's workloads, and return them."""
        jobs = self.store.jobs.cancel_all({job.id for job in models.unfinished_jobs(self.store, model_id)})
        for job in jobs:
            self._stop(job.id)
        return jobs

    # Administration

    def prune(self, request: PruneRequest) -> PruneReport:
        return upkeep.prune(self.store.database, request)

    def workers(self) -> list[Worker]:
        return self.executor.workers()

    def create_token(self, scope: Scope, name: str = "") -> str:
        """The secret, which is not stored and cannot be shown again."""
        if scope not in get_args(Scope):
            raise InvalidRequestError("scope", f"must be one of {', '.join(get_args(Scope))}")
        return self.store.tokens.create(scope, name)

    def tokens(self) -> list[Token]:
        return self.store.tokens.all()

    def revoke_token(self, id_or_secret: str) -> Token:
        return self.store.tokens.revoke(id_or_secret)

    def export_lines(self) -> Iterator[str]:
        return exchange.export_lines(self.store)

    def import_lines(self, lines: Iterable[bytes]) -> ImportReport:
        try:
            report, arches = exchange.import_lines(self.store, lines)
        except OSError as error:
            raise StorageError(f"cannot read or hold the import: {error.strerror or error}") from None
        for arch in arches if report.trials else ():
            self.searcher.prepare(arch)
        return report

    def _stop(self, job_id: str) -> None:
        self._dispatcher.stop(job_id)
        self.signals.send(job_id, ended=True)

    def _explained(self, jobs: list[Job]) -> list[Job]:
        """Say why each queued job waits."""
        if not any(job.state == "queued" for job in jobs):
            return jobs
        devices = [w.hardware for w in (self.workers() if self.fleet else self.executor.pool.workers())]

        def reason(job: Job) -> str:
            if named((device for device in devices if device.arch == job.arch), job.device):
                return IN_TURN
            wanted = f"{job.device} ({job.arch})" if job.device else job.arch
            return f"no worker with {wanted} is connected; {how_to_join(self.settings, job.arch)}"

        return [j.model_copy(update={"waiting": reason(j)}) if j.state == "queued" else j for j in jobs]

    def _pause(self, changed: threading.Event, seconds: float) -> None:
        if self._dispatcher.fault:
            raise self._dispatcher.fault
        changed.wait(min(seconds, POLL_SECONDS))
        changed.clear()
