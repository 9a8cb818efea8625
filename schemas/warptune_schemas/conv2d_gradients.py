"""The two gradients of a convolution. Their fields describe the forward pass."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from warptune_schemas.arguments import Argument
from warptune_schemas.conv2d import Conv2d
from warptune_schemas.convolution import Convolution
from warptune_schemas.fields import AnyCase, MarginPair, Size, SizePair
from warptune_schemas.formula import Length
from warptune_schemas.operation import Extent, Range
from warptune_schemas.steps import Epilogue

_DY_SIDES = ("dy_height", "dy_width")
_MOST_PHASES = 2**16
"""A kernel visits each place of a pixel within its stride in turn."""
_WGRAD_DTYPES = ("float16", "bfloat16", "tfloat32")
_WGRAD_STEPS = ("tensor_scale", "residual", "scaled_residual", "bias_grad")


class ConvGradient(Convolution):
    """`in_size` has the sides of the forward pass's input, and `out_size` those of `dy`."""

    batch: Extent
    height: Extent
    width: Extent
    in_channels: Size
    out_channels: Size
    kernel: SizePair
    stride: SizePair = (1, 1)
    padding: MarginPair = (0, 0)
    dilation: SizePair = (1, 1)
    groups: Size = 1
    layout: Annotated[Literal["nhwc", "nchw"], AnyCase] = "nhwc"
    epilogue: Epilogue = ()

    axes: ClassVar[tuple[str, ...]] = Conv2d.axes

    @model_validator(mode="after")
    def _has_no_gate(self) -> Self:
        if self.gated:
            raise ValueError(f"{self.op} takes no gate")
        return self

    @property
    def forward(self) -> Conv2d:
        """The convolution of which this is a gradient, for its geometry. Its dtype is always float16."""
        return _forward(self.at(self.max_size) if self.has_formulas else self)

    @property
    def _dy(self) -> Argument:
        return self._operand("dy", *self._shape(self._size, self.out_size, self.out_channels))

    @property
    def _x_shape(self) -> tuple[int, ...]:
        return self._shape(self._size, self.in_size, self.in_channels)

    @property
    def _filter_shape(self) -> tuple[int, ...]:
        return self._shape(self.out_channels, self.kernel, self.in_channels // self.groups)


@lru_cache(maxsize=1024)
def _forward(gradient: ConvGradient) -> Conv2d:
    names = ConvGradient.model_fields.keys() - {"op", "dtype", "out_dtype", "epilogue"}
    return Conv2d.model_construct(dtype="float16", **{name: getattr(gradient, name) for name in names})


class Conv2dDgrad(ConvGradient):
    """The gradient of a convolution's input, then the epilogue. It is also a transposed convolution.

    A call gives the sides of `dy`. So a range of heights or widths holds its least value and those that are
    whole strides more, which are the ones that have the same `output_padding`.
    """

    op: Annotated[Literal["conv2d_dgrad"], AnyCase] = "conv2d_dgrad"

    range_fields: ClassVar[tuple[str, ...]] = ("batch", *_DY_SIDES)

    @model_validator(mode="after")
    def _has_few_phases(self) -> Self:
        if math.prod(self.stride) > _MOST_PHASES:
            raise ValueError(f"the product of the two strides is limited to {_MOST_PHASES}")
        return self

    @classmethod
    def fields_with_ranges(cls) -> tuple[str, ...]:
        return Conv2d.fields_with_ranges()

    @property
    def dy_height(self) -> int | Range:
        return self._dy_side(0)

    @property
    def dy_width(self) -> int | Range:
        return self._dy_side(1)

    def _dy_side(self, axis: int) -> int | Range:
        side, (spare, step) = getattr(self, self.axes[axis]), self._line(axis)
        if isinstance(side, Range):
            self._check_kernel_fits(axis, side.min)  # The first validator already reads this range.
            return Range(min=(side.min - spare) // step, max=(side.max - spare) // step)
        return int(side - spare) // step

    def _line(self, axis: int) -> tuple[int, int]:
        """A side of the result is the first of these, plus the second for each pixel of `dy`."""
        step = self.stride[axis]
        return self._reach(axis) - 2 * self.padding[axis] + self.output_padding[axis] - step, step

    @property
    def output_padding(self) -> tuple[int, ...]:
        """The lines and columns at the end of the padded input that no window reaches."""
        least = (side.min if isinstance(side, Range) else side for side in (self.height, self.width))
        return tuple(
            (side + 2 * self.padding[axis] - self._reach(axis)) % self.stride[axis]
            for axis, side in enumerate(least)
        )

    def in_size_for(self, dy_sides: Sequence[Length]) -> tuple[Length, ...]:
        lines = map(self._line, range(2))
        return tuple(spare + step * side for (spare, step), side in zip(lines, dy_sides, strict=True))

    @property
    def in_size(self) -> tuple[Length, ...]:
        return self.in_size_for(self.out_size)

    @property
    def out_size(self) -> tuple[Length, ...]:
        return tuple(map(self.length, _DY_SIDES))

    def least(self, name: str) -> int:
        if name not in _DY_SIDES:
            return 1
        spare, step = self._line(_DY_SIDES.index(name))
        return max(1, (step - spare) // step)

    def _with(self, sizes: Mapping[str, int | Range | None]) -> Self:
        fields = dict(sizes)
        for axis, name in enumerate(_DY_SIDES):
            side, (spare, step) = fields.pop(name, None), self._line(axis)
            if isinstance(side, Range):
                fields[self.axes[axis]] = Range(min=spare + step * side.min, max=spare + step * side.max)
            elif side is not None:
                fields[self.axes[axis]] = spare + step * side
        return self.model_copy(update=fields)

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """With a stride, k counts the most taps that reach one pixel."""
        taps = (
            -(-kernel * math.gcd(stride, dilation) // stride)
            for kernel, stride, dilation in zip(self.kernel, self.stride, self.dilation, strict=True)
        )
        call, groups = self.forward, self.groups
        pixels = call.max_size * math.prod(call.in_size)
        return groups, pixels, self.in_channels // groups, math.prod(taps) * self.out_channels // groups

    @property
    def flops(self) -> int:
        return min(super().flops, self.forward.flops)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        weights = self._operand("filter", *self._filter_shape)
        return self._dy, weights, *(argument for argument, _ in self.step_arguments)

    @property
    def _rows(self) -> Length:
        return self._size * math.prod(self.in_size)

    @property
    def _columns(self) -> int:
        return self.in_channels

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._x_shape


class Conv2dWgrad(ConvGradient):
    """The gradient of a convolution's filter. With a `residual`, it is added to an earlier one."""

    op: Annotated[Literal["conv2d_wgrad"], AnyCase] = "conv2d_wgrad"
    height: Size
    width: Size

    range_fields: ClassVar[tuple[str, ...]] = ("batch",)
    fixed_extents: ClassVar[tuple[str, ...]] = ("n",)
    norm_steps: ClassVar[frozenset[str]] = frozenset({"bias_grad"})

    @model_validator(mode="after")
    def _sums_floats(self) -> Self:
        if self.dtype not in _WGRAD_DTYPES:
            raise ValueError(f"conv2d_wgrad takes {', '.join(_WGRAD_DTYPES)}, not {self.dtype}")
        if others := [step for step in self.steps if step not in _WGRAD_STEPS]:
            raise ValueError(f"the steps of conv2d_wgrad are {', '.join(_WGRAD_STEPS)}, not {others[0]}")
        if self.further_outputs and (self.is_planar or not self.is_depthwise):
            raise ValueError("bias_grad needs layout nhwc, and a group for each input and output channel")
        return self

    @property
    def further_outputs(self) -> tuple[Argument, ...]:
        bias = Argument(name="out_bias_grad", dtype=self.result_dtype, shape=(self.out_channels,))
        return (bias,) if "bias_grad" in self.steps else ()

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """A row for each weight of an output channel, and k over the pixels of all images."""
        groups, pixels, n, weights = super().extents
        return groups, weights, n, pixels

    @property
    def rows_per_size(self) -> int:
        """An image adds pixels to every sum, and those set the time as rows do elsewhere."""
        return int(math.prod(self.out_size))

    @property
    def repeats_with_size(self) -> bool:
        return False

    @property
    def least_moved_bytes(self) -> int:
        # A strided convolution need not read all of its input.
        return self._dy.bytes_at(self.max_size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._operand("x", *self._x_shape)
        return self._dy, x, *(argument for argument, _ in self.step_arguments), *self.further_outputs

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._filter_shape
