"""What a kernel must compute, worked out on the GPU by `support.cu`, and the comparison with it."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from warptune_schemas.errors import WrongResultError
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Matmul, MatmulChain, Workload
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.routed import routed_expectation
from warptune_tuner.measure.cuda.tasks import (
    chain_tasks,
    expect,
    product_task,
    through_fp8,
    through_row_codes,
)
from warptune_tuner.measure.cuda.weights import dequantised

_BAND_ROWS = 64
_KEPT_ELEMENTS = 2**28
"""A larger output is compared in parts, each worked out again for every candidate."""
_LAYER_TOLERANCE = 2**-5
"""Of the error's norm. Bounds widen through a layer's two products, most of all in fp8."""
_RESCALED_FP8_TOLERANCE = 2**-4
"""One last bit of a hidden row's largest value changes its scale, which rounds the whole row anew."""


def layer_tolerance(layer: Moe) -> float:
    is_rescaled = layer.quantises_rows and not layer.fixed_scale
    return _RESCALED_FP8_TOLERANCE if is_rescaled and layer.dtype != "int8" else _LAYER_TOLERANCE


class _Verdict(NamedTuple):
    wrong: int
    at: int
    got: float
    value: float
    bound: float
    squared_errors: float
    squared_values: float
    worst: float


def _plain_inputs(
    gpu: Gpu, workload: Workload, inputs: Sequence[int], exact: bool
) -> tuple[list[Memory], list[int]]:
    """The inputs with weights dequantised and parts joined, after the memory that this takes."""
    wide = {at: dequantised(gpu, layout, exact, part=at - 1) for at, layout in workload.prepared.items()}
    sizes = [argument.bytes_at(0) for argument in workload.dequantised().inputs]
    held, addresses = [], []
    for places in workload.input_places:
        sources = [wide[at].address if at in wide else inputs[at] for at in places]
        if len(places) == 1:
            held += [wide[at] for at in places if at in wide]
            addresses += sources
            continue
        held.append(Memory(sum(sizes[at] for at in places)))
        addresses.append(held[-1].address)
        for at, source in zip(places, sources, strict=True):
            gpu.copy(held[-1].address + sum(sizes[places[0] : at]), source, sizes[at])
        gpu.synchronize()
    return held, addresses


class Oracle:
    """`inputs` are device addresses at size `m`. `exact` says that they are small integers.

    Without routing, it also judges a call of another size, whose inputs are these cut short or repeated.
    Quantised weights must be those of `draw_prepared`.
    """

    def __init__(
        self, gpu: Gpu, workload: Workload, m: int, inputs: Sequence[int], exact: bool = False
    ) -> None:
        self._gpu, self._workload, self.size = gpu, workload, m
        if isinstance(workload, GroupedMatmul | Moe):
            task, memory = routed_expectation(gpu, workload.at(m), inputs, exact)
            self._tasks, self._memory = [task], [memory]
            self._bands = self._at_once = task.bands
            return
        self._copies, inputs = _plain_inputs(gpu, workload.at(m), inputs, exact)
        workload = workload.at(m).joined()
        if isinstance(workload, MatmulChain):
            self._tasks = chain_tasks(workload, inputs, exact)
        else:
            self._tasks = [product_task(workload, inputs, exact)]
        if isinstance(workload, Matmul) and workload.quantises_rows:
            self._quantised = through_row_codes(gpu, self._tasks[0], inputs[2] if workload.fixed_scale else 0)
        elif isinstance(workload, Matmul) and workload.quantise_from:
            self._quantised = through_fp8(gpu, self._tasks[0], m)
        self._bands = workload.extents[0] * -(-workload.extents[1] // _BAND_ROWS)
        band_elements = _BAND_ROWS * sum(task.n for task in self._tasks)
        kept = min(_KEPT_ELEMENTS, gpu.device.memory_bytes // 128)
        self._at_once = max(1, min(self._bands, kept // band_elements))
        self._memory = [Memory(8 * self._at_once * _BAND_ROWS * task.n) for task in self._tasks]
        for index, (task, memory) in enumerate(zip(self._tasks, self._memory, strict=True)):
            task.expected, task.first_band = memory.address, -1
            if index:
                task.a = self._memory[index - 1].address

    def _verdicts(self, out: int, size: int, sums_squares: bool) -> Iterator[_Verdict]:
        gpu, last, workload = self._gpu, self._tasks[-1], self._workload.at(size)
        last.out, last.out_rows = out, size if workload.routed else workload.extents[1]
        # Only a matmul's batches lie further apart with more rows.
        last.out_group_stride = last.out_strides[0] if last.columns_per_group else last.out_rows * last.n
        for first in range(0, self._bands, self._at_once):
            for task in self._tasks if last.first_band != first else ():
                task.first_band, task.bands = first, min(self._at_once, self._bands - first)
                expect(gpu, task)
            lines = last.bands * _BAND_ROWS * -(-last.out_rows // last.m)
            report = gpu.ask("compare", gpu.blocks_for(lines * (last.n // 8 + 32)), last, sums_squares)
            yield _Verdict(*struct.unpack_from("QQdddddf", report))

    def check(self, out: int, size: int | None = None) -> float:
        """The largest error as a fraction of its bound. Raises `WrongResultError` if any is beyond it."""
        size, worst = size or self.size, 0.0
        for verdict in self._verdicts(out, size, sums_squares=False):
            if verdict.wrong:
                shape = self._workload.output.shape_at(size)
                at = [int(index) for index in np.unravel_index(verdict.at, shape)]
                raise WrongResultError(
                    f"{verdict.wrong} of {math.prod(shape)} elements are wrong; "
                    f"out{at} is {verdict.got}, not {verdict.value} within {verdict.bound:.3g}"
                )
            worst = max(worst, verdict.worst)
        layer = self._workload
        if isinstance(layer, Moe) and (error := self.relative_error(out, size)) > layer_tolerance(layer):
            raise WrongResultError(f"the output is off by {error:.3g} of its norm")
        return worst

    def relative_error(self, out: int, size: int) -> float:
        """The norm of the error over that of the values; NaN if any element is."""
        verdicts = list(self._verdicts(out, size, sums_squares=True))
        errors = sum(verdict.squared_errors for verdict in verdicts)
        return math.sqrt(errors / (sum(verdict.squared_values for verdict in verdicts) or 1.0))
