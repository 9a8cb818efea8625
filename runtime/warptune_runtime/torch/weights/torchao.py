"""Reads the weights of torchao's weight-only layers by their attributes, without importing torchao."""

from typing import Any

import torch
from torch import nn

from warptune_runtime.torch.weights.checkpoints.codes import check_group, integers
from warptune_runtime.torch.weights.linear import QuantisedLinear
from warptune_runtime.torch.weights.matrix import QuantisedWeights

_PLAIN_CODES = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
_FLOAT_OFFSETS = ("Int4Tensor", "Int4TilePackedTo4dTensor", "Int4OpaqueTensor")
_OFFSETS = "adds a floating-point offset to each group, and the kernels take only whole zero points"
_ON_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "act_pre_scale")


def layers_of(model: Any) -> dict[str, Any]:
    return {
        name or "model": part
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear)
        and type(part._parameters.get("weight")).__module__.startswith("torchao.")
    }


def convert(model: Any, name: str, layer: Any) -> QuantisedLinear | str:
    """Or the reason why the layer stays with torchao."""
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
        return "it has torchao's weights and a forward of its own"
    if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer):
        return "it has torchao's weights, which its encoder layer reads by itself"
    try:
        with torch.no_grad():
            return QuantisedLinear(_read(layer.weight), layer.bias, layer.weight.dtype)
    except ValueError as error:
        return f"torchao's {type(layer.weight).__name__} stays: {error}"


def _read(weight: Any) -> QuantisedWeights:
    kind = type(weight).__name__
    if kind in _FLOAT_OFFSETS:
        raise ValueError(f"it {_OFFSETS}; IntxWeightOnlyConfig(torch.int4) has those")
    if kind not in _PLAIN_CODES:
        raise ValueError(f"only {' and '.join(_PLAIN_CODES)} are taken over")
    if any(getattr(weight, name, None) is not None for name in _ON_ACTIVATIONS):
        raise ValueError("it quantises or scales its activations too")
    if weight.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"its activations are {weight.dtype}, and the kernels take float16 or bfloat16")
    if weight.device.type not in ("cpu", "cuda"):
        raise ValueError(f"it is on {weight.device.type}")
    (n, k), (height, width) = weight.shape, weight.block_size
    bits = (
        4 if getattr(weight, "target_dtype", None) in (torch.int1, torch.int2, torch.int3, torch.int4) else 8
    )

    def by_row(values: Any) -> Any:
        return values.reshape(n // height, -1).repeat_interleave(height, dim=0)

    def unsigned(values: Any) -> Any:
        return values.to(torch.int8).view(torch.uint8) + 2 ** (bits - 1)

    zeros = weight.zero_point
    if zeros is not None and not torch.equal(zeros, zeros.to(torch.int8).to(zeros.dtype)):
        raise ValueError(f"it {_OFFSETS}")
    size, zeros = (
        None if width == k else check_group(width),
        None if zeros is None else unsigned(by_row(zeros)),
    )
    return integers(bits, size, unsigned(weight.qdata), by_row(weight.scale), zeros)


def replace(layer: Any, twin: QuantisedLinear) -> None:
    """In place, so that the layer keeps its hooks, and every module that holds it has the change."""
    layer.__class__ = QuantisedLinear
    vars(layer).pop("extra_repr", None)
    vars(layer).update({name: value for name, value in vars(twin).items() if "_hook" not in name})
