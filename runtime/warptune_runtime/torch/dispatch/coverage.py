"""Counts the layer calls that a kernel served, and those that went to PyTorch."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from warptune_runtime.errors import MissError, MissWarning
from warptune_schemas.workload import Workload

Place = str | tuple[str, Sequence[str]]
"""A layer's name, or else a module's name and the paths from it to the layers that one call joins."""


def names_of(place: Place) -> list[str]:
    if isinstance(place, str):
        return [place or "model"]
    return [".".join(filter(None, (place[0], path))) or "model" for path in place[1]]


class Counts(TypedDict):
    served: int
    missed: dict[str, int]


class Miss(NamedTuple):
    reason: str
    """It names a kind of miss, so it holds nothing that varies from call to call."""
    workload: Workload | None = None
    """At the call's size."""
    layers: int = 1
    is_allowed: bool = False
    """Whether it is only counted, and neither warns nor raises."""
    is_tunable: bool = False
    """Whether tuning the workload would end it."""


class Coverage:
    """Until `start`, a miss neither warns nor raises."""

    def __init__(self) -> None:
        self.served = 0
        self.missed: dict[str, int] = {}
        self.parts: list[Coverage] = []
        """Those that count towards this one, such as that of a compiled form of the model."""
        self.is_started = self.is_strict = False

    def start(self, *, strict: bool) -> None:
        self.served, self.missed, self.parts = 0, {}, []
        self.is_started, self.is_strict = True, strict

    def miss(self, layer: Place, miss: Miss) -> None:
        before = self.missed.get(miss.reason, 0)
        self.missed[miss.reason] = before + miss.layers
        if self.is_strict or not before:
            self.announce(layer, miss)

    def announce(self, layer: Place, miss: Miss) -> None:
        if not self.is_started or miss.is_allowed:
            return
        if self.is_strict:
            raise MissError(describe(layer, miss))
        advice = "PyTorch runs such calls, and coverage() counts them"
        warnings.warn(f"{describe(layer, miss)}. {advice}", MissWarning, stacklevel=3)

    def counts(self) -> Counts:
        missed: Counter[str] = Counter()
        for each in (self, *self.parts):
            missed.update(each.missed)
        return {"served": sum(each.served for each in (self, *self.parts)), "missed": dict(missed)}


def describe(layer: Place, miss: Miss) -> str:
    workload = f" ({miss.workload})" if miss.workload else ""
    return f"no tuned kernel serves {' and '.join(names_of(layer))}{workload}: {miss.reason}"
