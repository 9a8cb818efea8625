"""Everything that the service does, as plain calls. The routes and the local command line share it."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self, get_args

from warptune_runtime.verification.known_faults import is_suspect, refuse_known_fault
from warptune_schemas.bundle import read_bundle
from warptune_schemas.device import Device
from warptune_schemas.errors import UnsupportedWorkloadError, WarptuneError
from warptune_schemas.fleet import Scope, Token, Worker
from warptune_schemas.job import (
    IN_TURN,
    BatchItem,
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
    Target,
)
from warptune_schemas.model import ModelReport, ModelSummary
from warptune_schemas.problem import ConflictError, InvalidRequestError, NotFoundError, StorageError
from warptune_schemas.record import History, KernelFilter, KernelRecord
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest
from warptune_schemas.workload import Workload
from warptune_service import exchange, models, upkeep
from warptune_service.advice import how_to_join
from warptune_service.jobs import records
from warptune_service.jobs.dispatcher import Dispatcher
from warptune_service.jobs.executor import Executor, FleetExecutor, LocalExecutor
from warptune_service.jobs.loop import Context
from warptune_service.jobs.pool import Demand
from warptune_service.jobs.searcher import Searcher, ServerSearcher
from warptune_service.jobs.signals import POLL_SECONDS, Signals
from warptune_service.settings import Settings
from warptune_service.store import Store
from warptune_service.store.jobs import Order
from warptune_service.store.kernels import Entry, NewKernel
from warptune_service.store.paging import DEFAULT_LIMIT, MAX_LIMIT
from warptune_service.targets import identity, listed_card, matching, named, only
from warptune_tuner.devices import device_for
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.cuda.cards import cards_named
from warptune_tuner.kernels.registry import check_supported

_SOURCE_SUFFIXES = (".cu", ".ll", ".c")


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedWorkloadError, InvalidRequestError) as error:
        raise InvalidRequestError(field, str(error)) from None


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
        self._predicting = threading.Lock()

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
            arch, device = self._resolve(options)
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
        order = Order(request, *self._resolve(request))
        unmet = self._unmet(order)
        return self._place([self._checked(unmet) if unmet else order])[0]

    def submit_batch(self, batch: BatchRequest) -> list[Job]:
        """Queue all of the workloads, heaviest first, or none. The jobs come back in the batch's order."""
        items = self._targeted(batch)
        requests, orders = [item[0] for item in items], [Order(*item) for item in items]
        unmet = {index: work for index, order in enumerate(orders) if (work := self._unmet(order))}
        measuring = [order for order in unmet.values() if order.request.trials != 0]
        self.store.jobs.check_room(measuring, self.settings.max_queue)
        for index, order in unmet.items():
            with _blaming(f"workloads.{index}"):
                orders[index] = self._checked(order)
        ranks = sorted(range(len(orders)), key=lambda i: -requests[i].workload.flops * requests[i].count)
        placed = dict(zip(ranks, self._place([orders[index] for index in ranks]), strict=True))
        return [placed[index] for index in range(len(orders))]

    def revalidate(self, request: RevalidateRequest) -> list[Job]:
        """Retime stale best kernels on the devices at hand, as many as the queue has room for."""
        if request.workload:
            entries: Iterable[Entry] = self.store.kernels.bests(request.workload).values()
        else:
            entries = (entry for entry in self.store.kernels.everything() if entry.best)
        workers = self.executor.workers(request.arch)
        wanted = {identity(device) for device in named((w.hardware for w in workers), request.device)}
        tools = {identity(w.hardware): w.toolchain for w in workers if identity(w.hardware) in wanted}
        orders = []
        for entry in entries:
            record, key = entry.record, identity(entry.record.hardware)
            if key in tools and (request.force or (not entry.pinned and records.is_stale(entry, tools[key]))):
                job = JobRequest(workload=record.workload, arch=record.arch, device=record.hardware.key)
                self.executor.prepare(record.arch, record.hardware)
                orders.append(Order(job, record.arch, record.hardware, kind="revalidate"))
        counts = self.store.jobs.counts()
        room = self.settings.max_queue - counts.get("queued", 0) - counts.get("running", 0)
        return self._place(orders[: max(1, room)])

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
        here = [] if self.fleet else list(map(identity, self.executor.live(request)))
        knows_gpu = request.arch is None and self.executor.knows_gpu()
        cause = None
        for find in (self.store.kernels.bests, self.store.kernels.covering):
            bests = {
                d: entry for d, entry in find(request.workload).items() if not here or identity(d) in here
            }
            if device := only(matching(bests, request, knows_gpu=knows_gpu)):
                record = bests[device].record
                if not self._needs_replacing(bests[device]):
                    return record
                cause = f"kernel {record.id} for {record.workload} has a known race; tune it again"
        if request.predict:
            arch, device = self._resolve(request)
            return self._predict(request.workload, device or self._stand_in(arch, request.device))
        place = request.device or request.arch or ("a GPU" if knows_gpu else "cpu")
        raise NotFoundError(cause or f"no kernel for {request.workload} has been measured on {place}")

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
        return self.store.models.add(batch.name or "", models.layers_of(self._targeted(batch)))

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

    def _resolve(self, target: Target) -> tuple[str, Device | None]:
        """The arch that is meant, and the device if one is known. Live devices come before past ones."""
        device = only(self.executor.live(target))
        if device is None:
            knows_gpu = target.arch is None and self.executor.knows_gpu()
            device = only(matching(self.store.devices.known(), target, knows_gpu=knows_gpu))
        if device:
            return device.arch, device
        # No table lists processors, so a job may wait for one of any name.
        if target.device and (target.arch != "cpu" or cards_named(target.device)):
            return listed_card(target.device, target.arch, self._known()).arch, None
        return target.arch or "cpu", None

    def _known(self) -> list[Device]:
        return [*self.store.devices.known(), *(worker.hardware for worker in self.executor.pool.workers())]

    def _stand_in(self, arch: str, name: str | None, *, predicts: bool = True) -> Device:
        """What to plan for until the device that is meant has been seen."""
        if not name or (arch == "cpu" and (not predicts or named([device_for(arch)], name))):
            return device_for(arch)
        return listed_card(name, arch, self._known())

    def _targeted(self, batch: BatchRequest) -> list[tuple[BatchItem, str, Device | None]]:
        resolve, items = functools.cache(self._resolve), []
        for index, item in enumerate(batch.requests()):
            with _blaming(f"workloads.{index}"):
                items.append((item, *resolve(Target(arch=item.arch, device=item.device))))
        return items

    def _unmet(self, order: Order) -> Order | None:
        """The work that an order needs; None if a stored kernel meets it."""
        best = self.store.kernels.best(order.request.workload, order.device) if order.device else None
        if best is None or not order.is_met_by(best):
            return order
        if not self._needs_replacing(best):
            return None
        # The search still holds, and only the binary must be made again. That has no time limit.
        return replace(order, kind="revalidate", request=order.request.model_copy(update={"seconds": None}))

    def _needs_replacing(self, best: Entry) -> bool:
        """Whether it has a known fault. A pin allows no other kernel, so there the fault is an error."""
        record = best.record
        is_faulty = self.store.kernels.has_known_fault(record)
        if is_faulty and best.pinned:
            raise ConflictError(f"kernel {record.id} for {record.workload} has a known race; unpin it")
        return is_faulty

    def _checked(self, order: Order) -> Order:
        request, arch, device = order.request, order.arch, order.device
        stand_in = device or self._stand_in(arch, request.device, predicts=request.trials == 0)
        check_supported(request.workload, stand_in)
        if request.trials == 0:
            return replace(order, device=stand_in, predict=True)
        self.executor.prepare(arch, device)
        return order

    def _place(self, orders: Sequence[Order]) -> list[Job]:
        # Only now, when every order is known to be good, is a prediction stored.
        orders = [
            replace(order, answer=self._predict(order.request.workload, order.device))
            if order.predict and order.device
            else order
            for order in orders
        ]
        jobs = self.store.jobs.submit(orders, self.settings.max_queue)
        for job in jobs:
            if not job.done:
                self._dispatcher.adopt(job.id)
        return self._explained(jobs)

    def _predict(self, workload: Workload, device: Device) -> KernelRecord:
        check_supported(workload, device)
        candidates = self.searcher.predict(workload, device)
        record = records.predicted_record(workload, device, candidates, self.searcher.toolchain(device))
        with self._predicting:
            for entry in self.store.kernels.of_workload(workload, device):
                earlier = entry.record
                if earlier == record.model_copy(update={"id": earlier.id, "created_at": earlier.created_at}):
                    return earlier
            self.store.kernels.add(NewKernel(Entry(record)))
        return record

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
