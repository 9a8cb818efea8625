"""The two functions of vLLM's that the plug-in wraps, and a check of everything that it relies on."""

import functools
import importlib.metadata
import inspect
import os
import pkgutil
import sys
import weakref
from typing import Any

import torch
from torch import nn

from warptune_runtime.errors import EngineVersionError
from warptune_runtime.torch.frontends.vllm import kernels

TESTED_VERSIONS = ("0.26.0", "0.36.0")

_COPIED_BY_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_LOADER = "vllm.model_executor.model_loader"
_LAYERS = "vllm.model_executor.layers"
_EXPERTS_METHOD = f"{_LAYERS}.fused_moe.fused_moe_method_base:FusedMoEMethodBase"
HOOKS = {
    "vllm.envs:compile_factors": "",
    f"{_LOADER}.base_loader:process_weights_after_loading": "model, model_config, target_device",
    f"{_LOADER}.utils:process_weights_after_loading": "model, model_config, target_device",
    f"{_LAYERS}.linear:LinearMethodBase.apply": "self, layer, x, bias",
    f"{_LAYERS}.linear:UnquantizedLinearMethod.process_weights_after_loading": "self, layer",
    f"{_LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply": "self, layer, x, bias",
    f"{_EXPERTS_METHOD}.__init__": "self, moe",
    f"{_EXPERTS_METHOD}.apply": (
        "self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input"
    ),
}
"""The functions that the plug-in wraps or overrides, with their parameters."""


@functools.cache
def install() -> None:
    """Raises `EngineVersionError`, with nothing changed, if this vLLM's hooks differ."""
    check_hooks()
    try:
        from vllm import envs
        from vllm.config import get_current_vllm_config

        from warptune_runtime.torch.frontends.vllm.layers import take_over
        from warptune_runtime.torch.frontends.vllm.methods import has_converted_weights
    except ImportError as error:
        raise _changed(str(error)) from error

    process_weights = pkgutil.resolve_name(f"{_LOADER}.utils:process_weights_after_loading")
    compile_factors = envs.compile_factors
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @functools.wraps(process_weights)
    def process_weights_after_loading(
        model: nn.Module, model_config: Any, target_device: torch.device
    ) -> None:
        # vLLM may call this again when it replaces a model's weights.
        if model not in seen:
            seen.add(model)
            try:
                config = get_current_vllm_config()
                take_over(model, config.lora_config is not None, config.compilation_config)
            except (AttributeError, ImportError) as error:
                raise _changed(str(error)) from error
        process_weights(model, model_config, target_device)
        if any(map(has_converted_weights, model.modules())):
            # Without this record, vLLM 0.36 replaces weights layer by layer, and not in their own memory.
            vars(model).pop("_ckpt_param_names", None)

    # Each loader has imported the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith(_LOADER) and vars(module).get("process_weights_after_loading") is process_weights:
            vars(module).update(process_weights_after_loading=process_weights_after_loading)
    # vLLM keeps compiled graphs under a hash of these, and the graphs name our kernels.
    envs.compile_factors = lambda: compile_factors() | {"warptune": kernels.checksum()}
    # Workers on other hosts get only the variables that vLLM is told to copy.
    copied = {"WARPTUNE_PACK", "WARPTUNE_RECORD", *os.environ.get(_COPIED_BY_RAY, "").split(",")} - {""}
    os.environ[_COPIED_BY_RAY] = ",".join(sorted(copied))


def check_hooks() -> None:
    for name, expected in HOOKS.items():
        try:
            found = ", ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            raise _changed(f"{name} is missing: {error}") from error
        if found != expected:
            raise _changed(f"{name} takes ({found}), not ({expected})")


def _changed(cause: str) -> EngineVersionError:
    version = importlib.metadata.version("vllm")
    return EngineVersionError(
        f"warptune does not support vLLM {version}, whose hooks have changed: {cause}. "
        f"It is tested with vLLM {' and '.join(TESTED_VERSIONS)}. "
        "To run vLLM without warptune, unset WARPTUNE_PACK and WARPTUNE_RECORD"
    )
