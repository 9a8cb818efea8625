"""Checks and times kernels on the CPU."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.processor import cpu_device
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.further import compare_further_arrays
from warptune_runtime.reference.inputs import make_case, make_inputs
from warptune_runtime.reference.results import compare, expected
from warptune_runtime.reference.routing import Routing, routings
from warptune_schemas import dtypes
from warptune_schemas.arguments import DYNAMIC
from warptune_schemas.errors import WrongResultError
from warptune_schemas.trial import Check
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.bench import Contest, Timing, passed_checks

_GUARD_BYTES = 4096
_NAN_BYTE = 0xFF
"""Repeated, this is NaN in every float type, so a stray read spoils the output."""
_ROUND_SECONDS = 0.002
_MAX_COPIES = 128


@dataclass(frozen=True)
class _Case:
    size: int
    inputs: list[Array]
    values: Array
    bounds: Array


@functools.lru_cache(maxsize=1)
def _case(workload: Workload, m: int, small_integers: bool, routing: Routing = "uniform") -> _Case:
    inputs, plain = make_case(workload, m, np.random.default_rng(m), small_integers, routing)
    return _Case(m, inputs, *expected(workload, plain))


def _tensor(array: Array) -> Any:
    # NumPy exports only its own types, so the kernel takes the others as bits.
    foreign = array.dtype.name == "bfloat16" or dtypes.is_fp8(array.dtype.name)
    return tvm_ffi.from_dlpack(array.view(f"u{array.itemsize}") if foreign else array)


class _Guarded:
    """A copy of an array between two guard bands, `skew` bytes past a cache line."""

    def __init__(self, content: Array, skew: int) -> None:
        self._raw = np.full(content.nbytes + 2 * _GUARD_BYTES + 128, _NAN_BYTE, np.uint8)
        self._start = _GUARD_BYTES + -self._raw.ctypes.data % 64 + skew
        self.bytes = self._raw[self._start : self._start + content.nbytes]
        self.array = self.bytes.view(content.dtype).reshape(content.shape)
        self.array[...] = content
        self.tensor = _tensor(self.array)

    def intact(self) -> bool:
        bands = (self._raw[: self._start], self._raw[self._start + self.bytes.size :])
        return all((band == _NAN_BYTE).all() for band in bands)


class _Call:
    """One kernel with its own arguments, the output poisoned and the workspace arbitrary."""

    def __init__(self, workload: Workload, built: Built, case: _Case, skew: int = 0) -> None:
        dtype = numpy_dtype(workload.result_dtype)
        # Flipping a high bit puts every integer far from its right value.
        far = case.values ^ 64 if dtypes.is_integer(workload.result_dtype) else np.float32("nan")
        poison = np.broadcast_to(np.asarray(far).astype(dtype), case.values.shape)
        workspace = np.full(built.workspace_bytes, _NAN_BYTE - skew, np.uint8)
        self._names = [*(argument.name for argument in workload.inputs), "out", "workspace"]
        self._buffers = [_Guarded(each, skew * each.itemsize) for each in (*case.inputs, poison, workspace)]
        self._workload, self._case, self.out = workload, case, self._buffers[-2]
        self.run = functools.partial(_load(built), *(buffer.tensor for buffer in self._buffers))

    def output_bits(self) -> bytes:
        return b"".join(
            each.bytes.tobytes() for each in self._buffers[self._workload.further_places.start : -1]
        )

    def check(self) -> float:
        for name, buffer in zip(self._names, self._buffers, strict=True):
            if not buffer.intact():
                raise WrongResultError(f"the kernel wrote outside {name}")
        inputs = self._case.inputs[: self._workload.further_places.start]
        for name, buffer, original in zip(self._names, self._buffers, inputs, strict=False):
            if not np.array_equal(buffer.bytes, original.reshape(-1).view(np.uint8)):
                raise WrongResultError(f"the kernel changed its input {name}")
        worst = compare(self.out.array, self._case.values, self._case.bounds)
        arrays = [each.array for each in self._buffers[:-1]]
        return max(worst, compare_further_arrays(self._workload, self._case.size, arrays))


@functools.cache
def _load(built: Built, name: str = "run") -> Callable[..., Any]:
    function: Callable[..., Any] = tvm_ffi.load_module(str(built.library))[name]
    return function


def _output_bits(
    workload: Workload, built: Built, inputs: Sequence[Array], m: int, sliced: bool = False
) -> bytes:
    """If `sliced`, whatever may be a column slice is one, with a stride of its own and poison beside it."""
    out = np.zeros(workload.output.shape_at(m), numpy_dtype(workload.result_dtype))
    views = []
    for number, (argument, content) in enumerate(
        zip((*workload.inputs, workload.output), (*inputs, out), strict=True)
    ):
        row_bytes = pitch = content.shape[-1] * content.itemsize
        if sliced and argument.name in workload.strided:
            pitch += -row_bytes % 16 + 16 * (1 + number)
        wide = _Guarded(np.full((*content.shape[:-1], pitch), _NAN_BYTE, np.uint8), 0)
        views.append(wide.array[..., :row_bytes].view(content.dtype))
        views[-1][...] = content
    _load(built)(*map(_tensor, views), _tensor(np.empty(built.workspace_bytes, np.uint8)))
    if not wide.intact() or (wide.array[..., row_bytes:] != _NAN_BYTE).any():
        raise WrongResultError("the kernel wrote outside out")
    return b"".join(view.tobytes() for view in views[workload.further_places.start :])


def _check_invariance(workload: Workload, built: Built, sizes: Sequence[int]) -> None:
    """Rows of the largest call must keep their bits in other places, among other rows, at every size."""
    top = workload.max_size
    inputs, ranged = make_inputs(workload, top, np.random.default_rng(0)), workload.with_span(1, top)
    whole = np.frombuffer(_output_bits(workload, built, inputs, top), numpy_dtype(workload.result_dtype))
    tensors = list(
        zip(
            (*ranged.inputs, ranged.output),
            (*inputs, whole.reshape(ranged.output.shape_at(top))),
            strict=True,
        )
    )
    for m in sizes:
        rows = np.random.default_rng(m).permutation(top)[:m]
        *taken, wanted = (
            array.take(rows, each.shape.index(DYNAMIC)) if DYNAMIC in each.shape else array
            for each, array in tensors
        )
        if _output_bits(workload, built, taken, m) != wanted.tobytes():
            raise WrongResultError(f"a row's bits at m = {m} differ from its bits at m = {top}")


class _Timer:
    """A checked kernel, called in turn on enough copies of its arguments to leave the L2 cache."""

    def __init__(self, workload: Workload, built: Built) -> None:
        case = _case(workload, workload.max_size, False)
        self._first = _Call(workload, built, case)
        start = time.perf_counter()
        self._first.run()
        self.first_seconds = time.perf_counter() - start
        self._first.check()
        copies = min(_MAX_COPIES, math.ceil(2 * cpu_device().l2_bytes / workload.moved_bytes))
        run, workspace = self._first.run.func, self._first.run.args[-1]
        contents = (*case.inputs, self._first.out.array)
        others = [
            functools.partial(run, *(_Guarded(each, 0).tensor for each in contents), workspace)
            for _ in range(copies - 1)
        ]
        self._calls = itertools.cycle([self._first.run, *others])
        self._repeats = 1
        self.rounds_us: list[float] = []

    def round(self) -> None:
        """Time at least a few milliseconds of calls; a shorter round only sets the next one's length."""
        while True:
            start = time.perf_counter()
            for call in itertools.islice(self._calls, self._repeats):
                call()
            seconds = time.perf_counter() - start
            if seconds >= _ROUND_SECONDS:
                self.rounds_us.append(seconds / self._repeats * 1e6)
                return
            self._repeats = math.ceil(self._repeats * 1.3 * _ROUND_SECONDS / seconds)

    def timing(self) -> Timing:
        return Timing(statistics.median(self.rounds_us or [self.first_seconds * 1e6]))


class CpuBench:
    def trial(self, workload: Workload, built: Built) -> Timing:
        timer = _Timer(workload, built)
        # A call of half a second has timed itself well enough to rank.
        for _ in range(min(7, int(0.5 / timer.first_seconds))):
            timer.round()
        return timer.timing()

    def vendor_us(self, workload: Workload) -> None:
        """No vendor time is defined for a CPU."""

    def contest(self, workload: Workload, contenders: Sequence[Built], vendor: bool) -> Contest:
        timers = [_Timer(workload, built) for built in contenders]
        for _ in range(max(1, min(15, int(3 / sum(timer.first_seconds for timer in timers))))):
            for timer in timers:
                timer.round()
        return Contest(tuple(timer.timing() for timer in timers))

    def verify(self, workload: Workload, built: Built, sizes: Sequence[int] = ()) -> Check:
        worst, sizes, passed = 0.0, sizes or [workload.max_size], passed_checks(workload)
        for m, small_integers, routing in itertools.product(sizes, (False, True), routings(workload)):
            case = _case(workload, m, small_integers, routing)
            first = _Call(workload, built, case)
            first.run()
            worst = max(worst, first.check())
            if small_integers:
                continue
            # At another alignment and with another workspace, the bits must be the same.
            again = _Call(workload, built, case, skew=1)
            for _ in range(2):
                again.run()
                if first.output_bits() != again.output_bits():
                    raise WrongResultError(f"two runs at m = {m} gave different bits")
            again.check()
            strided = _load(built, "takes_row_strides")()
            if strided and _output_bits(workload, built, case.inputs, m, sliced=True) != first.output_bits():
                raise WrongResultError(f"column slices at m = {m} gave different bits")
        if "batch_invariant" in passed:
            _check_invariance(workload, built, sizes)
        return Check(passed=passed, error_to_bound=worst)
