"""The reference of a convolution on a GPU."""

import math
from collections.abc import Sequence

from warptune_schemas.workload import Conv
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, in_bands
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.tasks import Task, with_operands


def conv_task(conv: Conv) -> Task:
    groups, m, n, k = conv.extents
    channels, plane, pixels = conv.in_channels // groups, math.prod(conv.in_size), m // conv.max_size
    widths, (height, width) = (n, n // (1 + conv.gated)), conv.in_size[-2:]
    task = Task(m=m, n=widths[1], channels=channels, columns_per_group=n)
    geometry = conv.in_size, conv.out_size, conv.kernel, conv.stride, conv.padding, conv.dilation
    task.size, task.outputs, task.taps, task.stride, task.padding, task.dilation = (x[-2:] for x in geometry)
    if conv.upsamples:
        task.size, task.upsample = (height * conv.upsampling[0], width * conv.upsampling[1]), conv.upsampling
    image, pixel = plane * conv.in_channels, 1 if conv.is_planar else conv.in_channels
    if len(conv.axes) > 2:
        task.depth = *(each[0] for each in geometry), height * width * pixel
    if conv.is_planar:
        task.a_strides = channels * plane, image, width, 1, plane
        task.b_strides = n * k, k, 1, k // channels
        task.wide_strides, task.out_strides = ((w * pixels, pixels * groups * w, 1, pixels) for w in widths)
    else:
        task.a_strides = channels, image, width * pixel, pixel, 1
        task.b_strides = n * k, k, channels, 1
        task.wide_strides, task.out_strides = ((w, pixels * groups * w, groups * w, 1) for w in widths)
    return task


def _expectation(gpu: Gpu, conv: Conv, inputs: Sequence[int], exact: bool) -> Expectation:
    return in_bands(gpu, conv, [with_operands(conv_task(conv), conv, inputs, exact)])


ORACLE = DeviceReference(product_draws, _expectation)
