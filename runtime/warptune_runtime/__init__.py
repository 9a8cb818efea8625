"""Loads bundles and calls their kernels. Needs apache-tvm-ffi and, for a GPU, its driver; never TVM."""

import importlib
from typing import TYPE_CHECKING, Any

from warptune_runtime.errors import ArgumentError, CheckError
from warptune_schemas.errors import WarptuneError

if TYPE_CHECKING:
    from warptune_runtime.kernel import Kernel, load
    from warptune_schemas.bundle import BundleError

__all__ = ["ArgumentError", "BundleError", "CheckError", "Kernel", "WarptuneError", "load"]


def __getattr__(name: str) -> Any:
    """A server uses this package only to find its devices, and is smaller without the rest."""
    if name in __all__:
        return getattr(importlib.import_module("warptune_runtime.kernel"), name)
    if name == "torch":
        return importlib.import_module("warptune_runtime.torch")
    raise AttributeError(f"module 'warptune_runtime' has no attribute {name!r}")
