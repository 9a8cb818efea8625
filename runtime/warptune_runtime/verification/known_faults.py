"""Finds a fault in stored binaries that a check can miss, as it is a race."""

import itertools
import struct

from warptune_schemas.bundle import LIBRARY, Bundle

_LAST_FAULTY_VERSION = 3
_INSTRUCTION = struct.Struct("<QI4x")
"""On sm_90: the opcode with the first operands, the modifiers, and scheduling hints."""
_WAIT, _FOR_ALL = 0x0000_8000_0000_79C5, 0x0001_0000
"""`WARPGROUP.DEPBAR`, and the modifiers with which it leaves no multiply running."""
_OPCODE, _PACK, _TO_16_BITS = 0xFFF, 0x23E, (0x00FF, 0x10FF)
"""`F2FP.PACK_AB`, to float16 and to bfloat16."""


def _packs_before_its_last_wait(library: bytes) -> bool:
    """A library's kernels are aligned to whole instructions."""
    code = list(_INSTRUCTION.iter_unpack(library[: len(library) - len(library) % _INSTRUCTION.size]))
    waits = [at for at, (first, _) in enumerate(code) if first == _WAIT]
    return any(
        first & _OPCODE == _PACK and modifiers in _TO_16_BITS
        for before, last in itertools.pairwise(waits)
        if code[before][1] != _FOR_ALL == code[last][1]
        for first, modifiers in code[before:last]
    )


def known_fault(bundle: Bundle) -> str | None:
    """In a few earlier kernels of `wgmma`, ptxas 13.0 moved a read of the sums above the last wait."""
    record = bundle.manifest.record
    schedule = record.schedule or {}
    may_have_it = (
        (schedule.get("template"), schedule.get("store")) == ("wgmma", "direct")
        and (record.template_version or 0) <= _LAST_FAULTY_VERSION
    )  # fmt: skip
    if may_have_it and _packs_before_its_last_wait(bundle.files[LIBRARY]):
        return (
            "it may read its sums before they are complete; tune it again with --force, and remake its pack"
        )
    return None
