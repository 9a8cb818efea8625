"""Hooks into transformers' loader, which then reads everything but the quantised layers.

The model is on the meta device when those are taken out of it, so their matrices are never allocated.
"""

import ctypes
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.weights.checkpoints import makers
from warptune_runtime.torch.weights.checkpoints.modules import expert_layer, is_llama4_experts, is_router
from warptune_runtime.torch.weights.checkpoints.names import Names, Part
from warptune_runtime.torch.weights.checkpoints.placeholders import (
    PendingExperts,
    PendingLinear,
    PendingRouter,
    Placeholder,
)
from warptune_runtime.torch.weights.checkpoints.reader import Reader
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.stored import Stored, stored_modules
from warptune_runtime.torch.weights.llama4 import Llama4Moe

METHOD = "warptune"


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, settings: Mapping[str, Any], **_: object) -> None:
        self.quant_method, self.settings = METHOD, settings  # type: ignore[assignment]


@register_quantizer(METHOD)
class _Quantiser(HfQuantizer):
    quantization_config: _Config
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *_: object) -> bool:
        return False

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        owner = model.get_submodule(param_name.rpartition(".")[0])
        return owner.nbytes if isinstance(owner, Placeholder) else param.element_size()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **given: Any) -> PreTrainedModel:
        scheme, names = makers.parse(self.quantization_config.settings), Names(model)
        found = [each for each in stored_modules(given["checkpoint_files"]) if each.is_quantised]
        if not found:
            raise CheckpointError("its config says that it is quantised, and none of its layers is")
        taken = set()
        for stored in found:
            try:
                if place := names.place_of(stored):
                    _take_out(model, scheme, names, stored, *place)
                    taken |= {place[0]} if place[1] else {place[0], stored.prefix}
            except ValueError as error:
                raise CheckpointError(f"{stored.prefix}: {error}") from None
        # transformers would report the tensors that it now has no place for.
        ours = (rf"^{re.escape(name)}\." for name in taken)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        return model


def _take_out(
    model: PreTrainedModel, scheme: Scheme, names: Names, stored: Stored, name: str, part: Part | None
) -> None:
    layer = model.get_submodule(name)
    form = scheme.format_of([stored.prefix, *names.aliases(name, part)], is_expert=part is not None)
    if form is None:
        raise ValueError("it is quantised, and the config gives it no format")
    if part is not None:
        pending = layer if isinstance(layer, PendingExperts) else _take_out_experts(model, name)
        pending.add(part, stored, form)
    elif is_router(layer):
        for own in stored.places.keys() - {"weight"}:
            if names.has_tensor(f"{stored.prefix}.{own}"):
                del stored.places[own]  # transformers loads the router's other tensors.
        layer.pending = PendingRouter(layer, stored, form)
    else:
        if layer is model.get_output_embeddings():  # type: ignore[no-untyped-call]
            model.config.tie_word_embeddings = False
            model.all_tied_weights_keys.pop(f"{name}.weight", None)
        model.set_submodule(name, PendingLinear(layer, stored, form))


def _take_out_experts(model: nn.Module, name: str) -> PendingExperts:
    module = model.get_submodule(name)
    if isinstance(layer := expert_layer(module, name), str):
        raise ValueError(f"a quantised {type(module).__name__} is not supported: {layer}")
    model.set_submodule(name, pending := PendingExperts(layer))
    if is_llama4_experts(module):
        owner = name.rpartition(".")[0]
        model.set_submodule(owner, Llama4Moe(model.get_submodule(owner)))
    return pending


def load_layers(model: nn.Module, reader: Reader) -> None:
    """Replaces each placeholder by its layer, on the device where the placeholder is."""
    for name, pending in list(model.named_modules()):
        try:
            if isinstance(pending, PendingRouter):
                router = model.get_submodule(name := name.rpartition(".")[0])
                del router.pending
                router.weight = nn.Parameter(pending.load(reader), requires_grad=False)
            elif isinstance(pending, PendingLinear | PendingExperts):
                model.set_submodule(name, _with_hook_of(pending, pending.load(reader)))
                _release_freed_memory()
        except ValueError as error:
            raise CheckpointError(f"{name}: {error}") from None


def _release_freed_memory() -> None:
    """glibc would keep the pages of each layer's unpacked codes, which lie between the layers that stay."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _with_hook_of(pending: Placeholder, layer: nn.Module) -> nn.Module:
    """A `device_map` that names the layer itself has given it the hook that moves its inputs."""
    if hook := getattr(pending, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(layer, hook)
    return layer
