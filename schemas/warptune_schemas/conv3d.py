"""A convolution of videos or volumes, with an epilogue."""

from typing import Annotated, ClassVar, Literal

from warptune_schemas.convolution import Convolution
from warptune_schemas.fields import AnyCase, MarginTriple, Size, SizeTriple
from warptune_schemas.operation import Extent
from warptune_schemas.steps import Epilogue


class Conv3d(Convolution):
    """Cross-correlation, as `torch.nn.functional.conv3d` computes it, then the epilogue."""

    op: Annotated[Literal["conv3d"], AnyCase] = "conv3d"
    batch: Extent
    depth: Extent
    height: Extent
    width: Extent
    in_channels: Size
    out_channels: Size
    kernel: SizeTriple
    stride: SizeTriple = (1, 1, 1)
    padding: MarginTriple = (0, 0, 0)
    dilation: SizeTriple = (1, 1, 1)
    groups: Size = 1
    layout: Annotated[Literal["ndhwc", "ncdhw"], AnyCase] = "ndhwc"
    epilogue: Epilogue = ()

    axes: ClassVar[tuple[str, ...]] = ("depth", "height", "width")
    range_fields: ClassVar[tuple[str, ...]] = ("batch", *axes)
