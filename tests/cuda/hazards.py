"""Finds instructions in a SASS listing that touch the registers of a `wgmma` that may still be running.

The emulator runs our source, so it cannot see what ptxas reorders.
"""

import re

INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);", re.MULTILINE)
MULTIPLY = re.compile(r"[HIQB]GMMA\.64x(\d+)")
MOST_GROUPS = 6


def registers(operands):
    """The first register of each operand, which is enough to find a value that is used too early."""
    return {int(number) for number in re.findall(r"\bR(\d+)", operands)}


def held_by(opcode, operands):
    """A multiply's sums, and its A if that is in registers."""
    out, a = (registers(each) for each in operands.split(",")[:2])
    sums = {first + at for first in out for at in range(int(MULTIPLY.match(opcode)[1]) // 2)}
    return frozenset(sums), frozenset(first + at for first in a for at in range(4))


def hazards_of_kernel(listing):
    """Follows every path. Its state is what each group in flight holds, with the uncommitted one last."""
    code = INSTRUCTION.findall(listing)
    places = {int(address, 16): at for at, (address, *_) in enumerate(code)}
    empty = frozenset(), frozenset()
    found, seen, todo = {}, set(), [(0, (empty,))]
    while todo:
        if (state := todo.pop()) in seen:
            continue
        seen.add(state)
        at, groups = state
        address, condition, opcode, operands = code[at]
        if MULTIPLY.match(opcode):
            joined = tuple(old | new for old, new in zip(groups[-1], held_by(opcode, operands), strict=True))
            groups = (*groups[:-1], joined, *[empty] * ("gsb0" in operands))[-MOST_GROUPS:]
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        elif groups != (empty,):
            used, written = registers(operands), registers(operands.split(",")[0].partition("[")[0])
            if any(used & sums or written & a for sums, a in groups):
                found[address] = f"{address}: {opcode} {operands}"
        if opcode.startswith("BRA"):
            todo.append((places[int(operands.split()[-1], 16)], groups))
        always = not condition and (opcode == "EXIT" or (opcode == "BRA" and "," not in operands))
        if not always and at + 1 < len(code):
            todo.append((at + 1, groups))
    return sorted(found.values())


def hazards(listing):
    return [each for kernel in listing.split("Function :")[1:] for each in hazards_of_kernel(kernel)]
