"""Hooks into transformers' loader, which then reads everything but the quantised layers.

The model is on the meta device when those are taken out of it, so their matrices are never allocated.
"""

import re
from typing import Any

import torch
from transformers import conversion_mapping, core_model_loading
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.weights.checkpoints.pending import PROJECTIONS, PendingExperts, PendingLinear
from warptune_runtime.torch.weights.checkpoints.stored import Reader, Stored, stored_modules

METHOD = "warptune"
_STACKING = {"gate_up_proj": ["MergeModulelist", "Concatenate"], "down_proj": ["MergeModulelist"]}


@register_quantization_config(METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, markers: list[str], **_: object) -> None:
        self.quant_method, self.markers = METHOD, markers  # type: ignore[assignment]


@register_quantizer(METHOD)
class _Quantiser(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *_: object) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> Any:
        markers = self.quantization_config.markers  # type: ignore[attr-defined]
        found = [each for each in stored_modules(given["checkpoint_files"]) if each.places.keys() & markers]
        if not found:
            raise CheckpointError(f"its config says that it is quantised, and no layer has a {markers[0]}")
        namer, taken = _Namer(model), set()
        for stored in found:
            try:
                taken |= _take_out(model, stored, *namer.place_of(stored))
            except ValueError as error:
                raise CheckpointError(f"{stored.prefix}: {error}") from None
        ours = (rf"^{re.escape(name)}\." for name in taken)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        return model


class _Namer:
    """Follows transformers' own rules for where a checkpoint's tensor goes."""

    def __init__(self, model: Any) -> None:
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self.renamings = [each for each in rules if isinstance(each, core_model_loading.WeightRenaming)]
        self.converters = [each for each in rules if isinstance(each, core_model_loading.WeightConverter)]
        self.state, self.base = model.state_dict(), model.base_model_prefix

    def place_of(self, stored: Stored) -> tuple[str | None, tuple[str, int | None] | None]:
        """The model's module, if it has that: it may lack a vision tower. For experts, also which part."""
        key = stored.prefix + ".weight" * (not stored.is_stacked)
        renamed, pattern = core_model_loading.rename_source_key(
            key, self.renamings, self.converters, self.base, self.state
        )
        if renamed not in self.state and key in self.state:
            renamed, pattern = key, None
        name, _, tensor = renamed.rpartition(".")
        if renamed not in self.state:
            # Makers give each expert modules of its own, whatever the model's first checkpoint had.
            own = re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj", name)
            return (
                (own[1], (own[3], int(own[2])))
                if own and f"{own[1]}.down_proj" in self.state
                else (None, None)
            )
        if pattern is None:
            return name, None if tensor == "weight" else (tensor.removesuffix("_proj"), None)
        converter = next(each for each in self.converters if pattern in each.source_patterns)
        steps = [type(step).__name__ for step in converter.operations]
        number = re.search(r"\.(\d+)\.\w+$", stored.prefix)
        if not number or steps != _STACKING.get(tensor):
            raise ValueError(f"transformers reshapes it into {renamed}, which needs plain weights")
        projection = (
            "down" if tensor == "down_proj" else PROJECTIONS[converter.source_patterns.index(pattern)]
        )
        return name, (projection, int(number[1]))


def _take_out(model: Any, stored: Stored, name: str | None, part: tuple[str, int | None] | None) -> set[str]:
    """Returns the names under which transformers will find tensors that it has no place for."""
    if name is None:
        return set()
    layer = model.get_submodule(name)
    if part is not None:
        if not isinstance(layer, PendingExperts):
            model.set_submodule(name, layer := PendingExperts(layer))
        layer.stored[part] = stored
        return {name}
    if layer is model.get_output_embeddings():
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys.pop(f"{name}.weight", None)
    model.set_submodule(name, PendingLinear(layer, stored))
    return {name, stored.prefix}


def load_layers(model: Any, reader: Reader) -> None:
    """One at a time, so that only one layer's codes are ever unpacked."""
    for name, part in list(model.named_modules()):
        if isinstance(part, PendingLinear | PendingExperts):
            try:
                with torch.no_grad():
                    model.set_submodule(name, part.load(reader))
            except ValueError as error:
                raise CheckpointError(f"{name}: {error}") from None
