"""MXFP4 as gpt-oss has it: blocks of 32 codes in 16 bytes, each with a power of two."""

from warptune_runtime.torch.weights.checkpoints.unpacking import Settings, Tensors, take, unpack
from warptune_runtime.torch.weights.matrix import QuantisedWeights

_GROUP = 32


class Mxfp4:
    markers: tuple[str, ...] = ("weight_blocks",)
    activations: str | None = None
    in_blocks = False

    def __init__(self, settings: Settings) -> None:
        """It has no settings that change the format."""

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        groups = -(-k // _GROUP)
        codes = unpack(take(tensors, "weight_blocks", n, groups, _GROUP // 2).flatten(1), 4, k)
        return QuantisedWeights("mxfp4", _GROUP, codes, take(tensors, "weight_scales", n, groups))
