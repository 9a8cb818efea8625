"""From a folder or a name on the hub to a model whose quantised layers await their kernels."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.weights.checkpoints import quantiser
from warptune_runtime.torch.weights.checkpoints.awq import Awq
from warptune_runtime.torch.weights.checkpoints.compressed_tensors import CompressedTensors
from warptune_runtime.torch.weights.checkpoints.fp8 import Fp8
from warptune_runtime.torch.weights.checkpoints.gptq import Gptq
from warptune_runtime.torch.weights.checkpoints.mxfp4 import Mxfp4
from warptune_runtime.torch.weights.checkpoints.stored import Reader
from warptune_runtime.torch.weights.checkpoints.unpacking import Scheme, Settings

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""Where makers keep the settings that the model's config lacks."""
_HUB_OPTIONS = (
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "subfolder",
    "force_download",
    "proxies",
)
_FIRST_WITH_FP8 = (8, 9)
_NEEDS_BLACKWELL = "input_activations in float4"
_KEPT_IN_16_BITS = (".k_scale", ".v_scale", ".q_scale", ".k_zero_point", ".v_zero_point", ".q_zero_point")
_SIGNS_OF_QUANTISING = (".qweight", ".scales", "_scale", "_scale_inv", ".weight_packed", "_blocks")


def load(source: str, dtype: Any, device: Any, widen_activations: bool, options: Mapping[str, Any]) -> Any:
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config, options = transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, **{"trust_remote_code": False, **options}
    )
    options = {**options, **hub, "trust_remote_code": options.get("trust_remote_code", False)}
    text = config.get_text_config(decoder=True)
    settings = _settings(source, [config, text], hub)
    scheme = scheme_of(settings, widen_activations) if settings else None
    dtype = activations_dtype(dtype, config.dtype or text.dtype, scheme)
    if scheme:
        config.quantization_config = text.quantization_config = {
            "quant_method": quantiser.METHOD,
            "markers": list(scheme.markers),
        }
        options["use_safetensors"] = True
        _name_lone_file(config, Path(source, hub.get("subfolder", "")))
    try:
        model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True, **options
        )
    except SafetensorError as error:
        raise CheckpointError(f"a safetensors file is damaged: {error}") from None
    _check_complete(outcome, scheme)
    model.requires_grad_(False).to(device)
    if scheme:
        model.config.quantization_config = dict(settings)
        widens = widen_activations or (scheme.in_blocks and _lacks_fp8(device))
        quantiser.load_layers(model, Reader(scheme, dtype, device, widens))
    return model


def _lacks_fp8(device: Any) -> bool:
    if lacks := device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8:
        warnings.warn(f"{device} cannot multiply in fp8, so activations stay in 16 bits", stacklevel=5)
    return bool(lacks)


def _settings(source: str, configs: list[Any], hub: Mapping[str, Any]) -> Settings:
    for config in configs:
        for name in ("quantization_config", "compression_config"):
            if settings := getattr(config, name, None):
                return dict(settings)
    for name, method in _OWN_FILES.items():
        lenient = {
            "_raise_exceptions_for_missing_entries": False,
            "_raise_exceptions_for_connection_errors": False,
        }
        if path := cached_file(source, name, **hub, **lenient):
            return {"quant_method": method, **json.loads(Path(path).read_bytes())}
    return {}


def scheme_of(settings: Settings, widen_activations: bool) -> Scheme:
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else None)).lower()
    if method not in _SCHEMES:
        raise CheckpointError(f"quant_method {method} is not supported, only {', '.join(_SCHEMES)}")
    try:
        scheme = _SCHEMES[method](settings)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    except (AttributeError, LookupError, TypeError) as error:
        raise CheckpointError(f"its quantization_config is malformed: {error!r:.100}") from None
    if scheme.activations and not widen_activations:
        if scheme.activations != _NEEDS_BLACKWELL:
            raise CheckpointError(
                f"{scheme.activations} are not supported; widen_activations=True keeps those in 16 bits"
            )
        warnings.warn(f"{scheme.activations} stay in 16 bits; only the weights are quantised", stacklevel=4)
    return scheme


def activations_dtype(given: Any, stored: Any, scheme: Scheme | None) -> Any:
    """gpt-oss names no dtype, and overflows float16."""
    if given in (None, "auto"):
        is_half = stored in (torch.float16, "float16") or not isinstance(scheme, Fp8 | Mxfp4)
        return torch.float16 if is_half and stored not in (torch.bfloat16, "bfloat16") else torch.bfloat16
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float16, torch.bfloat16, *[torch.float32] * (scheme is None)):
        raise CheckpointError(
            f"dtype must be float16 or bfloat16, or float32 if nothing is quantised, not {given}"
        )
    return dtype


def _name_lone_file(config: Any, folder: Path) -> None:
    """AutoGPTQ names its file after the settings."""
    if len(files := list(folder.glob("*.safetensors"))) == 1 and not list(folder.glob("*.index.json")):
        config.transformers_weights = files[0].name


def _check_complete(outcome: Mapping[str, Any], scheme: Scheme | None) -> None:
    """transformers only warns, and goes on with random weights or without a scale."""
    if missing := sorted(outcome["missing_keys"]):
        raise CheckpointError(f"it lacks {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1))
    for key in sorted(outcome["unexpected_keys"]):
        is_widened = scheme and scheme.activations and key.endswith(_KEPT_IN_16_BITS)
        if key.endswith(_SIGNS_OF_QUANTISING) and not is_widened:
            raise CheckpointError(f"{key} is not supported: nothing in the model would apply it")
