"""Public architectures with random weights. The tests use them at toy sizes, and the benchmarks in full."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from tests.torch import networks
from torch import nn

from warptune_runtime.torch import load_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CACHED_TOKENS = 1024
GROUP = 128
LLAMA_3_8B = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
QWEN_3_30B = {
    "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48,
    "vocab_size": 151936, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
}  # fmt: skip
TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_TOY_DECODER = {
    **TOY, "hidden_size": GROUP, "intermediate_size": GROUP, "moe_intermediate_size": 16, "vocab_size": 64,
    "num_key_value_heads": 2, "head_dim": 32, "num_experts": 8,
}  # fmt: skip


class Scale(NamedTuple):
    layers: int
    """Of a language model. Its vocabulary shrinks with them, so that the head keeps its share of the time."""
    toy: bool


class Case(NamedTuple):
    model: nn.Module
    run: Callable[[Callable], torch.Tensor]
    """Calls the model, or a compiled form of it, and returns the output. Every call does the same work."""
    quantised: nn.Module | None = None
    """What we run in its place. It has no kernels, so only the backend can run it."""


def language_model(sizes: dict, scale: Scale) -> nn.Module:
    vocabulary = sizes["vocab_size"] * scale.layers // sizes["num_hidden_layers"] // 32 * 32
    cut = _TOY_DECODER if scale.toy else {"num_hidden_layers": scale.layers, "vocab_size": vocabulary}
    config = transformers.AutoConfig.for_model(**sizes | cut)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _quantise(model: nn.Module) -> nn.Module:
    """Gives the model random 4-bit weights, and loads the same from a GPTQ checkpoint."""
    tensors = model.state_dict()
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            n, k = layer.weight.shape
            codes = torch.randint(1, 16, (n, k), dtype=torch.int32)
            scales = torch.empty(n, k // GROUP).uniform_(0.003, 0.006).bfloat16()
            tensors.pop(f"{name}.weight").copy_((codes - 8) * scales.repeat_interleave(GROUP, 1))
            tensors[f"{name}.qweight"], tensors[f"{name}.scales"] = _words(codes).T, scales.T
            tensors[f"{name}.qzeros"] = _words(torch.full((k // GROUP, n), 8))
    scheme = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": GROUP}
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        config = type(model.config).from_dict(model.config.to_dict() | {"quantization_config": scheme})
        config.save_pretrained(folder)
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, Path(folder, "model.safetensors")
        )
        return load_checkpoint(folder)


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()


def decode(sizes: dict, batch: int, scale: Scale, four_bit: bool = False) -> Case:
    """The last token of a static cache."""
    model = language_model(sizes, scale)
    config, length = model.config, 16 if scale.toy else CACHED_TOKENS
    cache = transformers.StaticCache(config, length)
    cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, torch.bfloat16, DEVICE)
    lengths = [layer.cumulative_length for layer in cache.layers]
    last = [torch.full_like(each, length - 1) for each in lengths]
    for layer in cache.layers:
        layer.keys.normal_(), layer.values.normal_()
    ids = torch.randint(config.vocab_size, (batch, 1))

    def run(function: Callable) -> torch.Tensor:
        torch._foreach_copy_(lengths, last)
        return function(input_ids=ids, past_key_values=cache, use_cache=True).logits

    return Case(model, run, _quantise(model) if four_bit else None)


def prefill(scale: Scale) -> Case:
    model = language_model(LLAMA_3_8B, scale)
    ids = torch.randint(model.config.vocab_size, (1, 16 if scale.toy else CACHED_TOKENS))
    return Case(model, lambda function: function(input_ids=ids, use_cache=False, logits_to_keep=1).logits)


def _encoder(model: nn.Module, x: torch.Tensor, dtype: torch.dtype) -> Case:
    x = x.to(dtype) if x.is_floating_point() else x
    return Case(model.to(dtype).eval(), lambda function: function(x).last_hidden_state)


def bert(scale: Scale) -> Case:
    model = transformers.BertModel(transformers.BertConfig(**TOY if scale.toy else {}))
    return _encoder(model, torch.randint(999, (8, 4 if scale.toy else 128)), torch.float16)


def vit(scale: Scale) -> Case:
    config = transformers.ViTConfig(**TOY | {"image_size": 32} if scale.toy else {})
    images = torch.randn(8, 3, config.image_size, config.image_size)
    return _encoder(transformers.ViTModel(config), images, torch.bfloat16)


def whisper(scale: Scale) -> Case:
    """The encoder of Whisper-small, on 30 seconds of sound."""
    width, heads, depth, length = (32, 2, 1, 10) if scale.toy else (768, 12, 12, 1500)
    config = transformers.WhisperConfig(
        d_model=width, encoder_attention_heads=heads, encoder_layers=depth, encoder_ffn_dim=4 * width,
        max_source_positions=length, decoder_layers=0,
    )  # fmt: skip
    model = transformers.WhisperModel(config).encoder
    return _encoder(model, torch.randn(1, config.num_mel_bins, 2 * length), torch.float16)


def _convolutional(model: nn.Module, x: torch.Tensor, layout: torch.memory_format) -> Case:
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = None
    # One pass in training mode gives the normalisations their statistics.
    model.train()(x)
    x = x.to(torch.float16, memory_format=layout)
    return Case(model.eval().to(torch.float16, memory_format=layout), lambda function: function(x))


def resnet(layout: torch.memory_format, scale: Scale) -> Case:
    if scale.toy:
        return _convolutional(networks.resnet((1,), 8), torch.randn(2, 3, 16, 16), layout)
    import torchvision

    model = torchvision.models.resnet50()
    for part in model.modules():
        if hasattr(part, "bn3"):
            # At full scale, random blocks amplify any rounding difference as a trained network does not.
            part.bn3.weight.fill_(0.2)
    return _convolutional(model, torch.randn(32, 3, 224, 224), layout)


def unet(scale: Scale) -> Case:
    model, side = (networks.UNet(8, 1), 8) if scale.toy else (networks.UNet(), 256)
    return _convolutional(model, torch.randn(4, 3, side, side), torch.contiguous_format)


def vae(scale: Scale) -> Case:
    """The decoder of Stable Diffusion's autoencoder, on one image of 512x512."""
    import diffusers

    widths, side = ((32, 32), 4) if scale.toy else ((128, 256, 512, 512), 64)
    autoencoder = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(widths),
        up_block_types=["UpDecoderBlock2D"] * len(widths),
        block_out_channels=widths,
        layers_per_block=1 if scale.toy else 2,
    )
    latents = torch.randn(1, 4, side, side).half()
    return Case(autoencoder.decoder.half().eval(), lambda function: function(latents))


CASES: dict[str, Callable[[Scale], Case]] = {
    "llama-1": partial(decode, LLAMA_3_8B, 1),
    "llama-32": partial(decode, LLAMA_3_8B, 32),
    "llama-prefill": prefill,
    "llama-4bit-1": partial(decode, LLAMA_3_8B, 1, four_bit=True),
    "llama-4bit-32": partial(decode, LLAMA_3_8B, 32, four_bit=True),
    "qwen-32": partial(decode, QWEN_3_30B, 32),
    "bert": bert,
    "vit": vit,
    "resnet-channels-last": partial(resnet, torch.channels_last),
    "resnet": partial(resnet, torch.contiguous_format),
    "whisper": whisper,
    "unet": unet,
    "vae": vae,
}
