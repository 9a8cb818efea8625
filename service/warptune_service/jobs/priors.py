"""One stored prior for each arch, refitted behind the jobs that use it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib import metadata

from warptune_schemas.errors import WarptuneError
from warptune_service.jobs import searching
from warptune_service.jobs.helper import Helper
from warptune_service.store import Store
from warptune_service.store.trials import StoredPrior
from warptune_tuner import search
from warptune_tuner.kernels.registry import templates
from warptune_tuner.search import shipped

log = logging.getLogger(__name__)

Fit = Callable[[str, searching.Stored], searching.Fitted]

MAX_FIT_TRIALS = 16_000
"""The newest stored trials that a fit reads, which bounds its time and memory."""

_QUIET_SECONDS = 1.0
_OVERDUE_SECONDS = 120.0


@cache
def edition() -> str:
    """A prior of another edition is not read: its features, trials or file format may differ."""
    try:
        xgboost = metadata.version("xgboost-cpu")
    except metadata.PackageNotFoundError:
        xgboost = metadata.version("xgboost")
    versions = sorted(
        f"{name} {each.version}" for name, each in {**templates(False), **templates(True)}.items()
    )
    return (
        f"{search.MODEL_VERSION} warptune {metadata.version('warptune')} xgboost {xgboost} "
        f"trials {shipped.shipped_digest()} {' '.join(versions)}"
    )


class Priors:
    """Refits go to `fit`, which runs them in `child`, once `is_busy` has been false for a moment."""

    def __init__(
        self,
        store: Store,
        child: Helper,
        fit: Fit,
        is_busy: Callable[[], bool],
        ready: Callable[[str, bytes], None],
    ) -> None:
        self._store, self._is_busy, self._ready = store, is_busy, ready
        self._held: dict[str, StoredPrior] = {}
        self._child, self._fit_elsewhere = child, fit
        self._fitting: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._changed = threading.Condition()
        self._due: dict[str, float] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._refit_in_turn, name="refit", daemon=True)
        self._thread.start()

    def newest(self, arch: str) -> StoredPrior | None:
        if prior := self._store.trials.prior(arch, edition(), self._held.get(arch)):
            self._held[arch] = prior
        return prior

    def has_any(self, arch: str) -> bool:
        return arch in self._held

    def held(self, arch: str) -> bytes:
        """The prior that was last read, without asking the database."""
        return self._held[arch].content

    def refit(self, arch: str, *, fit: Fit | None = None, unless_any: bool = False) -> StoredPrior:
        """Fit now, in the child or by `fit`, unless the newest prior has seen every trial."""
        with self._fitting[arch]:
            prior = self.newest(arch)
            if prior and (unless_any or not self._store.trials.count_after(arch, prior.last_trial, 1)):
                return prior
            started = time.monotonic()
            self._fit(arch, fit or self._fit_elsewhere)
            log.info("prior refitted", extra={"arch": arch, "seconds": round(time.monotonic() - started, 2)})
            prior = self.newest(arch)
        assert prior is not None
        return prior

    def refit_later(self, arch: str) -> None:
        with self._changed:
            self._due.setdefault(arch, time.monotonic())
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._child.close()
        self._thread.join()

    def _fit(self, arch: str, fit: Fit) -> None:
        stored, last_trial = self._store.trials.newest(arch, MAX_FIT_TRIALS)
        has_trials = stored or shipped.lender(arch)
        content, count = (fit if has_trials else searching.fit)(arch, stored)
        self._store.trials.add_prior(arch, edition(), last_trial, count, content)

    def _next_arch(self) -> str | None:
        """Wait for a lull, as a fit slows builds and disturbs timings on the CPU, but not for ever."""
        busy_at = 0.0
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                busy_at = now if self._is_busy() else busy_at
                for arch, since in self._due.items():
                    if now - busy_at > _QUIET_SECONDS or now - since > _OVERDUE_SECONDS:
                        del self._due[arch]
                        return arch
                self._changed.wait(_QUIET_SECONDS / 4 if self._due else None)
        return None

    def _refit_in_turn(self) -> None:
        while arch := self._next_arch():
            try:
                self._ready(arch, self.refit(arch).content)
            except Exception as error:
                if not self._closed:
                    log.warning("refit failed: %s", error, exc_info=not isinstance(error, WarptuneError))
