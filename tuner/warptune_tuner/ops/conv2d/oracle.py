"""The reference of a `conv2d` on a GPU."""

from collections.abc import Sequence

from warptune_schemas.workload import Conv2d
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, in_bands
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.tasks import Task, with_operands


def conv_task(conv: Conv2d) -> Task:
    groups, m, n, k = conv.extents
    channels, plane, pixels = conv.in_channels // groups, conv.height * conv.width, m // conv.max_size
    widths = n, n // (1 + conv.gated)
    task = Task(m=m, n=widths[1], channels=channels, columns_per_group=n, size=(conv.height, conv.width))
    task.outputs, task.taps, task.stride = conv.out_size, conv.kernel, conv.stride
    task.padding, task.dilation = conv.padding, conv.dilation
    image = plane * conv.in_channels
    if conv.layout == "nhwc":
        task.a_strides = channels, image, conv.width * conv.in_channels, conv.in_channels, 1
        task.b_strides = n * k, k, channels, 1
        task.wide_strides, task.out_strides = ((w, pixels * groups * w, groups * w, 1) for w in widths)
    else:
        task.a_strides = channels * plane, image, conv.width, 1, plane
        task.b_strides = n * k, k, 1, k // channels
        task.wide_strides, task.out_strides = ((w * pixels, pixels * groups * w, 1, pixels) for w in widths)
    return task


def _expectation(gpu: Gpu, conv: Conv2d, inputs: Sequence[int], exact: bool) -> Expectation:
    return in_bands(gpu, conv, [with_operands(conv_task(conv), conv, inputs, exact)])


ORACLE = DeviceReference(product_draws, _expectation)
