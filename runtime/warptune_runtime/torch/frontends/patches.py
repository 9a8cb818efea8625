"""What runs in place of a module's `forward`. A patch keeps nothing of the module's state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.marker import marked
from warptune_runtime.torch.dispatch.obstacles import GRADIENT, TRAINING
from warptune_runtime.torch.dispatch.route import COMPILED
from warptune_runtime.torch.dispatch.table import KernelTable, tables
from warptune_runtime.torch.frontends.blocks import UNTRACED, Block
from warptune_runtime.torch.frontends.interception import (
    WholeAttention,
    is_tracing_block,
    marking,
    refuse_while_tracing,
    running,
)
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.expert_layers import Arrangement, arrangement_of, routing_names, routing_of

_NOT_ROUTED = "the experts are called with other arguments than tokens, ids and weights"
_SHORT_ENCODER = Miss(
    "at this size PyTorch's fused encoder layer takes less time than the host needs to launch its parts; "
    'use a CUDA graph or torch.compile(model, backend="warptune")',
    layers=4,
)
_SHORT_ENCODER_WORK = 2**33
"""Tokens times the square of their width. An H100 multiplies that much in about 350 us."""
# In PyTorch 2.11, Dynamo passes only constants to a function that runs while it traces.
expert_layers = WeakValueDictionary[int, nn.Module]()


class Patch:
    """Runs the module's own `forward`, or its fused block, with every product intercepted."""

    def __init__(self, table: KernelTable, name: str, custom: Callable[..., Any] | None) -> None:
        """`custom` is a `forward` that was set on the module itself."""
        self.table, self.name, self.custom = table, name, custom
        # Dynamo would guard on the table's identity, in Python, at each call.
        self.table_name = table.name
        self.block: Block | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, table_name=state["table"].name)

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer, was_training = running.scope, running.is_training
        running.scope, running.is_training = self, module.training
        if not (was_intercepting := private.is_intercepting()):
            private.set_intercepting(True)
        try:
            if self.custom is not None:
                return self.custom(*args, **kwargs)
            if self.block is not None and not module.training:
                result = self.block.run(self.table, module, args, kwargs)
                if result is not UNTRACED:
                    return result
            return type(module).forward(module, *args, **kwargs)
        finally:
            running.scope, running.is_training = outer, was_training
            if not was_intercepting:
                private.set_intercepting(False)

    def own_forward(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.custom is not None:
            return self.custom(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What a tracer sees in place of `run`."""
        with marking(self.table_name, module.training):
            return self.own_forward(module, args, kwargs)


class IdlePatch(Patch):
    """Passes every call on. It is for a `forward` of ours that has been wrapped, and so cannot be removed."""

    run = trace = Patch.own_forward


class AddedPatch(Patch):
    """For a module that was added later. Where products are intercepted already, it adds nothing."""

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return (self.own_forward if private.is_intercepting() else super().run)(module, args, kwargs)


class PackedPatch(Patch):
    """For a layer of `torch.ao.quantization`. No graph can hold it, so it is counted as in eager."""

    trace = private.outside_graphs(Patch.run)


class TransformerPatch(Patch):
    """For PyTorch's transformer layers, whose fused ops Dynamo would not show to a function mode."""

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A block's graph is ours to rewrite, and only under Dynamo do the layers call their fused ops.
        if is_tracing_block() or not torch.compiler.is_dynamo_compiling():
            return super().trace(module, args, kwargs)
        stand_in = functools.partial(marked, self.table_name)
        return private.with_fused_attention(stand_in, super().trace, module, args, kwargs)


class EncoderPatch(TransformerPatch):
    """Leaves a short call of `nn.TransformerEncoderLayer` alone, as its one C++ call costs the host less."""

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        table, coverage = self.table, self.table.coverage
        must_serve = coverage.is_strict or table.survey is not None or self._is_batch_invariant
        if must_serve or type(module) is not nn.TransformerEncoderLayer or not (args and _is_short(args[0])):
            return super().run(module, args, kwargs)
        attention_calls = running.attention_calls
        out = private.without_interception(type(module).forward, module, *args, **kwargs)
        # Off its fast path the layer calls its children, whose own patches count their products.
        if running.attention_calls == attention_calls:
            coverage.miss(self.name, _SHORT_ENCODER)
        return out

    @functools.cached_property
    def _is_batch_invariant(self) -> bool:
        return self.table.is_batch_invariant


def _is_short(x: object) -> bool:
    """Whether the GPU would wait for the host to launch the parts of an encoder layer for these tokens."""
    if type(x) is not Tensor or not x.is_cuda or torch.cuda.is_current_stream_capturing():
        return False
    return x.numel() * x.size(-1) < _SHORT_ENCODER_WORK


class AttentionPatch(TransformerPatch):
    """Gives `nn.MultiheadAttention` the projections it has in a graph, so it needs the same kernels."""

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        running.attention_calls += 1
        if module.training or (args and args[0].is_nested):
            return super().run(module, args, kwargs)
        with WholeAttention(self):
            return super().run(module, args, kwargs)


class ExpertsPatch(Patch):
    """Runs one of transformers' expert layers as one product."""

    @private.never_compiled
    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        how, routing = arrangement_of(module), routing_of(routing_names(type(module).forward), args, kwargs)
        if isinstance(how, str) or module.training or routing is None:
            reason = how if isinstance(how, str) else TRAINING if module.training else _NOT_ROUTED
            self.table.refuse(self.name, Miss(reason))
        elif isinstance(out := self.table.run(how.call(*routing, *_tensors(module, how)), self.name), Tensor):
            return out
        return private.without_interception(self.own_forward, module, args, kwargs)

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        routing = routing_of(_routing_names(type(module)), args, kwargs)
        if module.training or routing is None:
            refuse_while_tracing(self.table_name, TRAINING if module.training else _NOT_ROUTED)
            return self.own_forward(module, args, kwargs)
        x, ids, weights = routing
        is_differentiated = torch.is_grad_enabled() and any(
            each.requires_grad for each in (x, *module.parameters())
        )
        size = int(x.shape[0]) if has_static_value(x.shape[0]) else None
        layer = self.table_name, id(module), x.dtype, int(ids.shape[-1]), size, is_differentiated
        if (found := _served_arrangement(*layer)) is None:
            return self.own_forward(module, args, kwargs)
        how, constants = found
        # The kernel has the gate built in. Tracing it makes Dynamo guard on all that it reads.
        private.apply_gate(module, x.new_empty(0, 2))
        for name in constants:
            guard_scalar(getattr(module, name))
        return marked(self.table_name, "experts", how, x, ids, weights, *_tensors(module, Arrangement(*how)))


@private.run_while_tracing
def _routing_names(kind: type[nn.Module]) -> tuple[str, ...]:
    return routing_names(kind.forward)


def _tensors(module: nn.Module, how: Arrangement) -> list[Tensor]:
    return [getattr(module, name) for name in how.tensors]


@private.run_while_tracing
def _served_arrangement(
    table_name: str,
    module_id: int,
    dtype: torch.dtype,
    top_k: int,
    size: int | None,
    is_differentiated: bool,
) -> tuple[tuple[Any, ...], tuple[str, ...]] | None:
    """The layer's arrangement and the names of its floats, or None, with the miss counted."""
    table, module = tables[table_name], expert_layers[module_id]
    how = GRADIENT if is_differentiated and not torch.compiler.is_exporting() else arrangement_of(module)
    if isinstance(how, str):
        refuse_while_tracing(table_name, how)
        return None
    tensors = _tensors(module, how)
    with private.without_dispatch_modes(), private.without_function_modes():
        x = tensors[1].new_empty(1, how.sizes(tensors[1])[1], dtype=dtype)
        ids = x.new_empty(1, top_k)
        try:
            route = table.route(how.call(x, ids, ids, *tensors).plans()[0].key, x.device)
        except NoPlanError as error:
            refuse_while_tracing(table_name, str(error))
            return None
    if isinstance(miss := route.pick(size or 1), Miss) and (size or not route.choices):
        route.count(COMPILED, miss)
        return None
    return tuple(how), tuple(name for name, value in vars(module).items() if type(value) is float)
