"""NVIDIA's ModelOpt. Its settings are flat in config.json, and nested in hf_quant_config.json."""

from warptune_runtime.torch.weights.checkpoints.formats import FP4, Activations, Format, Fp4, Fp8
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme, rules_of
from warptune_runtime.torch.weights.checkpoints.settings import Settings
from warptune_runtime.torch.weights.matrix import FP8

_IN_FP8 = "input_activations in float8"
_FP4_INPUTS = Activations(FP4, "group", 16, "input_scale", "input_activations in float4")
_FORMATS: dict[str, Format] = {
    "FP8": Fp8(group_rows=None, activations=Activations(FP8, "tensor", scale="input_scale", label=_IN_FP8)),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(activations=Activations(FP8, "token", label=_IN_FP8)),
    "NVFP4": Fp4(weight_dtype="nvfp4", group_size=16, tensor_scale="weight_scale_2", activations=_FP4_INPUTS),
    "W4A16_NVFP4": Fp4(weight_dtype="nvfp4", group_size=16, tensor_scale="weight_scale_2"),
}


def parse(settings: Settings) -> Scheme:
    # `config_groups` restates `quant_algo` in the words of compressed-tensors.
    settings.ignore("config_groups", "quant_library")
    if (nested := settings.find(dict, "quantization")) is not None:
        settings.ignore(*nested)
        scheme = parse(own := settings.part(nested))
        scheme.left_out += own.names("exclude_modules")
        own.refuse_the_rest()
        return scheme
    algorithm = settings.get("none", "quant_algo").upper()
    layers = {name: settings.part(each) for name, each in settings.mapping("quantized_layers").items()}
    rules = rules_of({name: _format(each) for name, each in layers.items()})
    for each in layers.values():
        each.refuse_the_rest()
    is_mixed = algorithm == "MIXED_PRECISION"
    # A head counts as quantised only where `quantized_layers` names it.
    scheme = Scheme(None if is_mixed else _format(settings), rules, has_head=is_mixed, prefers_bfloat16=True)
    if not is_mixed and scheme.default is None:
        scheme.unread_method = f"modelopt's {algorithm}"
    settings.ignore(*(of_cache := [name for name in settings.values if name.startswith("kv_cache_")]))
    scheme.optional_activations = ["the keys and values of the KV cache"] * bool(of_cache)
    return scheme


def _format(settings: Settings) -> Format | None:
    algorithm = settings.get("none", "quant_algo").upper()
    if (found := _FORMATS.get(algorithm)) is None:
        settings.refuse(f"ModelOpt's quant_algo {algorithm:.40}", ", ".join([*_FORMATS, "MIXED_PRECISION"]))
        return None
    size = settings.find(int, "group_size")
    if found.group_size and size not in (None, found.group_size):
        settings.refuse(f"{algorithm} with group_size {size}", str(found.group_size))
    return found
