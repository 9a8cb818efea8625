"""Tiny checkpoints in each format, each with a plain twin that holds the values which its codes stand for."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
GROUP = 64
SIZES = {
    "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 32, "vocab_size": 100, "max_position_embeddings": 64, "initializer_range": 0.08,
}  # fmt: skip
FAMILIES = {
    "dense": ("llama", {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}),
    "tied": ("qwen2", {"num_hidden_layers": 1, "tie_word_embeddings": True}),
    "experts": ("qwen3_moe", {
        "num_hidden_layers": 2, "mlp_only_layers": [0], "moe_intermediate_size": 128, "num_experts": 4,
        "num_experts_per_tok": 2, "norm_topk_prob": True,
    }),
}  # fmt: skip


def pack(codes, bits=4):
    """Along the last axis, lowest bits first."""
    codes = codes.to(torch.uint8).contiguous()
    return (codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes).view(torch.int32)


def integers(weight, bits, has_zeros, order=slice(None)):
    """Returns codes, scales, zeros and values. `order` lists the features group by group."""
    groups, top = weight[:, order].unflatten(1, (-1, GROUP)), 2**bits - 1
    scales = (groups.abs().amax(-1, keepdim=True) / (top // 2)).half()
    zeros = torch.full(scales.shape, top // 2 + 1) + torch.randint(-2, 3, scales.shape) * has_zeros
    in_order = ((groups / scales).round() + zeros).clamp(0, top)
    codes, values = torch.empty_like(weight), torch.empty_like(weight)
    codes[:, order], values[:, order] = in_order.flatten(1), ((in_order - zeros) * scales).flatten(1)
    return codes, scales[..., 0], zeros[..., 0], values


def gptq(weight, desc_act=False):
    k = weight.shape[1]
    # Layers with one input share its order.
    order = torch.randperm(k, generator=torch.Generator().manual_seed(k)) if desc_act else torch.arange(k)
    codes, scales, zeros, values = integers(weight, 4, False, order)
    tensors = {"qweight": pack(codes).T, "scales": scales.T, "qzeros": pack(zeros.T - 1)}
    return tensors | ({"g_idx": (order.argsort() // GROUP).int()} if desc_act else {}), values


def awq(weight):
    codes, scales, zeros, values = integers(weight, 4, True)
    codes, zeros = (
        pack(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))
        for each in (codes, zeros)
    )
    return {"qweight": codes, "scales": scales.T, "qzeros": zeros}, values


def packed(weight, bits, has_zeros):
    codes, scales, zeros, values = integers(weight, bits, has_zeros)
    tensors = {
        "weight_packed": pack(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    return tensors | ({"weight_zero_point": pack(zeros.T, bits).T} if has_zeros else {}), values


def by_rows(weight, dtype):
    scales = weight.abs().amax(1, keepdim=True) / (448 if dtype == FP8 else 127)
    codes = (weight / scales).to(FP8) if dtype == FP8 else (weight / scales).round().to(dtype)
    return {"weight": codes, "weight_scale": scales}, codes.float() * scales


def by_tensor(weight):
    # Joined layers get different scales.
    scale = weight.abs().max() / 448 * (1 + 3 * torch.rand(()))
    codes = (weight / scale).to(FP8)
    return {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": torch.tensor(1 / 16),
    }, codes.float() * scale


def by_blocks(weight):
    scales = (1 + 3 * torch.rand([-(-size // 128) for size in weight.shape])) * weight.abs().max() / 448
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight)]
    codes = (weight / spread).to(FP8)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignored = ["lm_head", "re:.*mlp.gate$"]
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "ignore": ignored,
        "config_groups": {"0": group},
    }


def w8a8(kind):
    common = {"num_bits": 8, "type": kind}
    return compressed(
        f"{kind}-quantized", common | {"strategy": "channel"}, common | {"strategy": "token", "dynamic": True}
    )


def in_groups(bits, symmetric):
    weights = {
        "num_bits": bits,
        "type": "int",
        "strategy": "group",
        "group_size": GROUP,
        "symmetric": symmetric,
    }
    return compressed("pack-quantized", weights)


_GPTQ = {
    "quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True,
    # Left to itself, vLLM 0.26 at times takes a dense MLP beside experts for a plain one.
    "modules_in_block_to_quantize": [[f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]],
}  # fmt: skip
_FP8 = {"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp.gate"]}
FORMATS = {
    "gptq": (gptq, _GPTQ | {"desc_act": False}),
    "desc-act": (lambda weight: gptq(weight, desc_act=True), _GPTQ | {"desc_act": True}),
    "awq": (awq, {
        "quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm",
        "modules_to_not_convert": ["layers.1.mlp.gate"],
    }),
    "int4": (lambda weight: packed(weight, 4, False), in_groups(4, True)),
    "uint8": (lambda weight: packed(weight, 8, True), in_groups(8, False)),
    "fp8": (lambda weight: by_rows(weight, FP8), w8a8("float")),
    "int8": (lambda weight: by_rows(weight, torch.int8), w8a8("int")),
    "fp8-static": (by_tensor, _FP8 | {"activation_scheme": "static"}),
    "fp8-blocks": (by_blocks, _FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
}  # fmt: skip
FOR_EXPERTS = ("gptq", "awq", "int4", "fp8", "int8", "fp8-static", "fp8-blocks")


def write(folder, family, form=None, seed=0, **sizes):
    """Returns the folder of the plain twin, which for a plain model is its own."""
    torch.manual_seed(seed)
    kind, own = FAMILIES[family]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | own | sizes)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.half().save_pretrained(folder)
    if form is None:
        return folder
    model.config.save_pretrained(twin := folder / "twin")
    quantise, settings = FORMATS[form]
    plain = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        tensors, values = quantise(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + own: each.contiguous() for own, each in tensors.items()}
        plain[name] = values.half()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin


def write_adapter(folder, model):
    """A LoRA adapter for every linear layer of the plain model in that folder."""
    torch.manual_seed(0)
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            stem, (n, k) = f"base_model.model.{name.removesuffix('.weight')}", weight.shape
            tensors[f"{stem}.lora_A.weight"] = torch.randn(8, k).half() / 8
            tensors[f"{stem}.lora_B.weight"] = torch.randn(n, 8).half() / 8
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets})
    )
    return folder
