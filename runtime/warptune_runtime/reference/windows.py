"""What the references of a convolution's gradients share: each tap's pixels, and products by group."""

import itertools
from collections.abc import Iterator

from warptune_runtime.reference.draws import Array
from warptune_schemas.conv2d_gradients import ConvGradient


def channels_last(conv: ConvGradient, tensor: Array) -> Array:
    return tensor if conv.layout == "nhwc" else tensor.transpose(0, 2, 3, 1)


def by_group(conv: ConvGradient, pixels: Array) -> Array:
    """Channels-last pixels as [group, pixel, channel]."""
    return pixels.reshape(-1, conv.groups, pixels.shape[-1] // conv.groups).transpose(1, 0, 2)


def windows(conv: ConvGradient) -> Iterator[tuple[int, int, slice, slice]]:
    """Each tap's row and column, and the lines and columns of the padded input that it visits."""
    axes = [
        [(tap, slice(tap * dilation, tap * dilation + outputs * stride, stride)) for tap in range(taps)]
        for taps, stride, dilation, outputs in zip(
            conv.kernel, conv.stride, conv.dilation, conv.out_size, strict=True
        )
    ]
    for (row, lines), (column, columns) in itertools.product(*axes):
        yield row, column, lines, columns
