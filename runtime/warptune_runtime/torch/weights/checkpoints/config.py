"""Finds the quantisation settings in and beside a model's config, and checks the config's size."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.weights.checkpoints import makers
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme

MAX_LAYERS = 4096

OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""Where makers keep the settings that the model's config lacks."""
_SETTINGS = ("quantization_config", "compression_config")
_COUNTS_LAYERS = re.compile(r"(?!max_)(\w+_)?(layers?|depths?|blocks)")


def with_settings_beside(fields: Mapping[str, Any], find: Callable[[str], Path | None]) -> dict[str, Any]:
    """Adds the settings from a maker's own file, if the config has none. `find` looks a file up."""
    if not _settings(fields):
        for name, method in OWN_FILES.items():
            if path := find(name):
                try:
                    settings = {"quant_method": method, **json.loads(path.read_bytes())}
                except (ValueError, TypeError) as error:
                    raise CheckpointError(f"its {name} is no JSON object: {error}") from None
                return {**fields, "quantization_config": settings}
    return dict(fields)


def scheme_of(fields: Mapping[str, Any]) -> Scheme | None:
    """Takes the fields of a config.json, and returns None for a plain model."""
    if not (settings := _settings(fields)):
        return None
    # DeepSeek-V4 has this setting outside the others.
    experts = next((part["expert_dtype"] for part in _parts(fields) if part.get("expert_dtype")), None)
    if experts and isinstance(settings, Mapping) and settings.get("quant_method") == "fp8":
        settings = {"expert_dtype": experts, **settings}
    return makers.parse(settings)


def without_settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in fields.items() if name not in _SETTINGS}
    if isinstance(text := plain.get("text_config"), Mapping):
        plain["text_config"] = without_settings(text)
    return plain


def _parts(fields: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [part for part in (fields, fields.get("text_config")) if isinstance(part, Mapping)]


def _settings(fields: Mapping[str, Any]) -> object:
    return next((part[name] for part in _parts(fields) for name in _SETTINGS if part.get(name)), None)


def stated_dtype(fields: Mapping[str, Any]) -> str | None:
    stated = (part.get(name) for part in _parts(fields) for name in ("dtype", "torch_dtype"))
    return next((name for name in stated if isinstance(name, str) and name != "auto"), None)


def activations_dtype(
    given: torch.dtype | str | None, stored: str | None, scheme: Scheme | None
) -> torch.dtype:
    if given in (None, "auto"):
        prefers_bfloat16 = stored != "float16" and scheme and scheme.prefers_bfloat16
        return torch.bfloat16 if stored == "bfloat16" or prefers_bfloat16 else torch.float16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    for allowed in (torch.float16, torch.bfloat16, *[torch.float32] * (scheme is None)):
        if dtype == allowed:
            return allowed
    raise CheckpointError(
        f"dtype must be float16 or bfloat16, or float32 if nothing is quantised, not {given}"
    )


def check_depth(fields: Mapping[str, Any]) -> None:
    """transformers builds each layer before it checks anything, which for millions takes hours."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            check_depth(value)
        elif _COUNTS_LAYERS.fullmatch(str(name)):
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, int) and count > MAX_LAYERS:
                    raise CheckpointError(f"its {name} is {count}, and the limit is {MAX_LAYERS}")
