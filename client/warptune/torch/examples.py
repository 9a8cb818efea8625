"""A model's example inputs, which running leaves as they are."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warptune_runtime.torch.private import tree_leaves, tree_map


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_inputs: Any) -> "Example":
        """A tensor is the one argument, a sequence the positional ones, and a mapping the named ones."""
        if isinstance(example_inputs, Mapping):
            return cls((), dict(example_inputs))
        return cls(
            tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,), {}
        )

    @classmethod
    def all_of(cls, module: nn.Module, example_inputs: Any) -> list["Example"]:
        """A list holds several examples, unless `forward` takes its items only as the arguments of one."""
        if not isinstance(example_inputs, list) or not example_inputs:
            return [cls.of(example_inputs)]
        several, one = [cls.of(each) for each in example_inputs], cls.of(example_inputs)
        signature = inspect.signature(module.forward)
        if not one._fits(signature):
            return several
        if not all(call._fits(signature) for call in several):
            return [one]
        # Both readings fit, as with `[ids, mask]` and `[short, long]`. Examples differ in size alone.
        if all(isinstance(each, tuple | Mapping) for each in example_inputs):
            return several
        if not all(map(torch.is_tensor, example_inputs)):
            return [one]
        kinds = set(map(_kind, example_inputs))
        shapes = {each.shape for each in example_inputs}
        return several if len(kinds) == 1 and len(shapes) > 1 else [one]

    def _fits(self, signature: inspect.Signature) -> bool:
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError:
            return False
        return True

    def copy(self) -> "Example":
        """An argument that is given twice stays one object, which is how self-attention is told."""
        given = self.args, self.kwargs
        copies = {id(leaf): _fresh(leaf) for leaf in tree_leaves(given)}
        return Example(*tree_map(lambda leaf: copies[id(leaf)], given))

    def __call__(self, function: Callable[..., Any]) -> Any:
        fresh = self.copy()
        with torch.no_grad():
            return function(*fresh.args, **fresh.kwargs)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    """What one model's inputs have in common: dtype, axes, and features or channels."""
    has_features = tensor.is_floating_point() and tensor.dim() > 1
    return tensor.dtype, tensor.dim(), has_features and tensor.shape[1 if tensor.dim() > 3 else -1]


class _DetachingCopies(TorchFunctionMode):
    """PyTorch refuses a deep copy of a tensor that has a gradient's history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _fresh(value: Any) -> Any:
    """A call may change its arguments, as it does a KV cache."""
    if torch.is_tensor(value):
        return value.detach().clone()
    if callable(value) or not hasattr(value, "__dict__"):
        return value
    try:
        with _DetachingCopies():
            return copy.deepcopy(value)
    except TypeError:
        return value  # It holds a lock, a file or the like.
