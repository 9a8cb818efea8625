"""Checkpoints and torchao models with 8-bit activations, and their arithmetic in plain PyTorch."""

import json
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tests.torch.helpers import moe_model
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

FP8, INT8 = torch.float8_e4m3fn, torch.int8
IDS = torch.tensor([[1, 7, 19, 4, 30, 11, 2]])


def codes_of(x, scale, kind):
    quotient = x.float() / scale
    return (quotient.clamp(-448, 448) if kind == FP8 else quotient.round().clamp(-128, 127)).to(kind)


def row_scales(x, kind):
    return x.float().abs().amax(-1, keepdim=True) / (448 if kind == FP8 else 127)


def rounded(x, kind, scale=None):
    """The values that a layer multiplies in place of x."""
    scale = row_scales(x, kind) if scale is None else scale
    return codes_of(x, scale, kind).float() * scale


def checkpoint(folder, kind, is_fixed=False, family="qwen3_moe", hidden=32, **own):
    """Writes one as llmcompressor would. Returns a float32 model with its weights, and its input scales.

    Every expert is chosen, so that rounding cannot change the routing.
    """
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "moe_intermediate_size": hidden * 3 // 2}
    moe_model(family, torch.bfloat16, **sizes, num_experts_per_tok=4, **own).save_pretrained(folder)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    values, input_scales = {name: each.float() for name, each in stored.items()}, {}
    for name in [name.removesuffix(".weight") for name in stored if name.endswith("_proj.weight")]:
        scales = row_scales(weight := stored[f"{name}.weight"], kind)
        stored |= {f"{name}.weight": codes_of(weight, scales, kind), f"{name}.weight_scale": scales}
        values[f"{name}.weight"] = rounded(weight, kind)
        if is_fixed:
            shared = input_scales.get(name.replace("up_proj", "gate_proj"))
            input_scales[name] = row_scales(4 + 4 * torch.rand(1), kind) if shared is None else shared.clone()
            stored[f"{name}.input_scale"] = input_scales[name]
    config = transformers.AutoConfig.from_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    common = {"num_bits": 8, "type": "float" if kind == FP8 else "int"}
    inputs = common | {"strategy": "tensor" if is_fixed else "token", "dynamic": not is_fixed}
    group = {"targets": ["Linear"], "weights": common | {"strategy": "channel"}, "input_activations": inputs}
    settings = {
        "quant_method": "compressed-tensors", "format": f"{common['type']}-quantized",
        "ignore": ["lm_head", "re:.*gate$"], "config_groups": {"0": group},
    }  # fmt: skip
    fields = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(fields))
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(
        None, config=config, state_dict=values, dtype=torch.float32
    ), input_scales


DYNAMIC = {
    "fp8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "fp8-tensor": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
}


class Block(nn.Module):
    """It has layers side by side, a gate, an activation and a residual."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.gate, self.up, self.out, self.down = (nn.Linear(width, width) for _ in range(6))

    def forward(self, x):
        y = self.norm(x)
        y = functional.gelu(self.out(self.q(y) * self.k(y).tanh()))
        y = functional.layer_norm(y, y.shape[-1:])
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


def dynamic_block(config, width=32, device="cpu"):
    """Its input is small, so that the residual does not hide the layers."""
    model = Block(width).to(device, torch.bfloat16).eval()
    # torchao asks for a GPU before it quantises to fp8, though its layers run on a CPU too.
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        ao.quantize_(model, config)
    return model, torch.randn(2, 3, width, dtype=torch.bfloat16, device=device) / 16
