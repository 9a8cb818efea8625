"""The values that a formula takes over the calls of one workload."""

import operator
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from warptune_schemas.formula import Formula, Functions, Length, evaluate
from warptune_schemas.operation import Range
from warptune_schemas.workload import Workload

_FUNCTIONS: Functions = {"//": operator.floordiv, "min": np.minimum, "max": np.maximum}
_PEERS = 32
_MOST_IMAGES = 64


def _cells(sizes: Range) -> Iterator[tuple[int, int]]:
    """The range in parts whose ends are an eighth apart at most."""
    low = sizes.min
    while low <= sizes.max:
        yield low, (high := min(sizes.max, low + low // 8))
        low = high + 1


class CallSizes:
    """A plan is estimated for the `usual` call, and must have room for the `most` that any call needs."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._usual: dict[Formula, int] = {}
        self._most: dict[Formula, int] = {}
        self._among_peers: dict[Formula, Any] = {}

    def usual(self, value: Length) -> int:
        """In the call on which the workload is timed."""
        if not isinstance(value, Formula):
            return int(value)
        if value not in self._usual:
            self._usual[value] = evaluate(value, self._workload.sizes_at(self._workload.max_size))
        return self._usual[value]

    def most(self, value: Length) -> int:
        """No less than in any call, for a formula that never falls as a size grows."""
        if not isinstance(value, Formula):
            return int(value)
        if value not in self._most:
            self._most[value] = int(np.max(evaluate(value, self._corners, _FUNCTIONS)))
        return self._most[value]

    def among_peers(self, value: Formula) -> Any:
        """An array of its values in calls of about the usual one's size, but of other shapes."""
        if value not in self._among_peers:
            self._among_peers[value] = evaluate(value, self._peers, _FUNCTIONS)
        return self._among_peers[value]

    @cached_property
    def _peers(self) -> dict[str, Any]:
        """The last two sizes are an image's sides, within a factor of two. Any before them count images."""
        ranges, names = self._workload.ranges, self._workload.size_fields
        peers: dict[str, Any] = {name: each.max for name, each in ranges.items()}
        rng, left = np.random.default_rng(0), np.full(_PEERS, float(self._workload.max_size))
        for after, name in zip(reversed(range(len(names))), names, strict=True):
            spread = rng.permutation(np.linspace(0, 1, _PEERS))
            if after > 1:
                wanted = np.minimum(np.sqrt(left), _MOST_IMAGES) ** spread
            else:
                wanted = np.sqrt(left * 4**spread / 2) if after else left
            peers[name] = np.clip(np.floor(wanted), ranges[name].min, ranges[name].max)
            left = left / peers[name]
        return peers

    @cached_property
    def _corners(self) -> dict[str, Any]:
        """Points of which one is at least as large as any call along every axis. Floats cannot overflow."""
        ranges, (*others, last) = self._workload.ranges, self._workload.size_fields
        limit, least, highs = self._workload.max_size, np.ones(1), np.ones((0, 1))
        for name in others:
            low, high = np.array(list(_cells(ranges[name])), float).T
            pairs = np.nonzero(np.outer(least, low) * ranges[last].min <= limit)
            least, highs = least[pairs[0]] * low[pairs[1]], np.vstack([highs[:, pairs[0]], high[pairs[1]]])
        corners = {name: float(each.max) for name, each in ranges.items()}
        return (
            corners
            | dict(zip(others, highs, strict=True))
            | {last: np.minimum(corners[last], limit // least)}
        )


@lru_cache(maxsize=256)
def call_sizes(workload: Workload) -> CallSizes:
    return CallSizes(workload)
