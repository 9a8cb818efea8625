"""Finds a fault in stored binaries that a check can miss, as it is a race."""

import struct

from warptune_runtime.errors import CheckError
from warptune_schemas.bundle import LIBRARY, Bundle
from warptune_schemas.record import KernelRecord

_LAST_FAULTY_VERSION = 3
_INSTRUCTION = struct.Struct("<HBBB3xI4x")
"""On sm_90: the opcode under its predicate, the registers of the result and two sources, and modifiers."""
_OPCODE, _MULTIPLY, _WAIT, _PACK = 0x1FF, 0x1F0, 0x1C5, 0x03E
"""`HGMMA`, `WARPGROUP` and `F2FP`."""
_FOR_ALL_BUT_ONE, _FOR_ALL = 0x1_0100, 0x1_0000
_TO_16_BITS = 0x00FF, 0x10FF


def _reads_too_early(library: bytes, columns: int) -> bool:
    """Whether running sums are packed before the final wait. Kernels start on whole instructions."""
    whole = library[: len(library) - len(library) % _INSTRUCTION.size]
    sums, running, is_early = range(0), False, False
    for opcode, result, high, low, modifiers in _INSTRUCTION.iter_unpack(whole):
        if opcode & _OPCODE == _MULTIPLY:
            sums, running, is_early = range(result, result + columns // 2), False, False
        elif opcode & _OPCODE == _PACK and modifiers in _TO_16_BITS:
            is_early |= running and (high in sums or low in sums)
        elif opcode & _OPCODE == _WAIT and modifiers in (_FOR_ALL_BUT_ONE, _FOR_ALL):
            if is_early and modifiers == _FOR_ALL:
                return True
            running = modifiers == _FOR_ALL_BUT_ONE
    return False


def is_suspect(record: KernelRecord) -> bool:
    """Whether the binary is worth reading. A range never has the fault, as its m is not known to ptxas."""
    schedule = record.schedule or {}
    is_earlier = (record.template_version or 0) <= _LAST_FAULTY_VERSION
    return is_earlier and (schedule.get("template"), schedule.get("store")) == ("wgmma", "direct")


def known_fault(bundle: Bundle) -> str | None:
    """In a few earlier kernels of `wgmma`, ptxas 13.0 moved a read of the sums above the last wait."""
    record = bundle.manifest.record
    columns = (record.schedule or {}).get("tile_q")
    if is_suspect(record) and isinstance(columns, int) and _reads_too_early(bundle.files[LIBRARY], columns):
        return "it may read its sums before they are complete; unpin it if it is pinned, and tune it again"
    return None


def refuse_known_fault(bundle: Bundle) -> None:
    """Call this before handing a kernel to a program that may run it without this runtime."""
    if fault := known_fault(bundle):
        record = bundle.manifest.record
        raise CheckError(f"kernel {record.id} for {record.workload} is refused: {fault}")
