"""The one parser of a `quantization_config`, with a module for each maker's settings."""

from collections.abc import Callable

from warptune_runtime.torch.weights.checkpoints.makers import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    listed_only,
    modelopt,
    mxfp4,
)
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings

_PARSERS: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": gptq.parse,
    "awq": awq.parse,
    "auto-round": auto_round.parse,
    "compressed-tensors": compressed_tensors.parse,
    "modelopt": modelopt.parse,
    "fp8": fp8.parse,
    "mxfp8": fp8.parse,
    "mxfp4": mxfp4.parse,
}
_LEFT_OUT = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules", "llm_int8_skip_modules")
_SIGNS = {
    "quant_algo": "modelopt",
    "quantization": "modelopt",
    "config_groups": "compressed-tensors",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}
"""Settings that identify the maker of a config that names none."""


def parse(values: object) -> Scheme:
    """Raises `CheckpointError` if the settings are malformed. What is unsupported goes in `refusals`."""
    settings = Settings(values)
    method = _method(settings)
    if method in _PARSERS:
        scheme = _PARSERS[method](settings)
    else:
        settings.refuse(f"quant_method {method:.40}", ", ".join(_PARSERS))
        scheme = listed_only.parse(settings, method)
    scheme.left_out += settings.names(*_LEFT_OUT)
    if method in _PARSERS:
        settings.refuse_the_rest()
    scheme.refusals, scheme.settings = list(dict.fromkeys(settings.refusals)), settings.values
    return scheme


def _method(settings: Settings) -> str:
    implied = next((method for name, method in _SIGNS.items() if name in settings.values), "none")
    method = settings.get(implied, "quant_method", "method").lower()
    if method.startswith("modelopt"):
        return "modelopt"
    return "auto-round" if method in ("auto_round", "intel/auto-round") else method
