"""Commands that tune: `tune`, `revalidate`, and `workloads`, which only lists."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.backend import open_backend, open_tuner
from warptune.cli import show
from warptune.cli.options import Budget, DeviceName, Json, Packing, Selection, Server
from warptune.cli.pack import tune_pack
from warptune.errors import InputFileError, TuningError
from warptune.inputs.listing import Listing
from warptune.jobs import (
    Backend,
    Result,
    add_page,
    is_general,
    model_name,
    queue_jobs,
    run_jobs,
    tuning_tasks,
    without_waiting,
)
from warptune.progress import Progress
from warptune.saving import file_stem
from warptune_runtime.saving import write_atomically
from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import Job, RevalidateRequest
from warptune_schemas.record import KernelRecord

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write each kernel's bundle into this folder.")]
NoWait = Annotated[
    bool, typer.Option("--no-wait", help="Take stored or predicted kernels now, and let the server tune on.")
]
_NO_PACK = Packing()


def read_listing(selection: Selection) -> Listing:
    listing = selection.read()
    for line in listing.remarks():
        show.note(line)
    if not listing:
        raise InputFileError(f"{selection.source}: holds no matmul or convolution that can be tuned")
    return listing


def record_json(backend: Backend, record: KernelRecord, out: Path | None) -> dict[str, Any]:
    """With `out`, the bundle is written there, as `path`. One that cannot be had is a TuningError."""
    fields = record.model_dump(mode="json")
    if out is not None:
        try:
            bundle = backend.bundle(record.id)
        except WarptuneError as error:
            if is_general(error):
                raise
            raise TuningError(f"no bundle was written: {error}") from None
        fields["path"] = str(write_atomically(out.absolute() / f"{file_stem(record)}.zip", bundle))
    return fields


def exit_for(failures: list[Result], total: int) -> None:
    if failures:
        if total > 1:
            show.note(f"error: {len(failures)} of {total} workloads failed")
        raise typer.Exit(
            1 if any(isinstance(result.outcome, Job | TuningError) for result in failures) else 2
        )


def tune(
    selection: Selection,
    budget: Budget,
    server: Server = None,
    out: Out = None,
    as_json: Json = False,
    no_wait: NoWait = False,
    packing: Packing = _NO_PACK,
) -> None:
    """Find the fastest kernel for each workload, or fetch it if it is stored."""
    if packing.pack is not None:
        if out is not None:
            raise InputFileError("--out does not go with --pack, which holds the bundles")
        tune_pack(packing.pack, selection, budget, packing, server, as_json, wait=not no_wait)
        return
    if packing != _NO_PACK:
        raise InputFileError(
            "--architecture, --max-rows, --max-growth, --fuse and --min-speedup go with --pack"
        )
    listing, options = read_listing(selection), budget.options()
    if selection.source.lower().endswith(".onnx"):
        show.note(str(Listing(listing.entries)))
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    records, answered, failures = {}, [], []
    listed = [entry.workload for entry in listing]
    with (
        open_tuner(server, show.note) as backend,
        Progress(listed, predicts=options.trials == 0 or no_wait) as bars,
    ):
        own_sizes = {} if options.sizes else {entry.workload: entry.sizes for entry in listing if entry.sizes}
        tasks = tuning_tasks(backend, listed, options, own_sizes)
        first = tuning_tasks(backend, listed, without_waiting(backend, options)) if no_wait else tasks
        add_page(backend, model_name(selection.source), listing, options, show.note)
        for result in run_jobs(backend, first, bars.update):
            if result.record:
                try:
                    records[result.index] = record_json(backend, result.record, out)
                except TuningError as error:
                    result = Result(result.index, error)
            if result.record is None:
                show.note(f"error: {listing[result.index].workload}: {result.error}")
                failures.append(result)
                continue
            answered.append(result)
            if not as_json:
                show.print_record(
                    result.record, trials=_effort(result), bundle=records[result.index].get("path")
                )
        if no_wait:
            queue_jobs(tasks, sorted(answered, key=lambda each: each.index), show.note)
    if as_json and (records or len(listing) > 1):
        show.print_json([records[index] for index in sorted(records)])
    exit_for(failures, len(listing))


def _effort(result: Result) -> str:
    job = result.outcome
    if result.has_run and isinstance(job, Job) and job.started_at and job.finished_at:
        effort = f"{result.trials} in {(job.finished_at - job.started_at).total_seconds():.1f} s"
        return effort if result.is_new else f"{effort}; the stored kernel stays"
    return "0: the kernel was stored already" if result.record and result.record.origin == "measured" else "0"


def workloads(selection: Selection, as_json: Json = False) -> None:
    """List the workloads of a file or a model, without tuning."""
    listing = read_listing(selection)
    if as_json:
        show.print_json(listing.to_json())
        return
    total = sum(entry.weight for entry in listing)
    rows = [(entry.count, f"{entry.weight / total:.1%}", entry.workload, entry.group) for entry in listing]
    show.print_table([">count", ">work", "workload", "group" if any(row[-1] for row in rows) else ""], rows)


def revalidate(
    arch: Annotated[str | None, typer.Option(help="Only kernels of this arch.")] = None,
    device: DeviceName = None,
    force: Annotated[bool, typer.Option("--force", help="Retime pinned and up-to-date kernels too.")] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Rebuild and retime the top schedules of kernels whose template or toolchain has changed."""
    request = RevalidateRequest(arch=arch, device=device, force=force)
    with open_backend(server) as backend:
        jobs = backend.revalidate(request)
        with Progress([job.workload for job in jobs]) as bars:
            results = list(
                run_jobs(backend, [functools.partial(backend.job, job.id) for job in jobs], bars.update)
            )
    records = [result.record for result in results if result.record]
    if as_json:
        show.print_json(records)
    elif records:
        show.print_records(records)
    elif not jobs:
        hint = "" if force else " --force includes those that are pinned or up to date."
        print(f"No job was started: no kernel of a connected device is due for retiming.{hint}")
    failures = [result for result in results if result.record is None]
    for result in failures:
        show.note(f"error: {jobs[result.index].workload}: {result.error}")
    exit_for(failures, len(jobs))
