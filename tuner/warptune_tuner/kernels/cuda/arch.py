"""What each card has and how fast it is, with a typical card for planning where none is present."""

from dataclasses import dataclass
from functools import lru_cache

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.cards import BY_NAME, CARDS, nearest_card
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.kernels.views import ceil_div

_FIRST_CAPABILITY = 75
_LATER_TYPES = {"bfloat16": 80, "tfloat32": 80, "float8_e4m3fn": 89, "float8_e5m2": 89}
"""The capability from which each can be multiplied or written."""
_MMA_MACS_PER_CYCLE = 1024
"""All that `mma.sync` is taken to reach on sm_100 and sm_103, whose peak needs `tcgen05`."""
_HOPPER_MMA_MACS_PER_CYCLE = 1280
_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8, 2, 2, 2, 2)
"""Fitted to where an H100's clusters spill into a second wave. Other cards are taken to be alike."""
_MATH_MARGIN, _MEMORY_MARGIN = 1.7, 2.2
"""Cards run above their stated clocks, and a small tensor's stores may still lie in L2 when a call ends."""


@dataclass(frozen=True)
class Rates:
    clock_mhz: float
    dram_bytes_per_us: float
    macs_per_cycle: int
    """16-bit multiply-adds of one SM, summed in float32."""
    integer_gain: int = 1
    """How much faster integers of the same width would be."""

    def macs_per_us(self, dtype: str, sms: int) -> float:
        gain = self.integer_gain if dtypes.is_integer(dtype) else 1
        return self.macs_per_cycle * gain * 16 / dtypes.BITS[dtype] * sms * self.clock_mhz


def reference_device(arch: str) -> Device:
    capability = int(arch.removeprefix("sm_"))
    for card in CARDS:
        if card.capability == capability:
            return card.device
    known = ", ".join(dict.fromkeys(f"sm_{card.capability}" for card in CARDS))
    cause = "GPUs start at sm_75" if capability < _FIRST_CAPABILITY else "no such card is known or present"
    raise UnsupportedWorkloadError(f"arch {arch}: {cause}; known are {known}")


@lru_cache(maxsize=64)
def peaks(device: Device) -> Rates:
    """The maker's figures. A card that is not listed gets those of the nearest, for its number of SMs."""
    card = nearest_card(device)
    share = 1 if card.name == device.name else max(1, device.cores) / card.sms
    gain = 2 if card.halves_floats else 1
    return Rates(card.clock_mhz, card.dram_gb_per_s * 1e3 * share, card.macs_per_cycle // gain, gain)


@lru_cache(maxsize=64)
def rates(device: Device) -> Rates:
    """What plans count on: the share of its peaks that an H100 sustains, in the instructions that we use."""
    peak = peaks(device)
    macs = peak.macs_per_cycle if device.capability == 90 else min(peak.macs_per_cycle, _MMA_MACS_PER_CYCLE)
    return Rates(peak.clock_mhz * 1600 / 1830, peak.dram_bytes_per_us * 3000 / 3350, macs, peak.integer_gain)


def floor_us(workload: Workload, device: Device) -> float:
    """No kernel is this fast, not even the vendor's.

    An unlisted card is allowed the best figures of its arch, or with a new arch twice the best of all.
    """
    kin = [card for card in CARDS if card.capability == device.capability]
    cards = [BY_NAME[device.name]] if BY_NAME.get(device.name) in kin else kin or CARDS
    headroom = 1 if kin else 2
    macs_per_us = max(card.macs_per_cycle * card.clock_mhz for card in cards) * device.cores
    math_us = workload.flops / 2 / (macs_per_us * 16 / dtypes.BITS[workload.dtype])
    memory_us = workload.least_moved_bytes / (max(card.dram_gb_per_s for card in cards) * 1e3)
    return max(math_us / _MATH_MARGIN, memory_us / _MEMORY_MARGIN) / headroom


def handicap(workload: Workload, device: Device) -> str | None:
    """Why the vendor will win, if the card's peak is out of our reach and the workload could use it."""
    if not device.is_gpu or (ours := rates(device)).macs_per_cycle == peaks(device).macs_per_cycle:
        return None
    math_us = workload.flops / 2 / ours.macs_per_us(workload.dtype, device.cores)
    # Under a few microseconds, the launch decides.
    if math_us < max(3, workload.moved_bytes / ours.dram_bytes_per_us):
        return None
    return (
        f"the vendor will win on shapes this large: the peak of {device.name} needs tcgen05 instructions, "
        "and warptune's kernels use mma.sync"
    )


def unsupported_types(workload: Workload, device: Device) -> Rejected | None:
    if device.capability < _FIRST_CAPABILITY:
        return Rejected(f"GPUs start at sm_75, and this is {device.arch}")
    for dtype in (workload.dtype, workload.result_dtype):
        if device.capability < (first := _LATER_TYPES.get(dtype, 0)):
            return Rejected(f"{dtype} needs sm_{first} or later, and this is {device.arch}")
    return None


def copies_async(device: Device) -> bool:
    """Turing has no `cp.async`, so its copies pass through registers."""
    return device.capability >= 80


def multiply_pace(dtype: str, device: Device) -> float:
    """An SM's rate of `mma.sync` as a share of an H100's, which is the fastest."""
    card = rates(device)
    macs = card.macs_per_cycle * (card.integer_gain if dtypes.is_integer(dtype) else 1)
    return min(1, macs / _HOPPER_MMA_MACS_PER_CYCLE)


def multiply_cycles(dtype: str, device: Device) -> float:
    """That an SM spends on one fragment for 32 bytes of k."""
    doubled = device.capability >= 90 and (dtypes.is_subbyte(dtype) or dtypes.is_fp8(dtype))
    return 2048 / _HOPPER_MMA_MACS_PER_CYCLE / multiply_pace(dtype, device) * (2 if doubled else 1)


def _reserved_shared_bytes(device: Device) -> int:
    """What the driver takes for each block."""
    return 1024 if device.capability >= 80 else 0


def thread_limit(device: Device) -> int:
    """Of one SM. Some cards hold more, which no schedule needs."""
    return 1536 if device.capability >= 80 else 1024


def shared_limit(device: Device, blocks_per_sm: int) -> int:
    reserved = _reserved_shared_bytes(device)
    return (device.shared_bytes + reserved) // blocks_per_sm - reserved


def register_limit(threads: int, blocks_per_sm: int) -> int:
    """Each quarter of an SM has 512 registers for a lane, shared among its warps."""
    return min(255, 512 // ceil_div(threads // 32 * blocks_per_sm, 4) // 8 * 8)


def usable_sms(device: Device, cluster: int) -> int:
    """A cluster lies within one group of SMs, so large ones leave some idle: on an H100, 30 with 6 blocks."""
    if cluster <= 2:
        return device.cores
    filled = sum(group // cluster * cluster for group in _SM_GROUPS)
    return max(cluster, device.cores * filled // sum(_SM_GROUPS) // cluster * cluster)


def occupancy(device: Device, threads: int, shared_bytes: int, registers: int) -> int:
    reserved = _reserved_shared_bytes(device)
    by_shared = (device.shared_bytes + reserved) // max(1, shared_bytes + reserved)
    return max(1, min(16, by_shared, thread_limit(device) // threads, 65536 // (threads * registers)))


def resident_blocks(device: Device, threads: int, shared_bytes: int, registers: int) -> int:
    """The `occupancy` at which the compiler may still give each thread these registers."""
    fits = occupancy(device, threads, shared_bytes, registers)
    while fits > 1 and registers > register_limit(threads, fits):
        fits -= 1
    return fits
