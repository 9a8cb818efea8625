"""Workers, and the tokens that admit them and other callers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from warptune_schemas.device import Device

Scope = Literal["read", "tune", "worker", "admin"]


class Worker(BaseModel):
    """One device that is ready for work."""

    model_config = ConfigDict(frozen=True)

    id: str
    name: str
    """The host's name and the GPU's ordinal."""
    arch: str
    device: str
    memory_bytes: int
    hardware: Device
    toolchain: dict[str, str]
    version: str
    joined_at: datetime
    job: str | None = None
    """The id of the job that it is working on."""


class Token(BaseModel):
    """What is known of a token. The secret itself is not kept."""

    model_config = ConfigDict(frozen=True)

    id: str
    scope: Scope
    name: str
    created_at: datetime
    revoked_at: datetime | None = None
