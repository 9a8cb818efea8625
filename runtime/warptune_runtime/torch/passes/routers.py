"""Rewrites a router's `topk` as a sort, which Inductor fuses with the softmax before it.

`topk` itself stays with PyTorch, which takes two slow launches for it.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, fx

from warptune_runtime.torch.ops.moe import Experts
from warptune_runtime.torch.passes.graph import is_call, name_of_call, value_of
from warptune_runtime.torch.passes.match import Match

_DEVICE = "cuda"
"""There `topk` breaks ties as a stable sort does. On a CPU it does not, and Inductor has no sort."""
_MOST_EXPERTS = 128
_BETWEEN = ("getitem", "view", "reshape", "to")


def sort_in_routers(matches: Sequence[Match]) -> None:
    for node in (cast(fx.Node, match.call.ids) for match in matches if isinstance(match.call, Experts)):
        while name_of_call(node) in _BETWEEN:
            node = node.all_input_nodes[0]
        is_topk = is_call(node) and node.target in (torch.topk, "topk") and "out" not in node.kwargs
        if is_topk and value_of(node)[0].device.type == _DEVICE:
            node.op, node.target = "call_function", top_by_sorting


def top_by_sorting(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, ...]:
    """`torch.topk`, with its names for the arguments."""
    if type(count := input.shape[dim]) is not int or count > _MOST_EXPERTS:
        return torch.topk(input, k, dim, largest, sorted)
    ranked = input.sort(stable=True, dim=dim, descending=largest)
    return tuple(each.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for each in ranked)
