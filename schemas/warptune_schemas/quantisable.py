"""The fields of ops whose operands may be quantised, and the arguments that follow from them."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import OutSpelling, Size
from warptune_schemas.operation import Operation
from warptune_schemas.weights import FORMATS, WeightDType, WeightLayout

SCALE_BLOCK = 128
LARGEST_CODE = {"float8_e4m3fn": 448, "int8": 127}
"""The types to which rows are quantised, and what a row's largest magnitude becomes in each."""
LEAST_ROW_SCALE = 2.0**-80
"""A row of zeros needs a scale too, and above this no step of the division underflows."""
GREATEST_FIXED_SCALE = 2.0**80


def scale_blocks(length: int) -> int:
    return -(-length // SCALE_BLOCK)


class Quantisable(Operation):
    weight_dtype: Annotated[WeightDType | None, OutSpelling] = None
    """If set, the weights are quantised, and come as `prepare` gives them."""
    group_size: Size | None = None
    """The values of k that share a scale; without it, a whole row."""
    block_scale: Size | None = None
    """For fp8: an activation's scale covers this many of k, and a weight's this many rows too."""
    quantise_from: Annotated[Literal["float16", "bfloat16"] | None, OutSpelling] = None
    """The activations come in this type, and the call quantises them: by `block_scale`, or else by rows."""
    fixed_scale: bool = False
    """Whether rows are divided by the argument `input_scale`, instead of by a scale of their own."""

    @model_validator(mode="after")
    def _consistent_weights(self) -> Self:
        if self.weight_dtype is None:
            if self.group_size:
                raise ValueError("group_size needs a weight_dtype")
            return self
        if self.dtype not in ("float16", "bfloat16"):
            raise ValueError(f"weight_dtype needs dtype float16 or bfloat16, not {self.dtype}")
        if fixed := FORMATS[self.weight_dtype].group_size:
            if self.group_size not in (None, fixed):
                raise ValueError(f"{self.weight_dtype} has groups of {fixed}, not {self.group_size}")
            object.__setattr__(self, "group_size", None)
        if self.group_size and self.group_size % 16:
            raise ValueError(f"group_size must be a multiple of 16, not {self.group_size}")
        return self

    @model_validator(mode="after")
    def _consistent_scales(self) -> Self:
        if self.block_scale not in (None, SCALE_BLOCK):
            raise ValueError(f"block_scale must be {SCALE_BLOCK}, not {self.block_scale}")
        if self.block_scale and not dtypes.is_fp8(self.dtype):
            raise ValueError(f"block_scale needs an fp8 dtype, not {self.dtype}")
        if self.quantise_from and self.dtype not in LARGEST_CODE:
            raise ValueError(f"quantise_from needs dtype {' or '.join(LARGEST_CODE)}, not {self.dtype}")
        if self.fixed_scale and not self.quantises_rows:
            raise ValueError("fixed_scale needs a quantise_from, and no block_scale")
        return self

    @property
    def quantises_rows(self) -> bool:
        return bool(self.quantise_from) and not self.block_scale

    def dequantised(self) -> Self:
        return self.model_copy(update={"weight_dtype": None, "group_size": None})

    def _layout(self, n: int, k: int) -> WeightLayout | None:
        if self.weight_dtype is None:
            return None
        return WeightLayout(self.weight_dtype, self.dtype, n, k, self.group_size)

    def _factors(self, of_a: tuple[int, ...], of_b: tuple[int, ...]) -> tuple[Argument, ...]:
        """`a` and `b` of these shapes, then any block scales or fixed scale."""
        a, b, (*leading, n, k) = self._operand("a", *of_a), self._operand("b", *of_b), of_b
        if layout := self._layout(n, k):
            return a, Argument(name="b", dtype="uint8", shape=(*leading, *layout.shape))
        if self.quantise_from:
            a = Argument(name="a", dtype=self.quantise_from, shape=of_a)
        if self.fixed_scale:
            return a, b, Argument(name="input_scale", dtype="float32", shape=tuple(leading) or (1,))
        if not self.block_scale:
            return a, b
        b_scales = Argument(name="b_scales", dtype="float32", shape=(*leading, *map(scale_blocks, (n, k))))
        if self.quantise_from:
            return a, b, b_scales
        return a, b, Argument(name="a_scales", dtype="float32", shape=(of_a[0], scale_blocks(k))), b_scales

    @property
    def _format_details(self) -> list[str]:
        values = self.weight_dtype, self.group_size, self.block_scale, self.quantise_from
        named = zip(("weights", "group", "block_scale", "quantise_from"), values, strict=True)
        return [f"{name}={value}" for name, value in named if value] + ["fixed_scale"] * self.fixed_scale
