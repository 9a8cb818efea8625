"""One quantised matrix, between a checkpoint's format and a kernel's."""

from typing import Any, NamedTuple

import torch

from warptune_schemas.preparing import prepare
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import FORMATS, WeightLayout

FP8 = "float8_e4m3fn"


class QuantisedWeights(NamedTuple):
    weight_dtype: str
    group_size: int | None
    codes: Any
    scales: Any
    zeros: Any = None
    order: Any = None
    """For each column of `codes`, the input feature that it multiplies."""
    tensor_scale: Any = None
    in_blocks: bool = False
    """Whether a scale covers 128 rows too, and the activations are quantised to fp8 in runs of 128."""

    def widened(self) -> "QuantisedWeights":
        """The same weights, for activations that stay in 16 bits."""
        if not self.in_blocks:
            return self
        n, k = self.codes.shape
        scales = self.scales.repeat_interleave(SCALE_BLOCK, dim=0)[:n]
        return QuantisedWeights(FP8, SCALE_BLOCK if k > SCALE_BLOCK else None, self.codes, scales)

    def fields(self, dtype: Any) -> dict[str, Any]:
        """Those of a workload whose input and output have this dtype."""
        name = str(dtype).removeprefix("torch.")
        if self.in_blocks:
            return {"dtype": FP8, "block_scale": SCALE_BLOCK, "quantise_from": name, "out_dtype": name}
        return {"dtype": name, "weight_dtype": self.weight_dtype, "group_size": self.group_size}

    def prepared(self, dtype: Any) -> Any:
        """Raises `ValueError` for weights that no kernel takes."""
        if self.in_blocks:
            if (self.codes.view(torch.uint8) & 127 == 127).any():
                raise ValueError("one of its codes is NaN")
            return _aligned(self.codes, self.codes.dtype)
        n, k = self.codes.shape
        layout = WeightLayout(self.weight_dtype, self.fields(dtype)["dtype"], n, k, self.group_size)
        is_fixed = FORMATS[self.weight_dtype].scale_dtype
        return prepare(
            layout, self.codes, self.scales if is_fixed else _converted(self.scales, dtype), self.zeros
        )

    def block_scales(self) -> Any:
        if not self.in_blocks:
            return None
        if not (scales := _aligned(self.scales, torch.float32)).isfinite().all():
            raise ValueError("one of its scales is not finite")
        return scales

    def held_bias(self, bias: Any, dtype: Any) -> Any:
        return _aligned(bias.detach().to(self.codes.device), torch.float32 if self.in_blocks else dtype)


def _aligned(tensor: Any, dtype: Any) -> Any:
    """A copy is aligned, which a tensor that is mapped from a file need not be."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _converted(scales: Any, dtype: Any) -> Any:
    rounded = scales.to(dtype)
    if dtype == torch.float16 and scales.dtype != dtype:
        # Rounding costs 2^-11 of the largest at most, unless that is subnormal. `prepare` names an overflow.
        error = (rounded.float() - scales.float()).abs().nan_to_num(posinf=0).max()
        if error > scales.abs().max().float() * 2**-8:
            raise ValueError("its scales are too small for float16, so use bfloat16")
    return rounded
