"""The `forward` that stands in for a module's own, and sends each call to the module's patch.

Dynamo checks a closure's variables for every module at every call, and a function's globals only once.
So each class of module gets a copy of one function, with globals of its own.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from warptune_runtime.torch import private
from warptune_runtime.torch.frontends.interception import is_marking, is_traced_otherwise

# Only the copies' globals have values for these.
_own: Callable[..., Any]
_own_id: int
_table_name: str | None


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (is_dynamo_compiling() or is_traced_otherwise()):
        return module._warptune_patch.run(module, args, kwargs)
    # Guards on each patch and class would triple the time that Dynamo takes at every call.
    if is_marking(_table_name) and _has_forward(type(module), _own_id):  # noqa: F821
        return _own(module, *args, **kwargs)  # noqa: F821
    return module._warptune_patch.trace(module, args, kwargs)


@private.run_while_tracing
def _has_forward(kind: type[nn.Module], function_id: int) -> bool:
    return id(kind.forward) == function_id


@functools.lru_cache(1024)
def _copy_for(name: str, own: Callable[..., Any], table_name: str | None) -> tuple[types.CodeType, dict]:
    """The code is copied too, as Dynamo tells functions apart by it, and allows each only 8 graphs."""
    names = globals() | {"_own": own, "_own_id": id(own), "_table_name": table_name}
    # With a module's name, Dynamo would guard on that module's globals.
    del names["__name__"]
    return private.renamed(_forward.__code__, f"forward_of_{name}"), names


def forward_for(kind: type[nn.Module], table_name: str | None) -> Callable[..., Any]:
    """A new `forward` for a module of this class. With `table_name`, a tracer may pass its patch by."""
    return types.FunctionType(*_copy_for(kind.__name__, kind.forward, table_name))


def has_our_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__globals__", {}).get("_forward") is _forward
