"""The exchange by which a worker joins."""

from functools import cache
from importlib import metadata
from typing import Any

from pydantic import BaseModel, Field, model_validator

from warptune_schemas.fleet import Worker
from warptune_schemas.problem import ConflictError
from warptune_tuner.kernels.registry import templates

JOIN_PATH = "/v1/workers/join"


@cache
def versions() -> dict[str, str]:
    """What a server and its workers must agree on."""
    packages = {name: metadata.version(name) for name in ("warptune", "distributed")}
    installed = {**templates(gpu=False), **templates(gpu=True)}
    return packages | {f"template {name}": str(each.version) for name, each in installed.items()}


class JoinRequest(BaseModel):
    versions: dict[str, str]
    worker: Worker
    batch: int = Field(ge=1, le=1024)
    public_key: str

    @model_validator(mode="before")
    @classmethod
    def _same_versions(cls, value: Any) -> Any:
        # First of all, as another release may spell the other fields differently.
        if isinstance(value, dict) and isinstance(theirs := value.get("versions"), dict):
            ours = versions()
            for name in (*ours, *theirs):
                if theirs.get(name) != ours.get(name):
                    raise ConflictError(
                        f"version mismatch in {name:.60}: the worker has {theirs.get(name, 'none')!s:.60} "
                        f"and the server has {ours.get(name, 'none')}; install the same on both"
                    )
        return value


class Admission(BaseModel):
    """The scheduler listens on the server's host, at `port`."""

    worker_id: str
    port: int
    authority: str
    certificate: str
