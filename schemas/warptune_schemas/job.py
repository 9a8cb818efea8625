"""Requests for kernels, and the jobs that they start."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from warptune_schemas.fields import Size, at_most
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.record import Arch, KernelRecord, Name
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Workload

MAX_TRIALS = 4096
MAX_SECONDS = 86_400
MAX_BATCH = 1000
MAX_SIZES = 64
IN_TURN = "waiting for its turn"

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Item = TypeVar("Item")

_EXAMPLE: dict[str, Any] = {"op": "matmul", "m": 260, "n": 4096, "k": 4096, "dtype": "int8"}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def share_sizes(sizes: list[int] | None, workloads: Sequence[Workload]) -> list[list[int] | None]:
    """For each workload, the sizes that lie in its range. A size that lies in none is an error."""
    spans = [workload.span for workload in workloads]
    shares = [[size for size in sizes or () if span and span.min <= size <= span.max] for span in spans]
    if outside := set(sizes or ()).difference(*shares):
        ranges = " or ".join(sorted({f"{span.min}..{span.max}" for span in spans if span})[:3])
        cause = f"must lie in {ranges}, and {min(outside)} does not"
        raise InvalidRequestError(
            "sizes", cause if ranges else "need a workload with a range, such as m = 1..64"
        )
    return [share or None for share in shares]


Sizes = Annotated[
    list[Size],
    Field(min_length=1, max_length=MAX_SIZES),
    at_most(MAX_SIZES),
    AfterValidator(lambda sizes: sorted(set(sizes))),
]
Trials = Annotated[int, Field(ge=0, le=MAX_TRIALS), BeforeValidator(_not_boolean)]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), BeforeValidator(_not_boolean)]


class Target(BaseModel):
    """Which device is meant. Either field may be left out if only one device fits."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: Arch | None = None
    device: Name | None = Field(None, description="A model's name, or a part of it")


class BestRequest(Target):
    model_config = ConfigDict(json_schema_extra={"examples": [{"workload": _EXAMPLE}]})

    workload: Workload
    predict: bool = Field(False, description="Predict a kernel if none has been measured")


class JobOptions(Target):
    trials: Trials | None = Field(None, description="Trials per bucket; 0 predicts without measuring")
    seconds: Seconds | None = Field(None, description="Stop searching after this long on the device")
    force: bool = Field(False, description="Run more trials even if a kernel is stored")
    sizes: Sizes | None = Field(None, description="The values of a range that get the full search")


class JobRequest(JobOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"workload": _EXAMPLE, "trials": 32}]})

    workload: Workload

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        share_sizes(self.sizes, [self.workload])
        return self


class BatchItem(JobRequest):
    """A job request, or a bare workload. Options that it leaves out are the batch's."""

    count: int = Field(1, ge=1, le=10**9, description="How often the model runs this workload")
    names: list[str] = Field([], fail_fast=True, description="The layers that compute it")
    group: str = Field("", description="Ignored: a workload file may have it")

    @model_validator(mode="before")
    @classmethod
    def _wrap_workload(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and "workload" not in value:
            workload = {name: item for name, item in value.items() if name != "count"}
            return {"workload": workload, "count": value.get("count", 1)}
        return value


class BatchRequest(JobOptions):
    """Several workloads, tuned heaviest first. A bare list is read as `workloads`."""

    workloads: Annotated[list[BatchItem], Field(min_length=1, max_length=MAX_BATCH), at_most(MAX_BATCH)]
    name: Name | None = Field(None, description="Of the model that these workloads make up")

    @model_validator(mode="before")
    @classmethod
    def _wrap_list(cls, value: Any) -> Any:
        return {"workloads": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        share_sizes(self.sizes, [item.workload for item in self.workloads])
        return self

    def requests(self) -> list[BatchItem]:
        """The items, with the batch's options filled in. Of its sizes, each gets those in its range."""
        shared = {
            name: getattr(self, name) for name in self.model_fields_set & JobOptions.model_fields.keys()
        }
        items = []
        for item, sizes in zip(
            self.workloads, share_sizes(self.sizes, [each.workload for each in self.workloads]), strict=True
        ):
            own = {name: getattr(item, name) for name in item.model_fields_set}
            items.append(item.model_copy(update=shared | {"sizes": sizes} | own))
        return items


class RevalidateRequest(Target):
    """Retime stored kernels: by default those whose template or toolchain has changed since."""

    workload: Workload | None = None
    force: bool = Field(False, description="Retime kernels that are up to date too")


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    state: JobState
    kind: Literal["tune", "revalidate"] = "tune"
    workload: Workload
    arch: str
    device: str | None = None
    """The model's name; None until a worker of this arch has been seen."""
    trials: int | None = None
    seconds: float | None = None
    force: bool = False
    sizes: list[int] | None = None
    trials_done: int = 0
    """This job's own trials. It also builds on those of earlier jobs."""
    trials_planned: int | None = None
    """The most trials that this job will run, known once it starts."""
    best_latency_us: float | None = None
    """The fastest trial so far; with a dynamic m, in the largest bucket."""
    vendor_latency_us: float | None = None
    """The vendor's time, taken briefly as the job starts. The kernel's record has the careful one."""
    waiting: str | None = None
    """Why the job is not advancing."""
    kernel: KernelRecord | None = None
    error: str | None = None
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")

    @property
    def obstacle(self) -> str | None:
        """Why it waits, unless it is only behind others."""
        return None if self.waiting == IN_TURN else self.waiting

    @property
    def latency_us(self) -> float | None:
        """The kernel's time, or until there is one the best trial's; with a range, at its largest size."""
        return self.kernel.part_at().latency_us if self.kernel else self.best_latency_us


class StoredTrial(Trial):
    id: int
    """Rises in the order of storing."""
    created_at: datetime


class JobEvent(Job):
    """A job as it stands, with the trials stored since the event before."""

    new_trials: list[StoredTrial] = []


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(None, description="Pass as `cursor` for the next page")


class Batch(Page[Job]):
    model: str = Field(description="The id of the model that these workloads make up")


class ImportReport(BaseModel):
    """How many lines were added, and how many the database held already."""

    kernels: int
    trials: int
    skipped: int
