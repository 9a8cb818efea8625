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
_kind: type[nn.Module]
_table_name: str | None


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (is_dynamo_compiling() or is_traced_otherwise()):
        return module._warptune_patch.run(module, args, kwargs)
    # Guards on each patch and class would triple the time that Dynamo takes at every call.
    if is_marking(_table_name) and type(module) is _kind:  # noqa: F821
        return _kind.forward(module, *args, **kwargs)  # noqa: F821
    return module._warptune_patch.trace(module, args, kwargs)


@functools.lru_cache(1024)
def _copy_for(kind: type, table_name: str | None) -> tuple[types.CodeType, dict[str, Any]]:
    """The code is copied too, as Dynamo tells functions apart by it, and allows each only 8 graphs."""
    names = globals() | {"_kind": kind, "_table_name": table_name}
    # With a module's name, Dynamo would guard on that module's globals.
    del names["__name__"]
    return private.renamed(_forward.__code__, f"forward_of_{kind.__name__}"), names


def forward_for(kind: type, table_name: str | None) -> Callable[..., Any]:
    """A new `forward` for a module of this class. With `table_name`, a tracer may pass its patch by."""
    return types.FunctionType(*_copy_for(kind, table_name))


def has_our_forward(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__globals__", {}).get("_forward") is _forward
