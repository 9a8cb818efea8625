"""The search, given a stored prior. A server's child imports only this, and so no database driver."""

from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Workload
from warptune_tuner import search
from warptune_tuner.kernels.registry import templates
from warptune_tuner.search import archive
from warptune_tuner.search.shipped import shipped_archive

_loaded: dict[str, tuple[bytes, search.Prior]] = {}
"""Each arch's latest prior."""


def _load(arch: str, content: bytes) -> search.Prior:
    held = _loaded.get(arch)
    if held is None or held[0] != content:
        held = _loaded[arch] = content, search.Prior.loads(content)
    return held[1]


def propose(prior: bytes, workload: Workload, device: Device, *args: Any, **options: Any) -> list[Candidate]:
    return search.propose(workload, device, *args, prior=_load(device.arch, prior), **options)


def predict(prior: bytes, workload: Workload, device: Device) -> list[Candidate]:
    return search.predict(workload, device, _load(device.arch, prior))


def fit(arch: str, stored: str) -> tuple[bytes, int]:
    """The prior of the shipped trials and an archive of stored ones, and how many it learnt from."""
    prior = search.Prior.fit_groups(archive.groups(shipped_archive(arch) + stored))
    return prior.dumps(), prior.trial_count


def preload(arch: str, prior: bytes) -> None:
    _load(arch, prior)
    templates(gpu=arch != "cpu")
