"""A `conv2d` as an implicit GEMM, whose `a` is a view of the image."""

import math
from dataclasses import replace
from functools import partial

from warptune_schemas import dtypes
from warptune_schemas.workload import Conv2d
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Lowering, call_size, dense_matrix, gemm_with_steps
from warptune_tuner.kernels.views import Address, Image, Linear, Matrix, Operand, Output, Window


def _is_pointwise(conv: Conv2d) -> bool:
    return (conv.kernel, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


def _conv_input(conv: Conv2d) -> Operand:
    item, depth, grouped = dtypes.item_bytes(conv.dtype), conv.in_channels // conv.groups, conv.groups > 1
    nhwc, plane = conv.layout == "nhwc", conv.height * conv.width
    pixel = conv.in_channels * item if nhwc else item
    channel = item if nhwc else plane * item
    group = Linear(depth * channel * grouped)
    if nhwc and _is_pointwise(conv):
        return Matrix(Address(0), conv.dtype, call_size(conv) * plane, depth, group, pixel, Linear(item))
    y, x = (
        Window(
            size, step, conv.out_size[i], conv.kernel[i], conv.stride[i], conv.padding[i], conv.dilation[i]
        )
        for i, (size, step) in enumerate(((conv.height, conv.width * pixel), (conv.width, pixel)))
    )
    strides = group, plane * conv.in_channels * item, Linear(channel)
    return Image(Address(0), conv.dtype, conv.max_size, y, x, depth, *strides, dynamic=bool(conv.span))


def _conv_output(conv: Conv2d, tensor: int, columns: int) -> Output:
    item, grouped = dtypes.item_bytes(conv.result_dtype), conv.groups > 1
    start, channels = (Address(tensor), conv.result_dtype, columns), columns * conv.groups
    if conv.layout == "nhwc":
        return Output(*start, Linear(columns * item * grouped), channels * item, item)
    pixels = conv.out_size[0] * conv.out_size[1]
    plane = pixels * item
    image = channels * plane * (conv.max_size > 1)
    return Output(*start, Linear(columns * plane * grouped), item, plane, pixels, image)


def _by_plane(conv: Conv2d) -> Gemm | None:
    """A 1x1 filter on planes is a matmul for each image."""
    if conv.layout != "nchw" or conv.groups > 1 or conv.span or not _is_pointwise(conv):
        return None
    pixels, images, k = conv.height * conv.width, conv.max_size, conv.in_channels

    def layout(tensor: int, columns: int) -> Output:
        planes = _conv_output(conv, tensor, columns)
        return replace(planes, batch_stride=Linear(planes.plane_stride), plane_stride=0)

    a = dense_matrix(0, conv.dtype, Linear(pixels), k, images, k_major=False)
    b = dense_matrix(1, conv.dtype, Linear(conv.out_channels), k)
    return gemm_with_steps(conv, images, a, b, layout, {"row": pixels})


def _conv(conv: Conv2d) -> Gemm:
    """A row for each output pixel, and a batch for each group."""
    groups, _, n, k = conv.extents
    a = _conv_input(conv)
    item = a.item_bytes
    tap_stride, k_stride = (a.depth * item, item) if conv.layout == "nhwc" else (item, a.taps * item)
    strides = Linear(n * k * item * (groups > 1)), k * item, Linear(k_stride)
    b = Matrix(Address(1), conv.dtype, Linear(n), a.depth, *strides, a.taps, tap_stride * (a.taps > 1))
    gemm = gemm_with_steps(
        conv, groups, a, b, partial(_conv_output, conv), {"column": n} if groups > 1 else {}
    )
    return replace(gemm, by_plane=_by_plane(conv))


def _features(conv: Conv2d) -> dict[str, float]:
    return {
        "conv": 3.0,
        "log_taps": math.log2(math.prod(conv.kernel)) / 2,
        "log_stride": math.log2(max(conv.stride)),
        "log_width": math.log2(conv.out_size[1]) / 2,
        "nchw": 3.0 * (conv.layout == "nchw"),
    }


LOWERING = Lowering(_conv, _features, line_values=lambda conv: conv.in_channels // conv.groups)
