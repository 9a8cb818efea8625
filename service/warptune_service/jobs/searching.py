"""The search, given a stored prior. A server's child imports only this, and so no database driver."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.errors import HostFaultError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_tuner import search
from warptune_tuner.kernels.registry import templates
from warptune_tuner.search import archive
from warptune_tuner.search.parallel_map import Item, Map, Result
from warptune_tuner.search.shipped import shipped_archive

Stored = list[tuple[Device, list[str]]]
"""The trials of each workload and device, as the database holds them."""
Fitted = tuple[bytes, int]

_fitter = futures.ThreadPoolExecutor(1, "fit")
_fits: dict[str, futures.Future[Fitted]] = {}
_may_fit = threading.Event()
_may_fit.set()
_loaded: dict[str, tuple[bytes, search.Prior]] = {}
"""Each arch's latest prior."""


class FitLostError(HostFaultError):
    pass


def _load(arch: str, content: bytes) -> search.Prior:
    if arch in _loaded and _loaded[arch][0] != content:
        # The old one goes first, so that the new one takes its memory.
        del _loaded[arch]
    if arch not in _loaded:
        _loaded[arch] = content, search.Prior.loads(content)
    return _loaded[arch][1]


def propose(prior: bytes, workload: Workload, device: Device, *args: Any, **options: Any) -> list[Candidate]:
    return search.propose(workload, device, *args, prior=_load(device.arch, prior), **options)


def predict(prior: bytes, workload: Workload, device: Device) -> list[Candidate]:
    return search.predict(workload, device, _load(device.arch, prior))


def finalists(
    prior: bytes | None, workload: Workload, history: Sequence[Trial], parallel: Map = map
) -> list[Candidate]:
    return search.finalists(
        workload, history, _load(history[-1].device.arch, prior) if prior else None, parallel
    )


def _archived(stored: Stored) -> str:
    """Empties `stored` on the way, to hold each trial in one form only."""
    lines = []
    while stored:
        _may_fit.wait()
        device, bodies = stored.pop()
        trials = (Trial(**json.loads(body), device=device) for body in bodies)
        lines.append(archive.encode(trial for trial in trials if not trial.built_too_slowly))
    return "".join(reversed(lines))


def _map_in_turns(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    return (function(item) for item in items if _may_fit.wait())


def fit(arch: str, stored: Stored, parallel: Map = _map_in_turns) -> Fitted:
    """The prior of the shipped trials and the stored ones, and how many it learnt from."""
    prior = search.Prior.fit_archive(shipped_archive(arch) + _archived(stored), arch, parallel)
    return prior.dumps(), prior.trial_count


def begin_fit(arch: str, stored: Stored) -> None:
    """Fit in a thread of this process: another process would load the same libraries again, for 80 MB."""
    _may_fit.clear()
    _fits[arch] = _fitter.submit(fit, arch, stored)


def advance_fit(arch: str, seconds: float) -> Fitted | None:
    """Let the fit run for a while. Between these calls it waits, so that a search has Python to itself."""
    if arch not in _fits:
        raise FitLostError(f"the process that was fitting the cost model for {arch} was lost")
    _may_fit.set()
    try:
        return _fits.pop(arch).result() if futures.wait([_fits[arch]], seconds).done else None
    finally:
        _may_fit.clear()


def preload(arch: str, prior: bytes) -> None:
    _load(arch, prior)
    templates(gpu=arch != "cpu")
