"""What the measuring child needs from a device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from warptune_schemas.trial import Check
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.template import Built


@dataclass(frozen=True)
class Timing:
    latency_us: float
    latency_serial_us: float | None = None
    """Without dependent launch; taken in a contest on a GPU."""
    power_limit_w: float | None = None
    latency_skewed_us: float | None = None
    """With most rows routed to a few experts; taken in a contest on a GPU."""

    @property
    def ranked_us(self) -> float:
        """Real routings lie between the uniform and the skewed one."""
        return (
            math.sqrt(self.latency_us * self.latency_skewed_us) if self.latency_skewed_us else self.latency_us
        )


@dataclass(frozen=True)
class Contest:
    """Medians of interleaved rounds, one for each contender."""

    timings: tuple[Timing, ...]
    vendor_library: str | None = None
    vendor_us: float | None = None


def passed_checks(workload: Workload) -> tuple[str, ...]:
    """What the full check consists of."""
    invariance = ["batch_invariant"] * workload.is_batch_invariant
    return "reference", "guard_bands", "small_integers", "repeatable", *invariance


class Bench(Protocol):
    """Checks and times kernels on one device. A dynamic m is timed at its largest.

    A kernel at fault raises `WrongResultError`, and a busy or unusable device `HostFaultError`.
    After any other exception the process is spoilt and must be replaced.
    """

    def trial(self, workload: Workload, built: Built) -> Timing:
        """Check against the reference, then time briefly."""

    def verify(self, workload: Workload, built: Built, sizes: Sequence[int] = ()) -> Check:
        """The winner's full check; with a dynamic m, at each m of `sizes`."""

    def vendor_us(self, workload: Workload) -> float | None:
        """The vendor's time, taken briefly; None where there is no vendor library to time."""

    def contest(self, workload: Workload, contenders: Sequence[Built], vendor: bool) -> Contest:
        """Time with care, beside the vendor's libraries if asked and they are installed."""
