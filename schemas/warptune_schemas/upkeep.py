"""Requests to remove what is stored, and reports of what they removed."""

import re
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from warptune_schemas.record import KernelRecord

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_EPOCH = datetime.fromtimestamp(0, UTC)


def _parse_age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) ?([smhdw])", text.strip())):
        raise ValueError(f"must be a number and one of s, m, h, d or w, such as 30d, not {text!r:.40}")
    return timedelta(**{_UNITS[age[2]]: float(age[1])})


class PruneRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    older_than: str = Field(examples=["30d"], description="A number of s, m (minutes), h, d or w")
    before: AwareDatetime | None = Field(
        None, description="Pass a dry run's `before` to remove nothing that has become old since then"
    )
    dry_run: bool = Field(False, description="Report what would be removed, and remove nothing")

    @field_validator("older_than")
    @classmethod
    def _is_age(cls, text: str) -> str:
        _parse_age(text)
        return text

    def cutoff(self) -> datetime:
        """Everything from this time on is kept."""
        now = datetime.now(UTC)
        cutoff = now - min(_parse_age(self.older_than), now - _EPOCH)
        return max(_EPOCH, min(cutoff, self.before or cutoff)).astimezone(UTC)


class PruneReport(BaseModel):
    """What was removed or, in a dry run, what would be."""

    dry_run: bool
    before: datetime = Field(description="Everything from this time on is kept")
    jobs: int
    kernels: list[str] = Field(description="Their ids")
    trials: int
    freed_bytes: int = Field(0, description="By how much the database shrank")


class Deletion(BaseModel):
    """What deleting a kernel removed or, in a dry run, would remove."""

    dry_run: bool
    kernel: KernelRecord
    jobs: int = Field(description="The finished jobs whose answer it was, which are removed with it")
    was_best: bool
    best: str | None = Field(description="The kernel that is served afterwards for its workload and device")
