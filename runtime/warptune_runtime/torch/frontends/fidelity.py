"""Closes the gaps between Dynamo's semantics and Python's, which a user of eager mode has not accepted."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from warptune_runtime.torch.passes.graph import name_of_call

_TRUSTED_CODE = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_CONTEXT_CHANGES = ("_enter_", "_set_", "_sdpa_kernel", "set_")

Binding = tuple[object, str, object]
"""A class or a Python module, a name, and what the name was bound to."""


def is_faithful(graph: fx.Graph, traced: Iterable[CodeType]) -> bool:
    """Whether the graph does what its Python does, even when an op raises.

    A graph has no `try` and no `with`: it would skip a handler, or leave autocast on for the next caller.
    """
    if any(code.co_exceptiontable and not code.co_filename.startswith(_TRUSTED_CODE) for code in traced):
        return False
    # A method is known by its name alone, so one that has been replaced would be fused as the original.
    methods = (vars(Tensor).get(str(node.target)) for node in graph.nodes if node.op == "call_method")
    return not any(name_of_call(node).startswith(_CONTEXT_CHANGES) for node in graph.nodes) and all(
        each.__code__.co_filename.startswith(_TRUSTED_CODE) for each in methods if inspect.isfunction(each)
    )


def bindings_of(module: nn.Module, graph: fx.Graph) -> list[Binding]:
    """The methods and PyTorch functions that a trace has used. Dynamo assumes that nobody replaces them."""
    names: set[tuple[object, str]] = set()
    for kind in {type(part) for part in module.modules()}:
        own = (vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__)
        methods = {name for each in own for name, value in each.items() if inspect.isfunction(value)}
        names |= {(kind, name) for name in {"forward", "__call__"} | methods - {"__init__"}}
    for name in set(map(name_of_call, graph.nodes)):
        names |= {(owner, name) for owner in (torch, functional, Tensor) if hasattr(owner, name)}
    found = ((owner, name, getattr(owner, name)) for owner, name in names)
    return [each for each in found if inspect.isroutine(each[2])]


def still_hold(bindings: Iterable[Binding]) -> bool:
    return all(getattr(owner, name, None) == value for owner, name, value in bindings)
