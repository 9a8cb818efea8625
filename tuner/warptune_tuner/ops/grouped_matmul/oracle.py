"""The reference of a `grouped_matmul` on a GPU. The host reads the routing, and runs each group."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune_runtime.reference.routing import group_rows
from warptune_schemas.experts import GroupedMatmul
from warptune_schemas.workload import Matmul
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, worked_out
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import (
    expect,
    through_fp8,
    through_row_codes,
)
from warptune_tuner.measure.cuda.weights import dequantised, first_row
from warptune_tuner.ops.matmul.oracle import matmul_task


def uploaded(gpu: Gpu, numbers: NDArray[Any]) -> Memory:
    memory = Memory(4 * len(numbers))
    gpu.write(memory.address, numbers.astype(np.int32).tobytes())
    return memory


def expected_rows(
    gpu: Gpu,
    product: GroupedMatmul,
    named: dict[str, int],
    groups: Sequence[slice],
    sources: NDArray[Any],
    exact: bool,
    **fields: Any,
) -> Memory:
    """What each row should be, from row `sources[row]` of `a`. `fields` are set in every task."""
    single = Matmul.model_validate(product.dequantised().model_dump(exclude={"op", "groups"}))
    task = matmul_task(single, [named[argument.name] for argument in single.inputs], exact)
    for name, value in fields.items():
        setattr(task, name, value)
    held = [rows := uploaded(gpu, sources)]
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


def _expectation(gpu: Gpu, workload: GroupedMatmul, inputs: Sequence[int], exact: bool) -> Expectation:
    """The last offset must be m."""
    named, m = dict(zip((each.name for each in workload.inputs), inputs, strict=True)), workload.max_size
    groups = group_rows(np.frombuffer(gpu.read(named["offsets"], 4 * workload.groups), np.int32), m)
    expected = expected_rows(gpu, workload, named, groups, np.arange(m), exact)
    return worked_out(m, workload.output.shape[-1], workload.result_dtype, expected)


ORACLE = DeviceReference(product_draws, _expectation)
