"""How one layer is stored: which tensors it must have, and the weights that they stand for.

Faults are `ValueError`s, to which the loader adds the layer's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from warptune_runtime.torch.weights.checkpoints.codes import unpack
from warptune_runtime.torch.weights.matrix import FP8, QuantisedWeights
from warptune_schemas.quantisable import LARGEST_CODE, SCALE_BLOCK

Shape = tuple[int, ...]
Tensors = dict[str, torch.Tensor]

FP4 = "float4"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
SCALAR: tuple[Shape, ...] = ((), (1,), (1, 1))


class Spec(NamedTuple):
    """What one of a layer's tensors may be."""

    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[Shape, ...]
    is_required: bool = True

    def check(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype not in self.dtypes:
            wanted = " or ".join(map(str, self.dtypes))
            raise ValueError(f"its {name} is {tensor.dtype}, where the config implies {wanted}")
        if tensor.shape not in self.shapes:
            wanted = str(list(self.shapes[0]))
            raise ValueError(f"its {name} has shape {list(tensor.shape)}, where the config implies {wanted}")


@dataclass(frozen=True)
class Activations:
    """How a layer quantises its input."""

    dtype: str
    """Such as `float8_e4m3fn`, `int8`, `float4`, or with zero points `uint8`."""
    per: Literal["token", "tensor", "group"]
    """What one scale covers. A group is `group_size` features of one token."""
    group_size: int | None = None
    scale: str | None = None
    """The layer's tensor that holds a fixed scale. Without one, scales are computed at each call.

    For 8 bits, the input is divided by that scale and rounded.
    """
    label: str = field(default="", compare=False)
    """Its name in messages, in the maker's words."""


@dataclass(frozen=True, kw_only=True)
class Format:
    """Describes a layer's weights. Each subclass is one way to store them; this class can only be listed."""

    weight_dtype: str
    group_size: int | None = None
    """The features that share a scale. None is all of them."""
    group_rows: int | None = 1
    """The rows that share a scale. None is all of them."""
    permutes: bool = False
    """Whether a group's features are scattered over the row, as with `desc_act`."""
    activations: Activations | None = None

    @property
    def in_blocks(self) -> bool:
        """Whether this is block-scaled FP8, whose activations the kernels quantise."""
        own = self.weight_dtype, self.group_rows, self.group_size, self.activations
        return own == (FP8, SCALE_BLOCK, SCALE_BLOCK, Activations(FP8, "group", SCALE_BLOCK))

    @property
    def in_rows(self) -> bool:
        """Whether both operands have 8 bits and at most a scale for each row, which the kernels also run.

        A scale that would be computed for the whole input is computed for each token, which is finer.
        """
        inputs = self.activations
        if inputs is None or inputs.per == "group" or self.group_size:
            return False
        return inputs.dtype == self.weight_dtype and inputs.dtype in LARGEST_CODE

    @property
    def runs_in_8_bits(self) -> bool:
        return self.in_blocks or self.in_rows

    @property
    def input_scale(self) -> str | None:
        """The tensor that holds the fixed scale of its input, if it has one."""
        return self.activations.scale if self.activations else None

    @property
    def bits(self) -> int:
        return 4 if self.weight_dtype.endswith("4") else 8

    @property
    def spellings(self) -> Mapping[str, str]:
        """Other names that makers give its tensors, each with the name in `tensors`."""
        return {}

    def tensors(self, n: int, k: int) -> dict[str, Spec]:
        """Returns the tensors of a layer with n outputs and k inputs, apart from its bias."""
        specs = self._weight_tensors(n, k)
        if self.input_scale:
            specs[self.input_scale] = Spec(FLOATS, SCALAR)
        return specs

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        raise ValueError(f"{self.weight_dtype} weights of this maker can be listed, but not loaded")

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        """Takes tensors that have been checked against `tensors(n, k)`."""
        raise ValueError(f"{self.weight_dtype} weights of this maker can be listed, but not loaded")

    def group_in(self, k: int) -> int | None:
        """Returns the group size of a layer with k inputs, which is None if one group covers them."""
        return self.group_size if self.group_size and self.group_size < k else None

    def grid(self, n: int, k: int) -> tuple[int, int]:
        """Returns the numbers of scales along n and along k."""
        return -(-n // (self.group_rows or n)), -(-k // (self.group_size or k))

    def scale_shapes(self, n: int, k: int) -> tuple[Shape, ...]:
        rows, groups = self.grid(n, k)
        return (rows, groups), *[(rows,)] * (groups == 1), *[()] * (rows == groups == 1)

    def by_row(self, values: torch.Tensor, n: int, k: int) -> torch.Tensor:
        """Repeats scales or zero points for each of the rows that share them."""
        return values.reshape(self.grid(n, k)).repeat_interleave(self.group_rows or n, dim=0)[:n]


@dataclass(frozen=True, kw_only=True)
class Fp8(Format):
    """One byte for each weight, with a scale for each tensor, row, group or block."""

    weight_dtype: str = FP8
    has_exponents: bool = False
    """Whether scales may be bytes that hold powers of two."""
    divides: bool = False

    @property
    def spellings(self) -> Mapping[str, str]:
        scales = dict.fromkeys(("weight_scale_inv", "scale", "qscale_weight"), "weight_scale")
        return scales | dict.fromkeys(("activation_scale", "qscale_act"), "input_scale")

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        kinds = (*FLOATS, *EXPONENTS) if self.has_exponents else (*FLOATS, torch.float8_e8m0fnu)
        shapes = self.scale_shapes(n, k)
        if self.group_rows is None:
            shapes += ((n, 1),)  # A config with no blocks does not say whether each row has its own scale.
        return {"weight": Spec((torch.float8_e4m3fn,), ((n, k),)), "weight_scale": Spec(kinds, shapes)}

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        codes, scales = tensors["weight"], tensors["weight_scale"]
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        if self.divides:
            if not scales.isfinite().all():
                raise ValueError("one of its scales is not finite")
            scales = 1 / scales
        if self.in_blocks:
            return QuantisedWeights(FP8, SCALE_BLOCK, codes, scales.reshape(self.grid(n, k)), in_blocks=True)
        scales = scales if scales.shape == (n, 1) else self.by_row(scales, n, k)
        return QuantisedWeights(FP8, self.group_in(k), codes, scales)


@dataclass(frozen=True, kw_only=True)
class Fp4(Format):
    """MXFP4 or NVFP4, with two codes in each byte and the first in its low bits."""

    codes: str = "weight"
    scales: str = "weight_scale"
    tensor_scale: str | None = None
    """NVFP4 has this further scale for the whole tensor."""
    divides: bool = False
    """Whether `tensor_scale` divides."""

    @property
    def spellings(self) -> Mapping[str, str]:
        return dict.fromkeys(("weight_scale_inv", "scale"), self.scales)

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        kinds = (torch.float8_e4m3fn,) if self.tensor_scale else EXPONENTS
        specs = {
            self.codes: Spec((torch.uint8, torch.int8), ((n, -(-k // 2)),)),
            self.scales: Spec(kinds, (self.grid(n, k),)),
        }
        return specs | ({self.tensor_scale: Spec(FLOATS, SCALAR)} if self.tensor_scale else {})

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        codes, scales, factor = unpack(tensors[self.codes], 4, k), tensors[self.scales], None
        if self.tensor_scale:
            factor = tensors[self.tensor_scale].float().reshape(1) ** (-1 if self.divides else 1)
            if not (factor.isfinite() & tensors[self.tensor_scale].isfinite()).all():
                raise ValueError(f"its {self.tensor_scale} is {float(tensors[self.tensor_scale])}")
        return QuantisedWeights(self.weight_dtype, self.group_size, codes, scales, tensor_scale=factor)
