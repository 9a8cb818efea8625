"""Kernel records, their bundles, and which of them is the best."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from warptune_runtime.verification.known_faults import is_suspect, known_fault
from warptune_schemas.bundle import read_bundle
from warptune_schemas.device import Device
from warptune_schemas.job import Page
from warptune_schemas.problem import ConflictError, InvalidRequestError, NotFoundError
from warptune_schemas.record import ID_PATTERN, History, KernelFilter, KernelRecord
from warptune_schemas.workload import Workload
from warptune_service.store.database import Database, insert_new
from warptune_service.store.devices import id_of, read_device, register
from warptune_service.store.paging import every_row, fetch_page
from warptune_service.store.tables import bests, bundles, devices, kernels
from warptune_service.store.words import word_conditions

_ENTRIES = sa.select(kernels, bests.c.pinned, bests.c.trials_given).outerjoin_from(
    kernels, bests, bests.c.kernel_id == kernels.c.id
)


@dataclass(frozen=True)
class Entry:
    """A record, with what the database knows beside it."""

    record: KernelRecord
    library_sha256: str | None = None
    imported: bool = False
    best: bool = False
    pinned: bool = False
    trials_given: int = 0
    """The largest budget per bucket that the workload has been tuned with."""


@dataclass(frozen=True)
class NewKernel:
    entry: Entry
    bundle: bytes | None = field(default=None, repr=False)


def _entry(row: Any) -> Entry:
    record = KernelRecord.model_validate_json(row.record)
    best = row.pinned is not None
    return Entry(record, row.library_sha256, row.imported, best, bool(row.pinned), row.trials_given or 0)


def same_key(table: sa.Table, workload: Workload, device: Device) -> sa.ColumnElement[bool]:
    return (table.c.workload_key == workload.key) & (table.c.device_id == id_of(device))


def kernel_row(entry: Entry, device_id: int) -> dict[str, Any]:
    record, workload = entry.record, entry.record.workload
    _, m, n, k = workload.extents
    return {
        "id": record.id,
        "workload_key": workload.key,
        "device_id": device_id,
        "origin": record.origin,
        "op": workload.op,
        "dtype": workload.dtype,
        "m": m,
        "n": n,
        "k": k,
        "label": f"{workload} {record.arch} {record.device} {record.id}".lower(),
        "record": record.model_dump_json(),
        "library_sha256": entry.library_sha256,
        "imported": entry.imported,
    }


def add_kernel(connection: sa.Connection, kernel: NewKernel) -> bool:
    """Store a kernel, and say whether its id is new."""
    record = kernel.entry.record
    device_id = register(connection, record.hardware, known=record.origin == "measured")
    if not insert_new(connection, kernels, [kernel_row(kernel.entry, device_id)]):
        return False
    if kernel.bundle is not None:
        connection.execute(bundles.insert().values(kernel_id=record.id, content=kernel.bundle))
    return True


def find_entry(connection: sa.Connection, kernel_id: str) -> Entry:
    row = None
    if re.fullmatch(ID_PATTERN, kernel_id):
        row = connection.execute(_ENTRIES.where(kernels.c.id == kernel_id)).first()
    if row is None:
        raise NotFoundError(f"there is no kernel {kernel_id!r:.70}")
    return _entry(row)


def best_entry(connection: sa.Connection, workload: Workload, device: Device) -> Entry | None:
    row = connection.execute(_ENTRIES.where(same_key(bests, workload, device))).first()
    return _entry(row) if row else None


def set_best(connection: sa.Connection, record: KernelRecord, *, pinned: bool, trials_given: int) -> None:
    values = {"kernel_id": record.id, "pinned": pinned, "trials_given": trials_given}
    update = bests.update().where(same_key(bests, record.workload, record.hardware)).values(values)
    if not connection.execute(update).rowcount:
        key = {"workload_key": record.workload.key, "device_id": id_of(record.hardware)}
        connection.execute(bests.insert().values(values | key))


def history_entries(connection: sa.Connection, workload: Workload, device: Device) -> list[Entry]:
    """Newest first."""
    rows = connection.execute(_ENTRIES.where(same_key(kernels, workload, device))).all()
    return [_entry(row) for row in sorted(rows, key=lambda row: -row.seq)]


def _stored_bundle(connection: sa.Connection, kernel_id: str) -> bytes | None:
    content: bytes | None = connection.scalar(sa.select(bundles.c.content).filter_by(kernel_id=kernel_id))
    return content


def has_known_fault(connection: sa.Connection, record: KernelRecord) -> bool:
    """A binary that is yet to be built has none, as today's templates will build it."""
    content = _stored_bundle(connection, record.id) if is_suspect(record) else None
    return bool(content and known_fault(read_bundle(content)))


def _conditions(wanted: KernelFilter) -> Iterator[sa.ColumnElement[bool]]:
    for name in ("op", "dtype", "m", "n", "k", "origin"):
        if (value := getattr(wanted, name)) is not None:
            yield kernels.c[name] == value
    if wanted.arch:
        yield devices.c.arch == wanted.arch
    if wanted.device:
        yield sa.func.lower(devices.c.key).contains(wanted.device.lower(), autoescape=True)
    yield from word_conditions(wanted.q or "")
    if wanted.best:
        yield sa.exists().where(bests.c.kernel_id == kernels.c.id)


class Kernels:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._cleared: set[str] = set()

    def add(self, kernel: NewKernel) -> None:
        with self._database.write() as connection:
            add_kernel(connection, kernel)

    def entry(self, kernel_id: str) -> Entry:
        with self._database.read() as connection:
            return find_entry(connection, kernel_id)

    def best(self, workload: Workload, device: Device) -> Entry | None:
        with self._database.read() as connection:
            return best_entry(connection, workload, device)

    def bests(self, workload: Workload) -> dict[Device, Entry]:
        """The best kernel of a workload on each device that has one."""
        query = _ENTRIES.add_columns(devices.c.spec).join(devices, devices.c.id == kernels.c.device_id)
        with self._database.read() as connection:
            rows = connection.execute(query.where(bests.c.workload_key == workload.key))
            return {read_device(row.spec): _entry(row) for row in rows}

    def covering(self, workload: Workload) -> dict[Device, Entry]:
        """By device, of the best kernels whose range holds the workload: a pinned one, else the fastest."""
        _, _, n, k = workload.extents
        alike = (kernels.c[name] == {"n": n, "k": k}[name] for name in workload.fixed_extents)
        query = _ENTRIES.add_columns(devices.c.spec).join(devices, devices.c.id == kernels.c.device_id)
        query = query.where(kernels.c.op == workload.op, *alike, bests.c.pinned.is_not(None))
        # Only a range's label has "..", which saves reading the records of all other sizes.
        query = query.where(kernels.c.label.contains("..")).order_by(kernels.c.seq)
        with self._database.read() as connection:
            found = [(read_device(row.spec), _entry(row)) for row in connection.execute(query)]
        found = [(device, entry) for device, entry in found if entry.record.workload.holds(workload)]

        def rank(entry: Entry) -> tuple[bool, float]:
            size = entry.record.workload.size_of(workload)
            return entry.pinned, -(entry.record.part_at(size).latency_us or 0)

        found.sort(key=lambda each: rank(each[1]))
        return dict(found)

    def served(self, keys: Collection[str], device: Device) -> dict[str, KernelRecord]:
        """By workload key, the best kernels on one device."""
        query = _ENTRIES.where(bests.c.workload_key.in_(keys), bests.c.device_id == id_of(device))
        with self._database.read() as connection:
            return {row.workload_key: _entry(row).record for row in connection.execute(query)}

    def predicted(self, keys: Collection[str], device: Device) -> dict[str, KernelRecord]:
        """By workload key, the newest predictions for one device."""
        query = _ENTRIES.where(kernels.c.workload_key.in_(keys), kernels.c.device_id == id_of(device))
        query = query.where(kernels.c.origin == "predicted").order_by(kernels.c.seq)
        with self._database.read() as connection:
            return {row.workload_key: _entry(row).record for row in connection.execute(query)}

    def pins(self, kernel_ids: Collection[str]) -> dict[str, bool]:
        """For those of the kernels that are served, whether each is pinned."""
        query = sa.select(bests.c.kernel_id, bests.c.pinned).where(bests.c.kernel_id.in_(kernel_ids))
        with self._database.read() as connection:
            return {row.kernel_id: row.pinned for row in connection.execute(query)}

    def of_workload(self, workload: Workload, device: Device) -> list[Entry]:
        """Newest first."""
        with self._database.read() as connection:
            return history_entries(connection, workload, device)

    def search(self, wanted: KernelFilter, limit: int, cursor: str | None) -> Page[KernelRecord]:
        query = sa.select(kernels.c.seq, kernels.c.record).join_from(kernels, devices)
        query = query.where(*_conditions(wanted))
        with self._database.read() as connection:
            rows, following = fetch_page(connection, query, kernels.c.seq, limit, cursor, newest_first=True)
        records = [KernelRecord.model_validate_json(row.record) for row in rows]
        return Page[KernelRecord](items=records, next=following)

    def everything(self) -> Iterator[Entry]:
        """Oldest first."""
        return map(_entry, every_row(self._database, _ENTRIES, kernels.c.seq))

    def bundle(self, kernel_id: str) -> bytes | None:
        with self._database.read() as connection:
            return _stored_bundle(connection, kernel_id)

    def has_known_fault(self, record: KernelRecord) -> bool:
        """A sound binary is read only once, as /v1/best asks at every hit."""
        if not is_suspect(record) or record.id in self._cleared:
            return False
        with self._database.read() as connection:
            if has_known_fault(connection, record):
                return True
        self._cleared.add(record.id)
        return False

    def keep_bundle(self, kernel_id: str, content: bytes) -> bytes:
        """Store a bundle that was built late. The first one stays, and is returned."""
        with self._database.write(alone=True) as connection:
            # It may have been deleted during the build.
            find_entry(connection, kernel_id)
            insert_new(connection, bundles, [{"kernel_id": kernel_id, "content": content}])
        return self.bundle(kernel_id) or content

    def history(self, kernel_id: str) -> History:
        with self._database.read() as connection:
            record = find_entry(connection, kernel_id).record
            entries = history_entries(connection, record.workload, record.hardware)
        return History(
            items=[entry.record for entry in entries],
            best=next((entry.record.id for entry in entries if entry.best), None),
            pinned=any(entry.pinned for entry in entries),
        )

    def pin(self, kernel_id: str) -> None:
        with self._database.write(alone=True) as connection:
            record = find_entry(connection, kernel_id).record
            if record.origin != "measured":
                raise InvalidRequestError(
                    "id", "a predicted kernel has passed no check, so it cannot be pinned"
                )
            if has_known_fault(connection, record):
                raise ConflictError(f"kernel {kernel_id} has a known race, so it cannot be pinned")
            best = best_entry(connection, record.workload, record.hardware)
            set_best(connection, record, pinned=True, trials_given=best.trials_given if best else 0)

    def unpin(self, kernel_id: str) -> None:
        with self._database.write(alone=True) as connection:
            record = find_entry(connection, kernel_id).record
            key = same_key(bests, record.workload, record.hardware)
            connection.execute(bests.update().where(key).values(pinned=False))

    def roll_back(self, kernel_id: str) -> None:
        """Serve the sound, measured kernel that was stored before the present best."""
        with self._database.write(alone=True) as connection:
            record = find_entry(connection, kernel_id).record
            entries = history_entries(connection, record.workload, record.hardware)
            measured = [entry for entry in entries if entry.record.origin == "measured"]
            usable = [each for each in measured if each.best or not has_known_fault(connection, each.record)]
            for newer, older in pairwise(usable):
                if newer.best:
                    set_best(connection, older.record, pinned=newer.pinned, trials_given=newer.trials_given)
                    return
        but = ", other than with a known race" if len(usable) < len(measured) else ""
        raise ConflictError(f"{record.workload} has no earlier measured kernel on {record.device}{but}")
