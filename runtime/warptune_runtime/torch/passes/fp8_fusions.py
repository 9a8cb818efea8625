"""Has a layer write the FP8 codes that the next one would otherwise round its input to, by a fixed scale."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.fused import reading_codes, writing_codes
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.effects import nothing_writes
from warptune_runtime.torch.passes.fusions import FusedLayers, Fusion, Member, Operands
from warptune_runtime.torch.passes.match import Match
from warptune_runtime.torch.passes.norms import source_of
from warptune_runtime.torch.passes.variants import Pair, times_of


@dataclass(frozen=True, eq=False)
class Fp8Fusion(Fusion):
    members: Sequence[Member]

    @property
    def name(self) -> str:
        return "FP8 quantising"

    @property
    def nodes(self) -> Sequence[fx.Node]:
        return ()

    def operands(self, member: Member, further: Sequence[fx.Node]) -> Operands:
        return Operands(rows=further) if further else Operands(after=self.members[1].match.call.scales[:1])

    def hand_over(self, further: Sequence[fx.Node]) -> None:
        """Nothing else reads the codes."""

    def compared(self, pairs: Sequence[Pair]) -> tuple[float, float] | None:
        """The quantiser is a launch of the second layer's own kernel, so no vendor time is needed."""
        apart, fused = ([times_of(pair[side]) for pair in pairs] for side in (0, 1))
        if not all(apart) or not all(fused):
            return None
        return sum(each.own_us for each in apart if each), sum(each.own_us for each in fused if each)


def fp8_fusions(graph: fx.Graph, matches: Sequence[Match], layers: FusedLayers) -> list[Fusion]:
    """A layer writes codes for at most one other, and then reads none itself."""
    linear = [each for each in matches if isinstance(each.call, Linear)]
    free, found = {each.nodes[-1]: each for each in linear if not each.columns}, list[Fusion]()
    for after in (each for each in linear if each.call.scales and len(each.call.weights) == 1):
        before, scale = free.get(source_of(after.call.x)), after.call.scales[0]
        if not before or scale > before.place:
            continue
        if not nothing_writes(before.place, after.place, [*before.nodes, *after.nodes]):
            continue
        with contextlib.suppress(NoPlanError):
            found.append(
                Fp8Fusion([layers.member(before, writing_codes), layers.member(after, reading_codes)])
            )
            del free[before.nodes[-1]], free[after.nodes[-1]]
    return found
