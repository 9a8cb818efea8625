"""Fuses the layers of a small module in eager, on a graph that Dynamo traces and guards.

Whenever Dynamo's guards fail or it cannot trace the module, the module's own Python runs.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.obstacles import PLAIN, are_dense, obstacle
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends.interception import is_tracing_block, running
from warptune_runtime.torch.ops.base import Call
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.passes.layers import find_layers
from warptune_runtime.torch.passes.layouts import restrided, set_layouts
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver, replace

UNTRACED = object()
"""What `Block.run` returns if the module's own Python has to run."""

_MAX_MATRICES = 8
"""A larger module takes long to trace, and its repeated children share one trace."""
_MAX_TRACES = 12
_MAX_FAILURES = 2
_ARGUMENTS = (bool, int, float, str, *PLAIN)


def block_key(module: nn.Module) -> object | None:
    """What the modules that can share a `Block` have in common. None if this one is not worth tracing."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
        return None
    if any(private.is_experts(type(part)) for part in module.modules()):
        return None  # They have a patch of their own.
    shapes = tuple(tuple(each.shape) for each in (*module.parameters(), *module.buffers()) if each.dim() > 1)
    # Activations can stay channels-last only within one graph, so a convolutional network is traced whole.
    is_convolutional = sum(len(shape) == 4 for shape in shapes) > len(shapes) / 2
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
        self._failures: set[object] = set()

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """A copy traces anew."""
        return Block, (self._name,)

    def run(self, table: KernelTable, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        form = len(args), *kwargs
        result = _replay(entry, module, args, kwargs) if (entry := self._entries.get(form)) else UNTRACED
        if result is not UNTRACED or len(self._failures) >= _MAX_FAILURES:
            return result
        given = [*args, *kwargs.values()]
        tensors = [each for each in given if isinstance(each, Tensor)]
        if (
            not _can_trace_now(module, tensors)
            or (shapes := tuple(each.shape for each in tensors)) in self._failures
        ):
            return UNTRACED
        entry = entry or types.FunctionType(private.renamed(_entry.__code__, self._name), globals())
        is_plain = bool(tensors) and all(type(each) in _ARGUMENTS for each in given)
        if not (is_plain and self._traces < _MAX_TRACES and _trace(entry, table, module, args, kwargs)):
            self._failures.add(shapes)
            return UNTRACED
        self._entries[form], self._traces = entry, self._traces + 1
        return _replay(entry, module, args, kwargs)


def _replay(entry: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a graph whose guards hold. The wrapper of `torch.compile` takes more host time than fusing saves."""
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
) -> bool:
    """Whether Dynamo now has a graph for this call that is worth running."""
    fused = []

    def backend(graph: fx.GraphModule, _: object) -> Callable[..., Any]:
        if not _fuse(graph, table):
            raise _StopError
        fused.append(graph)
        return _stopping_while_tracing(private.forward_of(graph))

    # A kernel takes one size of image, and symbolic sizes would only slow the trace down.
    dynamic = None if any(each.dim() == 4 for each in module.parameters()) else True
    # The user's code runs on fake tensors, and may fail in any way. Its own Python then says how.
    with contextlib.suppress(Exception), _tracing():
        torch.compile(entry, backend=backend, fullgraph=True, dynamic=dynamic)(module, args, kwargs)
    return bool(fused)


def _can_trace_now(module: nn.Module, tensors: Sequence[Tensor]) -> bool:
    if private.dispatch_mode_count() or private.is_compiler_at_work() or not are_dense(tensors):
        return False
    if obstacle([*tensors, next(module.parameters(), None)]):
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


def _stopping_while_tracing(forward: Callable[..., Any]) -> Callable[..., Any]:
    """So that an error of the real call cannot be taken for one of tracing."""

    def run(*inputs: Any) -> Any:
        if running.is_tracing_block:
            raise _StopError
        return forward(*inputs)

    return run


def _fuse(module: fx.GraphModule, table: KernelTable) -> bool:
    """Rewrite the graph. Returns whether it then does less than the module's Python."""
    graph, resolver = module.graph, Resolver(table, any_size=True)
    layers = find_layers(graph, resolver, is_eager=True)
    # What is left in the graph is intercepted as it runs.
    matches = [match for match in layers.matches if resolver.can_plan(match)]
    set_layouts(graph, matches, is_eager=True)
    keeps_layout = any(
        isinstance(match.call, Conv | ConvTranspose)
        and match.call.prefers_channels_last
        and resolver.offers(match)
        for match in matches
    )

    def emit(match: Match, call: fx.Node) -> fx.Node:
        return graph.call_function(_run_layer, (call, tuple(match.layers), match.order))

    replace(graph, matches, emit)
    module.recompile()
    # A bare product has no patch of its own, and so takes the slower way through the dispatcher.
    gains = (len(match.nodes) > 1 or getattr(match.call, "is_kn", False) for match in matches)
    return keeps_layout or any(gains)


def _run_layer(call: Call, paths: Sequence[str], order: AxisOrder) -> Tensor:
    scope = running.scope
    assert scope is not None
    out = scope.table.run(call, (scope.name, paths))
    if out is None:
        out = private.without_interception(call.on_pytorch)
    return out if order is None else restrided(out, order)
