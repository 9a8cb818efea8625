"""Finds what transformers' models do to q, k and v: a norm of each head, the rotation, and the KV cache."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from warptune_runtime.torch import private
from warptune_runtime.torch.passes.epilogues import PRODUCTS, spellings
from warptune_runtime.torch.passes.graph import is_plain_inference, only_user, value_of
from warptune_runtime.torch.passes.norms import SUMS, Norm, is_one_of, other_operand

_NEGATIONS = (*spellings("neg"), operator.neg)
_SPLITS = (*spellings("split"), *spellings("chunk"))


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


def column_slices(layer: fx.Node) -> list[fx.Node]:
    """The slices of its last axis from left to right, if they cover it and nothing else reads it."""
    whole, split = value_of(layer), only_user(layer)
    parts = split.users if split and is_one_of(split, _SPLITS) else layer.users
    if not all(each.target is operator.getitem and _has_rows_of(value_of(each), whole) for each in parts):
        return []
    slices = sorted(parts, key=lambda each: value_of(each).storage_offset())
    starts = [value_of(each).storage_offset() - whole.storage_offset() for each in slices]
    ends = itertools.accumulate(value_of(each).shape[-1] for each in slices)
    return slices if [0, *ends] == [*starts, whole.shape[-1]] else []


def _has_rows_of(part: Any, whole: Tensor) -> bool:
    is_view = isinstance(part, Tensor) and private.is_alias(part, whole)
    return is_view and (part.shape[:-1], part.stride()) == (whole.shape[:-1], whole.stride())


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
    # Phi-3 can rotate part of a head. For all of it, it still cuts off an empty rest and appends it again.
    cut = _cut(x, dim) if len(x.users) == 2 else []
    x = cut[0] if cut else x
    straight = next((user for user in x.users if is_one_of(user, PRODUCTS)), None)
    if straight is None or len(x.users) != 3 or not (halves := _cut(x, dim // 2)):
        return None
    negated = only_user(halves[1])
    if not negated or not is_one_of(negated, _NEGATIONS) or not (turned := _cat_of(negated, halves[0])):
        return None
    crossed, result = only_user(turned), only_user(straight)
    if not crossed or not result:
        return None
    tables = other_operand(straight, PRODUCTS, x), other_operand(crossed, PRODUCTS, turned)
    if only_user(crossed) is not result or other_operand(result, SUMS, straight) is not crossed:
        return None
    if not all(isinstance(each, fx.Node) and _is_table(value_of(each), split) for each in tables):
        return None
    last = _cat_of(result, cut[1]) if cut else result
    if last is None or value_of(last).requires_grad:
        return None
    nodes = {*split.nodes, *cut, straight, *halves, negated, turned, crossed, result, last}
    return Rotation(split, *tables, sorted(nodes))


def _cut(x: fx.Node, at: int) -> list[fx.Node]:
    """`x[..., :at]` and `x[..., at:]`, if the graph has both."""
    sides = [(x, (..., slice(None, at))), (x, (..., slice(at, None)))]
    found = [
        user for side in sides for user in x.users if user.target is operator.getitem and user.args == side
    ]
    return found if [each.args for each in found] == sides else []


def _cat_of(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """`cat((first, second), -1)`, if nothing else reads them."""
    cat = only_user(first)
    if cat is None or cat.target is not torch.cat or only_user(second) is not cat:
        return None
    given: dict[str, Any] = dict(zip(("tensors", "dim"), cat.args, strict=False)) | cat.kwargs
    is_along_rows = given.keys() == {"tensors", "dim"} and given["dim"] in (-1, 3)
    return cat if is_along_rows and list(given["tensors"]) == [first, second] else None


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
