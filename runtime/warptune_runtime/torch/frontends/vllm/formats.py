"""Reads the tensors that vLLM has loaded and sharded, before it rearranges them for its own kernels.

Each tensor has a leading axis of experts, which for a linear layer has length 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import NoPlanError, dtype_name
from warptune_runtime.torch.weights.checkpoints.codes import order_by_group, unpack
from warptune_runtime.torch.weights.matrix import FP8
from warptune_schemas.preparing import prepare
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import WeightLayout

Tensors = Mapping[str, Tensor]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


class Format(Protocol):
    @property
    def codes(self) -> str:
        """The name of the weights themselves."""

    def codes_shape(self, n: int, k: int) -> tuple[int, int]: ...

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        """Those of its workload, whose `epilogue` has the steps that the format needs."""

    def operands(self, tensors: Tensors, parts: Sequence[int], k: int) -> dict[str, Tensor]:
        """The kernel's arguments, by their names in a matmul. `parts` are the widths of joined layers."""


@dataclass(frozen=True)
class Plain:
    codes = "weight"

    def codes_shape(self, n: int, k: int) -> tuple[int, int]:
        return n, k

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        return {"dtype": dtype_name(dtype), "epilogue": []}

    def operands(self, tensors: Tensors, parts: Sequence[int], k: int) -> dict[str, Tensor]:
        return {"b": tensors["weight"]}


@dataclass(frozen=True)
class EightBit:
    """Weights and activations both have 8 bits, with a scale for each row or block."""

    dtype: str
    has_input_scale: bool = False
    block: Sequence[int] | None = None
    codes = "weight"

    def __post_init__(self) -> None:
        if self.block and list(self.block) != [SCALE_BLOCK, SCALE_BLOCK]:
            raise NoPlanError(f"its scales cover blocks of {list(self.block)}")

    def codes_shape(self, n: int, k: int) -> tuple[int, int]:
        return n, k

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        types = {"dtype": self.dtype, "quantise_from": dtype_name(dtype), "out_dtype": dtype_name(dtype)}
        if self.block:
            return types | {"block_scale": SCALE_BLOCK, "epilogue": []}
        return types | {"fixed_scale": self.has_input_scale, "epilogue": ["scale"]}

    def operands(self, tensors: Tensors, parts: Sequence[int], k: int) -> dict[str, Tensor]:
        codes = tensors["weight"]
        scales = tensors["weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"].float()
        if self.block:
            return {"b": codes, "b_scales": scales}
        scales = scales.reshape(len(codes), -1)
        if scales.shape[1] == len(parts):
            # A checkpoint whose layers are already joined fills only the first scale.
            scales = scales.where(scales > torch.finfo(scales.dtype).min, scales[:, :1])
            scales = scales.repeat_interleave(torch.tensor(parts, device=scales.device), dim=1)
        if not self.has_input_scale:
            return {"b": codes, "scale": scales}
        # As in vLLM, joined layers and experts share the largest.
        return {
            "b": codes,
            "input_scale": tensors["input_scale"].float().max().repeat(len(codes)),
            "scale": scales,
        }


@dataclass(frozen=True)
class Packed:
    """Unsigned codes in 32-bit words along k, as compressed-tensors and GPTQ store them."""

    bits: int
    group_size: int | None
    codes: str
    scales: str
    zeros: str | None = None
    """None if they are all in the middle."""
    groups: str | None = None
    """With `desc_act`, the tensor that gives each feature's group."""
    is_transposed: bool = False
    """Whether n is the last axis."""

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise NoPlanError(f"its weights have {self.bits} bits")

    def codes_shape(self, n: int, k: int) -> tuple[int, int]:
        words = -(-k * self.bits // 32)
        return (words, n) if self.is_transposed else (n, words)

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        return {
            "dtype": dtype_name(dtype), "weight_dtype": f"{'u' * bool(self.zeros)}int{self.bits}",
            "group_size": self.group_size, "epilogue": [],
        }  # fmt: skip

    def operands(self, tensors: Tensors, parts: Sequence[int], k: int) -> dict[str, Tensor]:
        n, codes = sum(parts), self._codes(tensors[self.codes], sum(parts), k)
        scales, zeros, operands = self._by_row(tensors[self.scales]), None, {}
        fields = self.fields(scales.dtype)
        if self.zeros:
            zeros = self._along_n(self._by_row(tensors[self.zeros]).mT, n).flatten(0, 1)
        else:
            codes = (codes - 2 ** (self.bits - 1)).view(torch.int8)
        if self.groups:
            order = order_by_group(tensors[self.groups][0], self.group_size)
            codes, operands["order"] = codes[..., order], order.int()[None]
        # All the experts are prepared at once, as the rows of one matrix.
        layout = WeightLayout(fields["weight_dtype"], fields["dtype"], len(codes) * n, k, self.group_size)
        prepared = prepare(layout, codes.flatten(0, 1), scales.flatten(0, 1), zeros)
        return operands | {"b": prepared.unflatten(1, (len(codes), -1)).transpose(0, 1)}

    def _by_row(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed else tensor

    def _codes(self, words: Tensor, n: int, k: int) -> Tensor:
        return self._unpacked(self._by_row(words), k)

    def _along_n(self, words: Tensor, n: int) -> Tensor:
        """Takes words whose last axis packs n, and returns codes with n first."""
        return self._unpacked(words, n).mT

    def _unpacked(self, words: Tensor, count: int) -> Tensor:
        codes = unpack(words.contiguous().flatten(0, 1), self.bits, count)
        return torch.unflatten(codes, 0, words.shape[:2])


class Awq(Packed):
    """Its words run along n, with the codes of each interleaved."""

    def codes_shape(self, n: int, k: int) -> tuple[int, int]:
        return k, n // len(_AWQ_ORDER)

    def _codes(self, words: Tensor, n: int, k: int) -> Tensor:
        return self._along_n(words, n)

    def _along_n(self, words: Tensor, n: int) -> Tensor:
        by_word = torch.unflatten(self._unpacked(words, n), 2, (-1, len(_AWQ_ORDER)))
        return by_word[..., _AWQ_ORDER].flatten(2).mT


def format_of(layer: Any, tensors: Tensors, longest_k: int) -> Format:
    """Raises `NoPlanError` for a format that no kernel takes."""
    found = _stated_format(layer, tensors)
    if isinstance(found, Packed) and not 0 < (found.group_size or 0) < longest_k:
        return replace(found, group_size=None)
    return found


def _stated_format(layer: Any, tensors: Tensors) -> Format:
    """Only these exact classes are known: a subclass or a wrapper may compute something else."""
    method = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    match type(method).__name__:
        case "UnquantizedLinearMethod" | "UnquantizedEmbeddingMethod" | "UnquantizedFusedMoEMethod":
            return Plain()
        case (
            "Fp8LinearMethod"
            | "Fp8MoEMethod"
            | "CompressedTensorsW8A8Fp8"
            | "CompressedTensorsW8A8Fp8MoEMethod"
        ):
            return EightBit(FP8, "input_scale" in tensors, method.weight_block_size)
        case "CompressedTensorsW8A8Int8" if method.input_symmetric:
            return EightBit("int8", "input_scale" in tensors)
        case "CompressedTensorsW8A8Int8MoEMethod" if method.input_quant.symmetric:
            return EightBit("int8", "input_scale" in tensors)
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod":
            config = method.quant_config
            groups = "g_idx" if "g_idx" in tensors and config.desc_act else None
            return Packed(config.weight_bits, config.group_size, "qweight", "scales", None, groups, True)
        case "AutoAWQLinearMethod" | "AutoAWQMarlinLinearMethod" | "AutoAWQMoEMethod":
            config = method.quant_config
            zeros = "qzeros" if config.zero_point else None
            return Awq(config.weight_bits, config.group_size, "qweight", "scales", zeros, is_transposed=True)
        case (
            "CompressedTensorsWNA16"
            | "CompressedTensorsWNA16MarlinMoEMethod"
            | "CompressedTensorsWNA16MoEMethod"
        ):
            return _compressed_integers(method, tensors)
    raise NoPlanError(f"no kernel takes the weights of {type(method).__name__}")


def _compressed_integers(method: Any, tensors: Tensors) -> Packed:
    # Experts have a `weight_g_idx` even if nothing fills it.
    permutes = getattr(method, "has_g_idx", False) or getattr(method, "actorder", None) in (
        "group",
        "dynamic",
    )
    return Packed(
        method.num_bits, method.group_size, "weight_packed", "weight_scale",
        None if method.symmetric else "weight_zero_point", "weight_g_idx" if permutes else None,
        getattr(tensors["weight_packed"], "is_transposed", False),
    )  # fmt: skip
