"""Opens a bundle's library, once this machine is known to run it, and to get right results from it."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warptune_runtime.cards import installed_cards
from warptune_runtime.errors import CheckError
from warptune_runtime.processor import can_run, cpu_device
from warptune_runtime.verification.verdicts import verdicts
from warptune_schemas.bundle import LIBRARY, Bundle, BundleError, this_host
from warptune_schemas.manifest import Manifest

Run = Callable[..., Any]

_NO_ADDON = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
_opened: dict[str, Any] = {}


@functools.cache
def ffi() -> Any:
    """The `tvm_ffi` module. Beside PyTorch 2.9 or older, a plain import compiles an addon for a minute."""
    if "tvm_ffi" in sys.modules or _NO_ADDON in os.environ:
        return importlib.import_module("tvm_ffi")
    os.environ[_NO_ADDON] = "1"
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        os.environ.pop(_NO_ADDON, None)


def check_runnable(manifest: Manifest) -> None:
    if manifest.host != this_host():
        raise BundleError(f"the bundle was built for {manifest.host}, and this host is {this_host()}")
    record = manifest.record
    if record.arch == "cpu":
        if not can_run(record.hardware.isa):
            needed, present = record.hardware.isa, cpu_device().isa
            raise BundleError(f"the bundle needs a cpu with {needed}, and this one has {present}")
    elif record.arch not in (archs := sorted({card.arch for card in installed_cards()})):
        present = " and ".join(archs) or "no GPU, only cpu"
        raise BundleError(f"the bundle is for {record.arch}, and this host has {present}")


def load_library(bundle: Bundle) -> Any:
    """The module, with no check of its results. It has the bundle's bytes, whatever becomes of the path."""
    check_runnable(bundle.manifest)
    digest = bundle.manifest.checksums[LIBRARY]
    if digest not in _opened:
        with tempfile.TemporaryDirectory(prefix="warptune-") as folder:
            # The dynamic loader answers a path that it has seen with the library that it found there.
            path = Path(folder, f"{digest}.so")
            path.write_bytes(bundle.files[LIBRARY])
            try:
                module = ffi().load_module(str(path))
                _opened[digest] = module, module["run"]
            except (RuntimeError, AttributeError, ValueError) as error:
                cause = str(error).strip().rpartition(f"{path}: ")[2]
                hint = "; if TMPDIR is mounted noexec, choose another" if "map segment" in cause else ""
                raise BundleError(f"{LIBRARY} cannot be loaded: {cause}{hint}") from None
    return _opened[digest][0]


def _verified(bundle: Bundle) -> Any:
    module = load_library(bundle)
    if objection := verdicts([bundle])[0].objection:
        record = bundle.manifest.record
        raise CheckError(f"kernel {record.id} for {record.workload} {objection}")
    return module


def open_library(bundle: Bundle) -> Run:
    """The library's `run`. Raises `CheckError` for a kernel that has never run, unless it passes now."""
    run: Run = _verified(bundle)["run"]
    return run


def library_function(bundle: Bundle, name: str) -> Run | None:
    """Another of the library's functions. Bundles of the first release have none of the later ones."""
    module = _verified(bundle)
    return module[name] if module.implements_function(name) else None
