"""What convolutions over two and over three axes have in common."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.formula import Length, evaluate
from warptune_schemas.operation import Range
from warptune_schemas.several_sizes import SeveralSizes
from warptune_schemas.steps import Step


class Convolution(SeveralSizes):
    """Cross-correlation, as PyTorch computes it, then the epilogue."""

    if TYPE_CHECKING:
        # Subclasses declare these, in the order in which their JSON has them.
        batch: int | Range
        in_channels: int
        out_channels: int
        kernel: tuple[int, ...]
        stride: tuple[int, ...]
        padding: tuple[int, ...]
        dilation: tuple[int, ...]
        groups: int
        layout: str
        epilogue: tuple[Step, ...]

    dynamic_field: ClassVar[str] = "batch"
    axes: ClassVar[tuple[str, ...]]
    """The fields that give the input's sides, outermost first."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; {self.op} takes 8 bits or more")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ValueError(f"groups ({self.groups}) does not divide {name} ({channels})")
        if self.gated and (self.groups > 1 or self.out_channels % 2):
            raise ValueError("a gate halves the channels, so it needs one group and even out_channels")
        if self.upsamples and max(self.stride) > 1:
            raise ValueError("upsample needs a stride of 1")
        longest = []
        for axis, name in enumerate(self.axes):
            side, margin = getattr(self, name), 2 * self.padding[axis]
            ends = (side.min, side.max) if isinstance(side, Range) else (side, side)
            least, most = (end * self.upsampling[axis] for end in ends)
            self._check_kernel_fits(axis, least)
            longest.append(most + margin)
        if max(*self.extents, *longest) > MAX_EXTENT:
            raise ValueError(f"output pixels, filter size and padded sides are each limited to {MAX_EXTENT}")
        return self

    def _check_kernel_fits(self, axis: int, side: int) -> None:
        if (span := self._reach(axis)) > (padded := side + 2 * self.padding[axis]):
            raise ValueError(
                f"kernel spans {span} pixels, more than the padded {self.axes[axis]} of {padded}"
            )

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    @property
    def has_formulas(self) -> bool:
        return any(isinstance(getattr(self, name), Range) for name in self.axes)

    def least(self, name: str) -> int:
        if name not in self.axes:
            return 1
        axis = self.axes.index(name)
        return max(1, math.ceil((self._reach(axis) - 2 * self.padding[axis]) / self.upsampling[axis]))

    def for_any_size(self) -> Self:
        """With a range for the batch and for each side, but for the height of a line."""
        is_line = len(self.axes) == 2 and (self.in_size[0], self.kernel[0], self.padding[0]) == (1, 1, 0)
        least = {name: self.least(name) for name in ("batch", *self.range_fields[1 + is_line :])}
        return self._with({name: Range(min=low, max=low) for name, low in least.items()}).up_to(1)

    @property
    def upsampling(self) -> tuple[int, ...]:
        """How often the filter sees each pixel, along each side."""
        return (1,) * len(self.axes)

    @property
    def upsamples(self) -> bool:
        return max(self.upsampling) > 1

    @property
    def is_planar(self) -> bool:
        """Whether each channel is a plane of its own, as in PyTorch's default layout."""
        return not self.layout.endswith("c")

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    @property
    def images(self) -> Length:
        """The batch. Where it is the only range, this is its largest."""
        return self.length("batch") if self.has_formulas else self.max_size

    @property
    def in_size(self) -> tuple[Length, ...]:
        """The input's sides."""
        return tuple(map(self.length, self.axes))

    @property
    def out_size(self) -> tuple[Length, ...]:
        """The output's sides."""
        return self.out_size_for(self.in_size)

    def out_size_for(self, sides: Sequence[Length]) -> tuple[Length, ...]:
        return tuple(
            (side * self.upsampling[axis] + (2 * self.padding[axis] - self._reach(axis))) // self.stride[axis]
            + 1
            for axis, side in enumerate(sides)
        )

    @property
    def extents(self) -> tuple[int, int, int, int]:
        rows = self.images * math.prod(self.out_size)
        if self.has_formulas:
            rows = evaluate(rows, self.sizes_at(self.max_size))
        depth = math.prod(self.kernel) * self.in_channels // self.groups
        return self.groups, rows, self.out_channels // self.groups, depth

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def least_moved_bytes(self) -> int:
        # A strided convolution need not read all of its input.
        call = self.at(self.max_size)
        return call.output.bytes_at(call.max_size)

    def _shape(self, leading: Length, size: tuple[Length, ...], channels: int) -> tuple[int, ...]:
        return (leading, channels, *size) if self.is_planar else (leading, *size, channels)

    @property
    def _size(self) -> Length:
        return self.length("batch") if self.has_formulas else super()._size

    @property
    def _rows(self) -> Length:
        return self._size * math.prod(self.out_size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._shape(self._size, self.in_size, self.in_channels)
        weights = self._shape(self.out_channels, self.kernel, self.in_channels // self.groups)
        return (
            self._operand("x", *x),
            self._operand("filter", *weights),
            *(argument for argument, _ in self.step_arguments),
            *self.further_outputs,
        )

    @property
    def _columns(self) -> int:
        return self.out_channels

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._shape(self._size, self.out_size, columns)

    def __str__(self) -> str:
        fields = self.model_dump(
            include={"kernel", "stride", "padding", "dilation", "groups", "layout", "norm_groups", "upsample"}
        )
        details = [f"{name}={value}".replace(" ", "") for name, value in fields.items()]
        sizes = "x".join(str(getattr(self, name)) for name in ("batch", *self.axes))
        limit = f"size={self.size}" if self.size else ""
        return self._label(f"{sizes} {self.in_channels}->{self.out_channels}", *details, limit)
