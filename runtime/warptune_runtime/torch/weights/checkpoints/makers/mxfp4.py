"""MXFP4 as gpt-oss has it, for the experts alone."""

from dataclasses import dataclass

import torch

from warptune_runtime.torch.weights.checkpoints.formats import EXPONENTS, Fp4, Spec
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Blocks(Fp4):
    """Each block of 32 codes has 16 bytes along an axis of its own."""

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        grid = self.grid(n, k)
        return {self.codes: Spec((torch.uint8,), ((*grid, 16),)), self.scales: Spec(EXPONENTS, (grid,))}


def parse(settings: Settings) -> Scheme:
    settings.ignore("dequantize")
    blocks = Blocks(weight_dtype="mxfp4", group_size=32, codes="weight_blocks", scales="weight_scales")
    return Scheme(None, default_of_experts=blocks, prefers_bfloat16=True)
