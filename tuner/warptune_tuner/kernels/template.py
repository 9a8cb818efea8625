"""What the search and the builder need from a kernel template."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from warptune_schemas.device import Device
from warptune_schemas.trial import Knob, Schedule
from warptune_schemas.workload import Workload

MODULE_FILE = "module.json"
"""Beside a library for a dynamic size: what `link` reads of it. It is no part of a bundle."""

Knobs = Mapping[str, Sequence[Knob]]
"""Each knob's values, ordered so that neighbours behave alike."""


@dataclass(frozen=True)
class Rejected:
    """Why a schedule cannot serve a workload."""

    reason: str


class Plan(Protocol):
    """Everything that follows from a workload, a schedule and a device, derived once.

    It may also have `favour`: a factor by which its time is ranked, for a gain or a loss that no trial shows.
    """

    @property
    def estimate_us(self) -> float:
        """A roofline estimate. It orders candidates until trials exist, and is never reported."""

    def features(self) -> Mapping[str, float]:
        """What the cost model sees. A name means the same in every template; any may be absent."""


def favour(plan: Plan | Rejected) -> float:
    return getattr(plan, "favour", 1.0)


class Template(Protocol):
    """A family of kernels. These methods take microseconds and never import TVM.

    It may also have `refits(workload, schedule, device)`: the like of a schedule from a nearby size,
    with tiles that fill this size's waves. And it may have `defaults`: for knobs that came later, the
    value that a schedule has if it does not name them.
    """

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> int:
        """Raised whenever a schedule's generated code changes.

        That retires its trials, unless the template also has `comparable_from`: the oldest version
        whose schedules run as fast as this one's.
        """

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        """The space. Most combinations may be illegal: `plan` decides."""

    def seeds(self, workload: Workload, device: Device) -> Iterable[Schedule]:
        """A coarse grid of sensible schedules from which a search starts. Some may be illegal."""

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> Plan | Rejected:
        """`schedule` has `template` and one of the listed values for every knob without a default."""


@dataclass(frozen=True)
class Built:
    """A folder with `kernel.so` and its sources."""

    folder: Path
    workspace_bytes: int

    @property
    def library(self) -> Path:
        return self.folder / "kernel.so"
