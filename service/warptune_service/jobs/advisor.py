"""The search's side of a job: one stored prior per arch, and the calls that use it."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.errors import WarptuneError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_service.jobs.sidecar import Sidecar
from warptune_service.store import Store
from warptune_service.store.trials import StoredPrior
from warptune_tuner import search

log = logging.getLogger(__name__)

MAX_FIT_TRIALS = 40_000
"""The newest stored trials that a fit reads, which bounds its time and memory."""

_REFIT_GROWTH = 0.02
_REFIT_TRIALS = 256
_QUIET_SECONDS = 1.0
_OVERDUE_SECONDS = 60.0


@lru_cache(maxsize=1)
def edition() -> str:
    """A prior of another edition is not read: its features, trials or file format may differ."""
    return f"{search.MODEL_VERSION} warptune {metadata.version('warptune')} xgboost {_xgboost_version()}"


def _xgboost_version() -> str:
    try:
        return metadata.version("xgboost-cpu")
    except metadata.PackageNotFoundError:
        return metadata.version("xgboost")


@lru_cache(maxsize=4)
def _load(content: bytes) -> search.Prior:
    return search.Prior.loads(content)


def _fit(location: str | Path, arch: str) -> None:
    store = Store(location)
    try:
        stored, last_trial = store.trials.newest(arch, MAX_FIT_TRIALS)
        trials = [*search.shipped_trials(arch), *stored]
        store.trials.add_prior(arch, edition(), last_trial, len(trials), search.Prior.fit(trials).dumps())
    finally:
        store.close()


def _propose(prior: bytes, *args: Any, **options: Any) -> list[Candidate]:
    return search.propose(*args, prior=_load(prior), **options)


def _predict(prior: bytes, workload: Workload, device: Device) -> list[Candidate]:
    return search.predict(workload, device, _load(prior))


def _preload(prior: bytes) -> None:
    _load(prior)


class Advisor:
    """Works in this process, and refits before a job or a prediction once enough trials have gathered."""

    def __init__(self, store: Store, location: str | Path) -> None:
        self._store = store
        self._location = location
        self._held: dict[str, StoredPrior] = {}
        self._fitting = threading.Lock()

    def propose(
        self, prior: bytes, workload: Workload, device: Device, history: Sequence[Trial], **options: Any
    ) -> list[Candidate]:
        return _propose(prior, workload, device, history, **options)

    def predict(self, workload: Workload, device: Device) -> list[Candidate]:
        return _predict(self.prior(device.arch), workload, device)

    def prior(self, arch: str) -> bytes:
        if not self._is_usable(prior := self._newest(arch)):
            with self._fitting:
                if not self._is_usable(prior := self._newest(arch)):
                    self._refit(arch)
                    prior = self._newest(arch)
        assert prior is not None
        return prior.content

    def prepare(self, arch: str) -> None:
        """Work for this arch is likely."""

    def note_trials(self, arch: str) -> None:
        """Trials of this arch have been stored."""

    def close(self) -> None:
        self._held.clear()

    def _newest(self, arch: str) -> StoredPrior | None:
        if prior := self._store.trials.prior(arch, edition(), self._held.get(arch)):
            self._held[arch] = prior
        return prior

    def _is_usable(self, prior: StoredPrior | None) -> bool:
        if prior is None:
            return False
        enough = max(1, min(_REFIT_TRIALS, int(prior.trials * _REFIT_GROWTH)))
        return self._store.trials.count_after(prior.arch, prior.last_trial, enough) < enough

    def _refit(self, arch: str) -> None:
        _fit(self._location, arch)


class ServerAdvisor(Advisor):
    """Searches in a child process, and refits in another between jobs. Only a first fit is waited for."""

    def __init__(self, store: Store, location: str | Path) -> None:
        super().__init__(store, location)
        self._searcher, self._fitter = Sidecar(), Sidecar(niceness=10)
        self._changed = threading.Condition()
        self._pending: dict[str, float] = {}
        self._last_trial_at = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._refit_in_turn, name="refit", daemon=True)
        self._thread.start()

    def propose(
        self, prior: bytes, workload: Workload, device: Device, history: Sequence[Trial], **options: Any
    ) -> list[Candidate]:
        return self._searcher.call(_propose, prior, workload, device, history, **options)

    def predict(self, workload: Workload, device: Device) -> list[Candidate]:
        return self._searcher.call(_predict, self.prior(device.arch), workload, device)

    def prepare(self, arch: str) -> None:
        """Have this arch's prior fitted and loaded soon."""
        with self._changed:
            self._pending.setdefault(arch, time.monotonic())
            self._changed.notify()

    def note_trials(self, arch: str) -> None:
        self._last_trial_at = time.monotonic()
        self.prepare(arch)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._searcher.close()
        self._fitter.close()
        self._thread.join()

    def _is_usable(self, prior: StoredPrior | None) -> bool:
        return prior is not None

    def _refit(self, arch: str) -> None:
        try:
            self._fitter.call(_fit, self._location, arch)
        finally:
            self._fitter.rest()

    def _next_arch(self) -> str | None:
        """Wait for a lull, since a fit would slow builds and disturb timings on the CPU, but not for ever."""
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                for arch, since in self._pending.items():
                    if now - self._last_trial_at > _QUIET_SECONDS or now - since > _OVERDUE_SECONDS:
                        del self._pending[arch]
                        return arch
                self._changed.wait(_QUIET_SECONDS if self._pending else None)
        return None

    def _refit_in_turn(self) -> None:
        while arch := self._next_arch():
            try:
                self._bring_up_to_date(arch)
            except Exception as error:
                if not self._closed:
                    log.warning("refit failed: %s", error, exc_info=not isinstance(error, WarptuneError))

    def _bring_up_to_date(self, arch: str) -> None:
        started = time.monotonic()
        with self._fitting:
            prior = self._newest(arch)
            if prior is None or self._store.trials.count_after(arch, prior.last_trial, 1):
                self._refit(arch)
                log.info(
                    "prior refitted", extra={"arch": arch, "seconds": round(time.monotonic() - started, 2)}
                )
        self._searcher.call(_preload, self.prior(arch))
