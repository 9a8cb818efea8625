"""The devices of this host, and the tools that build for them. Nothing here imports TVM."""

from dataclasses import dataclass
from importlib import metadata

from warptune_runtime.processor import cpu_device
from warptune_schemas.device import Device, canonical_arch
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_tuner.kernels.cpu import host


@dataclass(frozen=True)
class Slot:
    """One physical device. `ordinal` is a GPU's number among the visible ones."""

    device: Device
    ordinal: int | None = None


def local_slots(arch: str | None = None) -> list[Slot]:
    """This host's GPUs, else its CPU. With `arch`, only devices of that arch, which may be none."""
    wanted = canonical_arch(arch) if arch else None
    cpu = [Slot(cpu_device())]
    if wanted == "cpu":
        return cpu
    from warptune_runtime.driver import gpus

    slots = [Slot(device, ordinal) for ordinal, device in enumerate(gpus())]
    return [slot for slot in slots if slot.device.arch == wanted] if wanted else slots or cpu


def device_for(arch: str) -> Device:
    """A local device of this arch, else a typical one."""
    try:
        arch = canonical_arch(arch)
    except ValueError as error:
        raise UnsupportedWorkloadError(str(error)) from None
    if slots := local_slots(arch):
        return slots[0].device
    from warptune_tuner.kernels.cuda.arch import reference_device

    return reference_device(arch)


def toolchain(device: Device) -> dict[str, str]:
    """The version of everything that shapes a binary. Raises `HostFaultError` if a tool is missing."""
    versions = {
        "warptune": metadata.version("warptune"),
        "tvm": metadata.version("apache-tvm"),
        "tvm_ffi": metadata.version("apache-tvm-ffi"),
    }
    if not device.is_gpu:
        return versions | {"g++": host.compiler_version()}
    from warptune_tuner.kernels.cuda import toolchain as cuda_toolchain

    return versions | cuda_toolchain.versions()
