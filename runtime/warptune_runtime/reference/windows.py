"""What the references of convolutions and gradients share: each tap's pixels, and products by group."""

import itertools
from collections.abc import Iterator
from typing import Any

from warptune_runtime.reference.draws import Array
from warptune_schemas.conv2d_gradients import ConvGradient
from warptune_schemas.convolution import Convolution

Index = tuple[Any, ...]
"""A number or a slice for each side."""


def channels_last(conv: ConvGradient, tensor: Array) -> Array:
    return tensor if conv.layout == "nhwc" else tensor.transpose(0, 2, 3, 1)


def by_group(conv: ConvGradient, pixels: Array) -> Array:
    """Channels-last pixels as [group, pixel, channel]."""
    return pixels.reshape(-1, conv.groups, pixels.shape[-1] // conv.groups).transpose(1, 0, 2)


def windows(conv: Convolution) -> Iterator[tuple[Index, Index, Index]]:
    """Each tap's place, the outputs for which it lies inside the image, and the pixels that those read."""
    for along_axes in itertools.product(*(_taps(conv, axis) for axis in range(len(conv.axes)))):
        place, outputs, pixels = zip(*along_axes, strict=True)
        yield place, outputs, pixels


def _taps(conv: Convolution, axis: int) -> list[tuple[int, slice, slice]]:
    """(tap, outputs, the pixels that they read) along one axis."""
    size, stride, taps = conv.in_size[axis] * conv.upsampling[axis], conv.stride[axis], []
    for tap in range(conv.kernel[axis]):
        offset = tap * conv.dilation[axis] - conv.padding[axis]
        first, last = max(0, -(offset // stride)), min(conv.out_size[axis] - 1, (size - 1 - offset) // stride)
        if first <= last:
            pixels = slice(first * stride + offset, last * stride + offset + 1, stride)
            taps.append((tap, slice(first, last + 1), pixels))
    return taps
