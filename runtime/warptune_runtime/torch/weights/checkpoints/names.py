"""Translates between a checkpoint's names and a model's, by transformers' own rules."""

import re
from typing import NamedTuple

from transformers import PreTrainedModel, conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from warptune_runtime.torch.weights.checkpoints.stored import Stored

_STACKING = {
    "gate_up_proj": ["MergeModulelist", "Concatenate"],
    "up_proj": ["MergeModulelist"],
    "down_proj": ["MergeModulelist"],
}


class Part(NamedTuple):
    """One projection in a layer of experts."""

    projection: str
    """`gate`, `up` or `down`, or in a stack `gate_up`."""
    expert: int | None
    """None for a stack of every expert's."""


class Names:
    def __init__(self, model: PreTrainedModel) -> None:
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, WeightConverter)]
        own = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
        self._reversed = [each.reverse_transform() for each in own[::-1] if isinstance(each, WeightRenaming)]
        self._state, self._base = model.state_dict(), model.base_model_prefix

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """Returns the model's name for a tensor, and the pattern of the converter that reshapes it."""
        renamed, pattern = rename_source_key(key, self._renamings, self._converters, self._base, self._state)
        return (key, None) if renamed not in self._state and key in self._state else (renamed, pattern)

    def has_tensor(self, key: str) -> bool:
        return self._renamed(key)[0] in self._state

    def place_of(self, stored: Stored) -> tuple[str, Part | None] | None:
        """Returns the model's module and, for experts, which part. It may lack one, such as a tower's."""
        renamed, pattern = self._renamed(stored.prefix + ".weight" * (not stored.is_stacked))
        name, _, tensor = renamed.rpartition(".")
        if renamed not in self._state:
            # Makers give each expert modules of its own, whatever the model's first checkpoint had.
            if own := re.fullmatch(r"(.*)\.(\d+)\.(gate|up|down)_proj", stored.prefix):
                stack = self._renamed(f"{own[1]}.down_proj")[0]
                if stack in self._state:
                    return stack.removesuffix(".down_proj"), Part(own[3], int(own[2]))
            return None
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        steps = [type(step).__name__ for step in converter.operations] if converter else []
        if stored.is_stacked and steps in ([], ["Transpose"]):
            return name, Part(tensor.removesuffix("_proj"), None)
        if converter is None:
            return name, None if tensor == "weight" else Part(tensor.removesuffix("_proj"), None)
        number = re.search(r"\.(\d+)\.\w+$", stored.prefix)
        if not number or steps != _STACKING.get(tensor):
            raise ValueError(f"transformers reshapes it into {renamed}, which needs plain weights")
        projections = tensor.split("_")[:-1]
        return name, Part(projections[converter.source_patterns.index(pattern or "")], int(number[1]))

    def aliases(self, name: str, part: Part | None = None) -> list[str]:
        """Returns the names by which a quantiser's settings may know one of the model's layers."""
        names = [name]
        if part:
            first, number = part.projection.partition("_")[0], part.expert or 0
            mixtral = {"gate": "w1", "up": "w3", "down": "w2"}[first]
            names = [
                f"{name}.{number}.{first}_proj",
                f"{name}.{number}.{mixtral}",
                f"{name}.{part.projection}_proj",
            ]
        return list(dict.fromkeys([*names, *map(self._as_stored, names)]))

    def _as_stored(self, name: str) -> str:
        key = f"{name}.weight"
        for rule in self._reversed:
            key, _ = rule.rename_source_key(key)
        return key.removesuffix(".weight")
