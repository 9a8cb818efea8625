"""Finds the layers of Dynamo's graph, each fused as far as the table has kernels for."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.marker import NO_TABLE, product
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for, tables
from warptune_runtime.torch.ops.attention_layers import COMPOSITES
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.functions import FUNCTIONS, NAMES, read_call
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.attention import attention_matches, check_mask
from warptune_runtime.torch.passes.effects import reshaped_in_place
from warptune_runtime.torch.passes.epilogues import with_epilogues
from warptune_runtime.torch.passes.experts import expert_calls, match_experts
from warptune_runtime.torch.passes.graph import is_call, name_of_call, name_of_layer, weights_of
from warptune_runtime.torch.passes.joined_layers import Accepts, join_gates, join_side_by_side
from warptune_runtime.torch.passes.match import Match, Resolver
from warptune_runtime.torch.passes.stock_attention import expand_attention

_RESHAPED = "its input or its result is later reshaped in place, as by transpose_"


@dataclass
class Layers:
    matches: list[Match] = field(default_factory=list)
    refusals: list[tuple[str, Miss]] = field(default_factory=list)
    """The products that no kernel can compute, with the names of their layers."""

    def refuse(self, node: fx.Node, error: NoPlanError) -> None:
        self.refusals.append((name_of_layer(node) or "model", miss_for(error)))


def unmark(graph: fx.Graph) -> list[KernelTable]:
    """Turn an optimised model's markers back into PyTorch's functions. Returns the tables that they name."""
    owners = {}
    for node in graph.find_nodes(op="call_function", target=product):
        table_name, name, *args = node.args
        if table_name != NO_TABLE:
            owners[table_name] = tables[table_name]
        if name in FUNCTIONS:
            node.target, node.args = FUNCTIONS[name], tuple(args)
    return list(owners.values())


def find_layers(graph: fx.Graph, resolver: Resolver, is_eager: bool) -> Layers:
    """In eager, layers are not joined side by side, as parting their results would take further launches."""
    layers = Layers()
    for node, name in list(_products(graph)):
        if name in COMPOSITES:
            try:
                expand_attention(node, name, resolver.trains)
            except NoPlanError as error:
                layers.refuse(node, error)
    by_input: dict[object, list[Match]] = defaultdict(list)
    for match in _bare_matches(graph, layers):
        is_joinable = isinstance(match.call, Linear) and not match.call.is_kn
        by_input[match.call.x if is_joinable else id(match)].append(match)
    reshaped = reshaped_in_place(graph)
    claimed = reshaped | {user for node in reshaped for user in node.users}
    for siblings in by_input.values():
        # A pack may have only the fused or only the joined form. With neither, the best form is the miss.
        orders = [(resolver.offers, False), *[(resolver.offers, True)] * (not is_eager)]
        ways = (
            _fuse(siblings, accepts, claimed, not is_eager, joins_first) for accepts, joins_first in orders
        )
        first = next(ways)
        best = (
            first
            if all(map(resolver.offers, first))
            else max([first, *ways], key=lambda way: _served(way, resolver))
        )
        if not is_eager and not _served(best, resolver):
            best = _fuse(siblings, resolver.can_plan, claimed, True, False)
        claimed.update(node for match in best for node in match.nodes)
        layers.matches += best
    # No kernel of attention is batch-invariant, and in eager PyTorch's own call costs the host less.
    for match in () if is_eager or resolver.table.is_batch_invariant else attention_matches(graph, claimed):
        try:
            check_mask(match)
            resolver.resolve(match)
        except NoPlanError as error:
            # No tuning could serve it, so the report names it and the coverage does not count it.
            resolver.table.refuse(match.name, Miss(str(error), is_allowed=True))
        else:
            layers.matches.append(match)
    layers.matches.sort(key=lambda match: match.nodes[0])
    return layers


def _served(matches: list[Match], resolver: Resolver) -> int:
    return sum(len(match.members) or 1 for match in matches if resolver.offers(match))


def _fuse(
    siblings: list[Match], accepts: Accepts, claimed: set[fx.Node], joins: bool, joins_first: bool
) -> list[Match]:
    """One way to serve these layers of one input."""
    if isinstance(siblings[0].call, Linear) and not siblings[0].call.is_kn:
        siblings = join_gates(siblings, lambda match: claimed.isdisjoint(match.nodes) and accepts(match))
    done = [match for match in siblings if match.members]
    rest = [match for match in siblings if not match.members]
    if joins_first:
        rest = join_side_by_side(rest, accepts)
    bare: list[Match] = []
    taken = claimed | {node for match in done for node in match.nodes}
    for match in rest:
        longest = match if match.members else next(filter(accepts, with_epilogues(match, taken)[:-1]), match)
        taken.update(longest.nodes)
        (bare if longest is match and not match.members else done).append(longest)
    return done + (join_side_by_side(bare, accepts) if joins else bare)


def _products(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Each node that may multiply, with the name of its function."""
    for node in filter(is_call, graph.nodes):
        is_named = isinstance(node.target, str) or str(node.target).startswith("aten.")
        name = name_of_call(node) if is_named else NAMES.get(node.target, "")
        if node.target is product:
            yield node, str(node.args[1])
        elif name in FUNCTIONS:
            yield node, name


def _bare_matches(graph: fx.Graph, layers: Layers) -> Iterator[Match]:
    inside_experts: set[fx.Node] = set()
    for nodes in expert_calls(graph):
        inside_experts.update(nodes)
        try:
            yield match_experts(nodes)
        except NoPlanError as error:
            layers.refuse(nodes[0], error)
    weights, reshaped = weights_of(graph), reshaped_in_place(graph)
    for node, name in _products(graph):
        is_own = node.target is product
        if name in COMPOSITES or (not is_own and node in inside_experts):
            continue
        # A product of weights alone, such as an adapter's two factors, is a weight and no layer.
        operands = [] if node in weights else [each for each in node.all_input_nodes if each in weights]
        try:
            call = read_call(name, node.args[2 * is_own :], node.kwargs, operands.__contains__)
            if call is not None and not is_own and not reshaped.isdisjoint([node, *node.all_input_nodes]):
                raise NoPlanError(_RESHAPED)
        except NoPlanError as error:
            layers.refuse(node, error)
            continue
        if call is not None:
            yield Match(call, [node], node)
