"""`torch.compile(model, backend="warptune")`: our kernels for the products, and Inductor for the rest."""

import contextlib
import importlib.metadata
import math
import os
import sys
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, fx, nn

from warptune_runtime.errors import MissWarning, PackError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch import record
from warptune_runtime.torch.dispatch.coverage import Coverage, Miss
from warptune_runtime.torch.dispatch.custom_op import (
    code_version,
    published_name,
    run_named,
)
from warptune_runtime.torch.dispatch.report import Decision, Report
from warptune_runtime.torch.dispatch.source import Choice, KernelSource
from warptune_runtime.torch.dispatch.survey import Need, Survey
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for
from warptune_runtime.torch.ops.attention import Attention, attend_in_groups
from warptune_runtime.torch.ops.base import Call, NoPlanError, example_of, static_size
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.epilogue import Epilogue
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.moe import Experts
from warptune_runtime.torch.options import Options
from warptune_runtime.torch.pack.source import PackSource
from warptune_runtime.torch.passes.attention_calls import simplify_attention
from warptune_runtime.torch.passes.fp8_fusions import fp8_fusions
from warptune_runtime.torch.passes.fusions import FusedLayers, Rewriter, run_fused_layer
from warptune_runtime.torch.passes.gradients import (
    BackendResolver,
    Planned,
    differentiates_twice,
    products_of,
)
from warptune_runtime.torch.passes.graph import is_parameter, is_static
from warptune_runtime.torch.passes.layers import Layers, find_layers, unmark
from warptune_runtime.torch.passes.layouts import restrided, set_layouts
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver, replace
from warptune_runtime.torch.passes.norm_fusions import apply_group_stats, norm_fusions
from warptune_runtime.torch.passes.rotary_fusions import as_heads, rotary_fusions, table_rows
from warptune_runtime.torch.passes.training_fusions import IN_TRAINED_GRAPHS, TrainedLayers
from warptune_runtime.torch.passes.upsample_fusions import read_upsampling_in_place
from warptune_runtime.torch.passes.variants import Variants
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped

PACK_VARIABLE = "WARPTUNE_PACK"
SOURCES = "warptune.kernel_sources"
"""The entry point group in which the full package offers its tuner, which the runtime cannot import."""
_TAG = "_warptune_tag"
"""The attribute that identifies a weight. A freed one's `id` is reused, and a weak reference to it would
break `torch.utils.swap_tensors`."""
_NOT_FUSED = "warptune fuses no norms or rotary embeddings in this graph: they need dynamic=False"
_NEGATED = "an input of its graph is a negated view, whose sign Inductor would lose"
_UNTRACED = (
    "Dynamo could not trace a checkpoint or an autograd function, as it has a side effect. PyTorch runs any "
    "layers inside, and coverage() cannot count them. For a checkpoint, such as transformers', set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True"
)
_FUSIONS = {"norms": norm_fusions, "rotary": rotary_fusions, "fp8": fp8_fusions}


class BackendOptions(Options):
    pack: Path | None = None
    dependent_launch: bool = True
    fusions: frozenset[Literal["norms", "rotary", "fp8", "training"]] = frozenset(
        {"norms", "rotary", "fp8", "training"}
    )


@dataclass
class CompiledGraph:
    """What one graph runs on kernels, and what it leaves to PyTorch at every call."""

    choices: list[Choice] = field(default_factory=list)
    misses: list[tuple[str, Miss]] = field(default_factory=list)
    weight_tags: set[str] = field(default_factory=set)
    """Of one weight of each model that has run it. Dynamo reuses a graph for all models of one kind."""


_tables: dict[object, KernelTable] = {}
_graphs: list[CompiledGraph] = []
_decisions: dict[object, Decision] = {}
_coverage = Coverage()


def compile_graph(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:  # fmt: skip
    """The backend. `options` holds those of `optimize`, `BackendOptions`, and Inductor's own."""
    from warptune_runtime.torch import private_inductor as inductor
    from warptune_runtime.torch.passes.dependent_launch import dependent_launches

    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    theirs = (given.keys() & set(inductor.list_options())) - BackendOptions.model_fields.keys()
    patches = inductor.list_mode_options(mode or "default") | {name: given.pop(name) for name in theirs}
    ours = BackendOptions.parse(**{"pack": os.environ.get(PACK_VARIABLE) or None} | given)
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    table = _table_for(ours, [owner for part in parts for owner in unmark(part.graph)])
    weights = [at for at, node in enumerate(graph.graph.find_nodes(op="placeholder")) if is_parameter(node)]
    compiled, resolver = CompiledGraph(), BackendResolver(table, differentiates_twice(graph))
    if private.broke_at_a_side_effect():
        warnings.warn(_UNTRACED, MissWarning, stacklevel=1)
    if any(isinstance(each, Tensor) and each.is_neg() for each in example_inputs):
        for part in parts:
            compiled.misses += _all_missed(part.graph, resolver, _NEGATED)
            part.recompile()
        return _counting(graph.forward, compiled, table.coverage, ())
    has_fixed_sizes = is_static(graph)
    for part in parts:
        _use_kernels(part.graph, resolver, ours, has_fixed_sizes, compiled)
        part.recompile()
    # AOTAutograd caches no graph with a function that it does not know, unless it is given a version.
    versions = {f"{each.__module__}.{each.__name__}": code_version() for each in _IN_GRAPHS}
    cacheable = "unsafe_marked_cacheable_functions"
    patches[cacheable] = {**getattr(inductor.config, cacheable), **patches.get(cacheable, {}), **versions}
    launches = dependent_launches if ours.dependent_launch else contextlib.nullcontext

    def compile_part(*args: Any, **kwargs: Any) -> Any:
        """A backward pass is compiled later, when it first runs."""
        with launches():
            return inductor.compile_fx_inner(*args, **kwargs)

    with launches():
        function: Any = inductor.compile_fx(graph, example_inputs, compile_part, patches)
    _graphs.append(compiled)
    return _counting(function, compiled, table.coverage, weights[-1:])


def _table_for(options: BackendOptions, owners: Sequence[KernelTable]) -> KernelTable:
    """`owners` are the tables of any optimised models in the graph, whose kernels and counts it shares."""
    owners = list(dict.fromkeys(owners))
    # A pack is read again once it has been written again.
    written = options.pack.stat() if options.pack and options.pack.is_file() else None
    key = options, written and (written.st_ino, written.st_mtime_ns), *(owner.name for owner in owners)
    if key not in _tables:
        inherited = [source for owner in owners for source in owner.sources]
        if any(owner.is_batch_invariant for owner in owners):
            options = options.model_copy(update={"batch_invariant": True})
        settings = (options.allow_tf32, *(owner.allow_tf32 for owner in owners))
        allow_tf32 = next((each for each in settings if each is not None), None)
        table = KernelTable(
            [*inherited, *_own_source(options, bool(inherited))], allow_tf32, options.batch_invariant
        )
        table.coverage.start(strict=options.strict or any(owner.coverage.is_strict for owner in owners))
        for total in (_coverage, *(owner.coverage for owner in owners)):
            total.parts.append(table.coverage)
        _tables[key] = table
    return _tables[key]


def _own_source(options: BackendOptions, has_others: bool) -> Iterator[KernelSource]:
    if options.pack:
        yield PackSource(
            options.pack, options.batch_invariant if "batch_invariant" in options.model_fields_set else None
        )
    elif tuners := importlib.metadata.entry_points(group=SOURCES, name="tuner"):
        yield tuners["tuner"].load()(options)
    elif os.environ.get(record.VARIABLE):
        yield KernelSource()
    elif not has_others:
        raise PackError(f'the runtime cannot tune, so it needs options={{"pack": FILE}} or {PACK_VARIABLE}')


def _all_missed(graph: fx.Graph, resolver: Resolver, reason: str) -> list[tuple[str, Miss]]:
    layers = find_layers(graph, resolver, is_eager=True)
    plain = (match for match in layers.matches if not match.call.is_required)
    return layers.refusals + [(name, Miss(reason)) for match in plain for name in match.layers]


def _use_kernels(
    graph: fx.Graph,
    resolver: Resolver,
    options: BackendOptions,
    has_fixed_sizes: bool,
    compiled: CompiledGraph,
) -> None:
    """Get the layers' kernels, choose among the fusions, and rewrite the graph."""
    is_exact = has_fixed_sizes and not resolver.table.batch_invariant
    simplify_attention(graph)
    layers, survey = survey_layers(graph, resolver, is_exact)
    decisions = resolver.table.fetch(survey)
    variants = Variants(resolver.table, options.min_speedup)
    if is_exact:
        read_upsampling_in_place(layers.matches, resolver, variants)
    kinds = options.fusions if is_exact else frozenset()
    fused = choose_fusions(graph, layers.matches, resolver, variants, kinds)
    trained = TrainedLayers(graph, resolver, variants)
    if "training" in kinds:
        trained.choose(layers.matches)
    _report(variants.amend(decisions), options.quiet)
    if options.fusions and layers.matches and not options.quiet and not has_fixed_sizes:
        print(_NOT_FUSED, file=sys.stderr)
    compiled.choices += variants.choices
    _replace_layers(graph, resolver, layers, fused, trained, compiled)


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


_IN_GRAPHS: Sequence[Callable[..., Any]] = (
    run_layer, restrided, attend_in_groups, Linear, Conv, ConvTranspose, Experts, Epilogue,
    run_fused_layer, apply_group_stats, table_rows, as_heads, Attention, *IN_TRAINED_GRAPHS,
)  # fmt: skip
"""What the passes put into a graph."""


def _counting(
    function: Callable[..., Any], compiled: CompiledGraph, coverage: Coverage, weights: Sequence[int]
) -> Callable[..., Any]:
    totals: Counter[str] = Counter()
    firsts: dict[str, tuple[str, Miss]] = {}
    for layer, miss in compiled.misses:
        totals[miss.reason] += miss.layers
        firsts.setdefault(miss.reason, (layer, miss))

    def run(*inputs: Any) -> Any:
        for reason, count in totals.items():
            coverage.missed[reason] = coverage.missed.get(reason, 0) + count
        if firsts:
            for layer, miss in firsts.values():
                coverage.announce(layer, miss)
            firsts.clear()
        for at in weights:
            own = vars(inputs[at])
            compiled.weight_tags.add(own.get(_TAG) or own.setdefault(_TAG, uuid.uuid4().hex))
        return private.without_interception(function, *inputs)

    return run


def _report(decisions: Sequence[Decision], is_quiet: bool) -> None:
    """A layer that is compiled again for the same workload is listed once."""
    keyed = {(each.name, each.swapped, each.workload or each.reason): each for each in decisions}
    news = [each for key, each in keyed.items() if key not in _decisions]
    _decisions.update(keyed.items())
    if news and not is_quiet:
        print(Report(tuple(news), math.nan), file=sys.stderr)


def compiled_report() -> Report:
    """The decisions and the coverage of everything that the backend has compiled in this process."""
    return Report(tuple(_decisions.values()), math.nan, _coverage)


def compiled_choices(model: nn.Module | None) -> list[Choice]:
    """The kernels of the graphs that this model has run, or with None, of all graphs."""
    weights = () if model is None else (*model.parameters(), *model.buffers())
    own = {vars(each).get(_TAG) for each in weights}
    # The graphs of a sharded model see only gathered copies of its weights.
    takes_all = model is None or any(hasattr(each, "device_mesh") for each in weights)
    graphs = (graph for graph in _graphs if takes_all or not own.isdisjoint(graph.weight_tags))
    return [choice for graph in graphs for choice in graph.choices]
