"""Finds the largest parts of a model that can be traced faithfully, and runs their rewritten graphs.

A trace holds only for inputs like the example's, so anything else takes the module's own `forward`.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from warptune.torch.running import Call, difference, inference_twin, version

Signature = tuple[tuple[Any, Any, Any], ...]
"""The shape, dtype and device of each argument."""

LAYERS = (nn.Linear, nn.Conv2d)
_MAX_SIGNATURES = 8


@dataclass(frozen=True)
class Region:
    name: str
    module: Any
    call: Call
    graph: Any


def find_regions(module: Any, call: Call, name: str = "") -> Iterator[Region]:
    if not any(type(part) in LAYERS for part in module.modules()):
        return
    if (graph := _trace(module, call, {})) is not None:
        yield Region(name, module, call, graph)
        return
    inner = _inner_calls(module, call)
    # The fault may lie in a child. With its composite children left whole, the module may still trace.
    whole = {child_name: child for child_name, child, _ in inner if not _is_plain(child)}
    if whole and (graph := _trace(module, call, whole)) is not None:
        yield Region(name, module, call, graph)
        inner = [each for each in inner if each[0] in whole]
    for child_name, child, child_call in inner:
        yield from find_regions(child, child_call, f"{name}.{child_name}".lstrip("."))


def _signature(args: tuple[Any, ...]) -> Signature:
    return tuple((tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in args)


def _inner_calls(module: Any, call: Call) -> list[tuple[str, Any, Call]]:
    """The distinct calls that the module itself makes to the modules that it holds."""
    names = {part: name for name, part in module.named_modules() if part is not module}
    calls: dict[Any, dict[str, Call]] = {}
    depth = 0

    def enter(part: Any, args: Any, kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1 and len(seen := calls.setdefault(part, {})) < _MAX_SIGNATURES:
            tensors = tuple(filter(torch.is_tensor, (*args, *kwargs.values())))
            seen.setdefault(str(_signature(tensors)), Call(args, kwargs).copy())

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1

    hooks = [part.register_forward_pre_hook(enter, with_kwargs=True) for part in names]
    hooks += [part.register_forward_hook(leave) for part in names]
    try:
        call(module)
    finally:
        for hook in hooks:
            hook.remove()
    return [(names[part], part, each) for part, seen in calls.items() for each in seen.values()]


def _is_plain(module: Any) -> bool:
    """One of PyTorch's own, with no layer inside."""
    holds_layers = any(type(part) in LAYERS for part in module.modules() if part is not module)
    return not holds_layers and bool(fx.Tracer().is_leaf_module(module, ""))


class _Tracer(fx.Tracer):  # type: ignore[misc]
    def __init__(self, whole: Collection[str]) -> None:
        super().__init__()
        self._whole = whole

    def is_leaf_module(self, module: Any, name: str) -> bool:
        return name in self._whole or _is_plain(module)


def _state(module: Any) -> list[object]:
    """Differs after a call that changed an attribute, a container's size or a buffer."""
    values = [value for part in module.modules() for value in (*vars(part).values(), *part._buffers.values())]
    return [
        (
            id(value),
            version(value) if torch.is_tensor(value) else isinstance(value, list | dict) and len(value),
        )
        for value in values
    ]


def _can_trace(module: Any, call: Call) -> bool:
    """A trace would lose optional arguments, hooks and a `forward` set on an instance."""
    parameters = inspect.signature(module.forward).parameters.values()
    if call.kwargs or not all(map(torch.is_tensor, call.args)) or len(parameters) != len(call.args):
        return False
    if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        return False
    inner = [part for part in module.modules() if part is not module]
    if any(part._forward_hooks or part._forward_pre_hooks for part in inner):
        return False
    # The older weight_norm and pruning compute a plain `weight` attribute anew at each call.
    if type(module) in LAYERS and "weight" in vars(module):
        return False
    return not any("forward" in vars(part) for part in module.modules())


def _trace(module: Any, call: Call, whole: Mapping[str, Any]) -> Any:
    """None if the module keeps state, cannot be traced, or computes something else when traced."""
    if not _can_trace(module, call):
        return None
    state, given = _state(module), call.copy()
    versions = [version(tensor) for tensor in given.args]
    with torch.no_grad():
        expected = module.forward(*given.args)
    if _state(module) != state or [version(tensor) for tensor in given.args] != versions:
        return None
    twin = inference_twin(module)
    twin._forward_hooks.clear()
    twin._forward_pre_hooks.clear()
    root = nn.Sequential(twin) if type(module) in LAYERS else twin
    try:
        graph = fx.GraphModule(root, _Tracer(whole).trace(root)).eval()
        for name, child in whole.items():
            graph.add_submodule(name, child)
        actual = call(graph)
    except Exception:
        # Tracing runs the user's code on stand-ins, which can fail in any way.
        return None
    return graph if type(actual) is type(expected) and difference(actual, expected) <= 1e-3 else None


class Dispatcher:
    """Stands in for one module's `forward`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.graphs: list[tuple[Signature, Any]] = []
        self.parameters = list(module.parameters())
        self.places = [
            (holder, name)
            for part in module.modules()
            for holder in (part._parameters, part._buffers)
            for name, tensor in holder.items()
            if tensor is not None
        ]
        self.weights = self._weights()

    @classmethod
    def install(cls, region: Region) -> None:
        if "forward" not in vars(region.module):
            region.module.forward = cls(region.module)
        region.module.forward.graphs.append((_signature(region.call.args), region.graph))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and self._may_run(args):
            signature = _signature(args)
            for wanted, graph in self.graphs:
                if signature == wanted:
                    return graph(*args)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _weights(self) -> list[tuple[int, int] | None]:
        tensors = (holder.get(name) for holder, name in self.places)
        return [None if tensor is None else (tensor.data_ptr(), version(tensor)) for tensor in tensors]

    def _may_run(self, args: tuple[Any, ...]) -> bool:
        if self.module.training or not all(isinstance(value, torch.Tensor) for value in args):
            return False
        if args and torch.is_autocast_enabled(args[0].device.type):
            return False
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*args, *self.parameters)):
            return False
        # The graphs hold folded copies of some weights. A compiler cannot see versions.
        return bool(torch.compiler.is_compiling()) or self._weights() == self.weights
