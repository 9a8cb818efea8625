"""The reference of `attention` on a GPU. As with NumPy's, hard inputs stand in for small integers."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from warptune_runtime.reference.ops.attention import HARD_SPREADS, relative_errors
from warptune_runtime.reference.results import TENSOR_CORES
from warptune_schemas.workload import Attention
from warptune_tuner.measure.cuda.draws import Draw
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, worked_out
from warptune_tuner.measure.cuda.gpu import SUPPORT, Gpu, Memory
from warptune_tuner.measure.cuda.tasks import integer_fields, type_code


class _Task(ctypes.Structure):
    _fields_ = (
        *integer_fields(
            "q k v mask expected type additive causal batch heads key_heads queries keys head_dim"
        ),
        *((name, ctypes.c_double) for name in ("scale", "score_error", "sum_error")),
    )


@cache
def _module(gpu: Gpu) -> int:
    return gpu.load(SUPPORT.read_text() + Path(__file__).with_suffix(".cu").read_text())


def _task(attention: Attention, inputs: Sequence[int]) -> _Task:
    task = _Task(*inputs[: len(attention.inputs)], type=type_code(attention.dtype), scale=attention.scale)
    task.additive, task.causal = attention.mask == "additive", attention.causal
    task.heads, task.key_heads, task.head_dim = attention.heads, attention.key_heads, attention.head_dim
    task.batch, task.queries, task.keys = attention.lengths
    task.score_error, task.sum_error = relative_errors(attention, task.keys, TENSOR_CORES)
    return task


def _draws(attention: Attention, hard: bool) -> dict[int, Draw]:
    of_q, of_k = HARD_SPREADS if hard else (1.0, 1.0)
    spreads = of_q, of_k, 1.0, 1.0
    # A bool mask is drawn as bytes, which `_finish` replaces.
    types = ("uint8" if each.dtype == "bool" else each.dtype for each in attention.inputs)
    return {at: Draw(dtype, spread=spreads[at]) for at, dtype in enumerate(types)}


def _finish(gpu: Gpu, attention: Attention, inputs: Sequence[int], hard: bool) -> None:
    task = _task(attention, inputs)
    if attention.mask:
        blocks = gpu.blocks_for(task.batch * task.queries * task.keys)
        gpu.launch("draw_mask", blocks, task, int(hard), module=_module(gpu))
    if hard:
        gpu.launch("spoil_unused", gpu.blocks_for(attention.tensor_bytes // 16), task, module=_module(gpu))


def _expectation(gpu: Gpu, attention: Attention, inputs: Sequence[int], hard: bool) -> Expectation:
    task = _task(attention, inputs)
    rows, columns = task.batch * task.queries, task.heads * task.head_dim
    expected = Memory(8 * rows * columns)
    task.expected = expected.address
    gpu.launch("attend", task.batch * task.heads * -(-task.queries // 16), task, module=_module(gpu))
    return worked_out(rows, columns, attention.dtype, expected)


ORACLE = DeviceReference(_draws, _expectation, finish_inputs=_finish)
