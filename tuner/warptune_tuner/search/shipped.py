"""The trials that ship with the package, so that a fresh install starts warm.

Trials ship instead of a model because they outlive changes of features and of XGBoost.
"""

import contextlib
import functools
import hashlib
import tempfile
from pathlib import Path

from warptune_schemas.device import canonical_arch
from warptune_schemas.trial import Trial
from warptune_tuner.measure.cache import sources_digest
from warptune_tuner.search import archive
from warptune_tuner.search.prior import MODEL_VERSION, Prior


def shipped_path(arch: str) -> Path:
    return Path(__file__).with_name("data") / f"{canonical_arch(arch)}.jsonl.xz"


def shipped_trials(arch: str) -> list[Trial]:
    path = shipped_path(arch)
    return archive.read(path) if path.exists() else []


@functools.cache
def shipped_prior(arch: str, cache_dir: Path) -> Prior | None:
    """The prior of the shipped trials alone, fitted once for each install and then read from `cache_dir`."""
    source = shipped_path(arch)
    if not source.exists():
        return None
    digest = hashlib.sha256(source.read_bytes() + f"{MODEL_VERSION} {sources_digest()}".encode()).hexdigest()
    path = Path(cache_dir) / "priors" / f"{canonical_arch(arch)}-{digest[:16]}.gz"
    with contextlib.suppress(OSError, ValueError):
        return Prior.loads(path.read_bytes())
    prior = Prior.fit(shipped_trials(arch))
    # Without the cache the next start is only slower.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (Path(folder) / path.name).write_bytes(prior.dumps())
            (Path(folder) / path.name).replace(path)
    return prior
