"""Finds the calls of attention that a kernel could serve: those of 16 bits, for inference."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from warptune_runtime.torch.ops.attention import Attention, attend_in_groups
from warptune_runtime.torch.ops.base import NoPlanError, static_of
from warptune_runtime.torch.passes.attention_calls import (
    arguments_of_call,
    has_odd_mask,
    is_inference,
    may_change_calls,
    unrepeated,
)
from warptune_runtime.torch.passes.effects import nothing_writes
from warptune_runtime.torch.passes.graph import constant_factor, value_of, values_of
from warptune_runtime.torch.passes.match import Match

_TARGETS = (
    functional.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default,
    torch.ops.aten.scaled_dot_product_attention, attend_in_groups,
)  # fmt: skip
_REARRANGING = ("view", "reshape", "unflatten", "transpose", "permute", "contiguous")


def attention_matches(graph: fx.Graph, claimed: Collection[fx.Node]) -> Iterator[Match]:
    """`claimed` are the nodes that other layers replace."""
    for node in graph.nodes if may_change_calls(graph) else ():
        if node.target not in _TARGETS or not is_inference(given := arguments_of_call(node)):
            continue
        if value_of(node).dtype not in (torch.float16, torch.bfloat16):
            continue
        # A kernel reads shared heads and a broadcast mask as they are, so Inductor drops their copies.
        key, value = (unrepeated(node, given) or [given["key"], given["value"]])[:2]
        mask = given.get("attn_mask")
        if mask is not None and mask is node.prev and mask.target == "contiguous":
            mask = mask.args[0]
        # The kernel has these built in, so the graph must be guarded on them.
        is_causal, scale = values_of((given.get("is_causal"), given.get("scale")))
        is_causal, scale = bool(is_causal), None if scale is None else float(scale)
        width = static_of(value_of(given["query"]).shape[-1])
        (query, first), (key, second) = (
            _before_copies(each, node, claimed, may_scale=bool(width)) for each in (given["query"], key)
        )
        if width and first * second != 1:
            scale = first * second * (width**-0.5 if scale is None else scale)
        value = _before_copies(value, node, claimed, may_scale=False)[0]
        tensors: tuple[Any, Any, Any, Any] = query, key, value, mask
        yield Match(Attention(*tensors, is_causal, scale), [node], node)


def check_mask(match: Match) -> None:
    if has_odd_mask(values_of(match.call.tensors()), value_of(match.place).dtype):
        raise NoPlanError("its attention's mask has another dtype than its queries")


def _before_copies(
    operand: fx.Node, call: fx.Node, claimed: Collection[fx.Node], may_scale: bool
) -> tuple[fx.Node, float]:
    """The operand as its projection left it, and the constant factor that the model then applied.

    A kernel takes any strides, and the factor can join the softmax's scale.
    """
    steps, source, factor = [], operand, 1.0
    while source not in claimed:
        if may_scale and (constant := constant_factor(source)):
            factor *= constant
        elif not _rearranges(source):
            break
        steps.append(source)
        source = source.all_input_nodes[0]
    views = [each for each in steps if each.target not in (operator.mul, "contiguous")]
    if views == steps or not nothing_writes(steps[-1], call, steps):
        return operand, 1.0
    for view in reversed(views):
        # The source has other strides than the copy had, so a `view` might fail.
        name, arguments = "reshape" if view.target == "view" else str(view.target), view.args[1:]
        with call.graph.inserting_before(call), value_of(source).fake_mode:
            example = getattr(value_of(source), name)(*values_of(arguments))
            source = call.graph.call_method(name, (source, *arguments))
        source.meta["example_value"] = example
    return (source, factor) if static_of(value_of(source).stride(-1)) == 1 else (operand, 1.0)


def _rearranges(node: fx.Node) -> bool:
    has_dtype = any(isinstance(each, torch.dtype) for each in node.args)
    return node.op == "call_method" and node.target in _REARRANGING and not node.kwargs and not has_dtype
