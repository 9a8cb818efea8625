"""What transformers' routers and expert layers compute, as far as a quantised one needs to know."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from warptune_runtime.torch.ops.expert_layers import arrangement_of
from warptune_runtime.torch.private import is_experts

_TOP_K = ("num_experts_per_tok", "moe_topk", "top_k_experts", "num_selected_experts")


class ExpertLayer(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    gate: str | None
    """None for experts that have no gate, and square a ReLU."""
    has_bias: bool = False
    is_transposed: bool = False
    is_interleaved: bool = False


def is_router(module: nn.Module) -> bool:
    """Whether the module chooses experts, and multiplies by its `weight` in a `forward` of its own."""
    weight, kind = getattr(module, "weight", None), type(module)
    has_matrix = isinstance(weight, torch.Tensor) and weight.dim() == 2
    return (
        has_matrix and kind.forward is not nn.Linear.forward and bool(re.search("Router|Gat", kind.__name__))
    )


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def top_k_of(config: object, name: str) -> int | None:
    """Returns how many experts a token visits in this module. A list has a number for each layer."""
    layer = re.search(r"\.(\d+)\.", name)
    for field in _TOP_K:
        value = getattr(config, field, None)
        if isinstance(value, list) and layer and int(layer[1]) < len(value):
            value = value[int(layer[1])]
        if isinstance(value, int):
            return value
    return None


def expert_layer(module: nn.Module, name: str) -> ExpertLayer | str:
    """Describes the layer, or returns the reason why no `moe` kernel computes it."""
    if is_llama4_experts(module):
        if not _computes(module, functional.silu):
            return "the gate of its experts is not swiglu"
        count, intermediate, hidden = module.get_parameter("down_proj").shape
        # Its tokens are scaled before they reach an expert, so each visit is a row of its own.
        return ExpertLayer(count, hidden, intermediate, 1, "swiglu", is_transposed=True)
    if not is_experts(type(module)):
        return "it is not one of transformers' stock kind"
    if not (top_k := top_k_of(module.config, name)):
        return "its config does not say how many a token visits"
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if own == {"up_proj", "down_proj"} and not module.is_transposed:
        if not _computes(module, lambda x: x.relu().square()):
            return "its experts have no gate, and their activation is not a squared ReLU"
        count, hidden, intermediate = module.get_parameter("down_proj").shape
        return ExpertLayer(count, hidden, intermediate, top_k, None)
    if isinstance(how := arrangement_of(module), str):
        return how
    sizes = how.sizes(module.get_parameter("down_proj"))
    return ExpertLayer(*sizes, top_k, how.gate, how.has_bias, how.is_transposed, how.is_interleaved)


def _computes(module: nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Identifies the module's activation by evaluating it on sample values."""
    values = torch.linspace(-10, 10, 96, dtype=torch.float32, device="cpu").sinh()
    activation = getattr(module, "act_fn", None)
    return callable(activation) and torch.allclose(activation(values), function(values), 1e-5, 1e-6)
