"""A call's tensors on the GPU: random data, copies that rotate through L2, and guard bands."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from warptune_runtime.reference.draws import POSITIVE
from warptune_runtime.reference.inputs import draw_routing
from warptune_runtime.reference.routing import Routing
from warptune_schemas.arguments import Argument
from warptune_schemas.errors import WrongResultError
from warptune_schemas.heads import is_cache
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.views import round_up
from warptune_tuner.measure.cuda.draws import Draw
from warptune_tuner.measure.cuda.expectation import device_reference_of
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.oracle import Oracle
from warptune_tuner.measure.cuda.tasks import type_code
from warptune_tuner.measure.cuda.weights import draw_prepared

POISON = 0xFF
"""NaN in every float format."""
PERIOD = 509
"""With a dynamic size the inputs repeat after this many rows or images, so one reference serves every size.

It is prime, so a row that is read or written a whole number of tiles from its place still shows.
"""
_GUARD_BYTES = 2**16
_MOST_SETS = 4096


def repeats(argument: Argument, m: int, period: int, shift: int = 0, item: int = 1) -> Any:
    """The `Repeats` of `support.cu`, for items `item` long."""
    for axis, extent in enumerate(argument.shape):
        if extent < 0:
            return (ctypes.c_int64 * 4)(
                -extent * math.prod(argument.shape[axis + 1 :]) * item, m, period, shift
            )
    return (ctypes.c_int64 * 4)()


def draw_inputs(
    gpu: Gpu,
    workload: Workload,
    m: int,
    addresses: Sequence[int],
    small_integers: bool = False,
    *,
    period: int = PERIOD,
    shift: int = 0,
    only_dynamic: bool = False,
    routing: Routing = "uniform",
) -> None:
    reference = device_reference_of(workload)
    draws = reference.draws(workload, small_integers)
    routes = draw_routing(workload, m, routing, small_integers)
    for at, (argument, address) in enumerate(zip(workload.inputs, addresses, strict=False)):
        if argument.name in routes:
            gpu.write(address, routes[argument.name].tobytes())
            continue
        if only_dynamic and min(argument.shape) > 0:
            continue
        if argument.name == "cache_position":
            gpu.write(address, bytes(ctypes.c_int64(workload.further_outputs[-1].shape[2] * 2 // 3)))
            continue
        if layout := workload.prepared.get(at):
            part = 0 if workload.routed else at - 1
            draw_prepared(gpu, layout, address, small_integers, math.prod(argument.shape[:-3]), part)
            continue
        draw = Draw(argument.dtype, 0.5, 0.1) if argument.name.startswith(POSITIVE) else draws[at]
        if argument.name.startswith("mean_squares"):
            # The terms vary so widely that the rows' means differ too, but those stay positive.
            draw = Draw("float32", 1.0, math.sqrt(argument.shape[-1]) / 8)
        items = math.prod(argument.shape_at(m))
        how = type_code(draw.dtype), draw.row_values, draw.mean, draw.spread, draw.density, at + 1
        gpu.launch("draw", gpu.blocks_for(items), address, items, *how, repeats(argument, m, period, shift))
    if reference.finish_inputs:
        reference.finish_inputs(gpu, workload.at(m), addresses, small_integers)


class PeriodicOracle(Oracle):
    """For every size of a dynamic workload up to its largest, on the inputs that `draw_inputs` gives."""

    def __init__(self, gpu: Gpu, workload: Workload, exact: bool = False) -> None:
        size = min(workload.max_size, PERIOD)
        self._inputs = [Memory(argument.bytes_at(size)) for argument in workload.inputs]
        addresses = [memory.address for memory in self._inputs]
        draw_inputs(gpu, workload, size, addresses, exact)
        super().__init__(gpu, workload, size, addresses, exact)
        self.held_bytes = sum(memory.size for memory in (*self._inputs, *self._expectation.memory))


def _sizes(workload: Workload, m: int) -> list[int]:
    return [argument.bytes_at(m) for argument in (*workload.inputs, workload.output)]


class Rotation:
    """Sets of tensors that together cover twice the L2. Inputs are alike in all, so one reference serves."""

    def __init__(self, gpu: Gpu, workload: Workload, routing: Routing = "uniform") -> None:
        self._gpu, self._workload, self.m, self.routing = gpu, workload, workload.max_size, routing
        sizes = _sizes(workload, self.m)
        self._out_bytes = sizes[-1]
        offsets = [sum(round_up(size, 256) for size in sizes[:index]) for index in range(len(sizes) + 1)]
        self._pitch = offsets.pop()
        self.needed = -(-2 * gpu.device.l2_bytes // workload.moved_bytes)
        # Within one set, an input that is read again and again could stay in L2 from call to call.
        count = 1 if workload.moved_bytes > 16 * gpu.device.l2_bytes else max(2, min(self.needed, _MOST_SETS))
        if workload.routed or any(map(is_cache, workload.further_outputs)):
            # Most of the experts or of a cache is not touched, and takes room all the same.
            count = max(1, min(count, gpu.device.memory_bytes // 4 // self._pitch))
        self._memory = Memory(count * self._pitch)
        first = self._memory.address
        self.sets = [[first + number * self._pitch + offset for offset in offsets] for number in range(count)]
        draw_inputs(gpu, workload, self.m, self.sets[0], routing=routing)
        done = 1
        while done < count:
            gpu.copy(first + done * self._pitch, first, min(done, count - done) * self._pitch)
            done *= 2

    def write_routing(self, routing: Routing) -> None:
        """Into every set. A reference holds only for the routing that the sets were made with."""
        routes = draw_routing(self._workload, self.m, routing)
        for at, argument in enumerate(self._workload.inputs):
            for addresses in self.sets if argument.name in routes else ():
                self._gpu.write(addresses[at], routes[argument.name].tobytes())

    def poison(self, sets: int) -> None:
        self._gpu.fill_rows(self.sets[0][-1], self._pitch, self._out_bytes, sets, POISON)
        for at in self._workload.further_places:
            size = self._workload.inputs[at].bytes_at(self.m)
            self._gpu.fill_rows(self.sets[0][at], self._pitch, size, sets, POISON)


class Guarded:
    """One call's tensors and workspace, each aligned to 16 bytes and no more, between bands of poison."""

    def __init__(self, gpu: Gpu, workload: Workload, m: int, workspace_bytes: int) -> None:
        self._gpu, self._workload, self.sizes = gpu, workload, [*_sizes(workload, m), workspace_bytes]
        self._names = [*(argument.name for argument in workload.inputs), "out", "workspace"]
        spans = [round_up(size + 2 * _GUARD_BYTES + 16, 256) for size in self.sizes]
        self._memory = Memory(sum(spans))
        gpu.fill(self._memory.address, self._memory.size, POISON)
        self.addresses = [
            self._memory.address + sum(spans[:index]) + _GUARD_BYTES + 16 for index in range(len(spans))
        ]

    def shrink(self, m: int) -> None:
        """Move the bands up to the tensors' ends at a size no larger than the first."""
        self.sizes[:-1] = _sizes(self._workload, m)
        for address, size in zip(self.addresses[:-1], self.sizes, strict=False):
            self._gpu.fill(address + size, _GUARD_BYTES, POISON)

    def digests(self, indices: Sequence[int]) -> list[bytes]:
        return [self._gpu.digest(self.addresses[index], self.sizes[index]) for index in indices]

    def check_bands(self, indices: Sequence[int]) -> None:
        for name, address, size in ((self._names[at], self.addresses[at], self.sizes[at]) for at in indices):
            for side, start in (("before", address - _GUARD_BYTES), ("after", address + size)):
                if any(self._gpu.ask("count_other", 8, start, _GUARD_BYTES, POISON)):
                    raise WrongResultError(f"the kernel wrote {side} {name}")
