"""Finds the normalisations of a graph, however they are spelt."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.passes.effects import arguments_of, reshaped_in_place
from warptune_runtime.torch.passes.epilogues import PRODUCTS, spellings
from warptune_runtime.torch.passes.graph import is_call, only_user, value_of

_PARAMETERS = {
    "layer_norm": ("input", "normalized_shape", "weight", "bias", "eps"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
    "group_norm": ("input", "num_groups", "weight", "bias", "eps"),
}
_CALLS = {getattr(home, kind): kind for kind in _PARAMETERS for home in (functional, torch)}
_CASTS = ("to", "float", "type_as", "type", "half", "bfloat16")
SUMS = (*spellings("add"), operator.add)
_QUOTIENTS = (*spellings("div"), operator.truediv)
_POWERS = (*spellings("pow"), operator.pow)


@dataclass(frozen=True)
class Norm:
    kind: str
    """`layer_norm` or `rms_norm` over the last axis, or `group_norm`."""
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    epsilon: float
    nodes: Sequence[fx.Node]
    """In order. The last is the result, and nothing outside reads any other."""
    groups: int = 0

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def parameters(self) -> tuple[fx.Node, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)


def find_norms(graph: fx.Graph) -> Iterator[Norm]:
    """Those that need no gradient, and whose input, parameters and result have one 16-bit dtype."""
    reshaped = reshaped_in_place(graph)
    for node in filter(is_call, graph.nodes):
        norm = _called(node) if node.target in _CALLS else _spelt_out(node)
        if not norm or not reshaped.isdisjoint([norm.x, *norm.parameters, *norm.nodes]):
            continue
        if type(norm.epsilon) is float and _is_plain(norm):
            yield norm


def _is_plain(norm: Norm) -> bool:
    x, *others = values = [value_of(node) for node in (norm.x, norm.result, *norm.parameters)]
    if not all(isinstance(each, private.FakeTensor) for each in values) or others[0].requires_grad:
        return False
    if x.dtype not in (torch.float16, torch.bfloat16):
        return False
    length = x.shape[1 if norm.groups else -1]
    return (
        all(each.dtype == x.dtype and each.device == x.device for each in others)
        and all(each.shape == (length,) for each in others[1:])
        and others[0].shape == x.shape
    )


def _called(node: fx.Node) -> Norm | None:
    kind = _CALLS[node.target]
    given: dict[str, Any] = dict(zip(_PARAMETERS[kind], node.args, strict=False)) | node.kwargs
    if given.get("eps") is None:
        # RMSNorm's default is that of the type that it computes in.
        given["eps"] = torch.finfo(torch.float32).eps if kind == "rms_norm" else 1e-5
    weight, bias, shape = given.get("weight"), given.get("bias"), given.get("normalized_shape", [0])
    if weight is None or (bias is None and kind == "group_norm") or not isinstance(shape, Sequence):
        return None
    groups = given.get("num_groups", 0)
    if len(shape) != 1 or type(groups) is not int:
        return None
    return Norm(kind, given["input"], weight, bias, given["eps"], [node], groups)


def is_one_of(node: object, targets: Sequence[object]) -> bool:
    return isinstance(node, fx.Node) and is_call(node) and node.target in targets


def _is_cast(node: object) -> bool:
    return is_one_of(node, _CASTS) and value_of(node).device == value_of(node.args[0]).device  # type: ignore[attr-defined]


def other_operand(node: fx.Node | None, targets: Sequence[object], known: fx.Node) -> Any:
    """For `known * other` in either order, or whatever else `targets` name. Otherwise None."""
    if node is None or not is_one_of(node, targets) or node.kwargs or len(node.args) != 2:
        return None
    first, second = node.args
    return second if first is known else first if second is known else None


def _spelt_out(root: fx.Node) -> Norm | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight` in float32, with casts at any point."""
    if not is_one_of(root, spellings("rsqrt")) or root.kwargs or not is_one_of(shifted := root.args[0], SUMS):
        return None
    assert isinstance(shifted, fx.Node)
    mean = next(iter(shifted.all_input_nodes))
    if not _is_row_mean(mean) or (wide := _squared(squares := mean.all_input_nodes[0])) is None:
        return None
    if value_of(wide).dtype != torch.float32 or not _is_cast(wide):
        return None
    x, scaled = wide.all_input_nodes[0], only_user(root)
    # T5 multiplies x itself, which the product widens just as the cast does.
    if scaled is None or other_operand(scaled, PRODUCTS, root) not in (wide, x):
        return None
    nodes = [wide, squares, mean, shifted, root, *_with_casts(scaled)]
    weighted = only_user(nodes[-1])
    if not isinstance(weight := other_operand(weighted, PRODUCTS, nodes[-1]), fx.Node):
        return None
    assert weighted
    if _is_cast(weight) and value_of(weight).dtype == torch.float32 and only_user(weight):
        nodes.append(weight)
        weight = weight.args[0]
    norm = Norm("rms_norm", x, weight, None, other_operand(shifted, SUMS, mean), sorted([*nodes, weighted]))
    if value_of(weighted).dtype == torch.float32 and _is_cast(cast := only_user(weighted)):
        norm = replace(norm, nodes=[*norm.nodes, cast])  # type: ignore[list-item]
    dtypes = {value_of(node).dtype for node in norm.nodes}
    is_closed = all(user in norm.nodes for node in norm.nodes[:-1] for user in node.users)
    return norm if is_closed and dtypes <= {torch.float32, value_of(x).dtype} else None


def _with_casts(node: fx.Node) -> list[fx.Node]:
    user = only_user(node)
    return [node, *_with_casts(user)] if user and _is_cast(user) and user.args[0] is node else [node]


def _is_row_mean(node: fx.Node) -> bool:
    if not is_one_of(node, spellings("mean")):
        return False
    given = dict(zip(("input", "dim", "keepdim"), node.args, strict=False)) | node.kwargs
    last = value_of(node).dim() - 1
    is_last = given.get("dim") in (-1, last, (-1,), [-1])
    return given.keys() == {"input", "dim", "keepdim"} and is_last and given["keepdim"] is True


def _squared(node: fx.Node) -> fx.Node | None:
    if len(node.all_input_nodes) != 1 or node.kwargs:
        return None
    [x] = node.all_input_nodes
    is_square = (
        is_one_of(node, spellings("square"))
        or (is_one_of(node, _POWERS) and node.args == (x, 2))
        or other_operand(node, PRODUCTS, x) is x
    )
    return x if is_square else None


def source_of(node: fx.Node) -> fx.Node:
    """The earliest node with the same values, past idle casts, copies and dropouts, and factors of one."""
    while is_call(node) and node.args and isinstance(before := node.args[0], fx.Node):
        is_idle = (
            _is_cast(node)
            or node.target == "contiguous"
            or (node.target is functional.dropout and arguments_of(node)["training"] is False)
            or (node.target in (*PRODUCTS, *_QUOTIENTS) and node.args[1:] == (1,) and not node.kwargs)
        )
        if not is_idle or not isinstance(value_of(before), Tensor):
            break
        if value_of(before).dtype != value_of(node).dtype:
            break
        node = before
    return node
