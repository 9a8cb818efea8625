"""Joins the linear layers of a graph that share an input: q, k and v, or a gate and what it gates."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from warptune_runtime.torch.passes.effects import nothing_writes
from warptune_runtime.torch.passes.epilogues import PRODUCTS, activation, spellings
from warptune_runtime.torch.passes.graph import constant_factor, is_call, only_user, value_of
from warptune_runtime.torch.passes.match import Match
from warptune_schemas.matmul import MAX_PARTS

Accepts = Callable[[Match], bool]

_GATES = {"silu": "swiglu", "gelu_tanh": "geglu"}
_REACH = 8
"""How far apart two siblings may be and still join. An adapter's layers stand between q, k and v."""


def join_gates(siblings: Sequence[Match], accepts: Accepts) -> list[Match]:
    """These layers of one input, with each gate and what it gates as one."""
    found = list(siblings)
    for members, gate, steps in list(_gated(siblings)):
        if (match := _joined(members, gate, steps)) and accepts(match):
            found = [*(each for each in found if all(each is not member for member in members)), match]
    return found


def join_side_by_side(siblings: Sequence[Match], accepts: Accepts) -> list[Match]:
    """These layers of one input, in as few groups as `accepts` allows."""
    found, rest = [], list(siblings)
    while rest:
        first, *others = rest[:_REACH]
        groups = (
            [first, *some]
            for count in range(MAX_PARTS - 1, 0, -1)
            for some in itertools.combinations(others, count)
        )
        joined = (
            (group, match) for group in groups if (match := _joined(group, None, [])) and accepts(match)
        )
        group, match = next(joined, ([first], first))
        rest = [each for each in rest if all(each is not member for member in group)]
        found.append(match)
    return found


def _gate_of(gating: fx.Node, gated: fx.Node) -> tuple[str, list[fx.Node]] | None:
    """For `activation(gating) * gated`, where nothing else reads them: the gate, and its two nodes."""
    step, product = only_user(gating), only_user(gated)
    if step is None or product is None or not (is_call(step) and is_call(product)):
        return None
    gate = _GATES.get((activation(step, gating) or {}).get("activation", ""))
    is_product = product.target in PRODUCTS and not product.kwargs and set(product.args) == {step, gated}
    return (gate, [step, product]) if gate and is_product and only_user(step) is product else None


def _gated(siblings: Sequence[Match]) -> Iterator[tuple[list[Match], str, list[fx.Node]]]:
    """The layers with the gating one first, the gate's name, and the nodes that apply it."""
    for first, second in itertools.permutations(siblings, 2):
        if found := _gate_of(first.nodes[-1], second.nodes[-1]):
            yield [first, second], *found
    for match in siblings:
        if found := _gated_halves(match.nodes[-1]):
            yield [match], *found


def _gated_halves(whole: fx.Node) -> tuple[str, list[fx.Node]] | None:
    """As in `gate, up = layer(x).chunk(2, dim=-1)`."""
    chunk = only_user(whole)
    if chunk is None or not is_call(chunk) or chunk.target not in spellings("chunk"):
        return None
    how = dict(zip(("input", "chunks", "dim"), chunk.args, strict=False)) | chunk.kwargs
    if how.get("chunks") != 2 or how.get("dim", 0) not in (-1, value_of(whole).dim() - 1):
        return None
    halves = {user.args[1]: user for user in chunk.users if user.target is operator.getitem}
    if len(chunk.users) != 2 or halves.keys() != {0, 1} or not (found := _gate_of(halves[0], halves[1])):
        return None
    return found[0], [chunk, *halves.values(), *found[1]]


def _joined(members: Sequence[Match], gate: str | None, steps: Sequence[fx.Node]) -> Match | None:
    """It runs where the first layer did, so every operand must be ready there and stay as it is."""
    nodes, calls = sorted([*(each.nodes[0] for each in members), *steps]), [each.call for each in members]
    if (
        len(
            {
                (bool(each.formats), value_of(member.nodes[0]).dtype)
                for each, member in zip(calls, members, strict=True)
            }
        )
        > 1
    ):
        return None
    fields = {
        name: sum((getattr(each, name) for each in calls), ())
        for name in ("weights", "biases", "formats", "scales")
    }
    operands = [node for name in ("weights", "biases", "scales") for node in fields[name] if node is not None]
    late = [node for node in operands if node > nodes[0]]
    if any(node.op != "get_attr" for node in late) or not nothing_writes(nodes[0], nodes[-1], nodes):
        return None
    for node in late:
        nodes[0].prepend(node)
    firsts, start = [each.nodes[0] for each in members], 0
    match = Match(calls[0]._replace(gate=gate, **fields), nodes, nodes[0], firsts)
    for node in () if gate else firsts:
        width = int(value_of(node).shape[-1])
        match.columns[node] = functools.partial(_columns, start, width, _only_attention_reads(node))
        start += width
    return match


def _columns(start: int, width: int, may_be_strided: bool, whole: fx.Node) -> fx.Node:
    columns = whole.graph.call_function(torch.narrow, (whole, -1, start, width))
    # Inductor fuses the copy into any kernel of its own. A clone stays one even where it has a single row.
    dense: dict[str, Any] = {"memory_format": torch.contiguous_format}
    return columns if may_be_strided else whole.graph.call_function(torch.clone, (columns,), dense)


def _only_attention_reads(node: fx.Node, is_split: bool = False) -> bool:
    """Through views that split the features into heads and reorder the axes, as a slice of columns allows.

    A product with a number is a new tensor, whose strides are the same either way.
    """

    def is_harmless(user: fx.Node) -> bool:
        if user.target in ("view", "reshape", "unflatten"):
            return not is_split and _splits_features(node, user) and _only_attention_reads(user, True)
        if user.target in ("transpose", "permute", "contiguous"):
            return _only_attention_reads(user, True)
        if constant_factor(user):
            return True
        return user.target in (functional.scaled_dot_product_attention, "size", "dim")

    return all(map(is_harmless, node.users))


def _splits_features(node: fx.Node, view: fx.Node) -> bool:
    before, after = value_of(node), value_of(view)
    return bool(
        after.dim() == before.dim() + 1
        and statically_known_true(math.prod(after.shape[-2:]) == before.shape[-1])
    )
