"""Which parameters of a model are matrices that multiply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from warptune.inputs.listing import Skipped
from warptune.inputs.nearest import Experts
from warptune_runtime.torch.weights.checkpoints.modules import is_router, top_k_of

_NO_PRODUCT = re.compile(r"bias|embed|token|norm|table|A_log", re.IGNORECASE)


@dataclass
class Matrix:
    name: str
    n: int
    k: int
    layout: str = "nk"
    has_bias: bool = False
    is_linear: bool = False
    """Linear modules and experts may run quantised. Routers and bare parameters never do."""
    is_head: bool = False
    experts: Experts | None = None
    is_summed: bool = False
    """Whether ranks share its inputs, so that their outputs are added up."""
    gate: str | None = None
    max_rows: int | None = None


def matrices_of(model: PreTrainedModel) -> Iterator[Matrix | Skipped]:
    head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            is_kn = isinstance(module, Conv1D)
            n, k = module.weight.shape[::-1] if is_kn else module.weight.shape
            if getattr(module, "n_groups", 1) != 1:
                yield Skipped(name, "a config does not tell how a grouped linear layer is multiplied")
            else:
                layout, has_bias = "kn" if is_kn else "nk", module.bias is not None
                yield Matrix(name, n, k, layout, has_bias, not is_router(module), module is head)
        elif isinstance(module, torch.nn.modules.conv._ConvNd):
            yield Skipped(name, "a convolution's size depends on the input; list the module with an example")
        elif not isinstance(module, torch.nn.Embedding):
            for part, parameter in module.named_parameters(recurse=False):
                is_matrix = sum(size > 1 for size in parameter.shape) > 1
                if is_matrix and not _NO_PRODUCT.search(
                    name.rpartition(".")[2] if part == "weight" else part
                ):
                    yield _bare(model.config.get_text_config(), name, module, part)


def _bare(config: PreTrainedConfig, owner: str, module: torch.nn.Module, part: str) -> Matrix | Skipped:
    """A parameter that its module multiplies by itself."""
    shape, kind = getattr(module, part).shape, type(module).__name__
    name = owner if part == "weight" else f"{owner}.{part}"
    biases = (f"{part}_bias", part.replace("weight", "bias"))
    has_bias = any(getattr(module, bias, None) is not None for bias in biases if bias != part)
    if len(shape) == 3 and "Experts" in kind:
        is_kn = getattr(module, "is_transposed", None)
        if is_kn is None:
            is_kn = shape[2 if is_down(name) else 1] == config.hidden_size != shape[1 if is_down(name) else 2]
        n, k = (shape[2], shape[1]) if is_kn else shape[1:]
        return Matrix(
            name, n, k, "kn" if is_kn else "nk", has_bias, experts=Experts(shape[0], top_k_of(config, name))
        )
    if len(shape) == 2 and ((part == "weight" and is_router(module)) or part == "in_proj_weight"):
        return Matrix(name, shape[0], shape[1], has_bias=has_bias)
    return Skipped(name, "a config does not tell how this parameter is used; list the module with an example")


def is_down(name: str) -> bool:
    return bool(re.search(r"(down|output)\w*$", name))
