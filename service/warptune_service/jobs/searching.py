"""The search, given a stored prior. A server's child imports only this, and so no database driver."""

import pickle
from collections.abc import Iterator
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_tuner import search
from warptune_tuner.kernels.registry import templates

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


def fit(arch: str, stored: bytes) -> tuple[bytes, int]:
    """The prior of the shipped trials and a pickled list of stored ones, and how many those are."""
    trials = search.shipped_trials(arch) + pickle.loads(stored)
    count = len(trials)
    return search.Prior.fit(_handed_over(trials)).dumps(), count


def _handed_over(trials: list[Trial]) -> Iterator[Trial]:
    """Empties the list, so that a fit can free each trial once it has used it."""
    yield from trials
    trials.clear()


def preload(arch: str, prior: bytes) -> None:
    _load(arch, prior)
    templates(gpu=arch != "cpu")
