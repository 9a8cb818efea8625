"""Extends a product by the steps after it: a batch normalisation, a sum and an activation, in that order."""

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional

from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.effects import arguments_of, nothing_writes
from warptune_runtime.torch.passes.graph import is_call, only_user, value_of
from warptune_runtime.torch.passes.match import Match

Step = dict[str, Any]
"""Fields of an `Epilogue`."""


def spellings(name: str) -> list[object]:
    """A function of `torch`, and the method as a graph names it."""
    return [getattr(torch, name), getattr(torch.Tensor, name), name]


_aten = torch.ops.aten
_ACTIVATIONS: dict[object, str] = {
    **dict.fromkeys([*spellings("relu"), *spellings("relu_"), functional.relu, _aten.relu.default], "relu"),
    **dict.fromkeys([*spellings("sigmoid"), *spellings("sigmoid_"), functional.sigmoid], "sigmoid"),
    **dict.fromkeys([functional.gelu, _aten.gelu.default], "gelu"),
    functional.silu: "silu",
}
PRODUCTS = (*spellings("mul"), operator.mul)
SUMS = [*spellings("add"), operator.add, _aten.add.Tensor]
SUMS_IN_PLACE = ["add_", operator.iadd]
_RESHAPES = [*spellings("reshape"), *spellings("flatten"), "view", "unflatten"]
_DROPOUTS = [functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d]


def with_epilogues(match: Match, claimed: Collection[fx.Node]) -> list[Match]:
    """The match with each epilogue that it could have, from the longest to none."""
    found = [_unflattened(match, claimed) or match]
    for read in (_norm, _sum, activation) if isinstance(match.call, Linear | Conv | ConvTranspose) else ():
        if longer := _extended(found[-1], read, claimed):
            found.append(longer)
    return [*found[:0:-1], match]


def _unflattened(match: Match, claimed: Collection[fx.Node]) -> Match | None:
    """`layer(x.view(-1, k)).view(*x.shape[:-1], n)` as `layer(x)`. transformers' `Conv1D` is written so."""
    rows, product = match.call.x, match.nodes[-1]
    view = only_user(product)
    if not isinstance(match.call, Linear) or view is None or only_user(rows) is not product:
        return None
    if not all(_is_reshape(each) and each not in claimed for each in (rows, view)):
        return None
    x, flat, out, viewed = map(value_of, (rows.args[0], rows, product, view))
    fits = sym_eq((x.shape[-1:], viewed.shape), (flat.shape[-1:], x.shape[:-1] + out.shape[-1:]))
    if not statically_known_true(fits) or (x.dtype, out.dtype) != (flat.dtype, viewed.dtype):
        return None
    # `reshape` may have copied x, and the kernel reads x itself.
    if not nothing_writes(rows, product, ()):
        return None
    return replace(match, call=match.call._replace(x=rows.args[0]), nodes=[product, view])


def _is_reshape(node: fx.Node) -> bool:
    return is_call(node) and node.target in _RESHAPES and not node.kwargs


def _extended(
    match: Match, read: Callable[[fx.Node, fx.Node], Step | None], claimed: Collection[fx.Node]
) -> Match | None:
    nodes, place = list(match.nodes), match.place
    while (user := only_user(nodes[-1])) and user not in claimed and is_call(user):
        nodes.append(user)
        if user.target in _DROPOUTS and arguments_of(user)["training"] is False:
            continue
        if (step := read(user, nodes[-2])) is None:
            return None
        if len(user.all_input_nodes) > 1:
            # The kernel then runs later than the product did, and reads the product's operands only there.
            if not nothing_writes(place, user, nodes):
                return None
            place = user
        call = match.call._replace(epilogue=match.call.epilogue._replace(**step))
        return replace(match, call=call, nodes=nodes, place=place)
    return None


def _norm(node: fx.Node, value: fx.Node) -> Step | None:
    if node.target is not functional.batch_norm:
        return None
    given = arguments_of(node)
    norm = tuple(given[name] for name in ("running_mean", "running_var", "weight", "bias"))
    if given["input"] is not value or given["training"] is not False or None in norm:
        return None
    return {"norm": norm, "epsilon": given["eps"]}


def _sum(node: fx.Node, value: fx.Node) -> Step | None:
    if node.kwargs or len(node.args) != 2 or len(node.all_input_nodes) != 2:
        return None
    first, second = node.args
    if node.target in SUMS or (node.target in SUMS_IN_PLACE and first is value):
        return {"addend": second if first is value else first}
    return None


def activation(node: fx.Node, value: fx.Node) -> Step | None:
    name = _ACTIVATIONS.get(node.target)
    if name is None or node.all_input_nodes != [value] or node.kwargs.keys() - {"inplace", "approximate"}:
        return None
    return {"activation": "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name}
