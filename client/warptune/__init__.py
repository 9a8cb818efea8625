"""Tuned tensor-core kernels: `tune` finds one, `load` opens a bundle, `Client` asks a server."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warptune import torch as torch
    from warptune.client import Client
    from warptune.errors import InputFileError, OfflineWarning, ServerError, TuningError
    from warptune.inputs.models import workloads
    from warptune.packing import pack, unpack
    from warptune.tuning import tune
    from warptune_runtime.errors import ArgumentError, CheckError
    from warptune_runtime.kernel import Kernel, load
    from warptune_schemas.bundle import BundleError
    from warptune_schemas.errors import InvalidWorkloadError, UnsupportedWorkloadError, WarptuneError

    __version__: str

__all__ = [
    "ArgumentError", "BundleError", "CheckError", "Client", "InputFileError", "InvalidWorkloadError",
    "Kernel", "OfflineWarning", "ServerError", "TuningError", "UnsupportedWorkloadError", "WarptuneError",
    "load", "pack", "tune", "unpack", "workloads",
]  # fmt: skip

_HOMES = {
    "warptune.client": ("Client",),
    "warptune.errors": ("InputFileError", "OfflineWarning", "ServerError", "TuningError"),
    "warptune.inputs.models": ("workloads",),
    "warptune.packing": ("pack", "unpack"),
    "warptune_runtime.errors": ("ArgumentError", "CheckError"),
    "warptune_runtime.kernel": ("Kernel", "load"),
    "warptune.tuning": ("tune",),
    "warptune_schemas.bundle": ("BundleError",),
    "warptune_schemas.errors": ("InvalidWorkloadError", "UnsupportedWorkloadError", "WarptuneError"),
}


def __getattr__(name: str) -> Any:
    """Each name is imported at its first use, so that a program that only loads kernels pays for no more."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("warptune")
    if name == "torch":
        return importlib.import_module("warptune.torch")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'warptune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
