"""Runs a user's module without leaving marks on it or on its inputs."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example_inputs: Any) -> "Call":
        """A tensor is the one argument, a sequence the positional ones, and a mapping the named ones."""
        if isinstance(example_inputs, Mapping):
            return cls((), dict(example_inputs))
        return cls(
            tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,), {}
        )

    def copy(self) -> "Call":
        return Call(
            *tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), (self.args, self.kwargs))
        )

    def __call__(self, function: Any) -> Any:
        fresh = self.copy()
        with torch.no_grad():
            return function(*fresh.args, **fresh.kwargs)


def inference_twin(module: Any) -> Any:
    """A copy in evaluation mode that shares the module's parameters and buffers."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        raise TypeError("pass the module itself, and script or compile it afterwards")
    tensors = [*module.parameters(), *module.buffers()]
    tensors += [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors}).eval()


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def version(tensor: Any) -> int:
    """Rises when the tensor is changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_channels_last(x: Any, out: Any) -> bool:
    """Whether PyTorch ran this convolution channels-last. Axes of size 1 make some tensors both."""
    if out.dim() != 4 or not out.is_contiguous(memory_format=torch.channels_last):
        return False
    return not out.is_contiguous() or bool(x.is_contiguous(memory_format=torch.channels_last))


def difference(actual: Any, expected: Any) -> float:
    """The largest difference between two results, as a fraction of the largest expected value."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if len(ours) != len(theirs):
        return float("inf")
    worst = 0.0
    for got, want in zip(ours, theirs, strict=True):
        if not torch.is_tensor(want) or not want.numel():
            continue
        if not torch.is_tensor(got) or got.shape != want.shape:
            return float("inf")
        got, want = got.double(), want.double()
        agree = (got == want) | (got.isnan() & want.isnan())
        error = (got - want).abs().masked_fill(agree, 0).nan_to_num(nan=float("inf")).max()
        worst = max(worst, float(error / want.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)))
    return worst
