"""Finds what transformers' models do to q, k and v: a norm of each head, the rotation, and the KV cache."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from warptune_runtime.torch import private
from warptune_runtime.torch.passes.epilogues import PRODUCTS, spellings
from warptune_runtime.torch.passes.graph import is_plain_inference, only_user, value_of
from warptune_runtime.torch.passes.norms import SUMS, Norm, is_one_of, other_operand

_NEGATIONS = (*spellings("neg"), operator.neg)


@dataclass(frozen=True)
class Split:
    """A layer's result, [batch, tokens, columns], as heads."""

    nodes: Sequence[fx.Node]
    """The views and any norm's nodes. The last is the result."""
    head_axis: int
    """1 or 2. The tokens have the other."""
    norm: Norm | None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Its batch, tokens, heads and head_dim."""
        sizes = value_of(self.nodes[-1]).shape
        return sizes[0], sizes[3 - self.head_axis], sizes[self.head_axis], sizes[3]


@dataclass(frozen=True)
class Rotation:
    """`x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""

    split: Split
    cos: fx.Node
    sin: fx.Node
    nodes: Sequence[fx.Node]
    """With the split's. The last is the result, and nothing outside reads any other."""


@dataclass(frozen=True)
class CacheWrite:
    """`cache.index_copy_(2, position, heads)`, for one token."""

    node: fx.Node
    cache: fx.Node
    position: fx.Node


def split_into_heads(layer: fx.Node, norms: Mapping[fx.Node, Norm]) -> Split | None:
    """`norms` are the graph's RMSNorms, by their inputs."""
    view, rows = only_user(layer), value_of(layer)
    if view is None or not is_one_of(view, ("view", "reshape", "unflatten")) or rows.dim() != 3:
        return None
    heads = value_of(view)
    if heads.dim() != 4 or heads.shape[:2] != rows.shape[:2] or heads.dtype != rows.dtype:
        return None
    nodes, head_axis, norm = [view], 2, None
    while True:
        last = nodes[-1]
        if norm is None and last in norms and set(last.users) <= set(norms[last].nodes):
            nodes += (norm := norms[last]).nodes
        elif (user := only_user(last)) and _swaps_tokens_and_heads(user):
            nodes, head_axis = [*nodes, user], 3 - head_axis
        else:
            return Split(nodes, head_axis, norm)


def _swaps_tokens_and_heads(node: fx.Node) -> bool:
    return is_one_of(node, spellings("transpose")) and node.args[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3))


def rotation_of(split: Split) -> Rotation | None:
    x, dim = split.nodes[-1], split.shape[3]
    straight = next((user for user in x.users if is_one_of(user, PRODUCTS)), None)
    halves = {_half(user, dim): user for user in x.users}
    if straight is None or len(x.users) != 3 or not {0, 1} <= halves.keys():
        return None
    negated, turned = only_user(halves[1]), only_user(halves[0])
    if not negated or not turned or not is_one_of(negated, _NEGATIONS) or only_user(negated) is not turned:
        return None
    given: dict[str, Any] = dict(zip(("tensors", "dim"), turned.args, strict=False)) | turned.kwargs
    if turned.target is not torch.cat or given.keys() != {"tensors", "dim"} or given["dim"] not in (-1, 3):
        return None
    crossed, result = only_user(turned), only_user(straight)
    if not crossed or not result or list(given["tensors"]) != [negated, halves[0]]:
        return None
    tables = other_operand(straight, PRODUCTS, x), other_operand(crossed, PRODUCTS, turned)
    if only_user(crossed) is not result or other_operand(result, SUMS, straight) is not crossed:
        return None
    if not all(isinstance(each, fx.Node) and _is_table(value_of(each), split) for each in tables):
        return None
    if value_of(result).requires_grad:
        return None
    nodes = [*split.nodes, straight, halves[0], halves[1], negated, turned, crossed, result]
    return Rotation(split, *tables, sorted(nodes))


def _half(node: fx.Node, dim: int) -> int | None:
    """Which half of the last axis it takes, if any."""
    halves: list[object] = [(..., slice(None, dim // 2)), (..., slice(dim // 2, None))]
    return halves.index(node.args[1]) if node.target is operator.getitem and node.args[1] in halves else None


def _is_table(table: Any, split: Split) -> bool:
    """Whether it has a value for each column of a head, and the same for all heads."""
    x = value_of(split.nodes[-1])
    if not isinstance(table, private.FakeTensor) or (table.dtype, table.device) != (x.dtype, x.device):
        return False
    if not 1 <= table.dim() <= 4 or torch.broadcast_shapes(table.shape, x.shape) != x.shape:
        return False
    shape = (1,) * (4 - table.dim()) + table.shape
    return bool(shape[split.head_axis] == 1 and shape[3] == x.shape[3])


def cache_write(heads: fx.Node, split: Split) -> CacheWrite | None:
    """The write of these heads into a dense cache, if nothing else reads them."""
    batch, tokens, count, dim = split.shape
    node = only_user(heads)
    if not node or not is_one_of(node, ["index_copy_"]) or node.kwargs or (tokens, split.head_axis) != (1, 1):
        return None
    cache, axis, position, source = node.args
    if source is not heads or axis not in (2, -2) or not isinstance(position, fx.Node):
        return None
    assert isinstance(cache, fx.Node)
    stored = value_of(cache)
    is_dense = is_plain_inference(stored) and stored.is_contiguous() and not stored.storage_offset()
    fits = is_dense and (*stored.shape[:2], *stored.shape[3:]) == (batch, count, dim)
    return CacheWrite(node, cache, position) if fits else None


def position_source(position: fx.Node) -> fx.Node:
    """For `torch.arange(1) + start`, that is `start`."""
    for first in position.all_input_nodes:
        is_zero = first.target is torch.arange and first.args == (1,) and "end" not in first.kwargs
        if (
            is_zero
            and only_user(first)
            and isinstance(start := other_operand(position, SUMS, first), fx.Node)
        ):
            return start
    return position
