"""compressed-tensors, as llmcompressor writes it. A layer's own tensors tell which format it has."""

from typing import Any

import torch

from warptune_runtime.torch.weights.checkpoints import unpacking
from warptune_runtime.torch.weights.checkpoints.unpacking import Settings, Tensors, take, unpack
from warptune_runtime.torch.weights.matrix import FP8, QuantisedWeights
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks
from warptune_schemas.weights import FORMATS

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip
_OF_ACTIVATIONS = [
    f"{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")
]


class CompressedTensors:
    markers: tuple[str, ...] = ("weight_scale",)

    def __init__(self, settings: Settings) -> None:
        if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"the sparse format {sparse} is not supported")
        if settings.get("transform_config"):
            raise ValueError("a transform_config, as of SpinQuant or QuIP, is not supported")
        groups = list((settings.get("config_groups") or {}).values())
        for each in (settings, *groups):
            if (name := each.get("format")) and name not in _FORMATS:
                raise ValueError(f"compressed-tensors' format {name} is not supported")
        self.weights = [group["weights"] for group in groups if group.get("weights")]
        for weights in self.weights:
            unpacking.check_bits(weights["num_bits"])
        self.blocks = [tuple(each["block_structure"]) for each in self.weights if each.get("block_structure")]
        sizes = [each.get("group_size") for each in self.weights] + [block[1] for block in self.blocks]
        self.sizes = list(map(unpacking.check_group, sizes))
        self.in_blocks = len(self.blocks) == sum(map(_is_block_fp8, groups)) > 0
        others = [("output_activations", group.get("output_activations")) for group in groups]
        others += [
            ("input_activations", group.get("input_activations"))
            for group in groups
            if not (self.in_blocks and _is_block_fp8(group))
        ]
        others.append(("kv_cache_scheme", settings.get("kv_cache_scheme")))
        kinds = {f"{side} in {how.get('type', 'int')}{how['num_bits']}" for side, how in others if how}
        self.activations = " and ".join(sorted(kinds)) or None

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        for name in _OF_ACTIVATIONS if self.activations else ():
            tensors.pop(name, None)
        if (shape := tensors.pop("weight_shape", None)) is not None and shape.tolist() != [n, k]:
            raise ValueError(f"its weight_shape is {shape.tolist()}, where the config implies {[n, k]}")
        if "weight_packed" in tensors:
            words = take(tensors, "weight_packed", n, None)
            if words.dtype == torch.uint8:
                return _fp4(tensors, unpack(words, 4, k))
            bits = unpacking.bits_of(words, k)
            return self._integers(tensors, bits, unpack(words, bits, k))
        codes = take(tensors, "weight", n, k)
        if codes.dtype == torch.int8:
            return self._integers(tensors, 8, codes.view(torch.uint8) + 128)
        if codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"a weight of {codes.dtype} with a weight_scale is not supported")
        _drop_zeros(tensors)
        scales = take(tensors, "weight_scale")
        if self.in_blocks and scales.shape == (scale_blocks(n), scale_blocks(k)):
            return QuantisedWeights(FP8, SCALE_BLOCK, codes, scales, in_blocks=True)
        scales = self._by_row(scales, n)
        return QuantisedWeights(FP8, unpacking.group_size(k, scales.shape[1], self.sizes), codes, scales)

    def _by_row(self, values: Any, n: int) -> Any:
        return unpacking.by_row(values, n, {height for height, _ in self.blocks})

    def _integers(self, tensors: Tensors, bits: int, codes: Any) -> QuantisedWeights:
        """`codes` are signed ones plus half their range, and so are packed zero points."""
        n, k = codes.shape
        scales, zeros = self._by_row(take(tensors, "weight_scale"), n), tensors.pop("weight_zero_point", None)
        if not scales.is_floating_point():
            raise ValueError(f"integer weights with scales of {scales.dtype} are not supported")
        if zeros is None:
            if not any(each.get("symmetric", True) for each in self.weights):
                raise ValueError("it is asymmetric, and has no weight_zero_point")
        elif zeros.dtype == torch.int32:
            zeros = unpack(zeros.T, bits, n).T
        elif zeros.dtype == torch.int8:
            zeros = self._by_row(zeros, n).view(torch.uint8) + 2 ** (bits - 1)
        else:
            raise ValueError(f"zero points of {zeros.dtype} are not supported")
        g_idx = take(tensors, "weight_g_idx", k) if "weight_g_idx" in tensors else None
        if g_idx is not None and bool((g_idx == -1).all()):
            g_idx = None  # It was never set.
        size = unpacking.group_size(k, scales.shape[1], self.sizes)
        return unpacking.integers(bits, size, codes, scales, zeros, g_idx)


def _is_block_fp8(group: Settings) -> bool:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    are_fp8 = all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in (weights, inputs))
    sizes = [*(weights.get("block_structure") or ()), inputs.get("group_size")]
    return are_fp8 and inputs.get("dynamic") is True and sizes == [SCALE_BLOCK] * 3


def _drop_zeros(tensors: Tensors) -> None:
    if (zeros := tensors.pop("weight_zero_point", None)) is not None and zeros.float().any():
        raise ValueError("floating-point weights with zero points are not supported")


def _fp4(tensors: Tensors, codes: Any) -> QuantisedWeights:
    _drop_zeros(tensors)
    scales = take(tensors, "weight_scale")
    if scales.dtype == torch.uint8:
        return QuantisedWeights("mxfp4", FORMATS["mxfp4"].group_size, codes, scales)
    # The checkpoint's global scale divides.
    factor = 1 / take(tensors, "weight_global_scale").float()
    if factor.numel() != 1 or not factor.isfinite().all():
        raise ValueError("its weight_global_scale must be one number, and not 0")
    return QuantisedWeights("nvfp4", FORMATS["nvfp4"].group_size, codes, scales, tensor_scale=factor)
