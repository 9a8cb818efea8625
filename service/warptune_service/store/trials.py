"""Trials, and the priors that are fitted to them."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from warptune_schemas.device import Device
from warptune_schemas.job import Page, StoredTrial
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Workload
from warptune_service.store.database import Database
from warptune_service.store.devices import id_of, read_device
from warptune_service.store.paging import every_row, fetch_page
from warptune_service.store.tables import devices, priors, trials

_WITH_DEVICE = sa.select(trials, devices.c.spec).join_from(trials, devices)
_PRIORS_KEPT = 3
_CHUNK = 500


def trial_uid(job_id: str, trial: Trial) -> str:
    """A job measures a candidate once, so the two name a trial."""
    text = json.dumps([job_id, trial.workload.key, trial.schedule], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def trial_row(trial: Trial, uid: str, job_id: str | None, device_id: int, at: float) -> dict[str, Any]:
    return {
        "uid": uid,
        "job_id": job_id,
        "workload_key": trial.workload.key,
        "device_id": device_id,
        "body": trial.model_dump_json(exclude={"device"}, exclude_none=True),
        "created_at": at,
    }


def _trial(row: Any) -> Trial:
    return Trial(**json.loads(row.body), device=read_device(row.spec))


def _stored_trial(row: Any) -> StoredTrial:
    fields = json.loads(row.body)
    return StoredTrial(**fields, device=read_device(row.spec), id=row.seq, created_at=row.created_at)


def _of_arch(arch: str) -> sa.ColumnElement[bool]:
    return trials.c.device_id.in_(sa.select(devices.c.id).where(devices.c.arch == arch).correlate(None))


@dataclass(frozen=True)
class StoredPrior:
    version: int
    arch: str
    last_trial: int
    """The sequence number of the newest trial that it has seen."""
    trials: int
    content: bytes = field(repr=False)


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_job(self, job_id: str, limit: int, cursor: str | None) -> Page[StoredTrial]:
        query = _WITH_DEVICE.where(trials.c.job_id == job_id)
        with self._database.read() as connection:
            rows, following = fetch_page(connection, query, trials.c.seq, limit, cursor, newest_first=False)
        return Page[StoredTrial](items=[_stored_trial(row) for row in rows], next=following)

    def history(self, buckets: Sequence[Workload], device: Device) -> list[tuple[str | None, Trial]]:
        """Every trial of these workloads on this device with its job's id, oldest first."""
        keys = [bucket.key for bucket in buckets]
        query = _WITH_DEVICE.where(trials.c.workload_key.in_(keys), trials.c.device_id == id_of(device))
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        # Sorting here keeps SQLite from walking the device's whole index for its order.
        return [(row.job_id, _trial(row)) for row in sorted(rows, key=lambda row: row.seq)]

    def before(
        self, buckets: Sequence[Workload], device: Device, job_id: str, until: float
    ) -> list[StoredTrial]:
        """The trials of these workloads on this device that others than this job had stored by `until`."""
        query = _WITH_DEVICE.where(
            trials.c.workload_key.in_([bucket.key for bucket in buckets]),
            trials.c.device_id == id_of(device),
            trials.c.job_id.is_distinct_from(job_id),
            trials.c.created_at <= until,
        )
        with self._database.read() as connection:
            return sorted(map(_stored_trial, connection.execute(query)), key=lambda trial: trial.id)

    def everything(self) -> Iterator[tuple[str, float, Trial]]:
        """Each trial with its uid and time, oldest first."""
        for row in every_row(self._database, _WITH_DEVICE, trials.c.seq):
            yield row.uid, row.created_at, _trial(row)

    def newest(self, arch: str, limit: int) -> tuple[list[tuple[Device, list[str]]], int]:
        """The newest trials of an arch by workload and device, and the sequence number of the last.

        They stay as JSON, oldest first, as they only pass through a server on their way to the fit.
        """
        query = sa.select(*trials.c["seq", "workload_key", "body"], devices.c.spec).join_from(trials, devices)
        query = query.where(_of_arch(arch)).order_by(trials.c.seq.desc()).limit(limit)
        groups: dict[tuple[str, Device], list[str]] = defaultdict(list)
        last = 0
        with self._database.read() as connection:
            for row in connection.execute(query.execution_options(yield_per=_CHUNK)):
                groups[row.workload_key, read_device(row.spec)].append(row.body)
                last = max(last, row.seq)
        return [(device, bodies[::-1]) for (_, device), bodies in reversed(groups.items())], last

    def count_after(self, arch: str, seq: int, limit: int) -> int:
        """How many trials of an arch are newer than `seq`, counted up to `limit`."""
        newer = sa.select(trials.c.seq).where(_of_arch(arch), trials.c.seq > seq).limit(limit).subquery()
        with self._database.read() as connection:
            return connection.execute(sa.select(sa.func.count()).select_from(newer)).scalar_one()

    def prior(self, arch: str, edition: str, held: StoredPrior | None = None) -> StoredPrior | None:
        """The newest prior. `held` is returned, and nothing loaded, if that is still it."""
        newer = (priors.c.arch == arch, priors.c.edition == edition)
        query = sa.select(priors).where(*newer, priors.c.version > (held.version if held else 0))
        with self._database.read() as connection:
            row = connection.execute(query.order_by(priors.c.version.desc()).limit(1)).first()
        return StoredPrior(row.version, arch, row.last_trial, row.trials, row.content) if row else held

    def add_prior(self, arch: str, edition: str, last_trial: int, count: int, content: bytes) -> None:
        values = {"arch": arch, "edition": edition, "last_trial": last_trial, "trials": count}
        kept = sa.select(priors.c.version).where(priors.c.arch == arch).order_by(priors.c.version.desc())
        with self._database.write(alone=True) as connection:
            connection.execute(priors.insert().values(**values, content=content, created_at=time.time()))
            oldest = connection.scalars(kept.limit(_PRIORS_KEPT)).all()[-1]
            connection.execute(priors.delete().where(priors.c.arch == arch, priors.c.version < oldest))
