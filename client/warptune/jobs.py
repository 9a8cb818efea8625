"""Runs jobs to their end, here or on a server."""

import contextlib
import functools
import itertools
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from warptune.errors import ServerError, TuningError
from warptune.inputs.listing import Entry
from warptune_schemas.bundle import read_bundle
from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_schemas.fleet import Worker
from warptune_schemas.job import (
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
    share_sizes,
)
from warptune_schemas.model import MAX_NAMES, ModelSummary
from warptune_schemas.problem import InvalidRequestError, QueueFullError
from warptune_schemas.record import History, KernelFilter, KernelRecord
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest
from warptune_schemas.workload import Workload, describe_error, parse_workload

if TYPE_CHECKING:
    from warptune_runtime.kernel import Kernel

Model = TypeVar("Model", bound=BaseModel)
WorkloadLike = Workload | Mapping[str, Any] | Entry

SWITCH_SECONDS = 0.0005
JOBS_IN_FLIGHT = 6
"""A job plans, builds and times in turn, so it takes several to keep the builders busy."""


class Backend(Protocol):
    """What the local service and `Client` have in common."""

    def submit(self, request: JobRequest, /) -> Job: ...
    def add_model(self, request: BatchRequest, /) -> ModelSummary: ...
    def job(self, job_id: str, /) -> Job: ...
    def wait(self, job_id: str, /, timeout: float | None = None) -> Job: ...
    def events(self, job_id: str, /) -> Iterator[JobEvent]: ...
    def cancel(self, job_id: str, /) -> Job: ...
    def cancel_model(self, model_id: str, /) -> list[Job]: ...
    def jobs(
        self, state: JobState | None = None, *, limit: int = 50, cursor: str | None = None
    ) -> Page[Job]: ...
    def best(self, request: BestRequest, /) -> KernelRecord: ...
    def kernels(
        self, where: KernelFilter | None = None, /, *, limit: int = 50, cursor: str | None = None
    ) -> Page[KernelRecord]: ...
    def kernel(self, kernel_id: str, /) -> KernelRecord: ...
    def bundle(self, kernel_id: str, /) -> bytes: ...
    def history(self, kernel_id: str, /) -> History: ...
    def pin(self, kernel_id: str, /) -> History: ...
    def unpin(self, kernel_id: str, /) -> History: ...
    def rollback(self, kernel_id: str, /) -> History: ...
    def delete(self, kernel_id: str, /, *, dry_run: bool = False) -> Deletion: ...
    def prune(self, request: PruneRequest, /) -> PruneReport: ...
    def revalidate(self, request: RevalidateRequest, /) -> list[Job]: ...
    def workers(self) -> list[Worker]: ...
    def export_lines(self) -> Iterator[str]: ...
    def import_lines(self, lines: Iterable[bytes], /) -> ImportReport: ...


@dataclass(frozen=True)
class Result:
    """What became of the task at `index`: a job that has ended, or the refusal to start it."""

    index: int
    outcome: Job | WarptuneError
    has_run: bool = False
    """False if the answer came at once: it may then be an earlier job, with that job's trials."""

    @property
    def trials(self) -> int:
        return self.outcome.trials_done if self.has_run and isinstance(self.outcome, Job) else 0

    @property
    def is_new(self) -> bool:
        """Whether the kernel was measured by this very job."""
        job, record = self.outcome, self.record
        return self.has_run and isinstance(job, Job) and bool(record and record.created_at >= job.created_at)

    @property
    def record(self) -> KernelRecord | None:
        job = self.outcome
        return job.kernel if isinstance(job, Job) and job.state == "succeeded" else None

    @property
    def error(self) -> str | None:
        if isinstance(self.outcome, Job):
            return None if self.record else self.outcome.error or f"the job was {self.outcome.state}"
        return str(self.outcome)


Task = Callable[[], Job]
"""Starts a job."""
Watcher = Callable[[int, Job], None]


def as_workload(workload: WorkloadLike) -> Workload:
    return workload.workload if isinstance(workload, Entry) else parse_workload(workload)


def checked(model: type[Model], **fields: Any) -> Model:
    """A request made of a caller's arguments. A bad one raises our error, not Pydantic's."""
    try:
        return model(**fields)
    except ValidationError as error:
        raise InvalidRequestError(*describe_error(error.errors()[0])) from None


def tuning_task(backend: Backend, workload: Workload, options: JobOptions) -> Task:
    request = checked(JobRequest, workload=workload, **dict(options))
    return lambda: backend.submit(request)


def tuning_tasks(
    backend: Backend,
    workloads: Sequence[Workload],
    options: JobOptions,
    sizes: Mapping[Workload, Sequence[int]] | None = None,
) -> list[Task]:
    """Each workload has its own `sizes`, or else those of the options that lie in its range."""
    chosen = dict(zip(workloads, share_sizes(options.sizes, workloads), strict=True))
    chosen |= {workload: list(own) for workload, own in (sizes or {}).items()}
    return [
        tuning_task(backend, workload, options.model_copy(update={"sizes": chosen[workload] or None}))
        for workload in workloads
    ]


def without_waiting(backend: Backend, options: JobOptions) -> JobOptions:
    """The options that get a stored or predicted kernel at once. `queue_jobs` asks for the real ones."""
    if options.trials != 0 and not getattr(backend, "url", None):
        cause = "only a server can go on tuning; set WARPTUNE_SERVER, or ask for 0 trials"
        raise InvalidRequestError("wait", cause)
    return options.model_copy(update={"trials": 0, "force": False})


def queue_jobs(tasks: Sequence[Task], answered: Iterable[Result], say: Callable[[str], None]) -> None:
    """Start the real jobs of the workloads that got a kernel, and say what the server is left with.

    Call this once the bundles are fetched, as the jobs would compete with predictions for the server's cores.
    """
    jobs, refusals = [], []
    for task in (tasks[result.index] for result in answered if result.record):
        try:
            jobs.append(task())
        except WarptuneError as error:
            # The caller has its kernels already, and a full queue is no reason to lose them.
            if getattr(error, "status", None) != QueueFullError.status:
                raise
            refusals.append(error)
    if waiting := [job for job in jobs if not job.done]:
        say(_still_tuning(waiting))
    if refusals:
        warnings.warn(f"the server refused {_count_jobs(refusals)}: {refusals[0]}", stacklevel=2)


def _count_jobs(jobs: Sized) -> str:
    return f"{len(jobs)} job{'s' * (len(jobs) > 1)}"


def _still_tuning(jobs: Sequence[Job]) -> str:
    if obstacle := next((job.obstacle for job in jobs if job.obstacle), None):
        return f"The server has queued {_count_jobs(jobs)}, but {obstacle}"
    return f"The server goes on with {_count_jobs(jobs)}. Ask again afterwards to get the measured kernels."


def add_page(
    backend: Backend, name: str, entries: Iterable[Entry], options: JobOptions, say: Callable[[str], None]
) -> None:
    """Keep these workloads as a model. Only a page depends on that, so a refusal does not stop the tuning."""
    items = [
        {"workload": entry.workload, "count": entry.count, "names": entry.names[:MAX_NAMES]}
        for entry in entries
    ]
    if len(items) < 2:
        return
    try:
        target = {"arch": options.arch, "device": options.device}
        model = backend.add_model(checked(BatchRequest, name=name[:200], workloads=items, **target))
    except WarptuneError as error:
        # The jobs will meet a general fault too, and tell of it.
        if not is_general(error):
            say(f"note: {name} gets no page: {error}")
        return
    if url := getattr(backend, "url", None):
        say(f"Each layer's share of the time: {url}/ui/models/{model.id}")


def model_name(source: str | os.PathLike[str]) -> str:
    """For the page of a file, a model's folder or its config."""
    path = Path(source).absolute()
    return path.parent.name if path.name == "config.json" else path.name


def run_jobs(
    backend: Backend, tasks: Iterable[Task], watch: Watcher, in_flight: int = JOBS_IN_FLIGHT
) -> Iterator[Result]:
    """Start the tasks in order, a few at a time, and yield each result as it comes.

    One workload's failure stops no other. A fault that all would meet, such as a lost server, is raised.
    """
    news: queue.SimpleQueue[tuple[int, Job | Exception]] = queue.SimpleQueue()
    waiting = enumerate(tasks)
    running, seen_open = 0, set()
    while True:
        for index, task in itertools.islice(waiting, in_flight - running):
            threading.Thread(target=_follow, args=(backend, index, task, news), daemon=True).start()
            running += 1
        if not running:
            return
        index, item = news.get()
        if isinstance(item, Job):
            watch(index, item)
            if not item.done:
                seen_open.add(index)
                continue
        elif not isinstance(item, WarptuneError) or is_general(item):
            raise item
        running -= 1
        yield Result(index, item, index in seen_open)


def is_general(error: WarptuneError) -> bool:
    """Whether every workload would meet this fault."""
    if isinstance(error, ServerError) and error.status is None:
        return True
    return isinstance(error, HostFaultError) or getattr(error, "status", 422) not in (404, 409, 413, 422, 500)


def _follow(
    backend: Backend, index: int, task: Task, news: queue.SimpleQueue[tuple[int, Job | Exception]]
) -> None:
    try:
        job = task()
        news.put((index, job))
        if not job.done:
            for job in backend.events(job.id):  # noqa: B020
                news.put((index, job))
        if not job.done:
            raise TuningError(f"job {job.id} was left {job.state}")
    except Exception as error:
        news.put((index, error))


def tune_all(
    backend: Backend,
    workloads: list[Workload],
    options: JobOptions,
    progress: bool | None = None,
    *,
    sizes: Mapping[Workload, Sequence[int]] | None = None,
) -> list[Result]:
    """One result for each workload, in their order. `sizes` gives a workload sizes of its own."""
    from warptune.progress import Progress

    tasks = tuning_tasks(backend, workloads, options, sizes)
    quiet = not (sys.stderr.isatty() if progress is None else progress)
    with (
        Progress(workloads, quiet=quiet, predicts=options.trials == 0) as bars,
        _switching_often(),
    ):
        return sorted(run_jobs(backend, tasks, bars.update), key=lambda result: result.index)


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    """A local search holds the GIL for long, and would keep builders and the GPU waiting for tasks."""
    usual = sys.getswitchinterval()
    if is_longer := usual > 2 * SWITCH_SECONDS:
        sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        if is_longer:
            sys.setswitchinterval(usual)


def fetch_kernel(backend: Backend, record: KernelRecord) -> "Kernel":
    """Its library opens at the first call, so a kernel for another machine can still be saved."""
    # A server loads this module with the command line, and is 8 MB smaller without the runtime.
    from warptune_runtime.kernel import Kernel

    return Kernel(read_bundle(backend.bundle(record.id)))


def tune_on(
    backend: Backend, workload: WorkloadLike, options: JobOptions, progress: bool | None, wait: bool = True
) -> "Kernel":
    workloads = [as_workload(workload)]
    [result] = tune_all(backend, workloads, options if wait else without_waiting(backend, options), progress)
    if isinstance(result.outcome, WarptuneError):
        raise result.outcome
    if result.record is None:
        raise TuningError(f"{result.outcome.workload}: {result.error}")
    kernel = fetch_kernel(backend, result.record)
    if not wait:
        say = (lambda _: None) if progress is False else functools.partial(print, file=sys.stderr)
        queue_jobs(tuning_tasks(backend, workloads, options), [result], say)
    return kernel
