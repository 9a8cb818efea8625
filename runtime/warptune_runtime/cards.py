"""The GPUs that this host has."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

from warptune_runtime import driver
from warptune_schemas.device import Device


class Card(NamedTuple):
    arch: str
    name: str


@functools.cache
def local_gpus() -> tuple[Device, ...]:
    return tuple(driver.gpus())


@functools.cache
def _listed_by_nvml() -> Sequence[Card]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    cards: list[Card] = []
    card, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    while not (
        nvml.nvmlDeviceGetHandleByIndex_v2(len(cards), ctypes.byref(card))
        or nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor))
    ):
        name = ctypes.create_string_buffer(96)
        nvml.nvmlDeviceGetName(card, name, len(name))
        cards.append(Card(f"sm_{major.value}{minor.value}", name.value.decode(errors="replace")))
    nvml.nvmlShutdown()
    return cards


def installed_cards() -> Sequence[Card]:
    """Asks NVML, because a process that has initialised CUDA cannot fork workers that use it."""
    return _listed_by_nvml() or [Card(gpu.arch, gpu.name) for gpu in local_gpus()]
