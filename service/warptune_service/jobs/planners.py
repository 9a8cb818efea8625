"""Child processes that share out a search's planning, which is Python and would otherwise use one core."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from warptune_runtime.processor import usable_cores
from warptune_service.jobs.helper import Arguments, Helper
from warptune_tuner.search.parallel_map import Item, Result

_MOST_PLANNERS = 8
_IDLE_SECONDS = 60


def planner_count() -> int:
    """The other half of the cores is left to the builders."""
    return min(_MOST_PLANNERS, usable_cores() // 2)


def _apply(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items))


class Planners:
    """Threads may share it. A process starts when it is first needed, and ends after a while without work."""

    def __init__(self, count: int, first: Helper | None = None) -> None:
        """`first` is one of the `count`, and is preferred. A lone planner would be no help."""
        given = [first] if first else []
        spares = range(len(given), count) if count > 1 else ()
        self._helpers = given + [Helper(idle_seconds=_IDLE_SECONDS) for _ in spares]
        self.count = len(self._helpers)
        # They are taken in order, so that a small search starts no others.
        self._idle: queue.PriorityQueue[int] = queue.PriorityQueue()
        for place in range(self.count):
            self._idle.put(place)

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        if not self._helpers:
            return function(*args, **kwargs)
        place = self._idle.get()
        try:
            return self._helpers[place].call(function, *args, **kwargs)
        finally:
            self._idle.put(place)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in order. Each process gets one message, as `function` may hold a large model."""
        if not (count := min(self.count, len(items))):
            return _apply(function, items)
        with ThreadPoolExecutor(count, "planner") as threads:
            shares = list(threads.map(lambda at: self.call(_apply, function, items[at::count]), range(count)))
        return [shares[at % count][at // count] for at in range(len(items))]

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()
