"""Finds a fault in stored binaries that a check can miss, as it is a race."""

import struct

from warptune_schemas.bundle import LIBRARY, Bundle

_LAST_FAULTY_VERSION = 3
_INSTRUCTION = struct.Struct("<HBBB3xI4x")
"""On sm_90: the opcode under its predicate, the registers of the result and two sources, and modifiers."""
_OPCODE, _MULTIPLY, _WAIT, _PACK = 0x1FF, 0x1F0, 0x1C5, 0x03E
"""`HGMMA`, `WARPGROUP` and `F2FP`."""
_FOR_ALL_BUT_ONE, _FOR_ALL = 0x1_0100, 0x1_0000
_TO_16_BITS = 0x00FF, 0x10FF


def _packs_unfinished_sums(library: bytes, columns: int) -> bool:
    """Between the loop's last wait and the final one. A library's kernels start on whole instructions."""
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


def known_fault(bundle: Bundle) -> str | None:
    """In a few earlier kernels of `wgmma`, ptxas 13.0 moved a read of the sums above the last wait."""
    record = bundle.manifest.record
    schedule = record.schedule or {}
    if (schedule.get("template"), schedule.get("store")) != ("wgmma", "direct"):
        return None
    is_earlier, columns = (record.template_version or 0) <= _LAST_FAULTY_VERSION, schedule.get("tile_q")
    if is_earlier and isinstance(columns, int) and _packs_unfinished_sums(bundle.files[LIBRARY], columns):
        return "it may read its sums before they are complete; tune it again with --force"
    return None
