"""Child processes that share out a search's planning, which is Python and would otherwise use one core."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from warptune_runtime.processor import usable_cores
from warptune_service.jobs.helper import Helper
from warptune_tuner.search.parallel_map import Item, Result

_MOST_PLANNERS = 8


def planner_count() -> int:
    """The other half of the cores is left to the builders."""
    return min(_MOST_PLANNERS, usable_cores() // 2)


def _apply(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(function, items))


class Planners:
    """Threads may share it. A process starts when it is first needed, and lasts until `close`."""

    def __init__(self, count: int) -> None:
        self._helpers = [Helper(lasting=True) for _ in range(count)]
        # The one that was used last is taken first, so that a small search starts no others.
        self._idle: queue.LifoQueue[Helper] = queue.LifoQueue()
        for helper in self._helpers:
            self._idle.put(helper)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in order. Each process gets one message, as `function` may hold a large model."""
        count = min(len(self._helpers), len(items))
        if len(self._helpers) < 2 or not items:
            return _apply(function, items)
        with ThreadPoolExecutor(count, "planner") as threads:
            shares = list(
                threads.map(partial(self._run, function), (items[at::count] for at in range(count)))
            )
        return [shares[at % count][at // count] for at in range(len(items))]

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    def _run(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        helper = self._idle.get()
        try:
            return helper.call(_apply, function, items)
        finally:
            self._idle.put(helper)
