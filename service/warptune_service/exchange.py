"""Export and import, as JSON Lines. An export holds no binary: bundles are rebuilt from their schedules."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from warptune_schemas.device import Device, canonical_arch
from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import ImportReport
from warptune_schemas.lines import limited_lines
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.record import ID_PATTERN, MAX_BUCKETS, KernelRecord
from warptune_schemas.trial import Trial
from warptune_schemas.workload import describe_error
from warptune_service.jobs.records import check_buildable, current_version
from warptune_service.store import Store, tables
from warptune_service.store.database import insert_new
from warptune_service.store.devices import register
from warptune_service.store.kernels import Entry, NewKernel, add_kernel, best_entry, find_entry, set_best
from warptune_service.store.trials import trial_row
from warptune_tuner.kernels.space import space_for
from warptune_tuner.kernels.template import Rejected

FORMAT = "warptune-export"
VERSION = 2
"""Version 1 has no end line."""
_CHUNK = 1000
_CUT_SHORT = 'the export was cut short: its last line, {"type":"end"}, is missing'


class Header(BaseModel):
    type: Literal["header"] = "header"
    format: str = FORMAT
    version: int = VERSION


class KernelLine(BaseModel):
    type: Literal["kernel"] = "kernel"
    record: KernelRecord
    library_sha256: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    best: bool = False
    pinned: bool = False
    trials_given: int = Field(0, ge=0, lt=2**30)


class TrialLine(BaseModel):
    type: Literal["trial"] = "trial"
    uid: str = Field(pattern=ID_PATTERN)
    created_at: float = Field(ge=0, lt=2**32)
    trial: Trial


class End(BaseModel):
    type: Literal["end"] = "end"


Line = Header | KernelLine | TrialLine | End
_LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="type")])


def export_lines(store: Store) -> Iterator[str]:
    yield Header().model_dump_json() + "\n"
    for entry in store.kernels.everything():
        yield KernelLine.model_validate(entry, from_attributes=True).model_dump_json() + "\n"
    for uid, created_at, trial in store.trials.everything():
        yield TrialLine(uid=uid, created_at=created_at, trial=trial).model_dump_json(exclude_none=True) + "\n"
    yield End().model_dump_json() + "\n"


def _check_header(fields: Any) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"an export starts with a header whose format is {FORMAT}")
    if type(version := fields.get("version")) is not int or not 1 <= version <= VERSION:
        raise ValueError(f"the export has version {version!r:.20}, and this release reads up to {VERSION}")


def _check_device(device: Device) -> None:
    if canonical_arch(device.arch) != device.arch:
        raise ValueError(f"arch must be spelt {canonical_arch(device.arch)}")
    if not device.name.isprintable() or len(device.name) > 150:
        raise ValueError("a device's name must be short printable text")
    # It reaches the compiler and the generated source.
    if not re.fullmatch(r"" if device.is_gpu else r"[a-z0-9][a-z0-9_.-]{0,30}", device.isa):
        raise ValueError("a CPU's isa must be a name such as x86-64-v3, and a GPU has none")
    sizes = (device.memory_bytes - 1, device.l2_bytes, device.shared_bytes)
    if not 1 <= device.cores <= 2**16 or not all(0 <= size < 2**50 for size in sizes):
        raise ValueError("a device's cores or memory sizes are out of range")


def _check_kernel(line: KernelLine) -> None:
    record = line.record
    _check_device(record.hardware)
    if len(record.buckets or ()) > MAX_BUCKETS:
        raise ValueError(f"a record has at most {MAX_BUCKETS} buckets, not {len(record.buckets or ())}")
    # Infinity and NaN are read, but would be stored as null.
    KernelRecord.model_validate_json(record.model_dump_json())
    if not re.fullmatch(ID_PATTERN, record.id):
        raise ValueError("a record's id must be 16 to 64 hex digits")
    if (record.arch, record.device) != (record.hardware.arch, record.hardware.name):
        raise ValueError("a record's arch and device must be those of its hardware")
    timed = [part.latency_us is not None for part in record.buckets or (record,)]
    if record.origin == "predicted" and (line.best or record.check or any(timed)):
        raise ValueError("a predicted record has no latency and no check, and is not the best")
    vendors = filter(None, (record.vendor, *(bucket.vendor for bucket in record.buckets or ())))
    if not all(vendor.latency_us > 0 and vendor.speedup > 0 for vendor in vendors):
        raise ValueError("a vendor's time and the speed-up must be positive")
    if record.origin == "measured" and not all(timed):
        raise ValueError("a measured record needs a latency")
    # A kernel of an earlier template that no longer builds is history, and cannot be served.
    if not check_buildable(record):
        line.best = False


def _check_trial(trial: Trial) -> None:
    _check_device(trial.device)
    timed = trial.latency_us is not None and 0 < trial.latency_us < float("inf")
    if not timed if trial.status == "ok" else trial.latency_us is not None:
        raise ValueError("a trial has a positive latency if its status is ok, and none otherwise")
    template = trial.schedule.get("template", "")
    if not (version := current_version(trial)):
        raise ValueError(f"the template {template!r:.60} is not installed")
    space = space_for(trial.workload, trial.device)
    if trial.template_version == version and isinstance(plan := space.plan(trial.schedule), Rejected):
        raise ValueError(f"the schedule cannot be built: {plan.reason}")
    # Another version of the template may have had other knobs and values, but not other kinds of value.
    for name, values in space.knobs.get(template, {}).items():
        if name in trial.schedule and type(trial.schedule[name]) not in map(type, values):
            raise ValueError(f"{name} must be like {values[0]!r}, not {trial.schedule[name]!r:.40}")


def _parse(text: bytes, *, first: bool) -> Line:
    if first:
        _check_header(json.loads(text))
    line = _LINE.validate_json(text)
    if isinstance(line, Header):
        _check_header(line.model_dump())
    elif isinstance(line, KernelLine):
        _check_kernel(line)
    elif isinstance(line, TrialLine):
        _check_trial(line.trial)
    return line


def _validate(lines: Iterable[bytes], spool: IO[bytes]) -> None:
    """Copy the checked lines to `spool`, each after its number."""
    first, end_is_due, number = True, False, 0
    for number, raw in enumerate(limited_lines(lines), start=1):
        if not (text := raw.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            line = _parse(text, first=first)
        except ValidationError as error:
            cause = ": ".join(filter(None, describe_error(error.errors()[0])))
            raise InvalidRequestError(f"line {number}", cause) from None
        except json.JSONDecodeError as error:
            raise InvalidRequestError(f"line {number}", f"not JSON: {error.msg}") from None
        except (ValueError, RecursionError, WarptuneError) as error:
            raise InvalidRequestError(f"line {number}", str(error)) from None
        if isinstance(line, Header | End):
            if end_is_due and isinstance(line, Header):
                raise InvalidRequestError(f"line {number}", _CUT_SHORT)
            end_is_due = isinstance(line, Header) and line.version > 1
        first = False
        spool.write(f"{number} {line.model_dump_json()}\n".encode())
    if first:
        raise InvalidRequestError("line 1", "the file is empty; an export starts with a header")
    if end_is_due:
        raise InvalidRequestError(f"line {number + 1}", _CUT_SHORT)


class _Importer:
    def __init__(self, connection: sa.Connection) -> None:
        self.report = ImportReport(kernels=0, trials=0, skipped=0)
        self.arches: set[str] = set()
        self._connection = connection
        self._device_ids: dict[Device, int] = {}
        self._trials: list[dict[str, Any]] = []
        self._superseded: set[str] = set()

    def kernel(self, number: str, line: KernelLine) -> None:
        record = line.record
        if not line.best:
            self._superseded.add(record.id)
        if not add_kernel(self._connection, NewKernel(Entry(record, line.library_sha256, imported=True))):
            if find_entry(self._connection, record.id).record != record:
                raise InvalidRequestError(f"line {number}", f"another kernel has the id {record.id}")
            self.report.skipped += 1
            return
        self.report.kernels += 1
        # Times from two hosts were not taken side by side, so a kernel replaces only one that it has beaten.
        held = best_entry(self._connection, record.workload, record.hardware) if line.best else None
        if line.best and (held is None or (held.record.id in self._superseded and not held.pinned)):
            set_best(self._connection, record, pinned=line.pinned, trials_given=line.trials_given)

    def trial(self, line: TrialLine) -> None:
        device = line.trial.device
        if device not in self._device_ids:
            self._device_ids[device] = register(self._connection, device, known=False)
            self.arches.add(device.arch)
        self._trials.append(trial_row(line.trial, line.uid, None, self._device_ids[device], line.created_at))
        if len(self._trials) == _CHUNK:
            self.flush()

    def flush(self) -> None:
        added = insert_new(self._connection, tables.trials, self._trials)
        self.report.trials += added
        self.report.skipped += len(self._trials) - added
        self._trials = []


def import_lines(store: Store, lines: Iterable[bytes]) -> tuple[ImportReport, set[str]]:
    """Add everything or nothing. Also returns the arches that the trials belong to."""
    with tempfile.TemporaryFile() as spool:
        # Checking first keeps a slow sender from holding the database's write lock.
        _validate(lines, spool)
        spool.seek(0)
        with store.database.write() as connection:
            importer = _Importer(connection)
            for numbered in spool:
                number, _, text = numbered.decode().partition(" ")
                line = _LINE.validate_json(text)
                if isinstance(line, KernelLine):
                    importer.kernel(number, line)
                elif isinstance(line, TrialLine):
                    importer.trial(line)
            importer.flush()
    return importer.report, importer.arches
