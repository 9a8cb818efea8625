"""What a kernel must compute, worked out on the GPU by `support.cu`, and the comparison with it."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from warptune_runtime.reference.further import compare_further
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Workload
from warptune_tuner.measure.cuda.expectation import BAND_ROWS, device_reference_of
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.tasks import (
    expect,
)


class _Verdict(NamedTuple):
    wrong: int
    at: int
    got: float
    value: float
    bound: float
    squared_errors: float
    squared_values: float
    worst: float


def check_further(
    gpu: Gpu, workload: Workload, m: int, addresses: Sequence[int], most_elements: int | None = None
) -> float:
    """Check a call's further outputs on the host, against the `out` beside them."""
    return compare_further(
        workload, m, lambda at, offset, size: gpu.read(addresses[at] + offset, size), most_elements
    )


class Oracle:
    """`inputs` are device addresses at size `m`. `exact` says that they are small integers.

    Without routing, it also judges a call of another size, whose inputs are these cut short or repeated.
    Quantised weights must be those of `draw_prepared`.
    """

    def __init__(
        self, gpu: Gpu, workload: Workload, m: int, inputs: Sequence[int], exact: bool = False
    ) -> None:
        self._gpu, self._workload, self.size = gpu, workload, m
        self._reference = device_reference_of(workload)
        self._expectation = self._reference.expectation(gpu, workload.at(m), inputs, exact)

    def _verdicts(self, out: int, size: int, sums_squares: bool) -> Iterator[_Verdict]:
        gpu, workload, tasks = self._gpu, self._workload.at(size), self._expectation.tasks
        last, bands, at_once = tasks[-1], self._expectation.bands, self._expectation.bands_at_once
        # Only a periodic oracle judges more or fewer rows than it has worked out.
        last.out, last.out_rows = out, last.m if size == self.size else workload.extents[1]
        # Only a matmul's batches lie further apart with more rows.
        last.out_group_stride = last.out_strides[0] if last.columns_per_group else last.out_rows * last.n
        for first in range(0, bands, at_once):
            for task in tasks if last.first_band != first else ():
                task.first_band, task.bands = first, min(at_once, bands - first)
                expect(gpu, task)
            lines = last.bands * BAND_ROWS * -(-last.out_rows // last.m)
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
        tolerance = self._reference.norm_tolerance
        if tolerance and (error := self.relative_error(out, size)) > tolerance(self._workload):
            raise WrongResultError(f"the output is off by {error:.3g} of its norm")
        return worst

    def relative_error(self, out: int, size: int) -> float:
        """The norm of the error over that of the values; NaN if any element is."""
        verdicts = list(self._verdicts(out, size, sums_squares=True))
        errors = sum(verdict.squared_errors for verdict in verdicts)
        return math.sqrt(errors / (sum(verdict.squared_values for verdict in verdicts) or 1.0))
