"""Writes out the calls of PyTorch's attention layers, each a single node that hides its projections."""

import operator
from typing import Any

from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.obstacles import GRADIENT
from warptune_runtime.torch.ops.attention_layers import COMPOSITES
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.passes.graph import modes_of, value_of
from warptune_runtime.torch.passes.layouts import order_of, restrided


def expand_attention(node: fx.Node, name: str, trains: bool) -> None:
    """Replace a call of one of `COMPOSITES` by its parts. Raises `NoPlanError` if it has to stay."""
    inputs, result = node.all_input_nodes, private.tree_leaves(value_of(node))[0]
    is_tuple = isinstance(value_of(node), tuple | list)
    if result.requires_grad and not trains:
        raise NoPlanError(GRADIENT)
    if not isinstance(result, private.FakeTensor):
        raise NoPlanError("its attention has tensor subclasses")
    if is_tuple and any(user.target is not operator.getitem for user in node.users):
        raise NoPlanError("its attention's results are used as a whole")

    def composite(*values: Any) -> Any:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__
        )
        outs = COMPOSITES[name](functional.linear, *args, **kwargs)
        out, *others = outs if is_tuple else [outs]
        return out if order_of(out) == order_of(result) else restrided(out, order_of(result)), *others

    with modes_of(node, result):
        traced = make_fx(composite, pre_dispatch=True)(*map(value_of, inputs))
        parts, values = traced.graph, fx.Interpreter(traced, garbage_collect_values=False)
        if result.requires_grad:
            # The tracer's own examples do not say which of them need gradients.
            values.run(*map(value_of, inputs))
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        outs: Any = node.graph.graph_copy(parts, copies)
    for part, copy in copies.items():
        if part.op != "placeholder":
            value = values.env.get(part, part.meta.get("val"))
            copy.meta = {"example_value": value, "nn_module_stack": _owner(copy, node)}
    for user, out in [(user, outs[user.args[1]]) for user in node.users] if is_tuple else [(node, outs[0])]:
        user.replace_all_uses_with(out)
        user.graph.erase_node(user)
    if is_tuple:
        node.graph.erase_node(node)


def _owner(part: fx.Node, whole: fx.Node) -> dict[str, tuple[str, type]]:
    """A projection goes by the name of the module that holds its weight."""
    for source in filter(None, map(private.source_of, part.all_input_nodes)):
        if "._parameters[" in source and "out_proj" not in source:
            return {source: (source.partition("._parameters[")[0], object)}
    return dict(whole.meta.get("nn_module_stack", {}))
