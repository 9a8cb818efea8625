"""A convolution of images, with an epilogue."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from warptune_schemas.convolution import Convolution
from warptune_schemas.fields import AnyCase, MarginPair, Size, SizePair
from warptune_schemas.operation import Extent
from warptune_schemas.steps import Epilogue


class Conv2d(Convolution):
    """Cross-correlation, as `torch.nn.functional.conv2d` computes it, then the epilogue."""

    op: Annotated[Literal["conv2d"], AnyCase] = "conv2d"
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
    norm_groups: Size | None = None
    """For `group_stats`: the groups of channels that a GroupNorm of the output has."""
    upsample: SizePair = (1, 1)
    """The filter sees each pixel of x this many times, down and across, as after nearest upsampling."""

    axes: ClassVar[tuple[str, ...]] = ("height", "width")
    range_fields: ClassVar[tuple[str, ...]] = ("batch", *axes)
    norm_steps: ClassVar[frozenset[str]] = frozenset({"group_stats", "column_stats"})

    @model_validator(mode="after")
    def _consistent_stats(self) -> Self:
        if ("group_stats" in self.steps) != bool(self.norm_groups):
            raise ValueError("group_stats and norm_groups go together")
        if self.norm_steps.isdisjoint(self.steps):
            return self
        if self.out_channels % (self.norm_groups or 1):
            raise ValueError(
                f"norm_groups ({self.norm_groups}) does not divide out_channels ({self.out_channels})"
            )
        if self.ranges or self.is_planar or self.groups > 1:
            raise ValueError(f"{self.steps[-1]} needs fixed sizes, layout nhwc and groups 1")
        if any(side % factor for side, factor in zip(self.out_size, self.upsample, strict=True)):
            raise ValueError(f"{self.steps[-1]} needs an output whose sides are multiples of upsample")
        if self.gated or self.result_dtype not in ("float16", "bfloat16"):
            raise ValueError(f"{self.steps[-1]} needs an output in float16 or bfloat16, and no gate")
        return self

    @property
    def upsampling(self) -> tuple[int, ...]:
        return self.upsample

    def without_norms(self) -> Self:
        plain = super().without_norms()
        return plain.model_copy(update={"norm_groups": None}) if self.norm_groups else plain
