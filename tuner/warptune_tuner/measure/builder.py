"""Builds candidates in the pool's processes, behind the cache. Needs no device."""

import concurrent.futures
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warptune_schemas.bundle import this_host
from warptune_schemas.device import Device
from warptune_schemas.errors import CompileError, HostFaultError
from warptune_schemas.trial import Candidate, TrialStatus
from warptune_schemas.workload import Matmul, Range, Workload
from warptune_tuner import devices
from warptune_tuner.kernels.registry import builtin_templates, template_version
from warptune_tuner.kernels.space import space_for
from warptune_tuner.kernels.template import Built, Rejected
from warptune_tuner.measure.cache import BuildCache, build_key, checked_files
from warptune_tuner.measure.outcome import Choice, Outcome
from warptune_tuner.measure.pool import BuildPool
from warptune_tuner.measure.process import POLL_SECONDS, CancelledError, ChildDiedError, DeadlineError

BUILD_SECONDS = 90.0
"""For each bucket."""

_TRUST_SECONDS = 20
"""How long a known-good build vouches for the host."""


@dataclass(frozen=True)
class Failure:
    """What a schedule did wrong."""

    status: TrialStatus
    reason: str


@functools.cache
def known_good(device: Device) -> Candidate:
    """A plain small matmul. If this fails too, the host is at fault."""
    workload = Matmul(m=128, n=128, k=128, dtype="float16")
    plans = [
        (schedule, template.plan(workload, schedule, device))
        for template in builtin_templates(device.is_gpu)
        if not isinstance(template.knobs(workload, device), Rejected)
        for schedule in template.seeds(workload, device)
    ]
    estimates = [(plan.estimate_us, schedule) for schedule, plan in plans if not isinstance(plan, Rejected)]
    return Candidate(workload=workload, schedule=min(estimates, key=lambda pair: pair[0])[1])


def result(future: Future[Built | Failure], cancel: threading.Event) -> Built | Failure:
    while not concurrent.futures.wait([future], POLL_SECONDS).done:
        if cancel.is_set() or future.cancelled():
            raise CancelledError
    if future.cancelled():
        raise CancelledError
    return future.result()


class Builder:
    """Thread-safe. The builder processes stay warm until it is closed or dropped."""

    def __init__(self, cache_dir: Path | str, *, build_seconds: float = BUILD_SECONDS) -> None:
        self.cache = BuildCache(Path(cache_dir))
        self.pool = BuildPool.acquire()
        self._release = weakref.finalize(self, self.pool.release)
        self._build_seconds = build_seconds
        self._trusted_until: dict[Device, float] = {}
        self._vouching = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._release()

    def build(
        self,
        workload: Workload,
        candidates: Sequence[Candidate],
        device: Device,
        cancel: threading.Event | None = None,
    ) -> Outcome:
        """One unchecked library from one candidate per bucket. Raises `CompileError` if that fails."""
        ordered = sorted(candidates, key=lambda candidate: candidate.workload.extents[1])
        if not covers(workload, [candidate.workload for candidate in ordered]):
            raise CompileError(f"the schedules' buckets do not cover {workload} exactly")
        abandon = threading.Event()
        try:
            built = result(self.submit(workload, ordered, device, abandon), cancel or abandon)
        finally:
            abandon.set()
        if isinstance(built, Failure):
            raise CompileError(built.reason)
        return outcome(built, [choice(candidate) for candidate in ordered], device)

    def submit(
        self, workload: Workload, candidates: Sequence[Candidate], device: Device, abandon: threading.Event
    ) -> Future[Built | Failure]:
        """Start a build, which setting `abandon` ends. The future raises `HostFaultError`."""
        ready: Built | Failure | None = None
        for candidate in candidates:
            plan = space_for(candidate.workload, device).plan(candidate.schedule)
            if isinstance(plan, Rejected):
                ready = Failure("compile_error", plan.reason)
        key = build_key(workload, candidates, device)
        if ready := ready or self.cache.get(key):
            future: Future[Built | Failure] = Future()
            future.set_result(ready)
            return future
        return self.pool.submit(self._build, key, workload, candidates, device, abandon)

    def _build(
        self,
        key: str,
        workload: Workload,
        candidates: Sequence[Candidate],
        device: Device,
        abandon: threading.Event,
    ) -> Built | Failure:
        if abandon.is_set():
            raise CancelledError
        with self.cache.staging() as folder:
            seconds = self._build_seconds * len(candidates)
            try:
                request = (workload, candidates, device, folder)
                return self.cache.put(key, folder, self.pool.run(request, device.is_gpu, seconds, abandon))
            except DeadlineError:
                failure = Failure("timeout", f"the build took more than {seconds:.0f} s")
            except (CompileError, ChildDiedError) as error:
                failure = Failure("compile_error", str(error))
        self._require_working_compiler(device, abandon)
        return failure

    def _require_working_compiler(self, device: Device, abandon: threading.Event) -> None:
        with self._vouching, self.cache.staging() as folder:
            if time.monotonic() < self._trusted_until.get(device, 0):
                return
            candidate = known_good(device)
            try:
                self.pool.run(
                    (candidate.workload, [candidate], device, folder), device.is_gpu, BUILD_SECONDS, abandon
                )
            except (CompileError, ChildDiedError, DeadlineError) as error:
                raise HostFaultError(f"this host cannot build a known-good kernel: {error}") from None
            self._trusted_until[device] = time.monotonic() + _TRUST_SECONDS


def covers(workload: Workload, parts: Sequence[Workload]) -> bool:
    """Whether `parts` are the workload itself, or its range of m in order with no gap or overlap."""
    if not (isinstance(workload, Matmul) and isinstance(workload.m, Range)):
        return list(parts) == [workload]
    tops = [workload.m.min - 1, *(part.extents[1] for part in parts)]
    return tops[-1] == workload.m.max and all(
        below < top and part == workload.model_copy(update={"m": Range(min=below + 1, max=top)})
        for part, (below, top) in zip(parts, itertools.pairwise(tops), strict=True)
    )


def choice(candidate: Candidate, latency_us: float | None = None, serial_us: float | None = None) -> Choice:
    return Choice(
        workload=candidate.workload,
        schedule=candidate.schedule,
        template_version=template_version(str(candidate.schedule["template"])),
        latency_us=latency_us,
        latency_serial_us=serial_us,
    )


def outcome(built: Built, choices: list[Choice], device: Device) -> Outcome:
    files = checked_files(built)
    if files is None:
        raise HostFaultError(f"{built.folder} was damaged while in use; try again")
    return Outcome(
        files=files,
        workspace_bytes=built.workspace_bytes,
        choices=choices,
        toolchain=devices.toolchain(device),
        host=this_host(),
    )
