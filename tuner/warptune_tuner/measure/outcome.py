"""What tuning ends with."""

from pydantic import BaseModel, ConfigDict

from warptune_schemas.errors import WarptuneError
from warptune_schemas.trial import Candidate, Check, Trial, Vendor


class Choice(Candidate):
    """The schedule that serves one bucket. A predicted one has no latency."""

    template_version: int
    latency_us: float | None = None
    latency_serial_us: float | None = None
    vendor: Vendor | None = None


class Outcome(BaseModel):
    """A built library with its sources. Survives JSON."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    files: dict[str, bytes]
    workspace_bytes: int
    choices: list[Choice]
    check: Check | None = None
    vendor: Vendor | None = None
    """With a dynamic m, at the largest."""
    toolchain: dict[str, str]
    host: str
    incumbent_won: bool = False
    incumbent_us: float | None = None
    """The stored schedule's time in the same contest; with a range, at its largest size."""
    rejected: list[Trial] = []
    """Finalists that failed in the contest or the full check."""


class NoKernelError(WarptuneError):
    """Every finalist of some bucket failed."""

    def __init__(self, message: str, rejected: list[Trial] | None = None) -> None:
        super().__init__(message)
        self.rejected = rejected or []
