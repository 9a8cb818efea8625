"""The ways in which a norm moves into the product before it, and sometimes into those after it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, fx

from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.fused import after_rms_norm
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.effects import nothing_writes
from warptune_runtime.torch.passes.fusions import FusedLayers, Fusion, Member, Operands
from warptune_runtime.torch.passes.graph import swap_in, value_of
from warptune_runtime.torch.passes.layouts import order_of, restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match
from warptune_runtime.torch.passes.norms import Norm, find_norms, source_of
from warptune_schemas.steps import row_tile_widths

_MOST_SPLIT_ROWS = 128
"""With more rows, adding up the partial sums in every tile costs more than the norm's own kernel."""
_NAMES = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm", "group_norm": "GroupNorm"}


@dataclass(frozen=True, eq=False)
class NormFusion(Fusion):
    norm: Norm
    members: Sequence[Member]
    """The layer before the norm, and if an RMSNorm is split, those that apply its second half."""

    @property
    def name(self) -> str:
        return _NAMES[self.norm.kind]

    @property
    def nodes(self) -> Sequence[fx.Node]:
        return self.norm.nodes

    def operands(self, member: Member, further: Sequence[fx.Node]) -> Operands:
        if member is not self.members[0]:
            return Operands(before=further[1:])
        return Operands(after=() if self.norm.groups else self.norm.parameters)

    def hand_over(self, further: Sequence[fx.Node]) -> None:
        result, new = self.norm.result, further[0]
        if self.norm.groups:
            # The norm's input may have been replaced since it was found.
            x = result.args[0] if result.args else result.kwargs["input"]
            arguments = x, new, *self.norm.parameters, order_of(value_of(result))
            with result.graph.inserting_before(result):
                new = result.graph.call_function(apply_group_stats, arguments)
        swap_in(new, result)


def norm_fusions(graph: fx.Graph, matches: Sequence[Match], layers: FusedLayers) -> list[Fusion]:
    """A layer takes part in at most one."""
    found: list[Fusion] = []
    free, replaced = list(matches), {node for each in matches for node in each.nodes}
    for norm in (each for each in find_norms(graph) if replaced.isdisjoint(each.parameters)):
        source = source_of(norm.x)
        before = next((each for each in free if each.nodes[-1] is source and not each.columns), None)
        if before is None or not nothing_writes(before.place, norm.result, [*before.nodes, *norm.nodes]):
            continue
        if members := next(_ways(norm, before, free, layers), None):
            found.append(NormFusion(norm, members))
            free = [each for each in free if all(each is not member.match for member in members)]
    return found


def _ways(norm: Norm, before: Match, matches: Sequence[Match], layers: FusedLayers) -> Iterator[list[Member]]:
    """The best comes first."""
    for way in (_group_stats,) if norm.groups else (_split, _whole_rows):
        with contextlib.suppress(NoPlanError):
            if members := way(norm, before, matches, layers):
                yield members


def _can_write_rows(norm: Norm, before: Match) -> bool:
    is_ready = all(each < before.place for each in norm.parameters)
    return isinstance(before.call, Linear) and is_ready and value_of(norm.result).is_contiguous()


def _whole_rows(norm: Norm, before: Match, _: Sequence[Match], layers: FusedLayers) -> list[Member]:
    if not _can_write_rows(norm, before):
        return []
    zeros = ("norm_bias",) if norm.kind == "layer_norm" and not norm.bias else ()
    member = layers.member(before, last=norm.kind, epsilon=norm.epsilon, zeros=zeros)
    fits_a_cluster = row_tile_widths(member.key.workload.extents[2]) and not member.key.workload.weights
    return [member] if fits_a_cluster and member.is_on_hopper_or_cpu else []


def _split(norm: Norm, before: Match, matches: Sequence[Match], layers: FusedLayers) -> list[Member]:
    """The norm's result is never made, so only the inputs of linear layers may read it."""
    readers = [each for each in matches if each.call.x is norm.result and isinstance(each.call, Linear)]
    products = {node for each in readers for node in each.members or each.nodes[:1]}
    if norm.kind != "rms_norm" or not _can_write_rows(norm, before) or not readers:
        return []
    if any(user not in products and user.target not in ("size", "dim") for user in norm.result.users):
        return []
    operands: list[fx.Node] = []
    fx.map_arg([each.call._replace(x=None) for each in readers], operands.append)
    first = layers.member(before, last="rms_weight")
    after = [layers.member(each, after_rms_norm, epsilon=norm.epsilon) for each in readers]
    return [first, *after] if norm.result not in operands and first.size <= _MOST_SPLIT_ROWS else []


def _group_stats(norm: Norm, before: Match, _: Sequence[Match], layers: FusedLayers) -> list[Member]:
    if not isinstance(before.call, Conv) or value_of(norm.x).dim() != 4:
        return []
    return [layers.member(before, last="group_stats", epsilon=norm.epsilon, norm_groups=norm.groups)]


def apply_group_stats(x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor, order: AxisOrder) -> Tensor:
    """What is left of a GroupNorm. The compiler fuses it with the activation after it."""
    mean, inverse_deviation = stats[..., None, None].unbind(1)
    normed = (x.float() - mean) * inverse_deviation * weight[:, None, None] + bias[:, None, None]
    return restrided(normed.to(x.dtype), order)
