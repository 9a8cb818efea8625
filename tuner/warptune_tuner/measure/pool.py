"""The builder processes, one for each core, shared by everything in this process."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, ClassVar, TypeVar

from warptune_runtime.processor import usable_cores
from warptune_schemas.errors import CompileError, HostFaultError
from warptune_tuner.measure import process
from warptune_tuner.measure.process import CancelledError, ChildDiedError, ChildRaisedError, DeadlineError

T = TypeVar("T")

_START_SECONDS = 180
_BUILDS_PER_BUILDER = 200
"""Compilers leak, and a fork is cheap."""


def builder_count() -> int:
    return min(usable_cores(), 32)


@dataclass
class _Builder:
    parent: process.Child
    pid: int
    connection: Connection
    builds: int = 0


class _Gate:
    """Lets in many builds, or one CPU timing. A waiting timing holds new builds back."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._builds = 0
        self._paused = False

    def _wait(self, cancel: threading.Event) -> None:
        if cancel.is_set():
            raise CancelledError
        self._changed.wait(process.POLL_SECONDS)

    @contextlib.contextmanager
    def building(self, cancel: threading.Event) -> Iterator[None]:
        with self._changed:
            while self._paused:
                self._wait(cancel)
            self._builds += 1
        try:
            yield
        finally:
            with self._changed:
                self._builds -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def paused(self, cancel: threading.Event) -> Iterator[None]:
        with self._changed:
            while self._paused:
                self._wait(cancel)
            self._paused = True
        try:
            with self._changed:
                while self._builds:
                    self._wait(cancel)
            yield
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()


class BuildPool:
    """Get it by `acquire`. Its processes start on demand, and end at the last `release`."""

    _shared: ClassVar["BuildPool | None"] = None
    _sharing: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(builder_count(), thread_name_prefix="warptune-build")
        self.gate = _Gate()
        self._users = 0
        self._closed = threading.Event()
        self._lock = threading.RLock()
        self._parent: process.Child | None = None
        self._idle: list[_Builder] = []

    @classmethod
    def acquire(cls) -> "BuildPool":
        with cls._sharing:
            pool = cls._shared = cls._shared if cls._shared and cls._shared._users else cls()
            pool._users += 1
            return pool

    def release(self) -> None:
        with self._sharing:
            self._users -= 1
            if self._users:
                return
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            # At the end of its input the parent ends its builders and waits for them.
            if self._parent:
                self._parent.finish()
            self._forget_parent()

    def warm(self, gpu: bool) -> None:
        """Start importing TVM and the templates now. A fault is left for the first build to report."""
        if not self._parent:
            self.submit(lambda: self._idle.append(self._check_out(gpu)))

    def submit(self, work: Callable[..., T], *arguments: object) -> Future[T]:
        """Run `work`, which may call `run`, on one of as many threads as there are builders."""
        try:
            return self._threads.submit(work, *arguments)
        except RuntimeError as error:
            if self._closed.is_set():
                raise CancelledError("the builders were closed") from None
            raise HostFaultError(f"the builders do not start: {error}") from None

    def run(self, request: tuple[Any, ...], gpu: bool, seconds: float, cancel: threading.Event) -> Any:
        """Run one build. A builder that dies gets a second chance, as the cause may lie outside it."""
        with self.gate.building(cancel):
            try:
                return self._attempt(request, gpu, seconds, cancel)
            except ChildDiedError:
                return self._attempt(request, gpu, seconds, cancel)

    def _attempt(self, request: tuple[Any, ...], gpu: bool, seconds: float, cancel: threading.Event) -> Any:
        if cancel.is_set():
            raise CancelledError
        builder = self._check_out(gpu)
        builder.builds += 1
        process.send(builder.connection, *request)
        try:
            answer = process.receive(builder.connection, seconds, cancel)
        except ChildDiedError:
            raise ChildDiedError(f"the compiler {self._end(builder)}") from None
        except ChildRaisedError as error:
            self._end(builder)
            raise CompileError(str(error)) from None
        except BaseException:
            self._end(builder)
            raise
        if builder.builds < _BUILDS_PER_BUILDER:
            self._idle.append(builder)
        else:
            self._end(builder)
        return answer

    def _live_parent(self) -> process.Child:
        if self._closed.is_set():
            raise CancelledError
        if not (self._parent and self._parent.alive):
            self._forget_parent()
            # With a driver in sight, TVM would compile and open the GPU by itself.
            self._parent = process.Child("warptune_tuner.measure.build_child", {"CUDA_VISIBLE_DEVICES": ""})
        return self._parent

    def _forget_parent(self) -> str:
        while self._idle:
            self._idle.pop().connection.close()
        parent, self._parent = self._parent, None
        return parent.kill() if parent else ""

    def _check_out(self, gpu: bool) -> _Builder:
        with self._lock:
            self._live_parent()
            while self._idle:
                builder = self._idle.pop()
                # An idle builder has nothing to say, so a readable connection is a closed one.
                if not builder.connection.poll():
                    return builder
                self._end(builder)
            # Ending a dead builder may have shown that its parent has gone too.
            parent = self._live_parent()
            ours, theirs = process.socket_pair()
            with ours, theirs:
                process.send(parent.connection, "fork", gpu)
                with contextlib.suppress(OSError):
                    reduction.send_handle(parent.connection, theirs.fileno(), parent.process.pid)
                try:
                    pid = process.receive(parent.connection, _START_SECONDS, self._closed)
                except (ChildDiedError, DeadlineError, ChildRaisedError) as error:
                    ending = self._forget_parent()
                    raise HostFaultError(f"the builders do not start: {str(error) or ending}") from None
                return _Builder(parent, pid, Connection(ours.detach()))

    def _end(self, builder: _Builder) -> str:
        with self._lock:
            builder.connection.close()
            if builder.parent is self._parent:
                process.send(builder.parent.connection, "reap", builder.pid)
                try:
                    return process.describe_exit(
                        process.receive(builder.parent.connection, 10, threading.Event())
                    )
                except (ChildDiedError, DeadlineError, ChildRaisedError):
                    self._forget_parent()
            return "ended with its parent"
