"""Runs the passes in order, to put kernels in place of the layers of one of Dynamo's graphs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.custom_op import published_name, run_named
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.dispatch.survey import Need, Survey
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for
from warptune_runtime.torch.ops.attention import Attention, attend_in_groups
from warptune_runtime.torch.ops.base import Call, NoPlanError, example_of, static_size
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.epilogue import Epilogue
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.moe import Experts
from warptune_runtime.torch.passes.attention_calls import simplify_attention
from warptune_runtime.torch.passes.fp8_fusions import fp8_fusions
from warptune_runtime.torch.passes.fusions import FusedLayers, Rewriter, run_fused_layer
from warptune_runtime.torch.passes.gradients import Planned, products_of
from warptune_runtime.torch.passes.layers import Layers, find_layers
from warptune_runtime.torch.passes.layouts import restrided, set_layouts
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver, replace
from warptune_runtime.torch.passes.norm_fusions import apply_group_stats, norm_fusions
from warptune_runtime.torch.passes.rotary_fusions import as_heads, rotary_fusions, table_rows
from warptune_runtime.torch.passes.routers import sort_in_routers, top_by_sorting
from warptune_runtime.torch.passes.training_fusions import IN_TRAINED_GRAPHS, TrainedLayers
from warptune_runtime.torch.passes.upsample_fusions import read_upsampling_in_place
from warptune_runtime.torch.passes.variants import Variants
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped

_FUSIONS = {"norms": norm_fusions, "rotary": rotary_fusions, "fp8": fp8_fusions}


@dataclass
class CompiledGraph:
    """What one graph runs on kernels, and what it leaves to PyTorch at every call."""

    choices: list[Choice] = field(default_factory=list)
    misses: list[tuple[str, Miss]] = field(default_factory=list)
    weight_tags: set[str] = field(default_factory=set)
    """Of one weight of each model that has run it. Dynamo reuses a graph for all models of one kind."""


def use_kernels(
    graph: fx.Graph, resolver: Resolver, compiled: CompiledGraph, is_exact: bool, kinds: Collection[str],
    min_speedup: float,
) -> list[Decision]:  # fmt: skip
    """Get the layers' kernels, choose among these kinds of fusion, and rewrite the graph.

    With `is_exact`, each kernel is for one size. Only then can anything be fused.
    """
    simplify_attention(graph, not resolver.trains)
    layers, survey = survey_layers(graph, resolver, is_exact)
    decisions = resolver.table.fetch(survey)
    variants = Variants(resolver.table, min_speedup)
    if is_exact:
        read_upsampling_in_place(layers.matches, resolver, variants)
    fused = choose_fusions(graph, layers.matches, resolver, variants, kinds if is_exact else ())
    trained = TrainedLayers(graph, resolver, variants)
    if is_exact and "training" in kinds:
        trained.choose(layers.matches)
    compiled.choices += variants.choices
    sort_in_routers(layers.matches)
    _replace_layers(graph, resolver, layers, fused, trained, compiled)
    return variants.amend(decisions)


def choose_fusions(
    graph: fx.Graph, matches: Sequence[Match], resolver: Resolver, variants: Variants,
    kinds: Collection[str] = _FUSIONS,
) -> FusedLayers:  # fmt: skip
    """Those of these kinds that pay, in a graph of fixed sizes whose plain layers have their kernels."""
    fused = FusedLayers(resolver, variants)
    for kind, find in _FUSIONS.items():
        if kind in kinds:
            fused.choose(find(graph, matches, fused))
    return fused


def survey_layers(graph: fx.Graph, resolver: Resolver, is_exact: bool) -> tuple[Layers, Survey]:
    """The graph's layers, and what they ask of the table's sources."""
    with resolver.table.surveying() as survey:
        layers = find_layers(graph, resolver, is_eager=False)
        set_layouts(graph, layers.matches, is_eager=False)
        for match in list(layers.matches):
            try:
                products = products_of(match, resolver)
            except NoPlanError as error:
                layers.refusals.append((match.name, miss_for(error)))
                layers.matches.remove(match)
                continue
            for name, found in products.items():
                if isinstance(found, Miss):
                    layers.refusals.append((name, found))
                elif found and static_size(plan := found.plan) != 0:
                    survey.request(found.call, plan, is_exact, name)
                    survey.layers[Need(name, plan.key, found.route.device, example_of(plan.size))] = None
        for name, miss in layers.refusals:
            survey.refuse(name, miss.reason)
    return layers, survey


def _replace_layers(
    graph: fx.Graph, resolver: Resolver, layers: Layers, fused: FusedLayers, trained: TrainedLayers,
    compiled: CompiledGraph,
) -> None:  # fmt: skip
    """What no kernel serves stays as it was written, for Inductor."""
    compiled.misses += layers.refusals
    kernels = {
        id(match): tuple(
            trained.fused_name(match, at) or _kernel_for(name, found, resolver.table, compiled)
            if isinstance(found, Planned)
            else None
            for at, (name, found) in enumerate(products_of(match, resolver).items())
        )
        for match in layers.matches
        if not fused.takes(match)
    } | dict.fromkeys(fused.roles, ())
    served = [
        match
        for match in layers.matches
        if fused.takes(match) or any(kernels[id(match)]) or trained.hands_over_bias(match)
    ]
    if any(len(kernels[id(match)]) > 1 and not isinstance(match.call, Linear) for match in served):
        # One convolution that stayed as it was would force those before it back to the default layout.
        served = [
            match
            for match in layers.matches
            if fused.takes(match) or any(names := kernels[id(match)]) or len(names) > 1
        ]

    rewriter = Rewriter(graph, fused)

    def emit(match: Match, call: fx.Node) -> fx.Node:
        if fused.takes(match):
            return rewriter.emit(match, call)
        names = kernels[id(match)]
        if len(names) > 1:
            return trained.emit(match, call, names)
        return graph.call_function(run_layer, (call, *names, match.order))

    # A layer that stays needs the strides that it was traced with.
    set_layouts(graph, served, is_eager=False)
    replace(graph, served, emit)
    rewriter.remove_nodes()
    trained.remove_followers()


def _kernel_for(layer: str, product: Planned, table: KernelTable, compiled: CompiledGraph) -> str | None:
    """The name by which the graph calls its route. None if PyTorch runs it at every call."""
    _, plan, route = product
    if (size := static_size(plan)) == 0 and not plan.key.is_required:
        return None
    choice = route.choice_at(size)
    compiled.choices += [each for each in route.choices if size is None or each is choice]
    found = route.pick(size or example_of(plan.size))
    # Falling back at a call costs a copy, so a layer that is optional must win at the size it is traced with.
    is_settled = size or not route.choices or plan.key.is_optional
    if isinstance(found, Miss) and is_settled and not plan.key.is_required:
        compiled.misses.append((layer, found))
        route.record(found)
        return None
    return published_name(route, table.name)


def run_layer(call: Call, name: str, order: AxisOrder) -> Tensor:
    """What the graph calls in place of a match. The compiler traces it into a call of the op."""
    return restrided(run_named(unwrapped(call).autocast(), name), order)


IN_GRAPHS: Sequence[Callable[..., Any]] = (
    run_layer, restrided, attend_in_groups, Linear, Conv, ConvTranspose, Experts, Epilogue,
    run_fused_layer, apply_group_stats, table_rows, as_heads, Attention, top_by_sorting, *IN_TRAINED_GRAPHS,
)  # fmt: skip
"""What the passes put into a graph."""


def all_missed(graph: fx.Graph, resolver: Resolver, reason: str) -> list[tuple[str, Miss]]:
    layers = find_layers(graph, resolver, is_eager=True)
    plain = (match for match in layers.matches if not match.call.is_required)
    return layers.refusals + [(name, Miss(reason)) for match in plain for name in match.layers]
