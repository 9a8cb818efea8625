"""A convolution of images, with an epilogue."""

from typing import Annotated, ClassVar, Literal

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

    axes: ClassVar[tuple[str, ...]] = ("height", "width")
    range_fields: ClassVar[tuple[str, ...]] = ("batch", *axes)
