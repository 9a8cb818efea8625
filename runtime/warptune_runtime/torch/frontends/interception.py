"""Catches every product that runs inside an optimised model, however and wherever it is written.

In eager, PyTorch's dispatcher sends products to `_dispatch` and leaves all other ops alone. A tracer does
not see the dispatcher, so while one traces, a function mode puts a marker in each product's place.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.marker import marked, serve
from warptune_runtime.torch.dispatch.obstacles import TRAINING
from warptune_runtime.torch.dispatch.route import COMPILED
from warptune_runtime.torch.dispatch.table import KernelTable, tables
from warptune_runtime.torch.ops.functions import DYNAMIC_QUANTISED, FUNCTIONS, NAMES


class Scope(Protocol):
    """A module of an optimised model."""

    table: KernelTable
    name: str


class _Running(threading.local):
    scope: Scope | None = None
    """The innermost one whose `forward` is running."""
    is_training = False
    is_tracing_block = False
    attention_calls = 0


running = _Running()


@private.never_compiled
def _dispatch(op: private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    scope = running.scope
    private.set_intercepting(False)
    try:
        # Another thread may inherit the dispatcher's state, as autograd's do.
        if scope is None or private.is_compiler_at_work():
            return op(*args, **kwargs)
        reason = TRAINING if running.is_training else None
        return serve(scope.table, scope.name, op.overloadpacket.__name__, op, args, kwargs, reason)
    finally:
        private.set_intercepting(True)


for _name in FUNCTIONS:
    private.intercept(_name, _dispatch)
for _name in DYNAMIC_QUANTISED:
    private.intercept(_name, _dispatch, "quantized")


class WholeAttention(TorchFunctionMode):
    """Catches `multi_head_attention_forward`, which is Python and so never reaches the dispatcher whole."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope

    @private.never_compiled
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.multi_head_attention_forward:
            return func(*args, **(kwargs or {}))
        table, layer = self.scope.table, self.scope.name
        return private.without_interception(serve, table, layer, NAMES[func], func, args, kwargs or {})


class _Marking(TorchFunctionMode):
    def __init__(self, table_name: str) -> None:
        super().__init__()
        self.table_name = table_name

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if name := _name_of(func):
            return marked(self.table_name, name, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@private.run_while_tracing
def _name_of(function: object) -> str | None:
    return NAMES.get(function)


@private.run_while_tracing
def is_tracing_block() -> bool:
    return running.is_tracing_block


@private.run_while_tracing
def is_traced_otherwise() -> bool:
    """Whether a tracer is at work for which `is_dynamo_compiling` is false."""
    return running.is_tracing_block or torch.compiler.is_exporting()


@private.run_while_tracing
def refuse_while_tracing(table_name: str, reason: str) -> None:
    tables[table_name].coverage.miss(COMPILED, Miss(reason))


def is_marking(table_name: str | None) -> bool:
    """Whether a tracer is inside `marking` for this table."""
    if is_tracing_block():
        return False
    mode = private.current_function_mode()
    return isinstance(mode, _Marking) and mode.table_name == table_name


def marking(table_name: str, is_training: bool) -> contextlib.AbstractContextManager[object]:
    """The context in which a tracer runs a module's `forward`."""
    if is_tracing_block():
        return contextlib.nullcontext()  # Its graph is ours to rewrite.
    if is_marking(table_name):
        return contextlib.nullcontext()
    if is_training:
        refuse_while_tracing(table_name, TRAINING)
        return contextlib.nullcontext()
    return _Marking(table_name)
