"""Wakes those who wait for a job. They poll as well, as another process may be running it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.5


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: list[tuple[str, bool, Callable[[], object]]] = []

    @contextmanager
    def listen(self, job_id: str, wake: Callable[[], object], *, progress: bool) -> Iterator[None]:
        """Call `wake` when the job ends and, with `progress`, when it advances."""
        listener = (job_id, progress, wake)
        with self._lock:
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    def send(self, job_id: str, *, ended: bool = False) -> None:
        with self._lock:
            for wanted, progress, wake in self._listeners:
                if wanted == job_id and (ended or progress):
                    wake()
