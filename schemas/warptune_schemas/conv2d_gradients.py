"""The two gradients of a convolution. Their fields describe the forward pass."""

import math
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

from pydantic import ValidationError, model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.conv2d import Conv2d
from warptune_schemas.fields import MAX_EXTENT, AnyCase, MarginPair, Size, SizePair
from warptune_schemas.operation import Extent, Operation
from warptune_schemas.steps import Epilogue, Step

_GEOMETRY = ("kernel", "stride", "padding", "dilation", "groups", "layout")
_WGRAD_DTYPES = ("float16", "bfloat16", "tfloat32")
_WGRAD_STEPS = ("tensor_scale", "residual", "scaled_residual")


class ConvGradient(Operation):
    batch: Extent
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    kernel: SizePair
    stride: SizePair = (1, 1)
    padding: MarginPair = (0, 0)
    dilation: SizePair = (1, 1)
    groups: Size = 1
    layout: Annotated[Literal["nhwc", "nchw"], AnyCase] = "nhwc"
    epilogue: Epilogue = ()

    dynamic_field: ClassVar[str] = "batch"
    axes: ClassVar[tuple[str, ...]] = Conv2d.axes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; {self.op} takes 8 bits or more")
        if self.gated:
            raise ValueError(f"{self.op} takes no gate")
        if max(self.extents) > MAX_EXTENT:
            raise ValueError(f"pixels and filter size are each limited to {MAX_EXTENT}")
        return self

    @property
    def forward(self) -> Conv2d:
        """The convolution of which this is a gradient, for its geometry. Its dtype is always float16."""
        return _forward(self)

    @property
    def is_planar(self) -> bool:
        return self.layout == "nchw"

    @property
    def out_size(self) -> tuple[int, int]:
        """Height and width of `dy`."""
        height, width = self.forward.out_size
        return height, width

    @property
    def in_size(self) -> tuple[int, int]:
        """Height and width of `x`."""
        return self.height, self.width

    @property
    def images(self) -> int:
        return self.max_size

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def _dy(self) -> Argument:
        return self._operand("dy", *self.forward.output.shape)

    def __str__(self) -> str:
        fields = self.model_dump(include=set(_GEOMETRY))
        sizes = f"{self.batch}x{self.height}x{self.width} {self.in_channels}->{self.out_channels}"
        return self._label(sizes, *(f"{name}={value}".replace(" ", "") for name, value in fields.items()))


@lru_cache(maxsize=1024)
def _forward(gradient: ConvGradient) -> Conv2d:
    names = "batch", "height", "width", "in_channels", "out_channels", *_GEOMETRY
    try:
        return Conv2d(dtype="float16", **{name: getattr(gradient, name) for name in names})
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


class Conv2dDgrad(ConvGradient):
    """The gradient of a convolution's input, then the epilogue. It is also a transposed convolution."""

    op: Annotated[Literal["conv2d_dgrad"], AnyCase] = "conv2d_dgrad"

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """With a stride, k counts the most taps that reach one pixel."""
        taps = (
            -(-kernel * math.gcd(stride, dilation) // stride)
            for kernel, stride, dilation in zip(self.kernel, self.stride, self.dilation, strict=True)
        )
        groups, _, depth, _ = self.forward.extents
        pixels = self.max_size * self.height * self.width
        return groups, pixels, self.in_channels // groups, math.prod(taps) * depth

    @property
    def flops(self) -> int:
        return min(super().flops, self.forward.flops)

    @property
    def least_moved_bytes(self) -> int:
        # The pixels of `dy` that saw only padding need not be read.
        return self.output.bytes_at(self.max_size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        weights = self._operand("filter", *self.forward.inputs[1].shape)
        return self._dy, weights, *(argument for argument, _ in self.step_arguments)

    @property
    def _columns(self) -> int:
        return self.in_channels

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self.forward.inputs[0].shape


class Conv2dWgrad(ConvGradient):
    """The gradient of a convolution's filter. With a `residual`, it is added to an earlier one."""

    op: Annotated[Literal["conv2d_wgrad"], AnyCase] = "conv2d_wgrad"

    @model_validator(mode="after")
    def _sums_floats(self) -> Self:
        if self.dtype not in _WGRAD_DTYPES:
            raise ValueError(f"conv2d_wgrad takes {', '.join(_WGRAD_DTYPES)}, not {self.dtype}")
        if others := [step for step in self.steps if step not in _WGRAD_STEPS]:
            raise ValueError(f"the steps of conv2d_wgrad are {', '.join(_WGRAD_STEPS)}, not {others[0]}")
        return self

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """A row for each weight of an output channel, and k over the pixels of all images."""
        groups, pixels, n, weights = self.forward.extents
        return groups, weights, n, pixels

    @property
    def rows_per_size(self) -> int:
        """An image adds pixels to every sum, and those set the time as rows do elsewhere."""
        return math.prod(self.out_size)

    @property
    def repeats_with_size(self) -> bool:
        return False

    @property
    def least_moved_bytes(self) -> int:
        # A strided convolution need not read all of its input.
        return self._dy.bytes_at(self.max_size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._operand("x", *self.forward.inputs[0].shape)
        return self._dy, x, *(argument for argument, _ in self.step_arguments)

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self.forward.inputs[1].shape
