"""Fuses the layers of a small module in eager, on a graph that Dynamo traces and guards.

Whenever Dynamo's guards fail or it cannot trace the module, the module's own Python runs.
"""

import contextlib
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.obstacles import PLAIN, are_dense, obstacle
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends.fidelity import Binding, bindings_of, is_faithful, still_hold
from warptune_runtime.torch.frontends.interception import is_tracing_block, running
from warptune_runtime.torch.ops.attention_layers import COMPOSITES
from warptune_runtime.torch.ops.base import Call, example_of
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.graph import name_of_call, value_of
from warptune_runtime.torch.passes.layers import find_layers
from warptune_runtime.torch.passes.layouts import restrided, set_layouts
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver, replace

UNTRACED = object()
"""What `Block.run` returns if the module's own Python has to run."""

_MAX_MATRICES = 8
"""A larger module takes long to trace, and its repeated children share one trace."""
_MIN_SAVED_ELEMENTS = 2**23
_MANY_STEPS = 8
"""Dynamo's guards cost the host as much as this many small launches, or a pass over so many elements."""
_MAX_TRACES = 12
_MAX_FAILURES = 2
_ARGUMENTS = (bool, int, float, str, *PLAIN)


def block_key(module: nn.Module) -> object | None:
    """What the modules that can share a `Block` have in common. None if this one is not worth tracing."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return None
    if isinstance(module, nn.Embedding) or any(private.is_experts(type(part)) for part in module.modules()):
        return None  # Expert layers have a patch of their own.
    tensors = itertools.filterfalse(is_lazy, (*module.parameters(), *module.buffers()))
    shapes = tuple(tuple(each.shape) for each in tensors if each.dim() > 1)
    # Activations can stay channels-last only within one graph, so a convolutional network is traced whole.
    is_convolutional = sum(len(shape) > 3 for shape in shapes) > len(shapes) / 2
    return (type(module), shapes) if len(shapes) <= _MAX_MATRICES or is_convolutional else None


def _entry(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (is_tracing_block() and private.is_compiler_at_work()):
        return UNTRACED
    return type(module).forward(module, *args, **kwargs)


class _StopError(Exception):
    """Ends a call before anything has run."""


class Block:
    """The traces of all the modules that have one `block_key`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: dict[tuple[object, ...], Callable[..., Any]] = {}
        """A copy of `_entry` for each way of passing the arguments. Dynamo fails on some mixtures of them."""
        self._traces = 0
        self._min_elements = 0
        """Of the first argument. For a smaller one, the graph costs the host more than it saves the GPU."""
        self._failures: set[object] = set()
        self._bindings: set[Binding] = set()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy traces anew."""
        return Block, (self._name,)

    def run(self, table: KernelTable, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (
            self._min_elements
            and args
            and type(args[0]) is Tensor
            and args[0].numel() < self._min_elements
            and table.survey is None
        ):
            return UNTRACED
        form, given = (len(args), *kwargs), (*args, *kwargs.values())
        tensors = [each for each in given if isinstance(each, Tensor)]
        # Dynamo's guards abort the process on a nested tensor.
        if not (are_dense(tensors) and still_hold(self._bindings)):
            return UNTRACED
        result = _replay(entry, module, args, kwargs) if (entry := self._entries.get(form)) else UNTRACED
        if result is not UNTRACED or len(self._failures) >= _MAX_FAILURES:
            return result
        if (
            not _can_trace_now(module, tensors)
            or (shapes := tuple(each.shape for each in tensors)) in self._failures
        ):
            return UNTRACED
        entry = entry or types.FunctionType(private.renamed(_entry.__code__, self._name), globals())
        is_plain = bool(tensors) and all(type(each) in _ARGUMENTS for each in given)
        can_try = is_plain and self._traces < _MAX_TRACES
        if not can_try or (saved := _trace(entry, table, module, args, kwargs, self._bindings)) is None:
            self._failures.add(shapes)
            return UNTRACED
        self._entries[form], self._traces = entry, self._traces + 1
        if tensors[0].is_cuda and args and args[0] is tensors[0] and saved < math.inf:
            self._min_elements = math.ceil(tensors[0].numel() * _MIN_SAVED_ELEMENTS / max(saved, 1))
        return (
            self.run(table, module, args, kwargs)
            if self._min_elements
            else _replay(entry, module, args, kwargs)
        )


def _replay(entry: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a graph whose guards hold. The wrapper of `torch.compile` costs the host more than fusing saves."""
    previous = private.set_frame_callback(False)
    try:
        return entry(module, args, kwargs)
    finally:
        private.set_frame_callback(previous)


def _trace(
    entry: Callable[..., Any],
    table: KernelTable,
    module: nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    bindings: set[Binding],
) -> float | None:
    """What `_fuse` returns, or None if Dynamo cannot trace the call. The trace adds to `bindings`."""
    savings: list[float] = []

    def backend(graph: fx.GraphModule, _: object, **__: object) -> Callable[..., Any]:
        used = bindings_of(module, graph.graph)
        if not is_faithful(graph.graph, private.traced_code()) or (saved := _fuse(graph, table)) is None:
            raise _StopError
        bindings.update(used)
        private.guard_against_hidden_parameters()
        return _stopping_while_tracing(private.forward_of(graph), lambda: savings.append(saved))

    # Most models see one size of image, and symbolic sizes would slow their traces down.
    dynamic = None if any(each.dim() > 3 for each in module.parameters()) else True
    # The user's code runs on fake tensors, and may fail in any way. Its own Python then says how.
    with contextlib.suppress(Exception), _tracing():
        options: dict[str, Any] = {"guard_filter_fn": _needed_guards}
        torch.compile(entry, backend=backend, fullgraph=True, dynamic=dynamic, options=options)(
            module, args, kwargs
        )
    return next(iter(savings), None)


def _needed_guards(guards: Sequence[Any]) -> list[bool]:
    """Leave out the guards on our own functions, which never change."""
    if any("__wrapped__" in guard.name for guard in guards):
        raise _StopError  # Dynamo traces past `functools.cache`, and so would ignore what that holds.
    return [
        not guard.name.startswith(("G['__import_warptune_runtime", "G['private']", "G['is_tracing_block']"))
        for guard in guards
    ]


def _can_trace_now(module: nn.Module, tensors: Sequence[Tensor]) -> bool:
    if private.dispatch_mode_count() or private.is_compiler_at_work():
        return False
    if obstacle([*tensors, next(module.parameters(), None)]) or any(map(is_lazy, module.parameters())):
        return False
    if any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing():
        return False
    private.set_frame_callback(callback := private.set_frame_callback(None))
    return callback is None


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    running.is_tracing_block = True
    try:
        with (
            torch.compiler.set_stance("default"),
            private.tracing_with_all_guards(_MAX_TRACES + 1),
            private.tracing_as_eager(),
            private.unprofiled(),
        ):
            yield
    finally:
        running.is_tracing_block = False


def _stopping_while_tracing(forward: Callable[..., Any], on_stop: Callable[[], None]) -> Callable[..., Any]:
    """So that an error of the real call cannot be taken for one of tracing."""

    def run(*inputs: Any) -> Any:
        if running.is_tracing_block:
            on_stop()
            raise _StopError
        return forward(*inputs)

    return run


def _fuse(module: fx.GraphModule, table: KernelTable) -> float | None:
    """Rewrite the graph. Returns the elements that it saves a pass over, or None if it is no gain.

    That is infinite if the graph is the better way at any size.
    """
    graph, resolver = module.graph, _EagerResolver(table)
    has_attention = any(name_of_call(node) in COMPOSITES for node in graph.nodes)
    # What is left in the graph is intercepted as it runs.
    matches = list(filter(resolver.can_plan, find_layers(graph, resolver, is_eager=True).matches))
    set_layouts(graph, matches, is_eager=True)
    # PyTorch's profiler would take an `mm` or an `addmm` that the dispatcher passes to us for its own.
    gains = [
        match
        for match in matches
        if len(match.nodes) > 1
        or (getattr(match.call, "prefers_channels_last", False) and resolver.offers(match))
        or (name_of_call(match.nodes[0]) in ("mm", "addmm") and match.layers == [""])
    ]
    if not gains:
        return None
    is_always_better = (
        has_attention
        or sum(len(match.nodes) - 1 for match in gains) >= _MANY_STEPS
        # Only the fused form of a convolution has a kernel for other image sizes.
        or any(isinstance(match.call, Conv | ConvTranspose) or resolver.is_only_way(match) for match in gains)
    )
    saved = sum(example_of(value_of(match.nodes[-1]).numel()) for match in gains)
    replace(
        graph,
        matches,
        lambda match, call: graph.call_function(_run_layer, (call, tuple(match.layers), match.order)),
    )
    # Dynamo would fetch each symbolic size for every call, whether or not the graph reads it.
    for node in graph.find_nodes(op="placeholder"):
        if not node.users and isinstance(value_of(node), torch.SymInt):
            graph.erase_node(node)
    module.recompile()
    return math.inf if is_always_better else saved


class _EagerResolver(Resolver):
    """Dynamo's guards say nothing of our kernels, so a fused one must serve every size."""

    any_size = True

    def offers(self, match: Match) -> bool:
        # A block may fall back to its Python, and a fused kernel rounds differently from its parts.
        could_vary = self.table.is_batch_invariant and isinstance(match.call, Linear) and len(match.nodes) > 1
        return super().offers(match) and (not could_vary or self.is_only_way(match))

    def is_only_way(self, match: Match) -> bool:
        """Whether one of its products has no kernel of its own, as in a pack of format 1."""
        call, _, _ = self.resolve(match)
        return not all(self.table.offers(*self.table.resolve(part, True), True) for part in call.unfused())


def _run_layer(call: Call, paths: Sequence[str], order: AxisOrder) -> Tensor:
    scope = running.scope
    assert scope is not None
    out = scope.table.run(call, (scope.name, paths))
    if not isinstance(out, Tensor):
        out = private.without_interception(call.on_pytorch)
    return out if order is None else private.unviewed(restrided(out, order))
