"""FP8 as DeepSeek, Qwen and transformers write it. `weight_scale_inv` multiplies, despite its name."""

import torch

from warptune_runtime.torch.weights.checkpoints import unpacking
from warptune_runtime.torch.weights.checkpoints.unpacking import Settings, Tensors, take
from warptune_runtime.torch.weights.matrix import FP8, QuantisedWeights
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks


class Fp8:
    markers: tuple[str, ...] = ("weight_scale_inv", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        if (kind := settings.get("fmt") or "e4m3") != "e4m3":
            raise ValueError(f"FP8's fmt {kind} is not supported, only e4m3")
        height, width = settings.get("weight_block_size") or (1, None)
        self.height = int(height)
        self.width, timing = unpacking.check_group(width), settings.get("activation_scheme", "dynamic")
        self.in_blocks = (self.height, width, timing) == (SCALE_BLOCK, SCALE_BLOCK, "dynamic")
        blocks = f"blocks of {self.height}x{width}" if width else "whole tensors"
        self.activations = None if self.in_blocks else f"{timing} fp8 activations with scales for {blocks}"

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        for name in ("input_scale", "activation_scale"):
            tensors.pop(name, None)
        if "weight" in tensors and tensors["weight"].dtype != torch.float8_e4m3fn:
            raise ValueError(f"a weight of {tensors['weight'].dtype} with a scale is not supported")
        codes, name = take(tensors, "weight", n, k), self.markers["weight_scale_inv" not in tensors]
        scales = take(tensors, name, *(scale_blocks(n), scale_blocks(k)) * self.in_blocks)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        if self.in_blocks:
            return QuantisedWeights(FP8, SCALE_BLOCK, codes, scales, in_blocks=True)
        scales = unpacking.by_row(scales, n, [self.height])
        return QuantisedWeights(FP8, unpacking.group_size(k, scales.shape[1], [self.width]), codes, scales)
