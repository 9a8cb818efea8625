"""A `conv2d_dgrad` as an implicit GEMM of `dy` and the filter, which is read where it lies."""

import math
from dataclasses import replace
from functools import partial

from warptune_schemas import dtypes
from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Lowering, gemm_with_steps
from warptune_tuner.kernels.phases import PhaseAxis, PhasedOutput, Phases
from warptune_tuner.kernels.views import Address, Image, Linear, Matrix, Operand, Output, Window
from warptune_tuner.ops.conv2d.gradients import image_of


def phases_of(conv: Conv2dDgrad) -> Phases:
    axes = zip(conv.in_size, conv.kernel, conv.stride, conv.dilation, conv.padding, strict=True)
    return Phases(
        *(
            PhaseAxis(size, taps, stride, dilation, (taps - 1) * dilation - padding)
            for size, taps, stride, dilation, padding in axes
        )
    )


def dy_image(conv: Conv2dDgrad) -> Image:
    """With a row for each pixel of one phase."""
    phases = phases_of(conv)
    y, x = (
        Window(size, 0, axis.outputs, axis.taps, 1, axis.padding, axis.dilation)
        for size, axis in zip(conv.out_size, (phases.y, phases.x), strict=True)
    )
    return image_of(conv, 0, conv.out_channels, y, x)


def _dy(conv: Conv2dDgrad) -> Operand:
    dy = dy_image(conv)
    if (conv.layout, conv.kernel, conv.stride, conv.padding) != ("nhwc", (1, 1), (1, 1), (0, 0)):
        return dy
    return Matrix(dy.address, dy.dtype, dy.rows, dy.depth, dy.batch_stride, dy.x.step_bytes, dy.k_stride)


def _mirrored_filter(conv: Conv2dDgrad) -> Matrix:
    """A row for each input channel. Its taps run backwards from the last."""
    item, taps = dtypes.item_bytes(conv.dtype), math.prod(conv.kernel)
    n, depth = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    row, tap = (item, n * item) if conv.layout == "nhwc" else (taps * item, item)
    strides = Linear(depth * taps * n * item * (conv.groups > 1)), row, Linear(taps * n * item)
    last = Address(1, (taps - 1) * tap)
    return Matrix(last, conv.dtype, Linear(n), depth, *strides, taps, -tap * (taps > 1))


def _dx(conv: Conv2dDgrad, tensor: int, columns: int) -> Output:
    item, grouped = dtypes.item_bytes(conv.result_dtype), conv.groups > 1
    view = partial(PhasedOutput if max(conv.stride) > 1 else Output, Address(tensor), conv.result_dtype)
    if conv.layout == "nhwc":
        return view(columns, Linear(columns * item * grouped), conv.in_channels * item, item)
    pixels = math.prod(conv.in_size)
    image = conv.in_channels * pixels * item * (conv.images != 1)
    return view(columns, Linear(columns * pixels * item * grouped), item, pixels * item, pixels, image)


def _dgrad(conv: Conv2dDgrad) -> Gemm:
    apart = conv.in_channels // conv.groups * (conv.groups > 1)
    operands = _dy(conv), _mirrored_filter(conv)
    gemm = gemm_with_steps(conv, conv.groups, *operands, partial(_dx, conv), {"column": apart})
    return replace(gemm, phases=phases_of(conv)) if max(conv.stride) > 1 else gemm


def _features(conv: Conv2dDgrad) -> dict[str, float]:
    phases = phases_of(conv.at(conv.max_size))
    return {
        "conv": 3.0,
        "dgrad": 1.0,
        "log_taps": math.log2(phases.most_taps) / 2,
        "log_stride": 0.0,
        "log_phases": math.log2(phases.count),
        "log_width": math.log2(phases.x.outputs) / 2,
        "nchw": 3.0 * (conv.layout == "nchw"),
    }


LOWERING = Lowering(
    _dgrad,
    _features,
    line_values=lambda conv: conv.out_channels // conv.groups,
    has_own_cpu=True,
)
