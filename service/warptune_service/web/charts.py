"""The geometry of the charts. The templates draw it as SVG."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.record import KernelRecord
from warptune_schemas.trial import Trial
from warptune_tuner.kernels.cuda.arch import peaks

WIDTH, LEFT, RIGHT = 100, 0, 100
"""In per cent."""
HEIGHT, TOP, BOTTOM = 310, 8, 266
"""In pixels."""

_CPU_CYCLES_PER_US = 3000
_CPU_BYTES_PER_US = 15_000
_CPU_FLOPS_PER_CYCLE = {"x86-64-v4": 64, "x86-64-v3": 32}

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    start: int
    end: int
    """The places of `low` and `high`."""
    is_log: bool = True
    is_whole: bool = False

    def at(self, value: float) -> float:
        warp = math.log if self.is_log else float
        share = (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))
        return round(self.start + share * (self.end - self.start), 2)

    @property
    def ticks(self) -> list[float]:
        if self.is_log and self.high / self.low > 4:
            factors = (1,) if self.high / self.low > 300 else (1, 2, 5)
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [factor * 10.0**power for power in powers for factor in factors]
        else:
            rough = (self.high - self.low) / 8
            unit = 10.0 ** math.floor(math.log10(rough))
            step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
            values = [step * count for count in range(int(self.low / step), int(self.high / step) + 1)]
        return [
            value for value in values if self.low <= value <= self.high and not (self.is_whole and value % 1)
        ]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x.at(x)},{self.y.at(y)}" for x, y in points)


@dataclass(frozen=True)
class SearchChart(Chart):
    trials: list[Point]
    failures: list[int]
    best: list[Point]
    """The corners of the line of the best time so far."""
    vendor_us: float | None


def search_chart(trials: Sequence[Trial], planned: int, vendor_us: float | None) -> SearchChart | None:
    timed: list[Point] = [(n, trial.latency_us) for n, trial in enumerate(trials, 1) if trial.latency_us]
    if not timed:
        return None
    best = [timed[0]]
    for number, latency_us in timed:
        if latency_us < best[-1][1]:
            best += [(number, best[-1][1]), (number, latency_us)]
    best.append((len(trials), best[-1][1]))
    times = [latency_us for _, latency_us in timed] + ([vendor_us] if vendor_us else [])
    return SearchChart(
        x=Axis("Trial", 0, max(planned, len(trials), 5) * 1.02, LEFT, RIGHT, is_log=False, is_whole=True),
        y=Axis("Latency (µs)", min(times) / 1.12, max(times) * 1.12, BOTTOM, TOP),
        trials=timed,
        failures=[number for number, trial in enumerate(trials, 1) if not trial.latency_us],
        best=best,
        vendor_us=vendor_us,
    )


@dataclass(frozen=True)
class RangeChart(Chart):
    ours: list[Point]
    """Each bucket's largest size, and its time there."""
    vendor: list[Point]
    library: str


def range_chart(record: KernelRecord) -> RangeChart | None:
    ours: list[Point] = [(each.max, each.latency_us) for each in record.buckets or () if each.latency_us]
    if len(ours) < 2:
        return None
    vendors = {each.max: found for each in record.buckets or () if (found := record.vendor_at(each.max))}
    vendor: list[Point] = [(size, each.latency_us) for size, each in vendors.items()]
    libraries = {each.library for each in vendors.values()}
    times = [latency_us for _, latency_us in ours + vendor]
    return RangeChart(
        x=Axis(record.workload.size_name, ours[0][0] / 1.1, ours[-1][0] * 1.1, LEFT, RIGHT, is_whole=True),
        y=Axis("Latency (µs)", min(times) / 1.12, max(times) * 1.12, BOTTOM, TOP),
        ours=ours,
        vendor=vendor,
        library=libraries.pop() if len(libraries) == 1 else "Vendor",
    )


@dataclass(frozen=True)
class Roofline(Chart):
    roof: list[Point]
    kernel: Point
    """Operations per byte, and tera-operations per second."""
    vendor: Point | None
    peak_tflops: float
    terabytes_per_second: float

    @property
    def is_memory_bound(self) -> bool:
        return self.kernel[0] * self.terabytes_per_second < self.peak_tflops

    @property
    def share(self) -> float:
        """Of the roof above the kernel."""
        return self.kernel[1] / min(self.peak_tflops, self.kernel[0] * self.terabytes_per_second)


def _nominal_rates(device: Device, dtype: str) -> tuple[float, float]:
    """Operations and bytes per microsecond."""
    if not device.is_gpu:
        flops = _CPU_FLOPS_PER_CYCLE.get(device.isa, 8) * _CPU_CYCLES_PER_US * (32 if dtype == "int1" else 1)
        return device.cores * flops, device.cores * _CPU_BYTES_PER_US
    card = peaks(device)
    # From Hopper on, 4-bit values are widened to 8.
    multiplied = "int8" if dtypes.BITS[dtype] == 4 and device.capability >= 90 else dtype
    return 2 * card.macs_per_us(multiplied, device.cores), card.dram_bytes_per_us


def roofline(record: KernelRecord) -> Roofline | None:
    if not record.tflops or record.hardware.cores < 1:
        return None
    workload = record.workload
    peak, bandwidth = (rate / 1e6 for rate in _nominal_rates(record.hardware, workload.dtype))
    intensity, ridge = workload.flops / workload.moved_bytes, peak / bandwidth
    low, high = min(intensity / 3, ridge / 30), max(intensity * 3, ridge * 10)
    roof = [(low, low * bandwidth), (ridge, peak), (high, peak)]
    vendor = (intensity, workload.flops / record.vendor.latency_us / 1e6) if record.vendor else None
    kernel = intensity, record.tflops
    speeds = [speed for _, speed in itertools.chain(roof, [kernel], [vendor] if vendor else [])]
    unit = "TOP/s" if dtypes.is_integer(workload.dtype) else "TFLOP/s"
    return Roofline(
        x=Axis("Operations per byte", low, high, LEFT, RIGHT),
        y=Axis(unit, min(speeds) / 1.5, max(speeds) * 1.8, BOTTOM, TOP),
        roof=roof,
        kernel=kernel,
        vendor=vendor,
        peak_tflops=peak,
        terabytes_per_second=bandwidth,
    )
