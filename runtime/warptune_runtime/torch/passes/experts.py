"""Finds transformers' expert layers in Dynamo's graph, where each is some forty calls."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.marker import product
from warptune_runtime.torch.dispatch.obstacles import TRAINING
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.expert_layers import arrangement_of
from warptune_runtime.torch.passes.match import Match

_OF_PARAMETER = "._parameters['{}']"
_UNREAD = "its experts are not called as transformers calls them"


def expert_calls(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """The nodes of each call of such a layer, unless it belongs to an optimised model and is served."""
    calls = defaultdict(list)
    for node in graph.nodes:
        for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
            if node.op not in ("placeholder", "get_attr", "output") and private.is_experts(kind):
                calls[key].append(node)
    return (nodes for nodes in calls.values() if all(node.target is not product for node in nodes))


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def match_experts(nodes: list[fx.Node]) -> Match:
    """Raises `NoPlanError` if the call has to stay as it is."""
    inputs = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes)
    sources = {source: node for node in inputs if (source := private.source_of(node))}
    down = _OF_PARAMETER.format("down_proj")
    if not (path := next((name.removesuffix(down) for name in sources if name.endswith(down)), None)):
        raise NoPlanError(_UNREAD)
    module = private.evaluate_source(path)
    if isinstance(how := arrangement_of(module), str):
        raise NoPlanError(how)
    if module.training:
        raise NoPlanError(TRAINING)
    if private.has_hooks(module) or "forward" in vars(module):
        raise NoPlanError("its experts have hooks or a forward of their own")
    tensors = [sources.get(path + _OF_PARAMETER.format(name)) for name in how.tensors]
    given = [node for node in inputs if node not in tensors and isinstance(_value(node), Tensor)]
    given = [node for node in given if _value(node).dim()]
    hidden = how.sizes(module.down_proj)[1]
    ids = [node for node in given if not _value(node).is_floating_point()]
    x = [node for node in given if node not in ids and _value(node).shape[-1] == hidden]
    weights = [node for node in given if node not in ids + x]
    own = _replaceable(nodes)
    if None in tensors or [len(x), len(ids), len(weights)] != [1, 1, 1] or not own:
        raise NoPlanError(_UNREAD)
    # The kernel's gate has the constants built in, so the graph must be guarded on them.
    for value in map(_value, nodes):
        if isinstance(value, torch.SymFloat):
            float(value)
    operands: list[Any] = [*x, *ids, *weights, *tensors]
    return Match(how.call(*operands), own, own[-1])


def _replaceable(nodes: list[fx.Node]) -> list[fx.Node]:
    """The nodes without the sizes that come first or that later code reads.

    Empty if later code reads any tensor but the last.
    """
    own = {nodes[-1]: None}
    for node in reversed(nodes[:-1]):
        if all(user in own for user in node.users):
            own[node] = None
        elif torch.is_tensor(_value(node)):
            return []
    return list(itertools.dropwhile(lambda node: not torch.is_tensor(_value(node)), reversed(own)))
