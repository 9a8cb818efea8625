"""Which nodes of a graph may write to a tensor, so that a pass knows what it may move or evaluate."""

import inspect
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.marker import product
from warptune_runtime.torch.passes.graph import is_call, is_plain_inference, name_of_call

_READ_ONLY_OPERATORS = [
    getattr, operator.getitem, operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv,
    operator.neg, operator.matmul, torch.Size, torch.sym_sum, torch.sym_max, torch.sym_min, product,
]  # fmt: skip
_PURE = {
    "arange", "ones", "zeros", "full", "new_ones", "new_zeros", "getitem", "expand", "view", "reshape",
    "unsqueeze", "to", "bool", "add", "sub", "eq", "ne", "ge", "gt", "le", "lt", "and_", "or_", "invert",
    "diff", "cumsum", "tril", "triu", "__eq__", "__and__", "__or__",
}  # fmt: skip
"""What masks are made with. Each gives the same result whenever it is called."""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """The arguments of a call of a Python function, by name."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def nothing_writes(start: fx.Node, stop: fx.Node, own: Collection[fx.Node]) -> bool:
    """Whether every node between the two, but for `own`, only reads."""
    node = start.next
    while node is not stop:
        if node not in own and not only_reads(node):
            return False
        node = node.next
    return True


def only_reads(node: fx.Node) -> bool:
    """False also for what is not known, and for a change of autocast or of the gradient mode."""
    if not is_call(node):
        return node.op in ("placeholder", "get_attr")
    target, name = node.target, name_of_call(node)
    if target in _READ_ONLY_OPERATORS:
        return True
    if isinstance(target, private.OpOverload):
        return target.namespace == "aten" and not private.is_mutating(target)
    if name.startswith("_") or name.endswith("_") or "out" in node.kwargs:
        return False
    if isinstance(target, str):
        return True
    if target is not getattr(functional, name, None) and not private.is_builtin(target):
        return False
    # With `max_norm`, an embedding rescales its weight.
    return not inspect.isfunction(target) or not any(map(arguments_of(node).get, ("inplace", "max_norm")))


def _is_pure(node: fx.Node) -> bool:
    name = name_of_call(node)
    is_own = node.op == "call_method" or node.target in (getattr(torch, name, 0), getattr(operator, name, 0))
    return name in _PURE and is_own and "out" not in node.kwargs


def is_only_read(node: fx.Node, value: Tensor) -> bool:
    """Through its views too. A tensor's version does not count writes to `data`, or by `_foreach` ops."""
    for user in node.users:
        if user.op != "output" and not _is_pure(user) and not only_reads(user):
            return False
        results = [
            each for each in private.tree_leaves(user.meta.get("example_value")) if torch.is_tensor(each)
        ]
        if not all(isinstance(each, private.FakeTensor) and each.layout == torch.strided for each in results):
            return False
        if any(private.is_alias(each, value) for each in results) and not is_only_read(user, value):
            return False
    return True


def constant_of(node: fx.Node, known: dict[fx.Node, Tensor | None]) -> Tensor | None:
    """The node's tensor, if the graph makes it from nothing and never writes to it. Else None."""
    if node not in known:
        known[node] = None
        value: Any = node.meta.get("example_value")
        if not _is_pure(node) or not is_plain_inference(value) or not is_only_read(node, value):
            return None
        if all(constant_of(each, known) is not None for each in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
            with private.without_dispatch_modes():
                known[node] = function(*args, **kwargs)
    return known[node]


def reshaped_in_place(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose examples show a later shape or strides than they have, as after `transpose_`."""

    def reshapes(node: fx.Node) -> bool:
        name = name_of_call(node)
        op = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
        return op is not None and any(torch.Tag.inplace_view in getattr(op, each).tags for each in op)

    changed = {
        id(each.meta.get("example_value"))
        for node in filter(reshapes, graph.nodes)
        for each in node.all_input_nodes[:1]
    }
    return {node for node in graph.nodes if id(node.meta.get("example_value", node)) in changed}
