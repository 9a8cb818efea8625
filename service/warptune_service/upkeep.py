"""Deletes kernels, and prunes what is no longer needed."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any, TypeVar

import sqlalchemy as sa

from warptune_schemas.errors import WarptuneError
from warptune_schemas.problem import ConflictError, ServiceError
from warptune_schemas.record import KernelRecord
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest
from warptune_service.jobs.records import check_buildable
from warptune_service.store.database import Database
from warptune_service.store.kernels import (
    Entry,
    find_entry,
    has_known_fault,
    history_entries,
    same_key,
    set_best,
)
from warptune_service.store.paging import every_row
from warptune_service.store.tables import bests, bundles, jobs, kernels, priors, trials
from warptune_tuner.kernels.registry import templates

Item = TypeVar("Item")

_CHUNK = 500
"""Rows removed in one transaction, so that running jobs never wait long to write."""


def delete_kernel(database: Database, kernel_id: str, *, dry_run: bool) -> Deletion:
    """Remove a kernel with its bundle and its jobs. If it is the best, the one before it takes its place."""
    with database.read() if dry_run else database.write(alone=True) as connection:
        entry = find_entry(connection, kernel_id)
        record = entry.record
        history = history_entries(connection, record.workload, record.hardware)
        best = next((each for each in history if each.best), None)
        if entry.best:
            _check_can_go(connection, entry)
            earlier = history[history.index(entry) + 1 :]
            best = next((each for each in earlier if _can_be_served(connection, each)), None)
        job_ids = connection.scalars(sa.select(jobs.c.id).where(jobs.c.kernel_id == kernel_id)).all()
        if not dry_run:
            if entry.best and best:
                # The larger budget may have been what found the deleted kernel, so it is not passed on.
                set_best(connection, best.record, pinned=False, trials_given=0)
            connection.execute(bests.delete().where(bests.c.kernel_id == kernel_id))
            _remove_jobs(connection, job_ids)
            _remove_kernels(connection, [kernel_id])
    best_id = best.record.id if best else None
    return Deletion(dry_run=dry_run, kernel=record, jobs=len(job_ids), was_best=entry.best, best=best_id)


def _check_can_go(connection: sa.Connection, best: Entry) -> None:
    record = best.record
    if best.pinned:
        raise ConflictError(f"kernel {record.id} is pinned; unpin it first, or pin another")
    running = (jobs.c.state == "running") & same_key(jobs, record.workload, record.hardware)
    if job_id := connection.scalar(sa.select(jobs.c.id).where(running)):
        raise ConflictError(f"job {job_id} is retuning kernel {record.id}; wait for it, or cancel it")


def _can_be_served(connection: sa.Connection, entry: Entry) -> bool:
    """An imported kernel has no binary, so today's templates must be able to build it."""
    if has_known_fault(connection, entry.record):
        return False
    with suppress(ValueError, WarptuneError):
        return entry.record.origin == "measured" and (not entry.imported or check_buildable(entry.record))
    return False


def prune(database: Database, request: PruneRequest) -> PruneReport:
    """Remove old finished jobs, replaced kernels and retired trials, and shrink the database."""
    before = request.cutoff()
    old_jobs = sa.select(jobs.c.id).where(jobs.c.finished_at < before.timestamp())
    with database.read() as connection:
        job_ids = connection.scalars(old_jobs).all()
        kernel_ids = list(_replaced_kernels(connection, before))
    trial_uids = list(_retired_trials(database, before, old_jobs))
    counts = {"before": before, "jobs": len(job_ids), "trials": len(trial_uids)}
    if request.dry_run:
        return PruneReport(dry_run=True, kernels=kernel_ids, **counts)
    size = database.size_bytes()
    for chunk in _chunks(job_ids):
        with database.write(alone=True) as connection:
            _remove_jobs(connection, chunk)
    removed: list[str] = []
    for chunk in _chunks(kernel_ids):
        with database.write(alone=True) as connection:
            removed += _remove_kernels(connection, chunk)
    for chunk in _chunks(trial_uids):
        with database.write(alone=True) as connection:
            _remove_trials(connection, chunk)
    try:
        database.compact([jobs, kernels, bundles, trials])
    except ServiceError as error:
        raise type(error)(f"the rows are removed, but their space is not yet returned: {error}") from None
    return PruneReport(
        dry_run=False, kernels=removed, freed_bytes=max(0, size - database.size_bytes()), **counts
    )


def _replaced_kernels(connection: sa.Connection, before: datetime) -> Iterator[str]:
    """A kernel's age counts from its replacement, so that a recent retune can still be rolled back."""
    key, other = (kernels.c.workload_key, kernels.c.device_id), kernels.alias()
    has_others = sa.exists().where(
        other.c.workload_key == key[0], other.c.device_id == key[1], other.c.id != kernels.c.id
    )
    is_best = sa.exists().where(bests.c.kernel_id == kernels.c.id)
    has_recent_job = sa.exists().where(
        jobs.c.kernel_id == kernels.c.id, jobs.c.finished_at >= before.timestamp()
    )
    query = sa.select(kernels, is_best.label("is_best"), has_recent_job.label("has_recent_job"))
    query = query.where(has_others).order_by(*key, kernels.c.seq).execution_options(yield_per=_CHUNK)
    for _, group in groupby(connection.execute(query), lambda row: (row.workload_key, row.device_id)):
        history = list(group)
        best = next((KernelRecord.model_validate_json(row.record) for row in history if row.is_best), None)
        if best and has_known_fault(connection, best):
            # Until it is replaced, an earlier kernel may be the only sound one.
            continue
        for index, row in enumerate(history):
            # A prediction replaces only another prediction.
            later = (each for each in history[index + 1 :] if each.origin in ("measured", row.origin))
            successor = next(later, row if best else None)
            if successor is None or row.is_best or row.has_recent_job:
                continue
            if max(_created_at(row), _created_at(successor)) < before.timestamp():
                yield row.id


def _created_at(row: Any) -> float:
    return datetime.fromisoformat(json.loads(row.record)["created_at"]).timestamp()


def _retired_trials(database: Database, before: datetime, old_jobs: sa.Select[str]) -> Iterator[str]:
    """Trials of a template that this host lacks, or has an older version of, may be in use elsewhere."""
    installed = {**templates(gpu=False), **templates(gpu=True)}
    oldest_versions = {
        name: getattr(each, "comparable_from", each.version) for name, each in installed.items()
    }
    has_no_recent_job = trials.c.job_id.is_(None) | old_jobs.where(jobs.c.id == trials.c.job_id).exists()
    query = sa.select(*trials.c["seq", "uid", "body"])
    query = query.where(trials.c.created_at < before.timestamp(), has_no_recent_job)
    for row in every_row(database, query, trials.c.seq):
        trial = json.loads(row.body)
        if trial["template_version"] < oldest_versions.get(trial["schedule"].get("template"), 0):
            yield row.uid


def _chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    return (items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))


def _remove_jobs(connection: sa.Connection, job_ids: Sequence[str]) -> None:
    """Their trials stay, as later jobs and the cost model build on them."""
    connection.execute(trials.update().where(trials.c.job_id.in_(job_ids)).values(job_id=None))
    connection.execute(jobs.delete().where(jobs.c.id.in_(job_ids)))


def _remove_kernels(connection: sa.Connection, kernel_ids: Sequence[str]) -> Sequence[str]:
    """Return those that were removed. One that has been pinned or used since it was listed stays."""
    unused = sa.select(kernels.c.id).where(
        kernels.c.id.in_(kernel_ids),
        ~sa.exists().where(bests.c.kernel_id == kernels.c.id),
        ~sa.exists().where(jobs.c.kernel_id == kernels.c.id),
    )
    removed = connection.scalars(unused).all()
    connection.execute(bundles.delete().where(bundles.c.kernel_id.in_(removed)))
    connection.execute(kernels.delete().where(kernels.c.id.in_(removed)))
    return removed


def _remove_trials(connection: sa.Connection, uids: Sequence[str]) -> None:
    connection.execute(trials.delete().where(trials.c.uid.in_(uids)))
    # SQLite reuses the highest numbers, and a prior would take the new trials for ones that it has seen.
    last = sa.select(sa.func.coalesce(sa.func.max(trials.c.seq), 0)).scalar_subquery()
    connection.execute(priors.update().where(priors.c.last_trial > last).values(last_trial=last))
