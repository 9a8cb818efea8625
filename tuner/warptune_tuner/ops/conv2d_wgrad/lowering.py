"""A `conv2d_wgrad` as a product of `x` and `dy`, both with k along their pixels."""

import math
from functools import partial

from warptune_schemas import dtypes
from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Lowering, gemm_with_steps
from warptune_tuner.kernels.pixels import Pixels
from warptune_tuner.kernels.views import Address, Image, Linear, Output, Window
from warptune_tuner.ops.conv2d.gradients import image_of


def images_of(conv: Conv2dWgrad) -> tuple[Image, Image]:
    """`x` under the filter's windows, and `dy`."""
    axes = (conv.height, conv.width), conv.out_size, conv.kernel, conv.stride, conv.padding, conv.dilation
    windows = (Window(size, 0, *rest) for size, *rest in zip(*axes, strict=True))
    x = image_of(conv, 1, conv.in_channels, *windows)
    return x, image_of(conv, 0, conv.out_channels, *(Window(size, 0, size) for size in conv.out_size))


def filter_view(address: Address, dtype: str, rows: int, columns: int) -> Output:
    """Like a filter, it has a run of rows for each output channel."""
    item = dtypes.item_bytes(dtype)
    return Output(address, dtype, columns, Linear(columns * rows * item), item, rows * item, rows)


def _gradient(conv: Conv2dWgrad, tensor: int, columns: int) -> Output:
    return filter_view(Address(tensor), conv.result_dtype, conv.extents[1], columns)


class WgradProduct(Conv2dWgrad):
    """The product within one of the op's own plans, which a general template serves."""

    def placed(self) -> Gemm:
        raise NotImplementedError


def _wgrad(conv: Conv2dWgrad) -> Gemm:
    if isinstance(conv, WgradProduct):
        return conv.placed()
    x, dy = map(Pixels.of, images_of(conv))
    return gemm_with_steps(conv, conv.groups, x, dy, partial(_gradient, conv), {})


def _features(conv: Conv2dWgrad) -> dict[str, float]:
    return {
        "wgrad": 6.0,
        "log_taps": math.log2(math.prod(conv.kernel)) / 2,
        "log_stride": math.log2(max(conv.stride)),
        "nchw": 3.0 * (conv.layout == "nchw"),
    }


LOWERING = Lowering(
    _wgrad,
    _features,
    line_values=lambda conv: conv.in_channels // conv.groups,
    has_own_cpu=True,
    has_own_templates=lambda conv: not isinstance(conv, WgradProduct),
)
