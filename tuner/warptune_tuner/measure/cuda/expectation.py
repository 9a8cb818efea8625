"""What an op supplies so that its kernels can be checked on a GPU, and how it is kept there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from warptune_schemas.workload import Workload
from warptune_tuner.measure.cuda.draws import Draw
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import Task, type_code
from warptune_tuner.ops import op_part

W = TypeVar("W")


BAND_ROWS = 64
_KEPT_ELEMENTS = 2**28
"""A larger output is compared in parts, each worked out again for every candidate."""


@dataclass(frozen=True)
class Expectation:
    """Tasks that work out an output in bands of rows. The last one's result is compared with."""

    tasks: Sequence[Task]
    bands: int
    bands_at_once: int
    memory: Sequence[Memory]
    """What owns the addresses in the tasks."""


@dataclass(frozen=True)
class DeviceReference(Generic[W]):
    draws: Callable[[W, bool], dict[int, Draw]]
    """Returns each input's distribution by its place: of small integers, if asked for."""
    expectation: Callable[[Gpu, W, Sequence[int], bool], Expectation]
    """Takes a workload of one size, its inputs' addresses, and whether they are small integers."""
    norm_tolerance: Callable[[W], float] | None = None
    """Returns a limit on the error's norm over the output's, for an op whose elements have wide bounds."""
    finish_inputs: Callable[[Gpu, W, Sequence[int], bool], None] | None = None
    """Gives inputs that have been drawn any pattern that they need. It takes what `expectation` takes."""


def device_reference_of(workload: Workload) -> DeviceReference[Any]:
    reference: DeviceReference[Any] = op_part(workload.op, "oracle")
    return reference


def in_bands(gpu: Gpu, workload: Workload, tasks: Sequence[Task], held: Sequence[Memory] = ()) -> Expectation:
    """Each task takes the one before as its `a`, and is run when an output is compared."""
    bands = workload.extents[0] * -(-workload.extents[1] // BAND_ROWS)
    kept = min(_KEPT_ELEMENTS, gpu.device.memory_bytes // 128)
    at_once = max(1, min(bands, kept // (BAND_ROWS * sum(task.n for task in tasks))))
    results = [Memory(8 * at_once * BAND_ROWS * task.n) for task in tasks]
    for index, (task, memory) in enumerate(zip(tasks, results, strict=True)):
        task.expected, task.first_band = memory.address, -1
        if index:
            task.a = results[index - 1].address
    return Expectation(tasks, bands, at_once, [*held, *results])


def worked_out(m: int, n: int, dtype: str, expected: Memory) -> Expectation:
    """For an output whose values and bounds are in `expected`, and are only compared with."""
    task = Task(m=m, n=n, bands=-(-m // BAND_ROWS), expected=expected.address, out_type=type_code(dtype))
    task.outputs, task.out_strides = (1, 1), (0, n, 0, 1)
    return Expectation([task], task.bands, task.bands, [expected])
