"""The search, given a stored prior. A server's child imports only this, and so no database driver."""

from functools import lru_cache
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Workload
from warptune_tuner import search


@lru_cache(maxsize=4)
def _load(content: bytes) -> search.Prior:
    return search.Prior.loads(content)


def propose(prior: bytes, *args: Any, **options: Any) -> list[Candidate]:
    return search.propose(*args, prior=_load(prior), **options)


def predict(prior: bytes, workload: Workload, device: Device) -> list[Candidate]:
    return search.predict(workload, device, _load(prior))


def preload(prior: bytes) -> None:
    _load(prior)
