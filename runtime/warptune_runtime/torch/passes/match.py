"""A group of a graph's nodes that one call of an op replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.obstacles import obstacle
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.ops.base import Call, NoPlanError, Plan
from warptune_runtime.torch.passes.graph import modes_of, name_of_layer, swap_in, value_of, values_of
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped

AxisOrder = tuple[int, ...] | None


@dataclass
class Match:
    call: Any
    """A `Call`, with nodes in place of its tensors."""
    nodes: list[fx.Node]
    """The product's node, then each one that the call includes."""
    place: fx.Node
    """The node before which every operand is ready."""
    members: Sequence[fx.Node] = ()
    """If it joins several layers, the first node of each."""
    columns: dict[fx.Node, Callable[[fx.Node], fx.Node]] = field(default_factory=dict)
    """If its result stands for several of `nodes`: for each, what makes that node from the result."""
    order: AxisOrder = None
    """The axes of the result from the outermost in memory, if the call would not store them that way."""

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(map(name_of_layer, self.members or self.nodes[:1])))

    @property
    def name(self) -> str:
        """Joined layers go by all their names, as in `self_attn.q_proj+k_proj+v_proj`."""
        first, *others = self.layers
        parent = first[: first.rfind(".") + 1]
        return "+".join([first, *(name.removeprefix(parent) for name in others)]) or "model"


class Resolver:
    """Plans a match on Dynamo's fake tensors, and says whether the table can serve it."""

    any_size = False
    """Whether a kernel must serve every size, even where the graph has only one."""
    trains = False
    """Whether a layer may need gradients."""

    def __init__(self, table: KernelTable) -> None:
        self.table = table

    def resolve(self, match: Match) -> tuple[Call, Plan, Route]:
        """Raises `NoPlanError` if no kernel can compute it."""
        results = [value_of(node) for node in match.columns or match.nodes[-1:]]
        if not all(isinstance(result, private.FakeTensor) for result in results):
            raise NoPlanError("an operand is of a tensor subclass, or inside a torch.func transform")
        if getattr(value_of(match.nodes[0]), "requires_grad", False) and not any(
            result.requires_grad for result in results
        ):
            raise NoPlanError("gradients are turned off between its steps")
        with modes_of(match.nodes[0], max(results, key=lambda result: result.requires_grad)):
            call = unwrapped(values_of(match.call))
            if (reason := self.obstacle(call)) and not call.is_required:
                raise NoPlanError(reason)
            return (call := call.autocast()), *self.table.resolve(call, self.any_size)

    def obstacle(self, call: Call) -> str | None:
        return obstacle(call.tensors())

    def can_plan(self, match: Match) -> bool:
        try:
            self.resolve(match)
        except NoPlanError:
            return False
        return True

    def offers(self, match: Match) -> bool:
        try:
            return self.table.offers(*self.resolve(match)[1:], self.any_size)
        except NoPlanError:
            return False


def _construct(graph: fx.Graph, fields: Any) -> fx.Node:
    """A node that makes this named tuple, leaving out the fields that have their defaults."""
    defaults = fields._field_defaults
    given = {
        name: value
        for name, value in fields._asdict().items()
        if name not in defaults or value != defaults[name]
    }
    if "epilogue" in given:
        given["epilogue"] = _construct(graph, given["epilogue"])
    return graph.call_function(type(fields), (), given)


def replace(graph: fx.Graph, matches: Sequence[Match], emit: Callable[[Match, fx.Node], fx.Node]) -> None:
    """Put in each match's place the node that `emit` makes of the match and of the node of its call."""
    replacements: dict[fx.Node, fx.Node] = {}
    for match in sorted(matches, key=lambda match: match.place):
        with graph.inserting_before(match.place):
            call = fx.map_arg(match.call, lambda node: replacements.get(node, node))
            result = emit(match, _construct(graph, call))
            made = {node: cut(result) for node, cut in match.columns.items()} or {match.nodes[-1]: result}
        replacements.update(made)
        for node, replacement in made.items():
            swap_in(replacement, node)
        for node in reversed(match.nodes):
            graph.erase_node(node)
