"""Moves rotary embeddings, with any norm of each head and the write to the KV cache, into q, k and v."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.effects import is_only_read, nothing_writes, only_reads, reshaped_in_place
from warptune_runtime.torch.passes.epilogues import spellings
from warptune_runtime.torch.passes.fusions import FusedLayers, Fusion, Member, Operands
from warptune_runtime.torch.passes.graph import is_call, swap_in, value_of
from warptune_runtime.torch.passes.layouts import order_of, restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match
from warptune_runtime.torch.passes.norms import Norm, find_norms, is_one_of
from warptune_runtime.torch.passes.rotations import (
    CacheWrite,
    Rotation,
    cache_write,
    column_slices,
    position_source,
    rotation_of,
    split_into_heads,
)

_QUANTISED_HEAD = 128
"""With quantised weights, only a head of a multiple of this has both values of each pair in one thread."""

Tables = dict[tuple[object, ...], fx.Node]
"""The cosines and sines that have been spread over the rows, by the arguments of `table_rows`."""


@dataclass(frozen=True)
class _Context:
    """What is known of the whole graph."""

    matches: Sequence[Match]
    norms: Mapping[fx.Node, Norm]
    """The RMSNorms, by their inputs."""
    taken: set[fx.Node]
    """The nodes that other rewrites remove."""
    reshaped: set[fx.Node]
    shared: Tables

    def is_ready(self, operands: Sequence[fx.Node], place: fx.Node) -> bool:
        return all(each < place and each not in self.taken and each not in self.reshaped for each in operands)


@dataclass(frozen=True)
class _Cached:
    writes: tuple[CacheWrite, CacheWrite]
    start: fx.Node
    value_nodes: Sequence[fx.Node]


@dataclass(frozen=True, eq=False)
class RotaryFusion(Fusion):
    rotations: tuple[Rotation, Rotation]
    """Of the queries and the keys."""
    cached: _Cached | None
    members: Sequence[Member]
    shared: Tables | None
    """None if the tables may change between layers."""

    @property
    def name(self) -> str:
        return "rotary and KV cache" if self.cached else "rotary"

    @property
    def nodes(self) -> Sequence[fx.Node]:
        of_cache = (
            [*self.cached.value_nodes, *(each.node for each in self.cached.writes)] if self.cached else []
        )
        return [*self.rotations[0].nodes, *self.rotations[1].nodes, *of_cache]

    def operands(self, member: Member, further: Sequence[fx.Node]) -> Operands:
        first, tables, after = self.rotations[0], {} if self.shared is None else self.shared, []
        batch, tokens, _, dim = first.split.shape
        for table in (first.cos, first.sin):
            shape = (1,) * (4 - value_of(table).dim()) + value_of(table).shape
            own = shape[0], shape[3 - first.split.head_axis], dim
            if (arguments := (_unsqueezed(table), own, (batch, tokens, dim))) not in tables:
                tables[arguments] = table.graph.call_function(table_rows, arguments)
            after.append(tables[arguments])
        after += [each.split.norm.weight for each in self.rotations if each.split.norm]
        if not self.cached:
            return Operands(after=after)
        position = first.cos.graph.call_function(torch.reshape, (self.cached.start, (1,)))
        return Operands(after=[*after, position], caches=[each.cache for each in self.cached.writes])

    def hand_over(self, further: Sequence[fx.Node]) -> None:
        for rotation, rows in zip(self.rotations, further, strict=False):
            result, split = rotation.nodes[-1], rotation.split
            with result.graph.inserting_before(result):
                arguments = rows, split.shape, split.head_axis, order_of(value_of(result))
                swap_in(result.graph.call_function(as_heads, arguments), result)
        for write in self.cached.writes if self.cached else ():
            write.node.replace_all_uses_with(write.cache)


def rotary_fusions(graph: fx.Graph, matches: Sequence[Match], layers: FusedLayers) -> list[Fusion]:
    joined = [(each, parts) for each in matches if len(parts := _parts(each)) == 3]
    norms = {each.x: each for each in (find_norms(graph) if joined else ()) if each.kind == "rms_norm"}
    taken = {node for each in matches for node in each.nodes}
    taken |= {node for each in layers.chosen for node in each.nodes}
    found: list[Fusion] = []
    context = _Context(matches, norms, taken, reshaped_in_place(graph), {})
    for match, parts in joined:
        with contextlib.suppress(NoPlanError):
            found += filter(None, [_fusion(match, parts, context, layers)])
    return found


def _parts(match: Match) -> Sequence[fx.Node]:
    """The nodes that stand side by side in its result: joined layers, or the slices of a single one."""
    is_bare = isinstance(match.call, Linear) and len(match.nodes) == 1
    return column_slices(match.nodes[0]) if is_bare else list(match.columns)


def _fusion(
    match: Match, parts: Sequence[fx.Node], context: _Context, layers: FusedLayers
) -> RotaryFusion | None:
    splits = [split_into_heads(each, context.norms) for each in parts[:2]]
    q, k = (split and rotation_of(split) for split in splits)
    if not q or not k or not _are_alike(q, k):
        return None
    widths = [value_of(each).shape[-1] for each in parts]
    tables = [_unsqueezed(each) for each in (q.cos, q.sin)]
    operands = [*tables, *(each.split.norm.weight for each in (q, k) if each.split.norm)]
    own = [*match.nodes, *parts[:2], *q.nodes, *k.nodes]
    if widths[1] != widths[2] or not context.is_ready(operands, match.place):
        return None
    if not context.reshaped.isdisjoint([*own, q.cos, q.sin]) or not nothing_writes(
        match.place, max(own), own
    ):
        return None
    cached, norm = _cached(match, parts[2], k, own, context), q.split.norm
    member = layers.member(
        match, last="rotary", epsilon=norm and norm.epsilon, head_norm=bool(norm), kv_heads=k.split.shape[2],
        head_dim=(dim := k.split.shape[3]), cache_length=cached and value_of(cached.writes[0].cache).shape[2],
    )  # fmt: skip
    if not member.is_on_hopper_or_cpu or (member.key.workload.weights and (norm or dim % _QUANTISED_HEAD)):
        return None
    return RotaryFusion((q, k), cached, [member], context.shared if all(map(_is_constant, tables)) else None)


def _is_constant(table: fx.Node) -> bool:
    """It may be a view, and change with the tensor that it views."""
    value = value_of(table)
    return all(is_only_read(node, value) for node in table.graph.nodes if _shares_memory(node, [value]))


def _shares_memory(node: fx.Node, tensors: Sequence[Tensor]) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and any(private.is_alias(value, each) for each in tensors)


def _are_alike(q: Rotation, k: Rotation) -> bool:
    forms = [
        (x.cos, x.sin, x.split.head_axis, x.split.shape[3], x.split.norm and x.split.norm.epsilon)
        for x in (q, k)
    ]
    return forms[0] == forms[1]


def _cached(
    match: Match, third: fx.Node, k: Rotation, own: Sequence[fx.Node], context: _Context
) -> _Cached | None:
    """The kernel writes the caches earlier than the model did, so nothing may look at them meanwhile."""
    v = split_into_heads(third, {})
    keys, values = cache_write(k.nodes[-1], k.split), v and cache_write(v.nodes[-1], v)
    if not v or not keys or not values or keys.position is not values.position:
        return None
    counter, caches = position_source(keys.position), [value_of(each.cache) for each in (keys, values)]
    # If the position is worked out before the layer, it or the counter may have changed since.
    start = keys.position if keys.position < match.place else counter
    if not context.is_ready([start, keys.cache, values.cache], match.place):
        return None
    if not context.reshaped.isdisjoint([third, *v.nodes]):
        return None
    if value_of(start).dtype != torch.int64 or value_of(start).device != caches[0].device:
        return None
    if caches[0].shape != caches[1].shape or private.is_alias(*caches):
        return None
    if not all(_is_as_given(each.cache, match.place) for each in (keys, values)):
        return None
    last = max(keys.node, values.node)
    # A cache counts its tokens in place, once it has worked out their positions.
    counts = [each for each in counter.users if each.target == "add_" and each.args[0] is counter]
    counts = [each for each in counts if counter is not keys.position and each > keys.position]
    if not nothing_writes(match.place, last, [*own, *counts, keys.node, values.node]):
        return None
    between = {each for each in last.graph.nodes if not each < match.place and each < last} - {
        keys.node,
        values.node,
    }
    read = [each for node in between for each in node.all_input_nodes]
    # A kernel may read its operands later than the model did, as when it also adds a residual.
    fx.map_arg([each.call for each in context.matches if each.place in between], read.append)
    if any(_shares_memory(each, caches) for each in read):
        return None
    return _Cached((keys, values), start, v.nodes)


def _is_as_given(cache: fx.Node, place: fx.Node) -> bool:
    """Whether it is an input that nothing has written to yet. Inductor picks the strides of any other."""
    views = [node for node in cache.graph.nodes if node < place and _shares_memory(node, [value_of(cache)])]
    users = (user for node in views for user in node.users if user < place)
    return not all(map(is_call, views)) and all(map(only_reads, users))


def _unsqueezed(table: fx.Node) -> fx.Node:
    """The table before it got an axis for the heads, which each layer adds for itself."""
    return _unsqueezed(table.all_input_nodes[0]) if is_one_of(table, spellings("unsqueeze")) else table


def table_rows(table: Tensor, own: Sequence[int], shape: Sequence[int]) -> Tensor:
    """A row for each token of each sequence, from a table whose batch, tokens and columns are `own`."""
    return table.reshape(own).expand(shape).contiguous().view(-1, shape[-1])


def as_heads(rows: Tensor, shape: Sequence[int], head_axis: int, order: AxisOrder) -> Tensor:
    return restrided(rows.view(shape).transpose(head_axis, 2), order)
