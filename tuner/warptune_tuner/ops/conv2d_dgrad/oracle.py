"""The reference of a `conv2d_dgrad` on a GPU."""

import ctypes
import math
from collections.abc import Sequence

from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import BAND_ROWS, DeviceReference, Expectation
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import with_operands
from warptune_tuner.ops.conv2d.oracle import conv_task


def _expectation(gpu: Gpu, conv: Conv2dDgrad, inputs: Sequence[int], exact: bool) -> Expectation:
    """The task has `dy` as its `a`, and its output lies as the forward pass's input does."""
    (groups, m, n, _), forward = conv.extents, conv_task(conv.forward)
    sides = {"in_channels": n * groups, "out_channels": n * groups, "kernel": (1, 1), "stride": (1, 1)}
    task = conv_task(conv.forward.model_copy(update=sides | {"padding": (0, 0)}))
    task = with_operands(task, conv, inputs, exact)
    task.bands = groups * -(-m // BAND_ROWS)
    expected = Memory(8 * task.bands * BAND_ROWS * n)
    task.expected = expected.address
    geometry = *conv.out_size, *conv.kernel, *conv.stride, *conv.padding, *conv.dilation
    values = *conv.in_size, *geometry, forward.n, *forward.out_strides, *forward.b_strides
    transposition = (ctypes.c_int64 * len(values))(*values)
    gpu.launch("expect_dgrad", gpu.blocks_for(math.prod((groups, m, n))), task, transposition)
    return Expectation([task], task.bands, task.bands, [expected])


ORACLE = DeviceReference(product_draws, _expectation)
