"""Products as the reference in `support.cu` takes them."""

import ctypes
from collections.abc import Sequence
from typing import Any

from warptune_runtime.reference.results import TENSOR_CORES
from warptune_schemas import dtypes
from warptune_schemas.quantisable import scale_blocks
from warptune_schemas.steps import steps_of_out
from warptune_schemas.workload import Workload
from warptune_tuner.measure.cuda.gpu import THREADS, Gpu, Memory

TYPES = (
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    "int32", "int8", "uint8", "int4", "uint4", "int1", "expected",
)  # fmt: skip
STEPS = (
    "scale", "row_scale", "tensor_scale", "bias", "residual", "scaled_residual",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "batch_norm", "swiglu", "geglu",
    "clamped_swiglu", "relu2", "gelu_grad", "gelu_tanh_grad", "silu_grad", "swiglu_grad",
    "geglu_grad", "rms_scale",
)  # fmt: skip


def type_code(dtype: str) -> int:
    return TYPES.index("float32" if dtype == "tfloat32" else dtype)


def integer_fields(names: str, count: int = 0) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64 * count if count else ctypes.c_int64) for name in names.split()]


class Task(ctypes.Structure):
    _fields_ = (
        *integer_fields("a b out"),
        *integer_fields("operands", 32),
        *integer_fields("a_rows a_scales b_scales row_scales expected"),
        *integer_fields("a_type b_type out_type bias_type is_xor is_hidden a_banded"),
        *integer_fields("sums m n channels first_band bands"),
        *integer_fields("size outputs taps stride padding dilation upsample", 2),
        *integer_fields("depth", 7),
        *integer_fields("a_strides", 5),
        *integer_fields("b_strides out_strides wide_strides", 4),
        *integer_fields("out_rows out_group_stride columns_per_group step_count"),
        *integer_fields("steps", 16),
        ("sum_error", ctypes.c_double),
        ("activation_error", ctypes.c_double),
    )


def with_operands(task: Task, workload: Workload, inputs: Sequence[int], exact: bool) -> Task:
    """Complete a task that has only its geometry, with the addresses, the types and the steps."""
    steps = steps_of_out(workload.steps)
    if unknown := set(steps) - set(STEPS):
        raise ValueError(f"the reference has no epilogue step {min(unknown)!r}")
    task.sums = 1 + workload.gated
    named = dict(zip((argument.name for argument in workload.inputs), inputs, strict=False))
    task.a, task.b = inputs[:2]
    task.a_scales, task.b_scales = named.get("a_scales", 0), named.get("b_scales", 0)
    task.operands = tuple(named[argument.name] for argument, _ in workload.step_arguments)
    task.a_type = task.b_type = type_code(workload.dtype)
    task.out_type = type_code(workload.result_dtype)
    task.bias_type = type_code(workload.dtype if dtypes.BITS[workload.dtype] == 16 else "float32")
    task.step_count, task.steps = len(steps), tuple(map(STEPS.index, steps))
    if not exact and not dtypes.is_integer(workload.dtype):
        task.sum_error = TENSOR_CORES.sum_error(workload.dtype, workload.extents[3])
    task.activation_error = TENSOR_CORES.activation
    return task


def through_fp8(gpu: Gpu, task: Task, rows: int) -> Memory:
    """Point `task` at what its `a` stands for once quantised, which the result holds."""
    memory, blocks = Memory(8 * rows * task.channels), gpu.blocks_for(rows * scale_blocks(task.channels))
    gpu.launch("through_fp8", blocks, task.a, task.a_type, rows, task.channels, memory.address)
    task.a, task.a_type = memory.address, type_code("expected")
    return memory


def through_row_codes(gpu: Gpu, task: Task, fixed_scale: int) -> Memory:
    """Point `task` at the codes and scales of its rows, which the result holds.

    `fixed_scale` is the address of a float32, or 0 if each row has a scale of its own.
    """
    code_bytes = 8 * task.m * task.channels
    memory = Memory(code_bytes + 4 * task.m)
    codes, scales = memory.address, memory.address + code_bytes
    gpu.launch("row_codes", gpu.blocks_for(task.m * THREADS), task, fixed_scale, codes, scales)
    task.a, task.a_type, task.a_rows, task.row_scales = codes, type_code("expected"), 0, scales
    return memory


def expect(gpu: Gpu, task: Task) -> None:
    gpu.launch("expect", task.bands * -(-task.n * task.sums // 64), task)
