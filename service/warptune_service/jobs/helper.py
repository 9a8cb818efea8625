"""A child process that runs functions, so that their Python does not hold up a server's requests."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import psutil

from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_service.memory import return_freed_memory
from warptune_tuner.measure import process
from warptune_tuner.measure.process import CancelledError, ChildDiedError, DeadlineError

log = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CALL_SECONDS = 1800
"""Ends a call that computes for ever. A fit at a low priority on a busy host takes minutes."""


class StallWatch:
    """Tells when a child has used no processor time for `seconds`, as when it is frozen or deadlocked."""

    def __init__(self, child: process.Child, seconds: float) -> None:
        self._process, self._seconds = psutil.Process(child.process.pid), seconds
        self._cpu_seconds, self._ran_at = 0.0, time.monotonic()

    def has_stalled(self) -> bool:
        cpu_seconds = sum(self._process.cpu_times()[:2])
        if cpu_seconds != self._cpu_seconds:
            self._cpu_seconds, self._ran_at = cpu_seconds, time.monotonic()
        return time.monotonic() - self._ran_at > self._seconds


class Helper:
    """Starts at the first call, and again if it dies or stalls. Functions must be safe to repeat.

    It ends `idle_seconds` after its last call, and so gives back all that the calls have loaded.
    """

    def __init__(
        self, *, idle_seconds: float = math.inf, stall_seconds: float = 60, niceness: int = 0
    ) -> None:
        self._idle_seconds, self._stall_seconds, self._niceness = idle_seconds, stall_seconds, niceness
        self._idle_timer: threading.Timer | None = None
        self._lock = threading.Lock()
        self._child: process.Child | None = None
        self._closed = threading.Event()

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        with self._lock:
            try:
                answer = self._call_twice(function, args, kwargs)
            finally:
                self._start_idling()
        if isinstance(answer, WarptuneError):
            raise answer
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._end()

    def _start_idling(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if not self._idle_seconds:
            self._end()
        elif self._idle_seconds < math.inf:
            self._idle_timer = threading.Timer(self._idle_seconds, self._end_if_still_idle)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _end_if_still_idle(self) -> None:
        with self._lock:
            # A call that held the lock meanwhile has started another timer.
            if threading.current_thread() is self._idle_timer:
                self._end()

    def _call_twice(self, function: Callable[..., object], *arguments: object) -> Any:
        cause = ""
        for _ in range(2):
            if self._closed.is_set():
                raise CancelledError
            if cause:
                log.warning("%s; starting another", cause)
            try:
                if self._child is None:
                    self._child = process.Child(__name__, stall_seconds=self._stall_seconds)
                    # Until its imports are done, it would not take a large request.
                    self._ask(self._child, os.nice, [self._niceness], {})
                return self._ask(self._child, function, *arguments)
            except (ChildDiedError, DeadlineError) as error:
                ending = self._end()
                cause = f"the process for {function.__name__} was lost: {str(error) or ending}"
        raise HostFaultError(cause)

    def _ask(self, child: process.Child, *request: object) -> Any:
        deadline, watch = time.monotonic() + _CALL_SECONDS, StallWatch(child, self._stall_seconds)
        process.send(child.connection, *request)
        while time.monotonic() < deadline:
            try:
                return process.receive(child.connection, 0.25, self._closed)
            except DeadlineError:
                if watch.has_stalled():
                    raise DeadlineError(f"it has not run for {self._stall_seconds:.0f} s") from None
        raise DeadlineError(f"no answer within {_CALL_SECONDS} s")

    def _end(self) -> str:
        child, self._child = self._child, None
        return child.kill() if child else ""


def _run(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    try:
        return function(*args, **kwargs)
    except WarptuneError as error:
        return error


if __name__ == "__main__":
    return_freed_memory()
    process.serve(process.connect_to_parent(), _run)
