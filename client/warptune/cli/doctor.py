"""`warptune doctor`: what this host has, and how to mend what it lacks."""

import os
import platform
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Literal

import typer

from warptune.backend import open_backend
from warptune.cli import show
from warptune.cli.options import Json, Server
from warptune.standalone import find_nvcc
from warptune_runtime.cards import local_gpus
from warptune_runtime.processor import cpu_device
from warptune_schemas.bundle import this_host
from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_tuner.kernels.cpu import host
from warptune_tuner.kernels.cuda import toolchain


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "absent", "fault"]
    """What is `absent` is optional on this host."""
    detail: str


class _AbsentError(Exception):
    """Something optional is not there."""


def doctor(server: Server = None, as_json: Json = False) -> None:
    """Say which devices, driver, compilers and headers were found, and how to mend what is missing."""
    findings = list(_examine(server or os.environ.get("WARPTUNE_SERVER")))
    if as_json:
        show.print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.status:6}  {finding.name:13}  {finding.detail}")
    if any(finding.status == "fault" for finding in findings):
        raise typer.Exit(1)


def _examine(server: str | None) -> Iterator[Finding]:
    probes: dict[str, Callable[[], str]] = {
        "warptune": lambda: (
            f"{metadata.version('warptune')}, Python {platform.python_version()}, {this_host()}"
        ),
        "TVM": _tvm,
        "cpu": _cpu,
        "GPU": _gpus,
        "driver": _driver,
        "compiler": _compiler,
        "CUDA compiler": _cuda_compiler,
        "headers": _headers,
        "nvcc": _nvcc,
        "PyTorch": lambda: _extra("torch", "vendor times and warptune.torch"),
        "ONNX": lambda: _extra("onnx", "reading ONNX models"),
        "server" if server else "database": lambda: _store(server),
    }
    for name, probe in probes.items():
        try:
            yield Finding(name, "ok", probe())
        except _AbsentError as absence:
            yield Finding(name, "absent", str(absence))
        except (WarptuneError, OSError) as error:
            yield Finding(name, "fault", str(error))


def _tvm() -> str:
    """Other releases of these crash, so they are pinned."""
    pins = [line.split("==") for line in metadata.requires("warptune") or () if line.startswith("apache-tvm")]
    for name, wanted in pins:
        if (found := _version(name)) != wanted:
            raise HostFaultError(f"{name} is {found or 'missing'}; run: pip install {name}=={wanted}")
    return ", ".join(" ".join(pin) for pin in pins)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cpu() -> str:
    device = cpu_device()
    return f"{device.key}, {device.cores} cores, {device.memory_bytes / 2**30:.0f} GiB"


def _gpus() -> str:
    if gpus := local_gpus():
        return "; ".join(f"{gpu.key}, {gpu.arch}, {gpu.memory_bytes / 2**30:.0f} GiB" for gpu in gpus)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return _absent(
        "none, so tuning runs on the cpu" + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})")
    )


def _driver() -> str:
    from warptune_runtime.driver import driver_version

    return driver_version() or _absent("none; a GPU needs NVIDIA's driver for CUDA 13 (release 580 or later)")


def _compiler() -> str:
    return f"g++ {host.compiler_version()} at {host.compiler()}"


def _cuda_compiler() -> str:
    try:
        return f"NVRTC {toolchain.versions()['nvrtc']}"
    except HostFaultError as error:
        if local_gpus():
            raise
        return _absent(str(error))


def _headers() -> str:
    return f"TVM-FFI's in {toolchain.ffi_folder() / 'include'}; kernels need no CUDA header"


def _nvcc() -> str:
    return find_nvcc() or _absent("only `warptune standalone` uses it; it comes with the CUDA toolkit")


def _extra(package: str, purpose: str) -> str:
    return _version(package) or _absent(f"for {purpose}: pip install {package}")


def _store(server: str | None) -> str:
    with open_backend(server) as backend:
        if server:
            return f"{server}, with {len(backend.workers())} workers"
        backend.jobs(limit=1)
    from warptune_service.settings import Settings

    return (
        "WARPTUNE_DATABASE_URL answers"
        if os.environ.get("WARPTUNE_DATABASE_URL")
        else f"SQLite {sqlite3.sqlite_version}, in {Settings.from_env().home}"
    )


def _absent(detail: str) -> str:
    raise _AbsentError(detail)
