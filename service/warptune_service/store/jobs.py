"""The queue. A server holds a running job by a lease, and every write for it checks that lease's owner."""

import hashlib
import re
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from warptune_schemas.device import Device
from warptune_schemas.job import Job, JobRequest, JobState, Page
from warptune_schemas.problem import NotFoundError, QueueFullError
from warptune_schemas.record import ID_PATTERN, KernelRecord
from warptune_schemas.trial import Trial
from warptune_service.store.database import Database, insert_new
from warptune_service.store.devices import id_of, read_device, register
from warptune_service.store.kernels import Entry, NewKernel, add_kernel, best_entry, set_best
from warptune_service.store.paging import fetch_page
from warptune_service.store.tables import devices, jobs, kernels, trials
from warptune_service.store.trials import trial_row, trial_uid
from warptune_service.targets import named

Kind = Literal["tune", "revalidate"]

_OPEN = jobs.c.state.in_(("queued", "running"))
_COUNT_OPEN = sa.select(sa.func.count()).where(_OPEN)
_JOBS = sa.select(jobs, devices.c.spec, kernels.c.record).select_from(
    jobs.outerjoin(devices).outerjoin(kernels, kernels.c.id == jobs.c.kernel_id)
)


class JobLostError(Exception):
    """The job was cancelled, or has passed to another server."""


@dataclass(frozen=True)
class Order:
    """A request whose target has been worked out."""

    request: JobRequest
    arch: str
    device: Device | None
    """None until a worker of the arch has been seen."""
    kind: Kind = "tune"
    predict: bool = False
    answer: KernelRecord | None = None
    """The stored prediction, once it has been made."""

    @property
    def key(self) -> str:
        request = self.request
        device = (request.device or "").lower()
        parts = (self.kind, request.workload.key, self.arch, device, request.trials, request.seconds)
        # Without sizes, the key is the one that earlier releases stored.
        return hashlib.sha256(repr((*parts, request.force, *(request.sizes or ()))).encode()).hexdigest()

    def is_met_by(self, best: Entry) -> bool:
        wants_more = self.request.force or (self.request.trials or 0) > best.trials_given
        return self.kind == "tune" and (self.request.trials == 0 or not wants_more)


@dataclass(frozen=True)
class Claim:
    """A job that one server holds, and how far it had come."""

    id: str
    owner: str
    order: Order
    device: Device
    budget: int | None
    """The trials per bucket, those of earlier jobs included, at which it ends. Fixed at its first start."""
    seconds_used: float
    workers_lost: int


@dataclass(frozen=True)
class Progress:
    seconds_used: float
    best_latency_us: float | None
    vendor_latency_us: float | None = None


def _request(row: Any) -> JobRequest:
    return JobRequest.model_validate_json(row.request).model_copy(update={"sizes": row.sizes})


def _job(row: Any) -> Job:
    request = _request(row)
    copied = ("id", "state", "kind", "arch", "sizes", "trials_done", "trials_planned", "error")
    times = ("best_latency_us", "vendor_latency_us", "created_at", "started_at", "finished_at")
    return Job(
        **{name: getattr(row, name) for name in (*copied, *times)},
        workload=request.workload,
        device=read_device(row.spec).name if row.spec else request.device,
        trials=request.trials,
        seconds=request.seconds,
        force=request.force,
        kernel=KernelRecord.model_validate_json(row.record) if row.record else None,
    )


def _find(connection: sa.Connection, job_id: str) -> Job:
    row = None
    if re.fullmatch(ID_PATTERN, job_id):
        row = connection.execute(_JOBS.where(jobs.c.id == job_id)).first()
    if row is None:
        raise NotFoundError(f"there is no job {job_id!r:.70}")
    return _job(row)


def _ending(state: JobState) -> dict[str, Any]:
    return {"state": state, "open_key": None, "lease_until": None, "finished_at": time.time()}


def _existing(connection: sa.Connection, order: Order) -> tuple[Job | None, KernelRecord | None]:
    """The job that answers an order already, and the kernel that meets it."""
    best = best_entry(connection, order.request.workload, order.device) if order.device else None
    answer = best.record if best and order.is_met_by(best) else order.answer
    meant = jobs.c.kernel_id == answer.id if answer else jobs.c.open_key == order.key
    row = connection.execute(_JOBS.where(meant).order_by(jobs.c.seq.desc()).limit(1)).first()
    return _job(row) if row else None, answer


def _create(connection: sa.Connection, order: Order, answer: KernelRecord | None) -> Job:
    values: dict[str, Any] = {
        "id": secrets.token_hex(8),
        "kind": order.kind,
        "state": "queued",
        "request": order.request.model_dump_json(include=JobRequest.model_fields.keys() - {"sizes"}),
        "sizes": order.request.sizes,
        "open_key": order.key,
        "workload_key": order.request.workload.key,
        "arch": order.arch,
        "device_id": register(connection, order.device, known=False) if order.device else None,
        "created_at": time.time(),
    }
    if answer:
        values |= _ending("succeeded") | {"kernel_id": answer.id, "device_id": id_of(answer.hardware)}
    connection.execute(jobs.insert().values(values))
    return _find(connection, values["id"])


def _check_room(held: int, new: int, max_queue: int) -> None:
    if new and held + new > max_queue:
        advice = "try later" if new <= max_queue else "send fewer at once"
        raise QueueFullError(
            f"the queue is limited to {max_queue} jobs, holds {held} and has no room for {new} more; {advice}"
        )


def _update_held(connection: sa.Connection, claim: Claim, **values: Any) -> None:
    held = (jobs.c.id == claim.id, jobs.c.owner == claim.owner, jobs.c.state == "running")
    if not connection.execute(jobs.update().where(*held).values(values)).rowcount:
        raise JobLostError


def _add_trials(connection: sa.Connection, claim: Claim, measured: Sequence[Trial]) -> None:
    device_id, now = register(connection, claim.device, known=True), time.time()
    rows = [trial_row(trial, trial_uid(claim.id, trial), claim.id, device_id, now) for trial in measured]
    _update_held(connection, claim, trials_done=jobs.c.trials_done + insert_new(connection, trials, rows))


def _claimable(connection: sa.Connection, device: Device, only: Collection[str] | None) -> Any:
    """The oldest job that `device` can take. Jobs for one workload on one device run in turn."""
    now, other = time.time(), jobs.alias()
    running = (other.c.state == "running", other.c.lease_until >= now, other.c.device_id == id_of(device))
    query = sa.select(jobs).where(
        _OPEN,
        (jobs.c.state == "queued") | (jobs.c.lease_until < now),
        jobs.c.arch == device.arch,
        (jobs.c.device_id == id_of(device)) | jobs.c.device_id.is_(None),
        jobs.c.workload_key.not_in(sa.select(other.c.workload_key).where(*running)),
        jobs.c.id.in_(only) if only is not None else sa.true(),
    )
    with connection.execute(query.order_by(jobs.c.seq)) as rows:
        for row in rows:
            if row.device_id or named([device], _request(row).device):
                return row
    return None


def _is_for(
    table: sa.FromClause, keys: Collection[str], arch: str, device: Device | None
) -> sa.ColumnElement[bool]:
    """Whether a job is for one of these workloads on `device`, or on a card of its arch that is not known."""
    known = sa.select(devices.c.id).where(devices.c.known).correlate(None)
    here = table.c.device_id.is_(None) | table.c.device_id.not_in(known)
    here |= table.c.device_id == id_of(device) if device else sa.false()
    return table.c.workload_key.in_(keys) & (table.c.arch == arch) & here


class Jobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def check_room(self, orders: Sequence[Order], max_queue: int) -> None:
        """Refuse, before the costly checks, orders that would each need a job and cannot all have one."""
        with self._database.read() as connection:
            held = set(connection.scalars(sa.select(jobs.c.open_key).where(_OPEN)))
        _check_room(len(held), len({order.key for order in orders} - held), max_queue)

    def submit(self, orders: Sequence[Order], max_queue: int) -> list[Job]:
        """A job for each order: a finished one, an equal one that is open, or a new one. All or none."""
        with self._database.read() as connection:
            found = [job for order in orders if (job := _existing(connection, order)[0])]
        if len(found) == len(orders):
            return found
        with self._database.write(alone=True) as connection:
            before, found = connection.execute(_COUNT_OPEN).scalar_one(), []
            for order in orders:
                job, answer = _existing(connection, order)
                found.append(job or _create(connection, order, answer))
            _check_room(before, connection.execute(_COUNT_OPEN).scalar_one() - before, max_queue)
        return found

    def get(self, job_id: str) -> Job:
        with self._database.read() as connection:
            return _find(connection, job_id)

    def device(self, job_id: str) -> Device | None:
        with self._database.read() as connection:
            spec = connection.scalar(
                sa.select(devices.c.spec).join_from(jobs, devices).where(jobs.c.id == job_id)
            )
        return read_device(spec) if spec else None

    def page(self, state: JobState | None, limit: int, cursor: str | None) -> Page[Job]:
        query = _JOBS.where(jobs.c.state == state) if state else _JOBS
        with self._database.read() as connection:
            rows, following = fetch_page(connection, query, jobs.c.seq, limit, cursor, newest_first=True)
        return Page[Job](items=[_job(row) for row in rows], next=following)

    def newest(self, keys: Collection[str], arch: str, device: Device | None) -> dict[str, Job]:
        """By workload key, the last job for `device`, or for a card of its arch that has not been seen."""
        other = jobs.alias()
        last = sa.select(sa.func.max(other.c.seq)).group_by(other.c.workload_key)
        last = last.where(_is_for(other, keys, arch, device))
        with self._database.read() as connection:
            return {
                row.workload_key: _job(row) for row in connection.execute(_JOBS.where(jobs.c.seq.in_(last)))
            }

    def unfinished(self, keys: Collection[str], arch: str, device: Device | None) -> list[Job]:
        """The queued and running jobs for these workloads, chosen as in `newest`."""
        with self._database.read() as connection:
            rows = connection.execute(_JOBS.where(_OPEN, _is_for(jobs, keys, arch, device)))
            return [_job(row) for row in rows]

    def counts(self) -> dict[str, int]:
        with self._database.read() as connection:
            rows = connection.execute(sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state))
            return {row[0]: row[1] for row in rows}

    def cancel(self, job_id: str) -> Job:
        """A job that has ended already stays as it is."""
        with self._database.write() as connection:
            _find(connection, job_id)
            connection.execute(jobs.update().where(jobs.c.id == job_id, _OPEN).values(_ending("cancelled")))
            return _find(connection, job_id)

    def cancel_all(self, job_ids: Collection[str]) -> list[Job]:
        """In one transaction, so that none starts in the place of another. Returns them oldest first."""
        chosen = jobs.c.id.in_(job_ids)
        with self._database.write(alone=True) as connection:
            connection.execute(jobs.update().where(chosen, _OPEN).values(_ending("cancelled")))
            return [_job(row) for row in connection.execute(_JOBS.where(chosen).order_by(jobs.c.seq))]

    def claim(
        self, owner: str, device: Device, lease_seconds: float, only: Collection[str] | None = None
    ) -> Claim | None:
        """Take a queued job, or one whose server has fallen silent; with `only`, one of those ids."""
        with self._database.read() as connection:
            if _claimable(connection, device, only) is None:
                return None
        with self._database.write(alone=True) as connection:
            if (row := _claimable(connection, device, only)) is None:
                return None
            now = time.time()
            held = {"state": "running", "owner": owner, "lease_until": now + lease_seconds}
            started = {
                "device_id": register(connection, device, known=True),
                "started_at": row.started_at or now,
            }
            # Cancelling takes no lock, so the job may have ended since it was read.
            update = jobs.update().where(jobs.c.id == row.id, _OPEN).values(held | started)
            if not connection.execute(update).rowcount:
                return None
        order = Order(_request(row), row.arch, device, row.kind)
        return Claim(row.id, owner, order, device, row.budget, row.seconds_used, row.workers_lost)

    def held(self, owners: Collection[str]) -> set[str]:
        """Those of `owners` that still hold a job."""
        query = sa.select(jobs.c.owner).where(jobs.c.state == "running", jobs.c.owner.in_(owners))
        with self._database.read() as connection:
            return set(connection.scalars(query))

    def renew(self, owners: Collection[str], lease_seconds: float) -> None:
        update = jobs.update().where(jobs.c.state == "running", jobs.c.owner.in_(owners))
        with self._database.write(alone=True) as connection:
            connection.execute(update.values(lease_until=time.time() + lease_seconds))

    def plan(self, claim: Claim, budget: int, trials_planned: int) -> None:
        with self._database.write() as connection:
            _update_held(connection, claim, budget=budget, trials_planned=trials_planned)

    def record(self, claim: Claim, measured: Sequence[Trial], progress: Progress) -> None:
        """Store trials. One that the job has stored before is passed over."""
        with self._database.write() as connection:
            _update_held(connection, claim, **vars(progress))
            _add_trials(connection, claim, measured)

    def reject(self, claim: Claim, finalists: Sequence[Trial]) -> None:
        """Store the failures of a contest. They spend no budget, but keep later jobs from those schedules."""
        with self._database.write() as connection:
            device_id, now = register(connection, claim.device, known=True), time.time()
            uids = [trial_uid(f"{claim.id} final", trial) for trial in finalists]
            rows = [trial_row(t, uid, None, device_id, now) for t, uid in zip(finalists, uids, strict=True)]
            insert_new(connection, trials, rows)

    def release(self, claim: Claim, workers_lost: int) -> None:
        """Put a job back in the queue, in its old place and with its trials."""
        with self._database.write() as connection:
            _update_held(connection, claim, state="queued", lease_until=None, workers_lost=workers_lost)

    def fail(self, claim: Claim, error: str) -> None:
        with self._database.write() as connection:
            _update_held(connection, claim, **_ending("failed"), error=error.replace("\0", ""))

    def succeed(self, claim: Claim, winner: NewKernel | None, trials_given: int) -> None:
        """End a job. `winner` becomes the best unless that is pinned; with None, the best stays."""
        with self._database.write(alone=True) as connection:
            _update_held(connection, claim, **_ending("succeeded"))
            best = best_entry(connection, claim.order.request.workload, claim.device)
            if winner:
                add_kernel(connection, winner)
            served = winner.entry if winner and not (best and best.pinned) else best
            assert served is not None
            given = max(trials_given, best.trials_given if best else 0)
            set_best(connection, served.record, pinned=served.pinned, trials_given=given)
            connection.execute(jobs.update().where(jobs.c.id == claim.id).values(kernel_id=served.record.id))
