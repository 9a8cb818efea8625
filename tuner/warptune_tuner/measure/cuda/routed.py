"""The reference for routed rows: the host reads the routing, and gives the GPU a product for each group."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune_runtime.reference.results import TENSOR_CORES
from warptune_runtime.reference.routing import group_rows
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Matmul
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import (
    Task,
    expect,
    product_task,
    through_fp8,
    through_row_codes,
    type_code,
)
from warptune_tuner.measure.cuda.weights import dequantised, first_row


def _uploaded(gpu: Gpu, numbers: NDArray[Any]) -> Memory:
    memory = Memory(4 * len(numbers))
    gpu.write(memory.address, numbers.astype(np.int32).tobytes())
    return memory


def _whole(m: int, n: int, dtype: str, expected: Memory) -> Task:
    """A task that is worked out already, and only compared with."""
    task = Task(m=m, n=n, bands=-(-m // 64), expected=expected.address, out_type=type_code(dtype))
    task.outputs, task.out_strides = (1, 1), (0, n, 0, 1)
    return task


def _products(
    gpu: Gpu,
    product: GroupedMatmul,
    named: dict[str, int],
    groups: Sequence[slice],
    sources: NDArray[Any],
    exact: bool,
    **fields: float,
) -> Memory:
    """What each row should be, from row `sources[row]` of `a`. `fields` are set in every task."""
    single = Matmul.model_validate(product.dequantised().model_dump(exclude={"op", "groups"}))
    task = product_task(single, [named[argument.name] for argument in single.inputs], exact)
    for name, value in fields.items():
        setattr(task, name, value)
    held = [rows := _uploaded(gpu, sources)]
    if product.quantise_from and product.block_scale:
        held.append(through_fp8(gpu, task, int(sources.max(initial=0)) + 1))
    if product.weights:
        held.append(dequantised(gpu, product.weights, exact, product.groups))
        task.b = held[-1].address
    expected, sizes = (
        Memory(8 * len(sources) * task.n),
        {each.name: each.bytes_at(0) for each in product.inputs},
    )
    for group, own in enumerate(groups):
        if own.stop == own.start:
            continue
        part = copy.copy(task)
        part.m, part.bands = own.stop - own.start, -(-(own.stop - own.start) // 64)
        part.a_rows, part.expected = rows.address + 4 * own.start, expected.address + 8 * own.start * task.n
        part.b += (
            2 * first_row(group) * product.k if product.weights else group * sizes["b"] // product.groups
        )
        part.b_scales += group * sizes.get("b_scales", 0) // product.groups
        for at, (argument, reach) in enumerate(product.step_arguments):
            skipped = {"column": group, "tensor": 0}.get(reach, own.start)
            part.operands[at] += skipped * sizes[argument.name] // argument.shape[0]
        if product.quantises_rows:
            held.append(
                through_row_codes(gpu, part, named["input_scale"] + 4 * group if product.fixed_scale else 0)
            )
        expect(gpu, part)
    gpu.synchronize()
    return expected


def _layer(gpu: Gpu, layer: Moe, inputs: Sequence[int], exact: bool) -> tuple[Task, Memory]:
    named, m = dict(zip((each.name for each in layer.inputs), inputs, strict=True)), layer.max_size
    ids = np.frombuffer(gpu.read(named["expert_ids"], 4 * m * layer.top_k), np.int32)
    served = np.flatnonzero((ids >= 0) & (ids < layer.experts))
    order = served[ids[served].argsort(kind="stable")]
    groups = group_rows(np.bincount(ids[served], minlength=layer.experts).cumsum(), len(order))
    up, down = layer.products()
    of_up, of_down = ({name: inputs[at] for name, at in layer.places(number).items()} for number in (0, 1))
    hidden = _products(gpu, up, of_up, groups, order // layer.top_k, exact, is_hidden=1)
    error = TENSOR_CORES.sum_error(down.dtype, down.k)
    results = _products(
        gpu,
        down,
        of_down | {"a": hidden.address},
        groups,
        np.arange(len(order)),
        exact,
        is_hidden=1,
        a_type=type_code("expected"),
        sum_error=error,
    )
    places = np.full(len(ids), -1)
    places[order] = np.arange(len(order))
    rows, expected = _uploaded(gpu, places), Memory(8 * m * layer.hidden)
    task = _whole(m, layer.hidden, layer.result_dtype, expected)
    task.a, task.a_rows = results.address, rows.address
    gpu.launch("weighted_sum", gpu.blocks_for(m * layer.hidden), task, named["expert_weights"], layer.top_k)
    gpu.synchronize()
    return task, expected


def routed_expectation(
    gpu: Gpu, workload: GroupedMatmul | Moe, inputs: Sequence[int], exact: bool
) -> tuple[Task, Memory]:
    """For a fixed size. The last offset of a grouped product must be m."""
    if isinstance(workload, Moe):
        return _layer(gpu, workload, inputs, exact)
    named, m = dict(zip((each.name for each in workload.inputs), inputs, strict=True)), workload.max_size
    groups = group_rows(np.frombuffer(gpu.read(named["offsets"], 4 * workload.groups), np.int32), m)
    expected = _products(gpu, workload, named, groups, np.arange(m), exact)
    return _whole(m, workload.output.shape[-1], workload.result_dtype, expected), expected
