"""Kernel records. A record never changes, and its readers ignore fields that they do not know."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from warptune_schemas.device import Device, canonical_arch
from warptune_schemas.dtypes import DType
from warptune_schemas.fields import AnyCase, InSpelling, Size
from warptune_schemas.trial import Candidate, Check, Schedule, Vendor
from warptune_schemas.workload import OpName, Workload

ID_PATTERN = r"^[0-9a-f]{16,64}$"
MAX_BUCKETS = 128

Origin = Literal["measured", "predicted"]
Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable text")
    return text.strip()


Arch = Annotated[str, Field(examples=["sm_90", "cpu"]), AfterValidator(canonical_arch)]
Name = Annotated[str, Field(max_length=200), AfterValidator(_printable)]


class Bucket(BaseModel):
    """The schedule that serves every size from `min` to `max`. It is timed at `max`."""

    model_config = ConfigDict(frozen=True)

    min: int
    max: int
    schedule: Schedule
    latency_us: Microseconds | None = None
    latency_serial_us: Microseconds | None = None
    template_version: int | None = None
    # Left out when absent, so that saving a bundle that never had it gives the same bytes.
    vendor: Vendor | None = Field(default=None, exclude_if=lambda vendor: vendor is None)


class Incumbent(BaseModel):
    """The kernel that was the best when another was tuned, and its schedule's time in the same contest."""

    model_config = ConfigDict(frozen=True)

    id: str
    latency_us: Microseconds
    """With a range, at its largest size."""


class KernelRecord(BaseModel):
    """A kernel for one workload on one model of device."""

    model_config = ConfigDict(frozen=True)

    id: str
    workload: Workload
    arch: str
    device: str
    """The model's name."""
    hardware: Device
    """The whole description of the device."""
    origin: Origin
    schedule: Schedule | None = None
    """None with a dynamic m: see `buckets`."""
    template_version: int | None = None
    latency_us: Microseconds | None = None
    latency_serial_us: Microseconds | None = None
    buckets: tuple[Bucket, ...] | None = None
    check: Check | None = None
    vendor: Vendor | None = None
    incumbent: Incumbent | None = Field(default=None, exclude_if=lambda incumbent: incumbent is None)
    toolchain: dict[str, str] = {}
    created_at: datetime

    @model_validator(mode="after")
    def _has_schedule(self) -> Self:
        if (self.schedule is None) == (not self.buckets):
            raise ValueError("a record has either a schedule or buckets")
        return self

    def part_at(self, size: int | None = None) -> "Bucket | KernelRecord":
        """What holds the times: with a range, the bucket nearest to `size`, and by default the last."""
        if not self.buckets:
            return self
        return next((each for each in self.buckets if size and size <= each.max), self.buckets[-1])

    def vendor_at(self, size: int | None = None) -> Vendor | None:
        # A record of release 0.1.0 has a vendor time at its largest size only, and not in the bucket.
        part = self.part_at(size)
        return part.vendor or (self.vendor if part is self.part_at() else None)

    @property
    def tflops(self) -> float | None:
        """Achieved speed; with a dynamic m, at the largest."""
        latency_us = self.part_at().latency_us
        return self.workload.flops / latency_us / 1e6 if latency_us else None

    @property
    def template_versions(self) -> list[int | None]:
        """One for each of `candidates`."""
        return [part.template_version for part in self.buckets or (self,)]

    @property
    def candidates(self) -> list[Candidate]:
        """What to build to get this kernel again: one candidate, or one for each bucket."""
        if self.schedule is not None:
            return [Candidate(workload=self.workload, schedule=self.schedule)]
        assert self.buckets
        return [
            Candidate(
                workload=self.workload.with_span(bucket.min, bucket.max),
                schedule=bucket.schedule,
            )
            for bucket in self.buckets
        ]


class History(BaseModel):
    """Every kernel of one workload on one device, newest first."""

    items: list[KernelRecord]
    best: str | None
    """The id of the kernel that is served."""
    pinned: bool
    """Whether it stays the best even if a retune wins."""


class KernelFilter(BaseModel):
    """Which records to list. `m`, `n` and `k` are those of the equivalent matmul."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: Annotated[OpName, AnyCase] | None = None
    dtype: Annotated[DType, InSpelling] | None = None
    m: Size | None = None
    n: Size | None = None
    k: Size | None = None
    arch: Arch | None = None
    device: Name | None = None
    origin: Origin | None = None
    q: Name | None = Field(None, description="Words such as `fp16`, `m=64` or `H100`; all must hold")
    best: bool = Field(False, description="Only the kernels that are served now")
