"""Built kernels on disk, found by everything that shaped them. Any number of processes may share one cache.

An entry is `KEY/entry.json` and `KEY/DIGEST/`. It appears by one rename. TVM-FFI never loads a path twice,
so the path of a library includes its own digest.
"""

import contextlib
import errno
import functools
import hashlib
import importlib.util
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from warptune_schemas.device import Device
from warptune_schemas.errors import HostFaultError
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Workload
from warptune_tuner import devices, kernels, ops
from warptune_tuner.kernels import plugins
from warptune_tuner.kernels.template import Built

DEFAULT_LIMIT_BYTES = 2 * 2**30

_FORMAT = 1
_ROOM_TO_BUILD_BYTES = 16 * 2**20
_IN_USE_SECONDS = 600
"""An entry this fresh may be waiting for the device, and is not evicted."""


@functools.cache
def sources_digest() -> str:
    """Of the built-in templates, the ops and every plug-in's package, headers included."""
    roots = [Path(kernels.__file__).parent, Path(ops.__file__).parent]
    for entry in plugins.entry_points():
        spec = importlib.util.find_spec(entry.module.partition(".")[0])
        if spec:
            roots += map(Path, spec.submodule_search_locations or [str(spec.origin)])
    digest = hashlib.sha256()
    for root in roots:
        for path in sorted([root, *root.rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _environment(device: Device) -> list[object]:
    return [_FORMAT, device.model_dump(exclude={"memory_bytes"}), devices.toolchain(device), sources_digest()]


def build_key(workload: Workload, candidates: Sequence[Candidate], device: Device) -> str:
    parts = [(candidate.workload.key, candidate.schedule) for candidate in candidates]
    text = json.dumps([_environment(device), workload.key, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:40]


def _read_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}


def _digest(files: dict[str, bytes], workspace_bytes: int) -> str:
    sums = [(name, hashlib.sha256(content).hexdigest()) for name, content in files.items()]
    return hashlib.sha256(json.dumps([sums, workspace_bytes]).encode()).hexdigest()[:32]


def checked_files(built: Built) -> dict[str, bytes] | None:
    """An entry's files, or None if they are not those that were stored."""
    try:
        files = _read_files(built.folder)
    except OSError:
        return None
    return files if _digest(files, built.workspace_bytes) == built.folder.name else None


class BuildCache:
    def __init__(self, root: Path, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.root = root.absolute() / "builds"
        self._limit_bytes = limit_bytes
        self._bytes_until_trim = 0

    def get(self, key: str) -> Built | None:
        """A damaged entry is a miss."""
        try:
            entry = json.loads((self.root / key / "entry.json").read_bytes())
            built = Built(self.root / key / entry["digest"], entry["workspace_bytes"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if checked_files(built) is None:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.root / key)
        return built

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder to build in. What is not `put` is removed."""
        with self._disk_faults():
            self.root.mkdir(parents=True, exist_ok=True)
            self.require_room()
            holder = Path(tempfile.mkdtemp(prefix="staging-", dir=self.root))
        try:
            with self._disk_faults():
                (holder / "files").mkdir()
            yield holder / "files"
        finally:
            shutil.rmtree(holder, ignore_errors=True)

    def put(self, key: str, folder: Path, workspace_bytes: int) -> Built:
        """Publish a staged folder. If another process was first, its entry stands."""
        with self._disk_faults():
            # A compiler can leave a short file on a full disk and still report success.
            self.require_room()
            files = _read_files(folder)
            digest, holder = _digest(files, workspace_bytes), folder.parent
            folder.rename(holder / digest)
            (holder / "entry.json").write_text(
                json.dumps({"digest": digest, "workspace_bytes": workspace_bytes})
            )
            while not _rename_if_free(holder, self.root / key):
                if existing := self.get(key):
                    return existing
                self._discard(self.root / key)
        self._bytes_until_trim -= sum(map(len, files.values()))
        if self._bytes_until_trim < 0:
            self._bytes_until_trim = self._limit_bytes // 10
            self.trim()
        return Built(self.root / key / digest, workspace_bytes)

    def require_room(self) -> None:
        if shutil.disk_usage(self.root).free < _ROOM_TO_BUILD_BYTES:
            raise HostFaultError(
                f"the disk that holds {self.root} is full; free some space or move WARPTUNE_HOME"
            )

    def trim(self) -> None:
        """Evict the least recently used entries, and abandoned staging folders."""
        entries = []
        for path in self.root.iterdir():
            with contextlib.suppress(OSError):
                entries.append(
                    (path.stat().st_mtime, sum(file.stat().st_size for file in path.glob("*/*")), path)
                )
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            unwanted = total > self._limit_bytes * 0.9 or path.name.startswith("staging-")
            if unwanted and used < time.time() - _IN_USE_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
                total -= size

    def _discard(self, path: Path) -> None:
        """Move it aside first, so that no one finds half an entry."""
        with tempfile.TemporaryDirectory(prefix="staging-", dir=self.root) as bin_folder:  # noqa: SIM117
            with contextlib.suppress(FileNotFoundError):
                path.rename(Path(bin_folder) / "damaged")

    @contextlib.contextmanager
    def _disk_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HostFaultError(f"cannot write the build cache {self.root}: {error.strerror}") from error


def _rename_if_free(source: Path, target: Path) -> bool:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        return False
    return True
