"""The parent's side of the measuring child: deadlines, replacement, and blame."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from warptune_schemas.errors import CompileError, HostFaultError, WrongResultError
from warptune_tuner.devices import Slot
from warptune_tuner.measure import process
from warptune_tuner.measure.builder import Failure
from warptune_tuner.measure.process import CancelledError, ChildDiedError, ChildRaisedError, DeadlineError

_START_SECONDS = 180
_CALLS_PER_CHILD = 3000
"""A library is never unloaded, so a child is retired in the end."""


class RemoteBench:
    """One call at a time. After any failure the child is replaced, as a bad kernel may have spoilt it."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._child: process.Child | None = None
        self._spare: process.Child | None = None
        self._calls = 0

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child else None

    def warm(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._live_child()
            finally:
                self._lock.release()

    def close(self) -> None:
        self._closed.set()
        # A call in another thread holds the lock until its child is gone.
        if child := self._child:
            child.process.kill()
        with self._lock:
            self._discard()
            if self._spare:
                self._spare.kill()
                self._spare = None

    def call(self, request: tuple[Any, ...], seconds: float, cancel: threading.Event) -> Any:
        """A `Bench` method's answer, or a `Failure`."""
        with self._turn(cancel):
            answer, killed = self._attempt(request, seconds, cancel)
            # No kernel sends SIGKILL, so it may be innocent.
            return self._attempt(request, seconds, cancel)[0] if killed else answer

    @contextlib.contextmanager
    def _turn(self, cancel: threading.Event) -> Iterator[None]:
        while not cancel.is_set():
            if self._lock.acquire(timeout=process.POLL_SECONDS):
                try:
                    yield
                finally:
                    self._lock.release()
                return
        raise CancelledError

    def _attempt(self, request: tuple[Any, ...], seconds: float, cancel: threading.Event) -> tuple[Any, bool]:
        """(the answer, whether something outside killed the child)."""
        child = self._live_child()
        try:
            if not self._calls:
                self._await_start(child, cancel)
            self._calls += 1
            process.send(child.connection, *request)
            return process.receive(child.connection, seconds, cancel), False
        except WrongResultError as error:
            failure = Failure("wrong_result", str(error))
        except DeadlineError:
            failure = Failure("timeout", f"the kernel did not finish within {seconds:.0f} s")
        except (ChildRaisedError, CompileError) as error:
            failure = Failure("crashed", str(error))
        except ChildDiedError:
            failure = Failure("crashed", f"the measuring process {self._discard()}")
            return failure, child.process.returncode == -signal.SIGKILL
        except BaseException:
            self._discard()
            raise
        self._discard()
        return failure, False

    def _await_start(self, child: process.Child, cancel: threading.Event) -> None:
        try:
            for _ in ("load", "open"):
                process.receive(child.connection, _START_SECONDS, cancel)
        except (ChildDiedError, ChildRaisedError, CompileError, DeadlineError, WrongResultError) as error:
            ending = self._discard()
            if self._closed.is_set():
                raise CancelledError from None
            raise HostFaultError(
                f"cannot measure on {self._slot.device.name}: {str(error) or ending}"
            ) from None
        # Imports are half of what a replacement costs. A CPU has no core to spare for them.
        if self._slot.device.is_gpu and not self._spare:
            self._spare = self._start()

    def _start(self) -> process.Child:
        child = process.Child("warptune_tuner.measure.bench_child")
        process.send(child.connection, "load", self._slot.device.is_gpu)
        return child

    def _live_child(self) -> process.Child:
        if self._closed.is_set():
            raise CancelledError
        if self._child and self._child.alive and self._calls < _CALLS_PER_CHILD:
            return self._child
        self._discard()
        spare, self._spare = self._spare, None
        if spare and not spare.alive:
            spare.kill()
            spare = None
        self._child, self._calls = spare or self._start(), 0
        process.send(
            self._child.connection, "open", (self._slot.ordinal or 0) if self._slot.device.is_gpu else None
        )
        return self._child

    def _discard(self) -> str:
        child, self._child = self._child, None
        return child.kill() if child else ""
