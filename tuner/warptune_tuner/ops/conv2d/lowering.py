"""A convolution as an implicit GEMM, whose `a` is a view of the image."""

import math
from dataclasses import replace
from functools import partial

from warptune_schemas import dtypes
from warptune_schemas.steps import Reach
from warptune_schemas.workload import Conv
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Lowering, dense_matrix, gemm_with_steps
from warptune_tuner.kernels.phases import PhasedOutput, upsampled_phases
from warptune_tuner.kernels.views import Address, Image, Linear, Matrix, Operand, Output, Window


def _is_pointwise(conv: Conv) -> bool:
    return {*conv.kernel, *conv.stride, *conv.upsampling} == {1} and not any(conv.padding)


def _conv_input(conv: Conv) -> Operand:
    item, depth, grouped = dtypes.item_bytes(conv.dtype), conv.in_channels // conv.groups, conv.groups > 1
    sides, by_batch = conv.in_size, bool(conv.span) and not conv.has_formulas
    plane = math.prod(sides)
    pixel, channel = (item, plane * item) if conv.is_planar else (conv.in_channels * item, item)
    group = Linear(depth * channel * grouped)
    if not conv.is_planar and _is_pointwise(conv):
        images = Linear(0, 1) if by_batch else Linear(conv.images)
        return Matrix(Address(0), conv.dtype, images * plane, depth, group, pixel, Linear(item))
    steps = (math.prod(sides[axis + 1 :]) * pixel for axis in range(len(sides)))
    geometry = conv.kernel, conv.stride, conv.padding, conv.dilation, conv.upsampling
    *z, y, x = map(Window, sides, steps, conv.out_size, *geometry)
    strides = group, plane * conv.in_channels * item, Linear(channel)
    return Image(Address(0), conv.dtype, conv.images, y, x, depth, *strides, by_batch, *z)


def _conv_output(conv: Conv, tensor: int, columns: int, view: type[Output] = Output) -> Output:
    item, grouped = dtypes.item_bytes(conv.result_dtype), conv.groups > 1
    start, channels = (Address(tensor), conv.result_dtype, columns), columns * conv.groups
    if not conv.is_planar:
        return view(*start, Linear(columns * item * grouped), channels * item, item)
    pixels = math.prod(conv.out_size)
    plane = pixels * item
    image = channels * plane * (conv.images != 1)
    return view(*start, Linear(columns * plane * grouped), item, plane, pixels, image)


def _by_plane(conv: Conv) -> Gemm | None:
    """A 1x1 filter on planes is a matmul for each image."""
    if not conv.is_planar or conv.groups > 1 or conv.span or not _is_pointwise(conv):
        return None
    pixels, images, k = math.prod(conv.in_size), conv.max_size, conv.in_channels

    def layout(tensor: int, columns: int) -> Output:
        planes = _conv_output(conv, tensor, columns)
        return replace(planes, batch_stride=Linear(planes.plane_stride), plane_stride=0)

    a = dense_matrix(0, conv.dtype, Linear(pixels), k, images, k_major=False)
    b = dense_matrix(1, conv.dtype, Linear(conv.out_channels), k)
    return gemm_with_steps(conv, images, a, b, layout, {"row": pixels})


def _conv(conv: Conv) -> Gemm:
    """A row for each output pixel, and a batch for each group."""
    groups, _, n, k = conv.extents
    a = _conv_input(conv)
    item = a.item_bytes
    tap_stride, k_stride = (item, a.taps * item) if conv.is_planar else (a.depth * item, item)
    strides = Linear(n * k * item * (groups > 1)), k * item, Linear(k_stride)
    b = Matrix(Address(1), conv.dtype, Linear(n), a.depth, *strides, a.taps, tap_stride * (a.taps > 1))
    apart: dict[Reach, int] = {"column": n} if groups > 1 else {}
    gemm = gemm_with_steps(conv, groups, a, b, partial(_conv_output, conv), apart)
    if not conv.upsamples:
        return replace(gemm, by_plane=_by_plane(conv))
    assert isinstance(a, Image)
    phases, pixels = upsampled_phases(a)
    phased = gemm_with_steps(conv, groups, pixels, b, partial(_conv_output, conv, view=PhasedOutput), apart)
    return replace(gemm, in_phases=replace(phased, phases=phases))


def _features(conv: Conv) -> dict[str, float]:
    return {
        "conv": 3.0,
        "log_taps": math.log2(math.prod(conv.kernel)) / 2,
        "log_stride": math.log2(max(conv.stride)),
        "log_width": math.log2(conv.at(conv.max_size).out_size[-1]) / 2,
        "nchw": 3.0 * conv.is_planar,
    } | ({"log_phases": math.log2(math.prod(conv.upsampling))} if conv.upsamples else {})


LOWERING = Lowering(_conv, _features, line_values=lambda conv: conv.in_channels // conv.groups)
