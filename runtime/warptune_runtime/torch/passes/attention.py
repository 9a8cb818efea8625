"""Finds the calls of attention that a kernel could serve: those of 16 bits, for inference."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from warptune_runtime.torch.ops.attention import Attention, attend_in_groups
from warptune_runtime.torch.passes.attention_calls import (
    arguments_of_call,
    is_inference,
    may_change_calls,
    unrepeated,
)
from warptune_runtime.torch.passes.graph import value_of, values_of
from warptune_runtime.torch.passes.match import Match

_TARGETS = (
    functional.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default,
    attend_in_groups,
)  # fmt: skip


def attention_matches(graph: fx.Graph) -> Iterator[Match]:
    for node in graph.nodes if may_change_calls(graph) else ():
        if node.target not in _TARGETS or not is_inference(given := arguments_of_call(node)):
            continue
        if (dtype := value_of(node).dtype) not in (torch.float16, torch.bfloat16):
            continue
        # A kernel reads shared heads and a broadcast mask as they are, so Inductor drops their copies.
        key, value = (unrepeated(node, given) or [given["key"], given["value"]])[:2]
        mask = given.get("attn_mask")
        if mask is not None and mask is node.prev and mask.target == "contiguous":
            mask = mask.args[0]
        has_other_mask = mask is not None and value_of(mask).dtype not in (torch.bool, dtype)
        if has_other_mask and all(value_of(each).dtype == dtype for each in (given["query"], key, value)):
            continue  # The graph does not show whether autocast converts it.
        # The kernel has these built in, so the graph must be guarded on them.
        is_causal, scale = values_of((given.get("is_causal"), given.get("scale")))
        settings = bool(is_causal), None if scale is None else float(scale)
        tensors: tuple[Any, Any, Any, Any] = given["query"], key, value, mask
        yield Match(Attention(*tensors, *settings), [node], node)
