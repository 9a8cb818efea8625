"""One quantised matrix, between a checkpoint's format and a kernel's."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from warptune_schemas.preparing import prepare
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import FORMATS, UNIT_ROWS, WeightLayout

FP8 = "float8_e4m3fn"
_SLICES, _LEAST_SLICE_VALUES = 32, 2**18
_FP4_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


class QuantisedWeights(NamedTuple):
    weight_dtype: str
    group_size: int | None
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    order: torch.Tensor | None = None
    """For each column of `codes`, the input feature that it multiplies."""
    tensor_scale: torch.Tensor | None = None
    in_blocks: bool = False
    """Whether a scale covers 128 rows too, and the activations are quantised to fp8 in runs of 128."""
    in_rows: bool = False
    """Whether each row of the activations is quantised to `weight_dtype`."""
    input_scale: torch.Tensor | None = None
    """With `in_rows`, a fixed scale for the activations."""

    @property
    def runs_in_8_bits(self) -> bool:
        return self.in_blocks or self.in_rows

    def dequantised(self) -> torch.Tensor:
        """Returns the [n, k] weights in float32."""
        (n, k), scales = self.codes.shape, self.scales

        def spread(by_group: torch.Tensor) -> torch.Tensor:
            by_row = by_group.float().repeat_interleave(SCALE_BLOCK if self.in_blocks else 1, dim=0)[:n]
            return by_row.repeat_interleave(self.group_size or k, dim=1)[:, :k]

        if self.weight_dtype.endswith("fp4"):
            values = torch.tensor(_FP4_VALUES, dtype=torch.float32, device=self.codes.device)[
                self.codes.long()
            ]
        else:
            values = self.codes.float() - (0 if self.zeros is None else spread(self.zeros))
        values = values * spread(scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales)
        if self.tensor_scale is not None:
            values = values * self.tensor_scale.reshape(-1, 1)
        return values if self.order is None else values[:, self.order.argsort()]

    def fields(self, dtype: torch.dtype) -> dict[str, Any]:
        """Returns the fields of a workload whose input and output have this dtype."""
        name = str(dtype).removeprefix("torch.")
        if self.in_blocks:
            return {"dtype": FP8, "block_scale": SCALE_BLOCK, "quantise_from": name, "out_dtype": name}
        if self.in_rows:
            types = {"dtype": self.weight_dtype, "quantise_from": name, "out_dtype": name}
            return types | {"fixed_scale": self.input_scale is not None}
        return {"dtype": name, "weight_dtype": self.weight_dtype, "group_size": self.group_size}

    def prepared(self, dtype: torch.dtype) -> torch.Tensor:
        """Raises `ValueError` for weights that no kernel takes."""
        if self.runs_in_8_bits:
            if self.weight_dtype == FP8 and (self.codes.view(torch.uint8) & 127 == 127).any():
                raise ValueError("one of its codes is NaN")
            return _aligned(self.codes, self.codes.dtype)
        n, k = self.codes.shape
        layout = WeightLayout(self.weight_dtype, self.fields(dtype)["dtype"], n, k, self.group_size)
        is_fixed = FORMATS[self.weight_dtype].scale_dtype
        scales = self.scales if is_fixed else _converted(self.scales, dtype)
        prepared = self.codes.new_empty(layout.shape, dtype=torch.uint8)
        # `prepare` needs many times its result's memory, so a large matrix goes through it in slices.
        eights = max(-(-layout.eights // _SLICES), _LEAST_SLICE_VALUES // (UNIT_ROWS * k))
        for first in range(0, layout.eights, eights):
            rows = slice(first * UNIT_ROWS, (first + eights) * UNIT_ROWS)
            codes, zeros = self.codes[rows], None if self.zeros is None else self.zeros[rows]
            try:
                part = prepare(replace(layout, n=len(codes)), codes, scales[rows], zeros)
            except ValueError as error:
                raise ValueError(f"{error} (counting from row {rows.start})" if first else error) from None
            prepared[:, first : first + eights] = part
        return prepared

    def block_scales(self) -> torch.Tensor | None:
        return _finite(self.scales) if self.in_blocks else None

    def output_scales(self) -> torch.Tensor | None:
        """Returns what multiplies the sums: with `in_rows` a value for each row, and else `tensor_scale`."""
        if not self.in_rows:
            return self.tensor_scale
        return _finite(
            self.scales.float().flatten() * (1 if self.tensor_scale is None else self.tensor_scale)
        )

    def held_bias(self, bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return _aligned(bias.detach().to(self.codes.device), torch.float32 if self.runs_in_8_bits else dtype)


def _finite(scales: torch.Tensor) -> torch.Tensor:
    if not (scales := _aligned(scales, torch.float32)).isfinite().all():
        raise ValueError("one of its scales is not finite")
    return scales


def _aligned(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy is aligned, which a tensor that is mapped from a file need not be."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _converted(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rounded = scales.to(dtype)
    if dtype == torch.float16 and scales.dtype != dtype:
        # Rounding costs 2^-11 of the largest at most, unless that is subnormal. `prepare` names an overflow.
        error = (rounded.float() - scales.float()).abs().nan_to_num(posinf=0).max()
        if error > scales.abs().max().float() * 2**-8:
            raise ValueError("its scales are too small for float16, so use bfloat16")
    return rounded
