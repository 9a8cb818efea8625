"""Commands that remove what is stored, and back it up."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from warptune.backend import open_backend
from warptune.cli import show
from warptune.cli.options import Json, KernelId, Server
from warptune.jobs import checked
from warptune_schemas.errors import WarptuneError
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")]

_IDS_SHOWN = 20


def _confirm() -> None:
    with contextlib.suppress(typer.Abort):
        if typer.confirm("Go ahead?", err=True):
            return
    raise WarptuneError("nothing was removed; pass --yes to go ahead without being asked")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"


def delete(
    kernel: KernelId, yes: Yes = False, dry_run: DryRun = False, server: Server = None, as_json: Json = False
) -> None:
    """Delete a kernel and its bundle. If it is being served, the one before it takes its place."""
    from warptune.offline import forget_fetched

    with open_backend(server) as backend:
        report = backend.delete(kernel, dry_run=True)
        show.note(_describe_deletion(report))
        if not dry_run:
            if not yes:
                _confirm()
            report = backend.delete(kernel)
            forget_fetched(report.kernel)
    if as_json:
        show.print_json(report)
    elif not dry_run:
        print(f"Deleted {report.kernel.id}.")


def _describe_deletion(plan: Deletion) -> str:
    record = plan.kernel
    text = f"This removes kernel {record.id} ({record.workload}, on {record.device})"
    text += f" and {_count(plan.jobs, 'finished job')}." if plan.jobs else "."
    if plan.was_best:
        text += f"\nIt is being served, and {plan.best or 'no kernel'} will take its place."
    return text


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="Keep everything newer. Such as 12h, 30d or 8w.")
    ] = "30d",
    fetched_only: Annotated[
        bool,
        typer.Option("--fetched-only", help="Prune only the bundles that this host fetched from servers."),
    ] = False,
    yes: Yes = False,
    dry_run: DryRun = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Remove old finished jobs, replaced kernels, retired trials and fetched bundles; return their space."""
    from warptune.offline import unused_fetched

    request = checked(PruneRequest, older_than=older_than, dry_run=True)
    with contextlib.nullcontext() if fetched_only else open_backend(server) as backend:
        nothing = PruneReport(dry_run=dry_run, before=request.cutoff(), jobs=0, kernels=[], trials=0)
        report = backend.prune(request) if backend else nothing
        fetched = unused_fetched(report.before)
        show.note(_describe_pruning(report, len(fetched)))
        if not dry_run:
            if not yes and (report.jobs or report.kernels or report.trials or fetched):
                _confirm()
            if backend:
                report = backend.prune(PruneRequest(older_than=older_than, before=report.before))
            report.freed_bytes += sum(map(_remove_file, fetched))
    if as_json:
        show.print_json(report.model_dump(mode="json") | {"fetched": len(fetched)})
    elif not dry_run:
        print(f"Removed {_totals(report, len(fetched))}. Freed {_megabytes(report.freed_bytes)}.")


def _totals(report: PruneReport, fetched: int) -> str:
    return (
        f"{_count(report.jobs, 'finished job')}, {_count(len(report.kernels), 'replaced kernel')}, "
        f"{_count(report.trials, 'retired trial')} and {_count(fetched, 'fetched bundle')}"
    )


def _describe_pruning(plan: PruneReport, fetched: int) -> str:
    text = f"This removes {_totals(plan, fetched)} from before {show.moment(plan.before)}."
    if plan.kernels:
        text += f"\nThe kernels: {' '.join(plan.kernels[:_IDS_SHOWN])}"
        text += " ... (--dry-run --json lists all)" * (len(plan.kernels) > _IDS_SHOWN)
    return text


def _remove_file(path: Path) -> int:
    """Remove a file, and its folder if that is then empty. Returns the file's size."""
    size_bytes = path.stat().st_size
    path.unlink()
    with contextlib.suppress(OSError):
        path.parent.rmdir()
    return size_bytes


def backup(
    file: Annotated[Path, typer.Argument(help="A SQLite database or, for PostgreSQL, a pg_dump archive.")],
) -> None:
    """Copy the database, even while a server uses it. Run this with the server's settings, on its host."""
    from warptune_service.backup import back_up
    from warptune_service.settings import Settings

    if os.environ.get("WARPTUNE_SERVER"):
        show.note("WARPTUNE_SERVER is ignored: a backup is made of this host's own database.")
    source = back_up(Settings.from_env().database, file)
    print(f"Backed up {source} to {file} ({_megabytes(file.stat().st_size)}).")
