"""FP8 and MXFP8, as DeepSeek, Qwen, Mistral, transformers and GPTQModel write them.

`weight_scale_inv` multiplies, despite its name, in every maker's files but GPTQModel's.
"""

from warptune_runtime.torch.weights.checkpoints.formats import Activations, Format, Fp4, Fp8
from warptune_runtime.torch.weights.checkpoints.makers import gptqmodel
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings, malformed
from warptune_runtime.torch.weights.matrix import FP8

_MX_BLOCK = (1, 32)


def parse(settings: Settings) -> Scheme:
    if settings.values.keys() & {"weight_scale_method", "weight_scale_semantics"}:
        scheme = gptqmodel.scheme_with_rules(settings, _of_gptqmodel)
    else:
        scheme = Scheme(_usual(settings))
    if settings.choice("expert_dtype", "fp8", "fp4") == "fp4":
        inputs = scheme.formats[0].activations
        scheme.default_of_experts = Fp4(weight_dtype="mxfp4", group_size=32, activations=inputs)
    if settings.find(object, "kv_cache_scheme"):
        scheme.other_activations.append("kv_cache_scheme in fp8")
    # The tensors' own shapes and dtypes are checked for what these say.
    settings.ignore("weight_per_tensor", "act_per_tensor", "is_checkpoint_fp8_serialized")
    settings.ignore("modules_to_convert", "dequantize")
    scheme.prefers_bfloat16 = True
    return scheme


def _usual(settings: Settings) -> Format:
    _check_codes(settings, "fmt", "store_dtype")
    is_mx = settings.get("", "quant_method").lower() == "mxfp8"
    block = settings.block("weight_block_size") or (_MX_BLOCK if is_mx else None)
    rows, size = block or (None, None)
    return Fp8(
        group_rows=rows,
        group_size=size,
        has_exponents=settings.choice("scale_fmt", "float", "ue8m0") == "ue8m0" or block == _MX_BLOCK,
        activations=_activations(settings, block),
    )


def _of_gptqmodel(settings: Settings) -> Format:
    _check_codes(settings, "fmt", "format", "checkpoint_format")
    settings.choice("weight_scale_semantics", "inverse")
    settings.ignore("bits", "group_size", "sym", "pack_dtype")
    block = settings.block("weight_block_size")
    per = settings.choice("weight_scale_method", "row", "tensor", "block")
    if per == "block" and not block:
        raise malformed("weight_scale_method block needs a weight_block_size")
    rows, size = block or (None if per == "tensor" else 1, None)
    inputs = _activations(settings, block) if "activation_scheme" in settings.values else None
    return Fp8(group_rows=rows, group_size=size, divides=True, activations=inputs)


def _check_codes(settings: Settings, *names: str) -> None:
    for name in names:
        settings.choice(name, "e4m3", "e4m3fn", FP8, f"torch.{FP8}", "fp8")


def _activations(settings: Settings, block: tuple[int, int] | None) -> Activations:
    timing = settings.choice("activation_scheme", "dynamic", "static")
    extent = f"blocks of {block[0]}x{block[1]}" if block else "whole tensors"
    label = f"{timing} fp8 activations with scales for {extent}"
    if timing == "static":
        return Activations(FP8, "tensor", scale="input_scale", label=label)
    return (
        Activations(FP8, "group", block[1], label=label) if block else Activations(FP8, "tensor", label=label)
    )
