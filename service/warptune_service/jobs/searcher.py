"""The search's side of a job: which prior it uses, and in which process it runs."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_service.jobs import searching
from warptune_service.jobs.helper import Helper
from warptune_service.jobs.planners import Planners, planner_count
from warptune_service.jobs.priors import Priors
from warptune_service.settings import Settings
from warptune_service.store import Store
from warptune_tuner.devices import toolchain
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.search.parallel_map import Map

_QUICK_FIT_TRIALS = 1000
"""A fit of fewer takes less time than starting a child for it."""
_REFIT_TRIALS = 128
_OVERDUE_TRIALS = 2000
_TURN_SECONDS = 0.1
_FIT_SECONDS = 1800


class Searcher:
    """Searches for this process, which may be too short-lived to wait for a lull between jobs."""

    _warming: threading.Thread | None = None

    def __init__(self, store: Store, settings: Settings, is_busy: Callable[[], bool]) -> None:
        self._store, self._planners = store, Planners(planner_count())
        child = Helper(idle_seconds=0, niceness=10)

        def fit(arch: str, stored: searching.Stored) -> searching.Fitted:
            return child.call(searching.fit, arch, stored)

        self._priors = Priors(store, child, fit, lambda: False, searching.preload)

    def prior(self, arch: str) -> bytes:
        """The prior to use, fitted first if need be. A job calls this once, before it proposes."""
        fit_here = partial(searching.fit, parallel=self._map_for(arch))
        if (prior := self._priors.newest(arch)) is None:
            return self._priors.refit(arch, fit=fit_here, unless_any=True).content
        unseen = self._store.trials.count_after(arch, prior.last_trial, _OVERDUE_TRIALS)
        # Trials pile up unseen if every process ends before its background fit does.
        if unseen and (prior.trials < _QUICK_FIT_TRIALS or unseen == _OVERDUE_TRIALS):
            return self._priors.refit(arch, fit=fit_here).content
        if unseen >= _REFIT_TRIALS:
            self._priors.refit_later(arch)
        return prior.content

    def has_prior(self, arch: str) -> bool:
        return self._priors.newest(arch) is not None

    def warm(self, arch: str) -> None:
        """Start the first fit, after which the planners load it. Only children import and compute."""

        def work() -> None:
            # The job that needs the prior reports any fault.
            with suppress(WarptuneError):
                prior = self._priors.refit(arch, unless_any=True).content
                self._planners.map(partial(searching.preload, arch), [prior] * self._planners.count)

        self._warming = threading.Thread(target=work, name="warm", daemon=True)
        self._warming.start()

    def propose(
        self, workload: Workload, device: Device, history: Sequence[Trial], **options: Any
    ) -> list[Candidate]:
        prior, parallel = self._priors.held(device.arch), self._map_for(device.arch)
        return searching.propose(prior, workload, device, history, parallel=parallel, **options)

    def predict(self, workload: Workload, device: Device) -> list[Candidate]:
        prior = self.prior(device.arch)
        if device.is_gpu and workload.span:
            return self._planners.call(searching.predict, prior, workload, device)
        return searching.predict(prior, workload, device)

    def finalists(self, workload: Workload, history: Sequence[Trial]) -> list[Candidate]:
        parallel = self._map_for(history[-1].device.arch) if history else map
        return searching.finalists(self._held_for(history), workload, history, parallel)

    def toolchain(self, device: Device) -> dict[str, str]:
        """What this host would build a prediction with."""
        return toolchain(device)

    def prepare(self, arch: str) -> None:
        """This arch has new trials, or work for it is likely."""

    def close(self) -> None:
        self._priors.close()
        self._planners.close()
        if self._warming:
            self._warming.join()

    def _held_for(self, history: Sequence[Trial]) -> bytes | None:
        """A job that only retimes stored trials has read no prior."""
        arch = history[-1].device.arch if history else ""
        return self._priors.held(arch) if self._priors.has_any(arch) else None

    def _map_for(self, arch: str) -> Map:
        """On `cpu`, other busy processes would disturb the timing."""
        return map if arch == "cpu" else self._planners.map


class ServerSearcher(Searcher):
    """Searches in child processes, and refits between jobs. Only an arch's first fit is waited for."""

    def __init__(self, store: Store, settings: Settings, is_busy: Callable[[], bool]) -> None:
        self._child = Helper(stall_seconds=settings.lease_seconds)
        self._planners = Planners(planner_count(), first=self._child)
        self._gpu_toolchain: dict[str, str] = {}
        self._is_busy, self._fitting, self._asking = is_busy, threading.Lock(), threading.Lock()
        self._priors = Priors(store, self._child, self._fit, is_busy, self._preload)

    def prior(self, arch: str) -> bytes:
        return (self._priors.newest(arch) or self._priors.refit(arch, unless_any=True)).content

    def propose(
        self, workload: Workload, device: Device, history: Sequence[Trial], **options: Any
    ) -> list[Candidate]:
        prior = self._priors.held(device.arch)
        return self._process_for(device).call(searching.propose, prior, workload, device, history, **options)

    def predict(self, workload: Workload, device: Device) -> list[Candidate]:
        return self._process_for(device).call(searching.predict, self.prior(device.arch), workload, device)

    def finalists(self, workload: Workload, history: Sequence[Trial]) -> list[Candidate]:
        process = self._process_for(history[-1].device) if history else self._child
        return process.call(searching.finalists, self._held_for(history), workload, history)

    def toolchain(self, device: Device) -> dict[str, str]:
        if not device.is_gpu:
            return toolchain(device)
        # Asking NVRTC for its version loads it, which takes 50 MB for good.
        with self._asking:
            self._gpu_toolchain = self._gpu_toolchain or Helper(idle_seconds=0).call(toolchain, device)
        return self._gpu_toolchain

    def prepare(self, arch: str) -> None:
        self._priors.refit_later(arch)

    def _process_for(self, device: Device) -> Helper | Planners:
        """On `cpu`, other busy processes would disturb the timing."""
        return self._planners if device.is_gpu else self._child

    def _fit(self, arch: str, stored: searching.Stored) -> searching.Fitted:
        with self._fitting:
            self._learn_toolchain()
            with suppress(searching.FitLostError):
                return self._fit_in_turns(arch, stored)
            return self._fit_in_turns(arch, stored)

    def _fit_in_turns(self, arch: str, stored: searching.Stored) -> searching.Fitted:
        """Searches get the child between the fit's turns, and while jobs run, most of its time."""
        deadline = time.monotonic() + _FIT_SECONDS
        self._child.call(searching.begin_fit, arch, stored)
        while not (fitted := self._child.call(searching.advance_fit, arch, _TURN_SECONDS)):
            if time.monotonic() > deadline:
                raise HostFaultError(f"fitting the cost model for {arch} took over {_FIT_SECONDS} s")
            time.sleep(_TURN_SECONDS * (3 if self._is_busy() and self._priors.has_any(arch) else 0.02))
        return fitted

    def _preload(self, arch: str, prior: bytes) -> None:
        self._learn_toolchain()
        self._child.call(searching.preload, arch, prior)

    def _learn_toolchain(self) -> None:
        """Its process comes before the search's has grown, and spares the first prediction a wait."""
        # That prediction will report any fault.
        with suppress(WarptuneError):
            self.toolchain(reference_device("sm_90"))
