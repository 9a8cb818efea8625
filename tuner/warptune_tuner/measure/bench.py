"""What the measuring child needs from a device."""

import itertools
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


@dataclass(frozen=True)
class FixedSizes:
    """A bench that hands a workload with several sizes on as calls of fixed sizes."""

    bench: Bench

    def trial(self, workload: Workload, built: Built) -> Timing:
        return self.bench.trial(_timed(workload), built)

    def verify(self, workload: Workload, built: Built, sizes: Sequence[int] = ()) -> Check:
        if not (workload.has_formulas and workload.span):
            return self.bench.verify(workload, built, sizes)
        calls = workload.samples(_buckets(sizes or (workload.span.min, workload.span.max)))
        return max((self.bench.verify(each, built) for each in calls), key=lambda each: each.error_to_bound)

    def vendor_us(self, workload: Workload) -> float | None:
        return self.bench.vendor_us(_timed(workload))

    def contest(self, workload: Workload, contenders: Sequence[Built], vendor: bool) -> Contest:
        return self.bench.contest(_timed(workload), contenders, vendor)


def _timed(workload: Workload) -> Workload:
    return workload.at(workload.max_size) if workload.has_formulas else workload


def _buckets(ends: Sequence[int]) -> list[tuple[int, int]]:
    """Each bucket starts just after the one before it. One that holds a single size has it only once."""
    firsts = [at for at, size in enumerate(ends) if not at or size == ends[at - 1] + 1]
    return [(ends[first], ends[after - 1]) for first, after in itertools.pairwise([*firsts, len(ends)])]
