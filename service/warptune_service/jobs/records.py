"""Turns the tuner's results into records and bundles."""

import hashlib
import secrets
import threading
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from warptune_schemas.bundle import LIBRARY, make_manifest, pack_bundle
from warptune_schemas.device import Device
from warptune_schemas.operation import Range
from warptune_schemas.record import Bucket, Incumbent, KernelRecord
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_service.store.kernels import Entry, NewKernel
from warptune_tuner.kernels.registry import is_comparable, template_version, templates
from warptune_tuner.kernels.space import Space, identity
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.builder import Builder, covers
from warptune_tuner.measure.outcome import Outcome

_LINGER_SECONDS = 30
_PER_BUCKET = {"schedule", "template_version", "latency_us", "latency_serial_us", "vendor"}


def current_version(candidate: Candidate) -> int:
    """The installed version of a candidate's template; 0 if it is not installed."""
    return template_version(str(candidate.schedule.get("template")))


def is_current(trial: Trial) -> bool:
    """Whether a trial's time still holds with the installed templates."""
    return is_comparable(templates(trial.device.is_gpu).get(str(trial.schedule.get("template"))), trial)


def standing(stored: Sequence[tuple[str | None, Trial]], job_id: str) -> list[Trial]:
    """The stored trials that bind a job. A schedule whose build ran out of time once is tried again."""
    current = [(job, trial) for job, trial in stored if is_current(trial)]
    slow = Counter((t.workload, identity(t.schedule)) for _, t in current if t.built_too_slowly)
    return [
        trial
        for job, trial in current
        if job == job_id or not trial.built_too_slowly or slow[trial.workload, identity(trial.schedule)] > 1
    ]


def _record(
    workload: Workload, device: Device, parts: Sequence[tuple[Workload, dict[str, Any]]], **fields: Any
) -> KernelRecord:
    if workload.span:
        spans = [bucket.span or Range(min=bucket.max_size, max=bucket.max_size) for bucket, _ in parts]
        fields["buckets"] = [
            Bucket(min=span.min, max=span.max, **details)
            for span, (_, details) in zip(spans, parts, strict=True)
        ]
    else:
        fields |= parts[0][1]
    return KernelRecord(
        id=secrets.token_hex(8),
        workload=workload,
        arch=device.arch,
        device=device.name,
        hardware=device,
        created_at=datetime.now(UTC),
        **fields,
    )


def _library_sha256(outcome: Outcome) -> str:
    return hashlib.sha256(outcome.files[LIBRARY]).hexdigest()


def _pack(record: KernelRecord, outcome: Outcome) -> bytes:
    manifest = make_manifest(
        record, outcome.files, host=outcome.host, workspace_bytes=outcome.workspace_bytes
    )
    return pack_bundle(manifest, outcome.files)


def measured_kernel(
    workload: Workload, device: Device, outcome: Outcome, best: Entry | None = None
) -> NewKernel:
    parts = [(choice.workload, choice.model_dump(include=_PER_BUCKET)) for choice in outcome.choices]
    evidence: dict[str, Any] = {
        "check": outcome.check,
        "vendor": outcome.vendor,
        "toolchain": outcome.toolchain,
    }
    if best and outcome.incumbent_us:
        evidence["incumbent"] = Incumbent(id=best.record.id, latency_us=outcome.incumbent_us)
    record = _record(workload, device, parts, origin="measured", **evidence)
    return NewKernel(Entry(record, _library_sha256(outcome)), _pack(record, outcome))


def predicted_record(
    workload: Workload, device: Device, candidates: Sequence[Candidate], toolchain: dict[str, str]
) -> KernelRecord:
    parts = [
        (each.workload, {"schedule": each.schedule, "template_version": current_version(each)})
        for each in candidates
    ]
    return _record(workload, device, parts, origin="predicted", toolchain=toolchain)


class BundleBuilder:
    """Builds the bundles of predicted and imported records. TVM stays loaded only while they keep coming."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir = cache_dir
        self._lock = threading.Lock()
        self._lingering: tuple[Builder, threading.Timer] | None = None

    def build(self, entry: Entry) -> bytes:
        record = entry.record
        with Builder(self._cache_dir) as builder:
            self._linger(Builder(self._cache_dir))
            outcome = builder.build(record.workload, record.candidates, record.hardware)
        if _library_sha256(outcome) != entry.library_sha256:
            # A check belongs to one binary, and this is another.
            record = record.model_copy(update={"check": None, "toolchain": outcome.toolchain})
        return _pack(record, outcome)

    def close(self) -> None:
        self._linger(None)

    def _linger(self, builder: Builder | None) -> None:
        """Builders share their processes, which end when the last one closes."""
        with self._lock:
            if self._lingering:
                self._lingering[1].cancel()
                self._lingering[0].close()
            self._lingering = None
            if builder:
                timer = threading.Timer(_LINGER_SECONDS, builder.close)
                timer.daemon = True
                timer.start()
                self._lingering = builder, timer


def check_buildable(record: KernelRecord) -> bool:
    """False if a later template has dropped one of its schedules. Raises ValueError for any other flaw."""
    if record.buckets and not record.workload.span:
        raise ValueError("only a workload with a range has buckets")
    candidates = record.candidates
    if not covers(record.workload, [candidate.workload for candidate in candidates]):
        raise ValueError("the buckets must cover the range in order, with no gap or overlap")
    for candidate, version in zip(candidates, record.template_versions, strict=True):
        if not current_version(candidate):
            raise ValueError(f"the template {candidate.schedule.get('template')!r:.60} is not installed")
        plan = Space(candidate.workload, record.hardware).plan(candidate.schedule)
        if isinstance(plan, Rejected):
            if version == current_version(candidate):
                raise ValueError(f"the schedule cannot be built: {plan.reason}")
            return False
    return True


def is_stale(entry: Entry, tools: dict[str, str]) -> bool:
    """Whether building this kernel with `tools` today could give another than the one that was timed."""
    record = entry.record
    versions = [current_version(candidate) for candidate in record.candidates]
    changed = any(record.toolchain.get(name) != version for name, version in tools.items())
    return entry.imported or changed or versions != record.template_versions
