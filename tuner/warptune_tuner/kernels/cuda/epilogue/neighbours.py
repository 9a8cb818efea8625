"""Gates whose columns alternate one by one, which leaves an output's sums with other lanes than its own."""

from collections.abc import Sequence

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr


def neighbouring_sums(
    lane: Expr, block: Sequence[Expr], fragment: int, half: int, swap: bool
) -> list[list[Expr]]:
    """For each of the lane's two outputs in this fragment and half, the gating sum and the gated one."""
    if swap:
        # The block's 16 rows make eight outputs, and each group of four lanes holds rows g and g + 8.
        return [_regrouped(lane, block[4 * fragment + e], block[4 * fragment + 2 + e], 8, 4) for e in (0, 1)]
    # Two fragments make eight outputs, and each lane of a quad holds both sums of outputs t and t + 4.
    first = 8 * fragment + 2 * half
    gating, gated = (_regrouped(lane, block[first + part], block[first + 4 + part], 4, 1) for part in (0, 1))
    return [[gating[e], gated[e]] for e in (0, 1)]


def _regrouped(lane: Expr, low: Expr, high: Expr, count: int, apart: int) -> list[Expr]:
    """Of `count` lanes that lie `apart`, lane i has values i and i + count, and gets 2i and 2i + 1."""
    place = ir.mod(ir.div(lane, apart), count)
    is_odd, is_upper = ir.equal(ir.mod(place, 2), 1), place >= count // 2
    # Even lanes send their low value first, and odd lanes their high one.
    source = lane + (2 * ir.mod(place, count // 2) + ir.div(place, count // 2) - place) * apart
    first = isa.as_float(isa.shuffle(isa.as_word(ir.select(is_odd, high, low)), source))
    second = isa.as_float(isa.shuffle(isa.as_word(ir.select(is_odd, low, high)), source ^ apart))
    return [ir.select(is_upper, second, first), ir.select(is_upper, first, second)]
