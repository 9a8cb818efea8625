"""`warptune bench`: each kernel's time beside the vendor's, and each group's geometric mean."""

import contextlib
import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.backend import open_backend
from warptune.cli import show
from warptune.cli.options import Budget, Json, Selection, Server
from warptune.cli.tune import exit_for, read_listing
from warptune.errors import TuningError
from warptune.inputs.listing import Entry, Listing
from warptune.jobs import JOBS_IN_FLIGHT, Backend, Result, run_jobs, tuning_tasks
from warptune.progress import Progress
from warptune_schemas.job import Job, JobOptions, RevalidateRequest
from warptune_schemas.record import KernelRecord
from warptune_schemas.workload import parse_workload

Row = dict[str, Any]
"""A kernel record with the figures of `_row` added; or a workload, its group and an error."""


def bench(
    selection: Selection,
    budget: Budget,
    server: Server = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each result here as it arrives, as JSON Lines.")
    ] = None,
    retime: Annotated[
        bool, typer.Option(help="Time a stored kernel again, or report its stored figures.")
    ] = True,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Jobs to keep in flight.")] = JOBS_IN_FLIGHT,
    as_json: Json = False,
) -> None:
    """Tune each workload, then report its time beside the vendor's."""
    listing, options = read_listing(selection), budget.options()
    if options.trials == 0:
        raise typer.BadParameter("a predicted kernel has no time; give 1 or more", param_hint="--trials")
    rows: dict[int, Row] = {}
    failures, start = [], time.monotonic()
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(output.open("w", buffering=1)) if output else None
        backend = stack.enter_context(open_backend(server))
        for result in _measure(backend, listing, options, retime, jobs):
            row = rows[result.index] = _row(listing[result.index], result)
            if lines:
                lines.write(json.dumps(row) + "\n")
            if result.record is None:
                failures.append(result)
            count = f"[{len(rows)}/{len(listing)}, {time.monotonic() - start:.0f} s]"
            show.note(f"{count} {listing[result.index].workload}: {_headline(result)}")
    ordered = [rows[index] for index in sorted(rows)]
    if as_json:
        show.print_json([row for row in ordered if "error" not in row])
    else:
        _print_workloads(ordered)
    _print_groups(ordered, stderr=as_json)
    exit_for(failures, len(listing))


def _measure(
    backend: Backend, listing: Listing, options: JobOptions, retime: bool, jobs: int
) -> Iterator[Result]:
    """A new kernel was just timed beside the vendor. A stored one is timed again."""
    stored: list[tuple[int, KernelRecord]] = []
    workloads = [entry.workload for entry in listing]
    with Progress(workloads) as bars:
        tasks = tuning_tasks(backend, workloads, options)
        for result in run_jobs(backend, tasks, bars.update, jobs):
            if retime and result.record and not result.is_new:
                stored.append((result.index, result.record))
            else:
                yield result
    with Progress([record.workload for _, record in stored]) as bars:
        tasks = [functools.partial(_start_retiming, backend, record) for _, record in stored]
        for result in run_jobs(backend, tasks, bars.update, jobs):
            index, earlier = stored[result.index]
            if result.record == earlier:
                show.note(f"{earlier.workload}: these figures date from {show.moment(earlier.created_at)}")
            yield dataclasses.replace(result, index=index)


def _start_retiming(backend: Backend, record: KernelRecord) -> Job:
    request = RevalidateRequest(
        workload=record.workload, arch=record.arch, device=record.hardware.key, force=True
    )
    for job in backend.revalidate(request):
        return job
    raise TuningError(f"no {record.device} is at hand to retime {record.workload}; try --no-retime")


def _row(entry: Entry, result: Result) -> Row:
    record = result.record
    if record is None:
        return {
            "workload": entry.workload.model_dump(mode="json"),
            "group": entry.group,
            "error": result.error,
        }
    part, vendor = show.timed_part(record), record.vendor
    serial_us = part.latency_serial_us
    return record.model_dump(mode="json") | {
        "group": entry.group,
        "trials": result.trials,
        "vendor_us": vendor.latency_us if vendor else None,
        "speedup": vendor.speedup if vendor else None,
        "speedup_serial": vendor.latency_us / serial_us if vendor and serial_us else None,
    }


def _headline(result: Result) -> str:
    if result.record is None:
        return f"error: {result.error}"
    vendor = result.record.vendor
    beside = f", {vendor.speedup:.2f}x the speed of {vendor.library}" if vendor else ""
    return f"{show.number(show.timed_part(result.record).latency_us)} us{beside}"


def _print_workloads(rows: list[Row]) -> None:
    def cells(row: Row) -> list[object]:
        part = row["buckets"][-1] if row.get("buckets") else row
        times = [show.number(time) for time in (part.get("latency_us"), part.get("latency_serial_us"))]
        gains = [show.number(row.get(name), "x") for name in ("speedup", "speedup_serial")]
        remark = "failed" if "error" in row else "the vendor wins" if (row["speedup"] or 1) < 1 else ""
        return [
            row["group"],
            parse_workload(row["workload"]),
            *times,
            show.number(row.get("vendor_us")),
            *gains,
            remark,
        ]

    for device in dict.fromkeys(f"{row['device']} ({row['arch']})" for row in rows if "error" not in row):
        print(f"On {device}")
    headings = ["group", "workload", ">us", ">serial us", ">vendor us", ">speed-up", ">serial", ""]
    show.print_table(headings, map(cells, rows))
    print()


def group_means(rows: list[Row]) -> list[dict[str, Any]]:
    """Each group's geometric means over its workloads that have a vendor time, then those of all."""
    groups = {
        name: [row for row in rows if row["group"] == name]
        for name in dict.fromkeys(r["group"] for r in rows)
    }
    named = [(name or "ungrouped", members) for name, members in groups.items()] if len(groups) > 1 else []
    means = []
    for name, members in [*named, ("all" if named else rows[0]["group"] or "all", rows)]:
        gains, serial = (
            [row[key] for row in members if row.get(key)] for key in ("speedup", "speedup_serial")
        )
        means.append(
            {
                "group": name,
                "workloads": len(members),
                "compared": len(gains),
                "speedup": statistics.geometric_mean(gains) if gains else None,
                "speedup_serial": statistics.geometric_mean(serial) if serial else None,
                "worst": min(gains, default=None),
            }
        )
    return means


def _print_groups(rows: list[Row], stderr: bool) -> None:
    means = group_means(rows)
    if not means[-1]["compared"]:
        show.note(
            "No vendor time was taken: that needs a GPU, and PyTorch with CUDA where the kernels are timed."
        )
        return
    cells = [
        [mean["group"], f"{mean['compared']}/{mean['workloads']}"]
        + [show.number(mean[name], "x") for name in ("speedup", "speedup_serial", "worst")]
        for mean in means
    ]
    headings = ["group", ">compared", ">geometric mean", ">without dependent launch", ">worst"]
    show.print_table(headings, cells, stderr=stderr)
