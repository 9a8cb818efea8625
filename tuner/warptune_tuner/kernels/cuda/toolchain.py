"""The compilers: NVRTC from NVIDIA's wheel for kernels, and g++ for the launcher."""

import ctypes
import importlib.metadata
import importlib.util
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from warptune_schemas.errors import CompileError, HostFaultError

_NVRTC = "libnvrtc.so.13"


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


@cache
def _nvrtc() -> ctypes.CDLL:
    # The wheels share one namespace package, which may lie under several roots.
    for folder in (root / "cu13" / "lib" for root in _package_folders("nvidia")):
        if (folder / _NVRTC).exists():
            # NVRTC opens its built-ins by name, and finds them only if they are already loaded.
            for builtins in folder.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(folder / _NVRTC))
    try:
        return ctypes.CDLL(_NVRTC)
    except OSError:
        raise HostFaultError("NVRTC was not found; run: pip install 'nvidia-cuda-nvrtc==13.0.*'") from None


def ffi_folder() -> Path:
    """apache-tvm-ffi's, which has `include` and `lib`."""
    for folder in _package_folders("tvm_ffi"):
        if (folder / "include" / "tvm" / "ffi" / "c_api.h").exists():
            return folder
    raise HostFaultError(
        "the TVM-FFI headers were not found; run: pip install --force-reinstall apache-tvm-ffi"
    )


def gxx(*arguments: str | Path, folder: Path | None = None) -> str:
    """Run g++. Its input is always ours and well formed, so a failure is the host's."""
    compiler = shutil.which("g++")
    if compiler is None:
        raise HostFaultError(
            "g++ was not found on PATH; install it (on Debian or Ubuntu: apt-get install g++)"
        )
    done = subprocess.run(
        [compiler, *map(str, arguments)], cwd=folder, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise HostFaultError(f"g++ failed: {done.stderr.strip()[-1500:]}")
    return done.stdout


@cache
def versions() -> dict[str, str]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    ffi_folder()
    return {
        "tvm": importlib.metadata.version("apache-tvm"),
        "tvm_ffi": importlib.metadata.version("apache-tvm-ffi"),
        "nvrtc": f"{major.value}.{minor.value}",
        "g++": gxx("-dumpfullversion", "-dumpversion").strip(),
    }


def gpu_code(arch: str) -> str:
    """`wgmma` exists only in sm_90a."""
    return "sm_90a" if arch == "sm_90" else arch


def compile_cubin(source: str, arch: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """The cubin and the compiler's log. No fast math: kernels name each approximation they want."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    flags = [
        flag.encode()
        for flag in (f"--gpu-architecture={gpu_code(arch)}", "--minimal", "--no-cache", "-w", *options)
    ]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC failed: {log[:1500]}")
        return fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
