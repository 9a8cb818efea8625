"""A convolution of images, with an epilogue."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import MAX_EXTENT, AnyCase, MarginPair, Size, SizePair
from warptune_schemas.operation import Extent, Operation
from warptune_schemas.steps import Epilogue, Step


class Conv2d(Operation):
    """Cross-correlation, as `torch.nn.functional.conv2d` computes it, then the epilogue."""

    op: Annotated[Literal["conv2d"], AnyCase] = "conv2d"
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; conv2d takes 8 bits or more")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ValueError(f"groups ({self.groups}) does not divide {name} ({channels})")
        if self.gated and (self.groups > 1 or self.out_channels % 2):
            raise ValueError("a gate halves the channels, so it needs one group and even out_channels")
        for axis, name in enumerate(("height", "width")):
            padded, span = self._padded(axis), self._reach(axis)
            if span > padded:
                raise ValueError(f"kernel spans {span} pixels, more than the padded {name} of {padded}")
        if max(*self.extents, self._padded(0), self._padded(1)) > MAX_EXTENT:
            raise ValueError(f"output pixels, filter size and padded sides are each limited to {MAX_EXTENT}")
        return self

    def _padded(self, axis: int) -> int:
        return (self.height, self.width)[axis] + 2 * self.padding[axis]

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    @property
    def out_size(self) -> tuple[int, int]:
        """Height and width of the output."""
        height, width = ((self._padded(axis) - self._reach(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return height, width

    @property
    def extents(self) -> tuple[int, int, int, int]:
        height, width = self.out_size
        depth = self.kernel[0] * self.kernel[1] * self.in_channels // self.groups
        return self.groups, self.max_size * height * width, self.out_channels // self.groups, depth

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def least_moved_bytes(self) -> int:
        # A strided convolution need not read all of its input.
        return self.output.bytes_at(self.max_size)

    def _shape(self, leading: int, size: tuple[int, int], channels: int) -> tuple[int, ...]:
        return (leading, *size, channels) if self.layout == "nhwc" else (leading, channels, *size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._shape(self._size, (self.height, self.width), self.in_channels)
        weights = self._shape(self.out_channels, self.kernel, self.in_channels // self.groups)
        return (
            self._operand("x", *x),
            self._operand("filter", *weights),
            *(argument for argument, _ in self.step_arguments),
        )

    @property
    def _columns(self) -> int:
        return self.out_channels

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._shape(self._size, self.out_size, columns)

    def __str__(self) -> str:
        fields = self.model_dump(include={"kernel", "stride", "padding", "dilation", "groups", "layout"})
        details = [f"{name}={value}".replace(" ", "") for name, value in fields.items()]
        return self._label(
            f"{self.batch}x{self.height}x{self.width} {self.in_channels}->{self.out_channels}", *details
        )
