"""`torch.compile(model, backend="warptune")`: our kernels for the products, and Inductor for the rest."""

import contextlib
import importlib.metadata
import math
import os
import sys
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, fx, nn

from warptune_runtime.errors import MissWarning, PackError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch import record
from warptune_runtime.torch.dispatch.coverage import Coverage, Miss
from warptune_runtime.torch.dispatch.custom_op import code_version
from warptune_runtime.torch.dispatch.report import Decision, Report
from warptune_runtime.torch.dispatch.source import Choice, KernelSource
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.options import Options
from warptune_runtime.torch.pack.source import PackSource
from warptune_runtime.torch.passes.gradients import BackendResolver, differentiates_twice
from warptune_runtime.torch.passes.graph import is_parameter, is_static
from warptune_runtime.torch.passes.layers import unmark
from warptune_runtime.torch.passes.pipeline import IN_GRAPHS, CompiledGraph, all_missed, use_kernels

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


class BackendOptions(Options):
    pack: Path | None = None
    dependent_launch: bool = True
    fusions: frozenset[Literal["norms", "rotary", "fp8", "training"]] = frozenset(
        {"norms", "rotary", "fp8", "training"}
    )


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
            compiled.misses += all_missed(part.graph, resolver, _NEGATED)
            part.recompile()
        return _counting(graph.forward, compiled, table.coverage, ())
    has_fixed_sizes = is_static(graph)
    is_exact = has_fixed_sizes and not table.batch_invariant
    for part in parts:
        decisions = use_kernels(part.graph, resolver, compiled, is_exact, ours.fusions, ours.min_speedup)
        part.recompile()
        _report(decisions, ours.quiet)
    if ours.fusions and compiled.choices and not ours.quiet and not has_fixed_sizes:
        print(_NOT_FUSED, file=sys.stderr)
    # AOTAutograd caches no graph with a function that it does not know, unless it is given a version.
    versions = {f"{each.__module__}.{each.__name__}": code_version() for each in IN_GRAPHS}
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
