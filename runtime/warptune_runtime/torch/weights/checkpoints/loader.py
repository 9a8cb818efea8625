"""From a folder or a name on the hub to a model whose quantised layers await their kernels."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.weights.adapters import refuse_adapters_of_experts
from warptune_runtime.torch.weights.checkpoints import quantiser
from warptune_runtime.torch.weights.checkpoints.config import (
    activations_dtype,
    check_depth,
    scheme_of,
    stated_dtype,
    with_settings_beside,
)
from warptune_runtime.torch.weights.checkpoints.reader import OF_ACTIVATIONS, Reader
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme

_HUB_OPTIONS = (
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "subfolder",
    "force_download",
    "proxies",
)
FIRST_WITH_FP8 = (8, 9)
_SIGNS_OF_QUANTISING = (
    ".qweight", ".qzeros", ".g_idx", ".scales", ".scale", "_scale", "_scale_2", "_scale_inv", "_zero_point",
    ".weight_packed", "_blocks", ".qscale_weight",
)  # fmt: skip


def load(
    source: str,
    dtype: torch.dtype | str | None,
    device: torch.device | None,
    widen_activations: bool,
    options: Mapping[str, Any],
) -> PreTrainedModel:
    """`device` is None if `options` has a `device_map`."""
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    fields = _fields(source, hub)
    if scheme := scheme_of(fields):
        check_loadable(scheme, widen_activations)
    dtype = activations_dtype(dtype, stated_dtype(fields), scheme)
    _check_placement(options.get("device_map"))
    model, outcome = _load_plain_tensors(source, scheme, dtype, hub, options)
    _check_placement(getattr(model, "hf_device_map", None))
    has_activations = bool(scheme and scheme.has_activations)
    _check_complete(model, outcome, has_activations)
    _check_finite(model)
    model.requires_grad_(False)
    if device:
        nn.Module.to(model, device)
    if scheme:
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.quantization_config = dict(scheme.settings)
        widens = widen_activations or (scheme.multiplies_in_fp8 and _lacks_fp8(model))
        quantiser.load_layers(model, Reader(dtype, widens, has_activations))
        refuse_adapters_of_experts(model)
    return model


def _fields(source: str, hub: Mapping[str, Any]) -> dict[str, Any]:
    def find(name: str) -> Path | None:
        path = cached_file(
            source, name, **hub,
            _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False,
        )  # fmt: skip
        return Path(path) if path else None

    # A name that the hub does not have is transformers' to report.
    is_present = find("config.json") is not None
    with _as_checkpoint_error("its config.json is damaged") if is_present else nullcontext():
        fields, _ = PreTrainedConfig.get_config_dict(source, **hub)
        check_depth(fields)
    return with_settings_beside(fields, find)


def check_loadable(scheme: Scheme, widen_activations: bool) -> None:
    if scheme.refusals:
        raise CheckpointError(scheme.refusals[0])
    if widen_activations:
        return
    if scheme.activations:
        raise CheckpointError(
            f"{scheme.activations} are not supported; widen_activations=True keeps those in 16 bits"
        )
    if scheme.always_widened:
        warnings.warn(
            f"{scheme.always_widened} stay in 16 bits; only the weights are quantised", stacklevel=4
        )


def _load_plain_tensors(
    source: str, scheme: Scheme | None, dtype: torch.dtype, hub: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[PreTrainedModel, Mapping[str, Any]]:
    """Returns the model, with a placeholder for each quantised layer, and what transformers found amiss."""
    trusts = {"trust_remote_code": options.get("trust_remote_code", False)}
    with _as_checkpoint_error("transformers cannot read its config"):
        config, unused = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **{**options, **trusts}
        )
    own = {"config": config, "dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if scheme:
        for each in (config, config.get_text_config(decoder=True)):
            each.quantization_config = {"quant_method": quantiser.METHOD, "settings": dict(scheme.settings)}
        own["use_safetensors"] = True
        _name_lone_file(config, Path(source, hub.get("subfolder", "")))
    has_tower = (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto: Any = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    with _as_checkpoint_error("transformers cannot load it"):
        model, outcome = auto.from_pretrained(source, **{**unused, **hub, **trusts, **own})
    return model, outcome


@contextmanager
def _as_checkpoint_error(what: str) -> Iterator[None]:
    """transformers raises whatever a damaged file happens to cause."""
    try:
        yield
    except (CheckpointError, ImportError, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except SafetensorError as error:
        raise CheckpointError(f"a safetensors file is damaged: {error}") from None
    except json.JSONDecodeError as error:
        raise CheckpointError(f"its index of shards is damaged: {error}") from None
    except Exception as error:
        if isinstance(error, TypeError) and "keyword argument" in str(error):
            raise  # The caller's option is at fault.
        raise CheckpointError(f"{what}: {type(error).__name__}: {error}") from error


def _name_lone_file(config: PreTrainedConfig, folder: Path) -> None:
    """AutoGPTQ names its file after the settings."""
    if len(files := list(folder.glob("*.safetensors"))) == 1 and not list(folder.glob("*.index.json")):
        config.transformers_weights = files[0].name


def _check_placement(device_map: object) -> None:
    """Beside a GPU, accelerate takes `cpu` to mean that weights are copied in for each call."""
    places = set(map(str, device_map.values())) if isinstance(device_map, Mapping) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise CheckpointError(
            f"the device_map offloads layers to {'disk' if 'disk' in places else 'the CPU'}, "
            "which is not supported; the model must fit on the GPUs"
        )


def _lacks_fp8(model: nn.Module) -> bool:
    for device in {each.device for each in (*model.parameters(), *model.buffers()) if each.is_cuda}:
        if torch.cuda.get_device_capability(device) < FIRST_WITH_FP8:
            warnings.warn(f"{device} cannot multiply in fp8, so activations stay in 16 bits", stacklevel=5)
            return True
    return False


def _check_complete(model: nn.Module, outcome: Mapping[str, Any], has_activations: bool) -> None:
    """transformers only warns, and goes on with random weights or without a scale."""
    modules = {name for name, _ in model.named_modules()}
    if missing := sorted(outcome["missing_keys"]):
        raise CheckpointError(f"it lacks {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1))
    for key in sorted(outcome["unexpected_keys"]):
        owner, _, name = key.rpartition(".")
        # The model may lack whole parts of the checkpoint, such as a vision tower.
        is_in_model = owner in modules or re.sub(r"\.\d+\.\w+$", "", owner) in modules
        if (
            is_in_model
            and key.endswith(_SIGNS_OF_QUANTISING)
            and not (has_activations and name in OF_ACTIVATIONS)
        ):
            raise CheckpointError(f"{key} is not supported: nothing in the model would apply it")
    for key, found, wanted in sorted(outcome["mismatched_keys"]):
        raise CheckpointError(f"{key} has shape {list(found)}, where the config implies {list(wanted)}")


def _check_finite(model: nn.Module) -> None:
    """A buffer may be a mask, whose infinities are meant."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.numel():
            ends = torch.stack(tensor.detach().aminmax())
            if (~ends.isfinite() if isinstance(tensor, nn.Parameter) else ends.isnan()).any():
                raise CheckpointError(f"{name} is not finite in {tensor.dtype}")
