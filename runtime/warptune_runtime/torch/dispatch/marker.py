"""The function that stands for a product in Dynamo's graph of an optimised model.

Dynamo does not trace into it, so our planning adds no guards. It becomes a call of a kernel when the compiler
traces the graph again, and our own backend replaces it before that.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from warptune_runtime.errors import ArgumentError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.route import COMPILED
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for, tables
from warptune_runtime.torch.ops.attention_layers import COMPOSITES
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.functions import FUNCTIONS, OWN_LAYERS, read_call

NO_TABLE = ""


@private.never_compiled
def product(table_name: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function `name` of `FUNCTIONS` or `OWN_LAYERS`, on a kernel if the table has one."""
    if table_name != NO_TABLE:
        function = FUNCTIONS.get(name) or functools.partial(_on_pytorch, name)
        return private.without_interception(serve, tables[table_name], COMPILED, name, function, args, kwargs)
    call = OWN_LAYERS[name](*args, **kwargs)
    if not isinstance(call.x, private.FakeTensor):
        raise ArgumentError("this quantised layer has no kernel yet; give the model a pack")
    # Our backend may yet give it one.
    return call.x.new_empty(call.plans()[0].shape)


def _on_pytorch(name: str, *args: Any) -> Tensor:
    return OWN_LAYERS[name](*args).on_pytorch()


@private.run_while_tracing
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(product)


def marked(table_name: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`product`, for code that Dynamo may trace."""
    if private.is_compiler_at_work():
        _allow_in_graph()
    return product(table_name, name, *args, **kwargs)


def serve(
    table: KernelTable, layer: str, name: str, function: Callable[..., Any], args: Any,
    kwargs: dict[str, Any],
    obstacle: str | None = None,
) -> Any:  # fmt: skip
    """Run one call of a product on a kernel, or else count it and pass it to PyTorch's `function`.

    `obstacle` is a reason why PyTorch has to run any layer now.
    """
    try:
        if name in COMPOSITES:
            return COMPOSITES[name](functools.partial(_linear, table, layer), *args, **kwargs)
        call = read_call(name, args, kwargs, functools.partial(_is_weight, table))
        if call is not None and obstacle:
            raise NoPlanError(obstacle)
    except NoPlanError as error:
        call = None
        table.refuse(layer, miss_for(error))
    out = None if call is None else table.run(call, layer)
    return out if isinstance(out, Tensor) else function(*args, **kwargs)


def _linear(table: KernelTable, layer: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = table.run_linear(x, weight, bias, layer)
    return out if isinstance(out, Tensor) else functional.linear(x, weight, bias)


def _is_weight(table: KernelTable, value: object) -> bool:
    if not isinstance(value, Tensor) or value.is_nested:
        return False
    base = private.base_of(value)
    if isinstance(base, nn.Parameter):
        return base.dim() > 1
    shape = tuple(value.shape)
    return all(type(size) is int for size in shape) and tuple(sorted(shape)) in table.weight_shapes
