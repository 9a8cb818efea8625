"""Keeps the bundles that a server sent, to answer with them while it cannot be reached."""

import contextlib
import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from warptune.client import PASSING_STATUSES, Client, for_own_gpu
from warptune.errors import OfflineWarning, ServerError
from warptune_runtime.saving import write_atomically
from warptune_runtime.verification.known_faults import refuse_known_fault
from warptune_schemas.bundle import Bundle, BundleError, read_bundle
from warptune_schemas.job import Job, JobRequest
from warptune_schemas.record import KernelRecord
from warptune_service.settings import Settings
from warptune_service.targets import matching, only


def _warn(message: str) -> None:
    warnings.warn(message, OfflineWarning, stacklevel=2)


def _fetched_folder() -> Path:
    return Settings.from_env().home / "fetched"


def _fetched_path(folder: Path, record: KernelRecord) -> Path:
    device = hashlib.sha256(f"{record.arch} {record.hardware.key}".encode()).hexdigest()[:16]
    return folder / record.workload.key / f"{device}.zip"


def unused_fetched(before: datetime) -> list[Path]:
    """The bundles that this host last fetched or used before that time."""
    return [path for path in _fetched_folder().glob("*/*.zip") if path.stat().st_mtime < before.timestamp()]


def forget_fetched(record: KernelRecord) -> None:
    """Remove this host's copy of a kernel, so that an outage cannot bring it back."""
    path = _fetched_path(_fetched_folder(), record)
    if any(kept.id == record.id for kept, _ in _kept(path.parent)):
        path.unlink(missing_ok=True)


class RememberingClient(Client):
    """The host keeps the last bundle that it fetched for each workload and device, from whichever server."""

    def __init__(self, url: str, say: Callable[[str], None] | None = None) -> None:
        super().__init__(url)
        self._folder, self._say = _fetched_folder(), say or _warn
        self._outage: ServerError | None = None
        """Once met, it is not waited for again."""
        self._recalled: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def submit(self, request: JobRequest) -> Job:
        if self._outage is None:
            try:
                return super().submit(request)
            except ServerError as error:
                if error.status not in PASSING_STATUSES:
                    raise
                self._outage = error
        if request.force:
            raise ServerError(str(self._outage), self._outage.status)
        record = self._recall(for_own_gpu(request), self._outage)
        return Job(
            id=record.id, state="succeeded", workload=record.workload, arch=record.arch, device=record.device,
            kernel=record, created_at=record.created_at,
        )  # fmt: skip

    def bundle(self, kernel_id: str) -> bytes:
        if recalled := self._recalled.get(kernel_id):
            refuse_known_fault(read_bundle(recalled))
            return recalled
        return super().bundle(kernel_id)

    def _accept(self, bundle: Bundle, content: bytes) -> None:
        super()._accept(bundle, content)
        self._keep(bundle.manifest.record, content)

    def _keep(self, record: KernelRecord, content: bytes) -> None:
        try:
            write_atomically(_fetched_path(self._folder, record), content)
        except OSError as error:
            self._say(f"kernels are not kept for use without the server: {self._folder}: {error.strerror}")

    def _recall(self, request: JobRequest, outage: ServerError) -> KernelRecord:
        kept = {
            record.hardware: (record, content)
            for record, content in _kept(self._folder / request.workload.key)
        }
        device = only(matching(kept, request, knows_gpu=any(each.is_gpu for each in kept)))
        if device is None:
            cause = f"{outage}; and this host has fetched no kernel for {request.workload}"
            raise ServerError(cause, outage.status)
        record, content = kept[device]
        with contextlib.suppress(OSError):
            # Pruning goes by this time.
            os.utime(_fetched_path(self._folder, record))
        with self._lock:
            if not self._recalled:
                self._say(f"{outage}; using kernels that this host fetched before, from {self._folder}")
            self._recalled[record.id] = content
        return record


def _kept(folder: Path) -> list[tuple[KernelRecord, bytes]]:
    """A damaged file counts as absent, and the next fetch replaces it."""
    found = []
    for path in folder.glob("*.zip"):
        with contextlib.suppress(OSError, BundleError):
            content = path.read_bytes()
            found.append((read_bundle(content).manifest.record, content))
    return found
