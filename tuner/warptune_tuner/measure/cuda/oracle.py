"""What a kernel must compute, worked out on the GPU by `support.cu`, and the comparison with it."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain, Workload
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.reference import TENSOR_CORES

TYPES = (
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    "int32", "int8", "uint8", "int4", "uint4", "int1", "expected",
)  # fmt: skip
STEPS = (
    "scale", "row_scale", "tensor_scale", "bias", "residual", "scaled_residual",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid",
)  # fmt: skip
_BAND_ROWS = 64
_KEPT_ELEMENTS = 2**28
"""A larger output is compared in parts, each worked out again for every candidate."""


def type_code(dtype: str) -> int:
    return TYPES.index("float32" if dtype == "tfloat32" else dtype)


def _integers(names: str, count: int = 0) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64 * count if count else ctypes.c_int64) for name in names.split()]


class _Task(ctypes.Structure):
    _fields_ = (
        *_integers("a b out"),
        *_integers("operands", 32),
        *_integers(
            "expected a_type b_type out_type bias_type is_xor is_hidden m n channels first_band bands"
        ),
        *_integers("size outputs taps stride padding dilation", 2),
        *_integers("a_strides", 5),
        *_integers("b_strides out_strides", 4),
        *_integers("columns_per_group step_count"),
        *_integers("steps", 16),
        ("sum_error", ctypes.c_double),
        ("activation_error", ctypes.c_double),
    )


def _matmul_task(workload: Matmul, m: int) -> _Task:
    n, k, dtype = workload.n, workload.k, workload.dtype
    pitch = -(-k * dtypes.BITS[dtype] // 32) * 32 // dtypes.BITS[dtype] if dtypes.is_subbyte(dtype) else k
    a_row, a_k = (pitch, 1) if workload.a_layout == "mk" else (1, m)
    b_row, b_k = (pitch, 1) if workload.b_layout == "nk" else (1, n)
    task = _Task(m=m, n=n, channels=k, is_xor=dtype == "int1" and workload.bit_op == "xor")
    task.size = task.outputs = task.taps = task.stride = task.dilation = (1, 1)
    task.a_strides, task.b_strides = (m * pitch, a_row, 0, 0, a_k), (n * pitch, b_row, 0, b_k)
    task.out_strides = m * n, n, 0, 1
    return task


def _conv_task(conv: Conv2d) -> _Task:
    groups, m, n, k = conv.extents
    channels, plane, pixels = conv.in_channels // groups, conv.height * conv.width, m // conv.batch
    task = _Task(m=m, n=n, channels=channels, columns_per_group=n, size=(conv.height, conv.width))
    task.outputs, task.taps, task.stride = conv.out_size, conv.kernel, conv.stride
    task.padding, task.dilation = conv.padding, conv.dilation
    image, out_image = plane * conv.in_channels, pixels * conv.out_channels
    if conv.layout == "nhwc":
        task.a_strides = channels, image, conv.width * conv.in_channels, conv.in_channels, 1
        task.b_strides, task.out_strides = (n * k, k, channels, 1), (n, out_image, conv.out_channels, 1)
    else:
        task.a_strides = channels * plane, image, conv.width, 1, plane
        task.b_strides, task.out_strides = (n * k, k, 1, k // channels), (n * pixels, out_image, 1, pixels)
    return task


def _task(workload: Matmul | Conv2d, m: int, inputs: Sequence[int], exact: bool) -> _Task:
    task = _matmul_task(workload, m) if isinstance(workload, Matmul) else _conv_task(workload)
    task.a, task.b, task.operands = inputs[0], inputs[1], tuple(inputs[2:])
    task.a_type = task.b_type = type_code(workload.dtype)
    task.out_type = type_code(workload.result_dtype)
    task.bias_type = type_code(workload.dtype if dtypes.BITS[workload.dtype] == 16 else "float32")
    task.step_count, task.steps = len(workload.steps), tuple(map(STEPS.index, workload.steps))
    if not exact and not dtypes.is_integer(workload.dtype):
        task.sum_error = TENSOR_CORES.sum_error(workload.dtype, workload.extents[3])
    task.activation_error = TENSOR_CORES.activation
    return task


def _chain_tasks(chain: MatmulChain, inputs: Sequence[int], exact: bool) -> list[_Task]:
    tasks, depth = [], len(chain.layers)
    for index in range(depth):
        scales = inputs[1 + depth + index :][:1]
        whole = exact and (index == 0 or chain.activation in ("none", "relu"))
        task = _task(chain.layer(index), chain.m, [inputs[0], inputs[1 + index], *scales], whole)
        if index:
            task.a_type, task.a_strides = type_code("expected"), (0, task.channels, 0, 0, 1)
        if index + 1 < depth:
            task.is_hidden, task.out_type = True, type_code(chain.dtype)
        tasks.append(task)
    return tasks


class Oracle:
    """`inputs` are device addresses. `exact` says that they are small integers, whose sums have no error."""

    def __init__(
        self, gpu: Gpu, workload: Workload, m: int, inputs: Sequence[int], exact: bool = False
    ) -> None:
        self._gpu, self._shape = gpu, workload.output.shape_at(m)
        if isinstance(workload, MatmulChain):
            self._tasks = _chain_tasks(workload, inputs, exact)
        else:
            self._tasks = [_task(workload, m, inputs, exact)]
        self._bands = workload.extents[0] * -(-m // _BAND_ROWS)
        band_elements = _BAND_ROWS * sum(task.n for task in self._tasks)
        kept = min(_KEPT_ELEMENTS, gpu.device.memory_bytes // 128)
        self._at_once = max(1, min(self._bands, kept // band_elements))
        self._memory = [Memory(8 * self._at_once * _BAND_ROWS * task.n) for task in self._tasks]
        for index, (task, memory) in enumerate(zip(self._tasks, self._memory, strict=True)):
            task.expected, task.first_band = memory.address, -1
            if index:
                task.a = self._memory[index - 1].address

    def check(self, out: int) -> float:
        """The largest error as a fraction of its bound. Raises `WrongResultError` if any is beyond it."""
        gpu, last, worst = self._gpu, self._tasks[-1], 0.0
        for first in range(0, self._bands, self._at_once):
            for task in self._tasks if last.first_band != first else ():
                task.first_band, task.bands = first, min(self._at_once, self._bands - first)
                gpu.launch("expect", task.bands * -(-task.n // 64), task)
            last.out = out
            report = gpu.ask("compare", gpu.blocks_for(last.bands * _BAND_ROWS * (last.n // 8 + 32)), last)
            wrong, index, got, value, bound, ratio = struct.unpack_from("QQdddf", report)
            if wrong:
                shape = self._shape
                at = [index // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape))]
                raise WrongResultError(
                    f"{wrong} of {math.prod(shape)} elements are wrong; "
                    f"out{at} is {got}, not {value} within {bound:.3g}"
                )
            worst = max(worst, ratio)
        return worst
