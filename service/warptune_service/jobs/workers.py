"""A worker is one device that takes tasks, in this process or on another host."""

import logging
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal, Protocol

from pydantic import BaseModel

from warptune_schemas.device import Device
from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_schemas.fleet import Worker
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_tuner.devices import Slot, local_slots, toolchain
from warptune_tuner.measure.outcome import NoKernelError, Outcome
from warptune_tuner.measure.runner import Runner

log = logging.getLogger(__name__)

_FINALS_AT_ONCE = 2
"""One builds while the other is timed. More would all end late, with the builders idle until then."""
_STOP_SECONDS = 5


class Task(BaseModel):
    """Measure the candidates or, with `finish`, choose among them the kernel of that workload."""

    candidates: list[Candidate]
    finish: Workload | None = None
    incumbent: list[Candidate] = []
    vendor: Workload | None = None
    """Time the vendor on this while the candidates build."""


class Report(BaseModel):
    """A trial or, as a task's last word, its outcome or its fault."""

    trial: Trial | None = None
    vendor_us: float | None = None
    """Comes with the trials of a task that asked for it."""
    outcome: Outcome | None = None
    rejected: list[Trial] = []
    """Finalists that failed in the contest or the full check."""
    fault: Literal["lost", "host", "job"] | None = None
    """Who is to blame: a worker that has gone, its machine, or the job itself."""
    cause: str = ""


_NO_REPORT = Report(fault="host", cause="the worker failed while it reported a fault; is it out of memory?")

Listener = Callable[[Report], None]
Stop = Callable[[], None]


def describe_exception(error: BaseException) -> str:
    """Never empty. An error that is not ours is named by its type."""
    if isinstance(error, MemoryError):
        return "the host is out of memory"
    if isinstance(error, WarptuneError | OSError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def concurrency(device: Device) -> int:
    """How many tasks a worker takes at once. A GPU times one job's kernels while others build."""
    return 6 if device.is_gpu else 1


class WorkerHandle(Protocol):
    info: Worker
    batch: int
    """How many candidates keep its builders busy."""

    def start(self, task: Task, listener: Listener) -> Stop:
        """Queue a task and return at once. The listener is called on another thread."""

    def warm(self) -> None:
        """Get ready, as work is coming."""


def describe_worker(slot: Slot) -> Worker:
    """Raises `HostFaultError` if this host could not build for the device."""
    place = "cpu" if slot.ordinal is None else f"gpu{slot.ordinal}"
    return Worker(
        id=secrets.token_hex(8),
        name=f"{socket.gethostname()}/{place}",
        arch=slot.device.arch,
        device=slot.device.name,
        memory_bytes=slot.device.memory_bytes,
        hardware=slot.device,
        toolchain=toolchain(slot.device),
        version=metadata.version("warptune"),
        joined_at=datetime.now(UTC),
    )


def describe_workers(arch: str | None) -> list[Worker]:
    return [describe_worker(slot) for slot in local_slots(arch)]


class LocalWorker:
    """Runs tasks on one Runner, whose children stay warm between jobs."""

    def __init__(self, slot: Slot, cache_dir: Path) -> None:
        self.info = describe_worker(slot)
        self._runner = Runner(slot, cache_dir)
        self.batch = self._runner.batch
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished: set[threading.Event] = set()
        self._finals = threading.Semaphore(_FINALS_AT_ONCE)
        self._threads = [
            threading.Thread(target=self._serve, name=self.info.name, daemon=True)
            for _ in range(concurrency(slot.device))
        ]
        for thread in self._threads:
            thread.start()

    def start(self, task: Task, listener: Listener) -> Stop:
        cancel = threading.Event()
        self._unfinished.add(cancel)

        def work() -> None:
            last = _NO_REPORT
            try:
                last = Report() if cancel.is_set() else self._attempt(task, listener, cancel)
            finally:
                self._unfinished.discard(cancel)
                listener(last)

        self._work.put(work)
        return cancel.set

    def warm(self) -> None:
        self._work.put(self._runner.warm)

    def stop_all(self) -> None:
        for cancel in self._unfinished.copy():
            cancel.set()

    def close(self) -> None:
        self.stop_all()
        for _ in self._threads:
            self._work.put(None)
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            thread.join(timeout=max(0, deadline - time.monotonic()))
        self._runner.close()

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except Exception:
                log.exception("a worker's task failed")

    def _attempt(self, task: Task, listener: Listener, cancel: threading.Event) -> Report:
        try:
            if task.finish is not None:
                with self._finals:
                    outcome = self._runner.finish(
                        task.finish, task.candidates, incumbent=task.incumbent, vendor=True, cancel=cancel
                    )
                return Report(outcome=outcome, rejected=outcome.rejected)
            batch = self._runner.start(task.candidates)
            vendor_us = self._runner.vendor_us(task.vendor, cancel) if task.vendor else None
            for trial in self._runner.measure(batch, cancel):
                listener(Report(trial=trial, vendor_us=vendor_us))
        except (HostFaultError, OSError, MemoryError) as error:
            return Report(fault="host", cause=describe_exception(error))
        except NoKernelError as error:
            return Report(rejected=error.rejected, fault="job", cause=str(error))
        except WarptuneError as error:
            return Report(fault="job", cause=str(error))
        except Exception as error:
            if not cancel.is_set():
                log.exception("the runner failed")
            return Report(fault="job", cause=describe_exception(error))
        return Report()
