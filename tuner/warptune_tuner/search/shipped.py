"""The trials that ship with the package, so that a fresh install starts warm.

Trials ship instead of a model because they outlive changes of features and of XGBoost.
"""

from pathlib import Path

from warptune_schemas.device import canonical_arch
from warptune_schemas.trial import Trial
from warptune_tuner.search import archive

FOLDER = Path(__file__).with_name("data")


def shipped_archive(arch: str) -> str:
    path = FOLDER / f"{canonical_arch(arch)}.jsonl.xz"
    return archive.read_text(path) if path.exists() else ""


def shipped_trials(arch: str) -> list[Trial]:
    return list(archive.decode(shipped_archive(arch)))
