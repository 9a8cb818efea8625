"""Reads what one of transformers' expert layers computes, from its attributes alone."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.epilogue import GATES
from warptune_runtime.torch.ops.moe import Experts

_MATRICES = ("gate_up_proj", "down_proj")
_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class Arrangement(NamedTuple):
    """What a layer computes, and how it holds its weights."""

    gate: str
    has_bias: bool
    is_transposed: bool
    is_interleaved: bool

    @property
    def tensors(self) -> tuple[str, ...]:
        return _MATRICES + _BIASES * self.has_bias

    def sizes(self, down: Tensor) -> tuple[int, int, int]:
        """The experts, the hidden size and the intermediate size."""
        experts, rows, columns = down.shape
        return (experts, columns, rows) if self.is_transposed else (experts, rows, columns)

    def call(self, x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor) -> Experts:
        """`tensors` are those that `self.tensors` names."""
        return Experts(
            x, ids, weights, tensors[:2], tensors[2:], self.gate, self.is_transposed, self.is_interleaved
        )


def arrangement_of(module: nn.Module) -> Arrangement | str:
    """The layer's arrangement as it is now, or the reason why no kernel computes the layer."""
    settings = vars(module)
    if not settings.get("has_gate", True):
        return "its experts have no gate"
    if settings.get("has_post_expert_norm", False):
        return "each of its experts ends in a normalisation"
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if unknown := sorted(own ^ {*_MATRICES, *_BIASES * settings["has_bias"]}):
        return (
            f"an expert kernel cannot take a layer {'with' if unknown[0] in own else 'without'} {unknown[0]}"
        )
    if any(private.has_hooks(part) for part in module.modules() if part is not module):
        return "the activation of its experts has a hook"
    if (gate := _gate_of(module)) is None:
        return f"the gate of its experts is none of {', '.join(GATES)}"
    return Arrangement(gate[0], settings["has_bias"], settings["is_transposed"], gate[1])


@functools.cache
def _samples() -> tuple[Tensor, dict[tuple[str, bool], Tensor]]:
    """Pairs of values of every size, and what each gate makes of them in each arrangement."""
    values = torch.linspace(-10, 10, 24, dtype=torch.float32, device="cpu").sinh()
    pairs = torch.cartesian_prod(values, values[1::3]).view(-1, 4)
    halves = {False: (pairs[:, :2], pairs[:, 2:]), True: (pairs[:, ::2], pairs[:, 1::2])}
    return pairs, {(name, key): gate(*given) for key, given in halves.items() for name, gate in GATES.items()}


def _gate_of(module: nn.Module) -> tuple[str, bool] | None:
    """The gate's name and whether its features are interleaved, found by evaluating it on sample values.

    Each model writes its own gate, with constants and an activation that may change between calls.
    """
    if private.dispatch_mode_count() or torch.compiler.is_compiling():
        with private.without_dispatch_modes(), private.without_function_modes():
            return _evaluate_gate(module)
    return _evaluate_gate(module)


def _evaluate_gate(module: nn.Module) -> tuple[str, bool] | None:
    pairs, expected = _samples()
    try:
        found = private.apply_gate(module, pairs.clone())
    except (RuntimeError, ValueError):
        return None  # It takes only the model's own sizes.
    for is_same in (torch.equal, functools.partial(torch.allclose, rtol=1e-5, atol=1e-6)):
        for gate, values in expected.items():
            if (found.shape, found.dtype) == (values.shape, values.dtype) and is_same(found, values):
                return gate
    return None


@functools.cache
def routing_names(forward: Callable[..., Tensor]) -> tuple[str, ...]:
    """The names that a class's `forward` has for the tokens, their experts and those experts' weights."""
    return tuple(inspect.signature(forward).parameters)[1:4]


def routing_of(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor] | None:
    """Those three arguments of a call, or None if it has others."""
    if len(args) + len(kwargs) != 3 or not all(name in kwargs for name in names[len(args) :]):
        return None
    return [*args, *[kwargs[name] for name in names[len(args) :]]]
