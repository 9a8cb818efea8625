"""Gives each result the strides that PyTorch would, unless nothing in the graph can see them.

The rest of the graph was traced with those strides, and a view may depend on them. Where they are hidden, a
convolution's result stays channels-last, and a sum stays in rows though its first term was transposed.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.attention import Attention
from warptune_runtime.torch.ops.base import example_of
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.passes.graph import is_call, name_of_call, only_user, value_of
from warptune_runtime.torch.passes.match import Match

_HIDING = {"layer_norm", "linear", "contiguous", "size", "dim", "any", "all"}
"""The result of each is the same, strides and all, whatever its operand's strides."""
_PASSING = {
    "relu", "sigmoid", "tanh", "add", "iadd", "sub", "isub", "mul", "imul", "div", "truediv", "pow", "rsqrt",
    "clamp", "mean", "to", "float", "half", "bfloat16", "cat", "concat", "relu6", "leaky_relu", "prelu",
    "elu",
    "gelu", "silu", "mish", "hardtanh", "hardswish", "hardsigmoid", "batch_norm", "dropout", "dropout2d",
    "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "isinf", "isnan",
    "dropout3d", "max_pool3d", "avg_pool3d", "adaptive_avg_pool3d",
}  # fmt: skip
"""Each takes any strides and is no view, but its result's strides follow its operands'."""


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory. Examples of symbolic sizes decide, and add no guard."""
    strides, sizes = (list(map(example_of, each)) for each in (tensor.stride(), tensor.shape))
    return tuple(sorted(range(tensor.dim()), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def restrided(tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    """The tensor with its axes in this order in memory."""
    if order is None:
        return tensor
    return tensor.permute(*order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def is_made_contiguous(node: fx.Node) -> bool:
    """Whether its only use is as in `out.transpose(1, 2).contiguous()`, which hides its strides."""
    if (user := only_user(node)) is None:
        return False
    name = name_of_call(user) if _is_stock(user) else ""
    # Unlike `view`, `reshape` takes any strides.
    if name in ("transpose", "permute", "reshape"):
        return is_made_contiguous(user)
    return user.target is restrided or name == "contiguous"


def hidden_strides(graph: fx.Graph, matches: Sequence[Match]) -> set[fx.Node]:
    """The nodes whose strides nothing can see, once these matches have been replaced."""
    replaced = {node for match in matches for node in match.nodes}
    hidden: set[fx.Node] = set()

    def hides(user: fx.Node) -> bool:
        name = name_of_call(user).removesuffix("_") if _is_stock(user) else ""
        if name == "flatten" and user not in replaced:
            return _flattens_single_pixels(user)
        return user in replaced or name in _HIDING or (name in _PASSING and user in hidden)

    for node in reversed(graph.nodes):
        if all(map(hides, node.users)):
            hidden.add(node)
    return hidden


def _flattens_single_pixels(node: fx.Node) -> bool:
    """Whether it turns images of one pixel into rows, which are the same view in either layout."""
    images, rows = value_of(node.all_input_nodes[0]), value_of(node)
    is_one_pixel = images.dim() > 3 and all(type(size) is int and size == 1 for size in images.shape[2:])
    return is_one_pixel and order_of(rows) == (0, 1)


def _is_stock(node: fx.Node) -> bool:
    name, target = name_of_call(node), node.target
    if not is_call(node) or node.kwargs.get("out") is not None or node.kwargs.get("return_indices"):
        return False
    if isinstance(target, private.OpOverload):
        return target.namespace == "aten"
    return isinstance(target, str) or any(
        target is getattr(home, name, None) for home in (torch, functional, operator)
    )


def set_layouts(graph: fx.Graph, matches: Sequence[Match], is_eager: bool) -> None:
    """Tell each match how to store its result, and each convolution whether to run channels-last.

    Inductor picks the layouts between convolutions by itself, so under it every one runs channels-last. In
    eager, a lone convolution keeps its layout, as its kernel rearranges the operands faster than PyTorch.
    """
    hidden, held = hidden_strides(graph, matches), set[fx.Node]()
    convolutions = {
        match.nodes[-1]: match for match in matches if isinstance(match.call, Conv | ConvTranspose)
    }
    for node in graph.nodes:
        if node in hidden and (node in convolutions or not held.isdisjoint(node.all_input_nodes)):
            held.add(node)
    for match in (match for match in matches if not match.columns):
        last, order = match.nodes[-1], order_of(value_of(match.nodes[-1]))
        is_in_rows = order == tuple(sorted(order))
        if isinstance(match.call, Attention):
            match.order = None if last in hidden or is_made_contiguous(last) else order
            continue
        if last not in convolutions:
            match.order = None if is_in_rows or last in hidden else order
            continue
        follows = match.call.x in held
        stays = is_eager and last in hidden and (follows or _feeds_convolution(last, convolutions))
        # Inductor stores what a backward pass needs with the strides that it was traced with.
        stays |= last in hidden and value_of(last).requires_grad
        prefers = not is_eager or stays or follows
        match.call = match.call._replace(is_planar=is_in_rows and not stays, prefers_channels_last=prefers)
        match.order = None if is_in_rows or stays or order == (0, *range(2, len(order)), 1) else order


def _feeds_convolution(node: fx.Node, convolutions: dict[fx.Node, Match]) -> bool:
    inside = {each for match in convolutions.values() for each in match.nodes}
    waiting, seen = list(node.users), set()
    while waiting:
        if (user := waiting.pop()) in inside:
            return True
        if user not in seen and name_of_call(user).removesuffix("_") in _PASSING:
            seen.add(user)
            waiting += user.users
    return False
