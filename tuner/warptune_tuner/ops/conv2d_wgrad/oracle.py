"""The reference of a `conv2d_wgrad` on a GPU."""

from collections.abc import Sequence

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, in_bands
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.tasks import with_operands
from warptune_tuner.ops.conv2d.oracle import conv_task


def _expectation(gpu: Gpu, conv: Conv2dWgrad, inputs: Sequence[int], exact: bool) -> Expectation:
    """Convolve `x` by `dy`, with images in the place of channels, and pixels in that of taps."""
    forward = conv_task(conv.forward)
    task = with_operands(conv_task(conv.forward), conv, inputs, exact)
    task.a, task.b, task.m, task.channels = inputs[1], inputs[0], conv.extents[1], conv.max_size
    task.outputs, task.taps = forward.taps, forward.outputs
    task.stride, task.dilation = forward.dilation, forward.stride
    group, image, *pixel, channel = forward.a_strides
    task.a_strides = group, channel, *pixel, image
    group, image, pixel, column = forward.out_strides
    task.b_strides = group, column, pixel, image
    group, column, tap, channel = forward.b_strides
    task.out_strides = task.wide_strides = group, channel, tap, column
    return in_bands(gpu, conv, [task])


ORACLE = DeviceReference(product_draws, _expectation)
