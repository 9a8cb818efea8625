"""Commands that look at what is stored, and choose among it."""

import functools
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from warptune.backend import open_backend
from warptune.cli import show
from warptune.cli.options import Arch, DeviceName, Json, KernelId, Limit, Selection, Server
from warptune.cli.tune import Out, read_listing, record_json
from warptune.errors import TuningError
from warptune.jobs import is_general
from warptune.progress import Progress
from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import BestRequest, Job, JobState, Page
from warptune_schemas.record import History, KernelFilter

Item = TypeVar("Item")

_PAGE = 100


def _collect(page: Callable[..., Page[Item]], limit: int) -> list[Item]:
    items: list[Item] = []
    cursor = None
    while len(items) < limit:
        found = page(limit=min(_PAGE, limit - len(items)), cursor=cursor)
        items += found.items
        if (cursor := found.next) is None:
            return items
    show.note(f"Only the newest {limit} are listed; --limit lists more.")
    return items


def best(
    selection: Selection,
    arch: Arch = None,
    device: DeviceName = None,
    predict: Annotated[bool, typer.Option("--predict", help="Predict a kernel if none is stored.")] = False,
    server: Server = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Show the best stored kernel for each workload, without tuning."""
    listing, found = read_listing(selection), []
    with open_backend(server) as backend:
        for entry in listing:
            request = BestRequest(workload=entry.workload, arch=arch, device=device, predict=predict)
            try:
                with Progress([entry.workload], predicts=predict):
                    record = backend.best(request)
                found.append(record_json(backend, record, out))
            except WarptuneError as error:
                if is_general(error) or (len(listing) == 1 and not isinstance(error, TuningError)):
                    raise
                show.note(f"error: {entry.workload}: {error}")
                continue
            if not as_json:
                show.print_record(record, bundle=found[-1].get("path"))
    if as_json:
        show.print_json(found)
    if len(found) < len(listing):
        raise typer.Exit(1)


def kernels(
    words: Annotated[
        list[str] | None, typer.Argument(help="Such as fp16, m=64 or H100. All must hold.")
    ] = None,
    op: str | None = None,
    dtype: str | None = None,
    m: int | None = None,
    n: int | None = None,
    k: int | None = None,
    arch: str | None = None,
    device: str | None = None,
    only_best: Annotated[bool, typer.Option("--best", help="Only those that are served now.")] = False,
    limit: Limit = 200,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List stored kernels, newest first."""
    text = " ".join(words) if words else None
    where = KernelFilter(op=op, dtype=dtype, m=m, n=n, k=k, arch=arch, device=device, q=text, best=only_best)
    with open_backend(server) as backend:
        records = _collect(functools.partial(backend.kernels, where), limit)
    if as_json:
        show.print_json(records)
    elif records:
        show.print_records(records)
    else:
        print("No stored kernel fits." if where != KernelFilter() else "No kernel is stored yet.")


def jobs(
    state: Annotated[JobState | None, typer.Option(help="Only jobs in this state.")] = None,
    limit: Limit = 200,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    with open_backend(server) as backend:
        _print_jobs(_collect(functools.partial(backend.jobs, state), limit), as_json)


def cancel(
    job: Annotated[str | None, typer.Argument(help="A job's id.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Stop all of this model's jobs. The id ends its page's URL."),
    ] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Stop a job, or all of a model's. Their trials are kept."""
    if (job is None) == (model is None):
        raise typer.BadParameter("give either a job's id or --model")
    with open_backend(server) as backend:
        _print_jobs(backend.cancel_model(model) if model else [backend.cancel(job or "")], as_json)


def _print_jobs(found: list[Job], as_json: bool) -> None:
    if as_json:
        show.print_json(found)
    elif found:
        rows = [
            (
                *(job.id, job.state, job.workload, job.arch, job.trials_done),
                *(
                    show.number(job.latency_us),
                    show.moment(job.created_at),
                    job.error or job.waiting or "",
                ),
            )
            for job in found
        ]
        show.print_table(["id", "state", "workload", "arch", ">trials", ">best us", "created", ""], rows)
    else:
        print("No jobs.")


def workers(server: Server = None, as_json: Json = False) -> None:
    """List the devices that take jobs."""
    with open_backend(server) as backend:
        found = backend.workers()
    if as_json:
        show.print_json(found)
        return
    rows = [(w.name, w.arch, w.device, f"{w.memory_bytes / 2**30:.0f}", w.version, w.job) for w in found]
    show.print_table(["name", "arch", "device", ">GiB", "version", "job"], rows)


def history(kernel: KernelId, server: Server = None, as_json: Json = False) -> None:
    """List every kernel of this kernel's workload and device."""
    with open_backend(server) as backend:
        _print_history(backend.history(kernel), as_json)


def pin(kernel: KernelId, server: Server = None, as_json: Json = False) -> None:
    """Serve this kernel for its workload, even if a retune finds a faster one."""
    with open_backend(server) as backend:
        _print_history(backend.pin(kernel), as_json)


def unpin(kernel: KernelId, server: Server = None, as_json: Json = False) -> None:
    """Let a faster kernel replace the pinned one again."""
    with open_backend(server) as backend:
        _print_history(backend.unpin(kernel), as_json)


def rollback(kernel: KernelId, server: Server = None, as_json: Json = False) -> None:
    """For this kernel's workload, go back to the kernel that was served before."""
    with open_backend(server) as backend:
        _print_history(backend.rollback(kernel), as_json)


def _print_history(found: History, as_json: bool) -> None:
    if as_json:
        show.print_json(found)
    else:
        show.print_records(found.items, {found.best or "": "served, pinned" if found.pinned else "served"})
