"""The full check that a winner must pass on a GPU."""

import itertools
import math
from collections.abc import Sequence

from warptune_runtime.reference.inputs import draw_routing
from warptune_runtime.reference.routing import Routing, routings
from warptune_schemas import dtypes
from warptune_schemas.errors import WrongResultError
from warptune_schemas.heads import is_cache
from warptune_schemas.trial import Check
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.template import Built
from warptune_tuner.kernels.views import round_up
from warptune_tuner.measure.bench import passed_checks
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.library import Library
from warptune_tuner.measure.cuda.oracle import Oracle, check_further
from warptune_tuner.measure.cuda.tensors import PERIOD, POISON, Guarded, PeriodicOracle, draw_inputs, repeats


def verify(gpu: Gpu, workload: Workload, built: Built, sizes: Sequence[int]) -> Check:
    passed = passed_checks(workload)
    with Library(gpu, built, workload, workload.max_size) as library:
        verification = _Verification(gpu, workload, library, built.workspace_bytes)
        worst = max(verification.against_reference(sizes, exact) for exact in (True, False))
        if "batch_invariant" in passed:
            verification.invariance(sizes)
    return Check(passed=passed, error_to_bound=worst)


def _routings(workload: Workload, exact: bool) -> tuple[Routing, ...]:
    """Each needs a reference at every size, so a range shares them out between the two kinds of data."""
    every = routings(workload)
    if workload.span and workload.routed:
        return every[1:] if exact else every[:1]
    return every


class _Verification:
    def __init__(self, gpu: Gpu, workload: Workload, library: Library, workspace_bytes: int) -> None:
        self._gpu, self._workload, self._library = gpu, workload, library
        self._tensors = Guarded(gpu, workload, workload.max_size, workspace_bytes)
        self._out = len(workload.inputs)
        self._outputs = range(workload.further_places.start, self._out + 1)
        self._inputs = self._tensors.addresses[: self._out]
        self._slices: dict[int, Memory] = {}

    def _resize(self, m: int) -> None:
        self._tensors.shrink(m)
        self._library.describe(m)

    def _run(self, poison: int) -> list[bytes]:
        tensors, inputs = self._tensors, self._workload.inputs
        for at in range(self._outputs.start, len(tensors.addresses)):
            is_kept = at < self._out and is_cache(inputs[at])
            self._gpu.fill(tensors.addresses[at], tensors.sizes[at], POISON if is_kept else poison)
        self._library.run(tensors.addresses)
        return tensors.digests(self._outputs)

    def against_reference(self, sizes: Sequence[int], exact: bool) -> float:
        gpu, workload, tensors, worst = self._gpu, self._workload, self._tensors, 0.0
        self._resize(workload.max_size)
        draw_inputs(gpu, workload, workload.max_size, self._inputs, exact)
        periodic = (
            PeriodicOracle(gpu, workload, exact) if workload.span and workload.repeats_with_size else None
        )
        drawn_again = draw_routing(workload, 1, "uniform")
        inputs = workload.inputs[: self._outputs.start]
        varying = [at for at, each in enumerate(inputs) if min(each.shape) < 0 or each.name in drawn_again]
        constant = [at for at in range(len(inputs)) if at not in varying]
        weights = tensors.digests(constant)
        for m, routing in itertools.product(sizes, _routings(workload, exact)):
            self._resize(m)
            draw_inputs(gpu, workload, m, self._inputs, exact, only_dynamic=True, routing=routing)
            oracle = periodic or Oracle(gpu, workload, m, self._inputs, exact)
            before, first = tensors.digests(varying), self._run(POISON)
            worst = max(worst, oracle.check(tensors.addresses[self._out], m))
            worst = max(worst, check_further(gpu, workload, m, tensors.addresses))
            # Other poison also exposes an element that was never written but happened to be right.
            if any(self._run(poison) != first for poison in (0x00, 0x5A)):
                raise WrongResultError("repeated runs gave different bits")
            if tensors.digests(varying) != before:
                raise WrongResultError("the kernel changed an input")
            tensors.check_bands(range(self._out + 2))
            if not exact and self._library.takes_row_strides and self._run_on_slices(m) != first:
                raise WrongResultError(f"column slices at m = {m} gave different bits")
        if tensors.digests(constant) != weights:
            raise WrongResultError("the kernel changed an input")
        return worst

    def _run_on_slices(self, m: int) -> list[bytes]:
        """Whatever may be a column slice is one, with a stride of its own and poison beside it."""
        gpu, workload, dense = self._gpu, self._workload, self._tensors.addresses
        addresses, pitches = list(dense), {}
        for at, argument in enumerate((*workload.inputs, workload.output)):
            if argument.name not in workload.strided:
                continue
            item, spare = dtypes.item_bytes(argument.dtype), 16 * (1 + at)
            (*leading, columns), (*most, widest) = argument.shape_at(m), argument.shape_at(workload.max_size)
            if at not in self._slices:
                self._slices[at] = Memory(math.prod(most) * (round_up(widest * item, 16) + spare))
            rows, size, pitch = math.prod(leading), columns * item, round_up(columns * item, 16) + spare
            addresses[at], pitches[at] = self._slices[at].address, pitch
            gpu.fill(addresses[at], rows * pitch, POISON)
            if at < self._out:
                gpu.launch(
                    "copy_rows",
                    gpu.blocks_for(rows * size),
                    addresses[at],
                    pitch,
                    dense[at],
                    size,
                    size,
                    rows,
                )
        self._library.describe(m, pitches)
        self._library.run(addresses)
        # The loop ended on the output.
        out, blocks = addresses[self._out], gpu.blocks_for(rows * size)
        gpu.launch("copy_rows", blocks, dense[self._out], size, out, pitch, size, rows)
        gpu.fill_rows(out, pitch, size, rows, POISON)
        if any(gpu.ask("count_other", blocks, out, rows * pitch, POISON)):
            raise WrongResultError("the kernel wrote between the rows of out")
        return self._tensors.digests(self._outputs)

    def invariance(self, sizes: Sequence[int]) -> None:
        """Rows of the largest call must keep their bits in other places, among other rows, at every size."""
        gpu, top, tensors = self._gpu, self._workload.max_size, self._tensors
        ranged, period, out = self._workload.with_span(1, top), min(top, PERIOD), tensors.addresses[self._out]
        item, first = dtypes.item_bytes(ranged.result_dtype), Memory(ranged.output.bytes_at(top))
        routes = draw_routing(ranged, period, "uniform")
        for shift, m in enumerate((top, *sizes)):
            self._resize(m)
            draw_inputs(gpu, ranged, m, self._inputs, period=period, shift=shift, only_dynamic=True)
            for argument, address in zip(ranged.inputs, self._inputs, strict=True):
                if argument.name in routes:
                    gpu.write(
                        address, routes[argument.name].take(range(shift, shift + m), 0, mode="wrap").tobytes()
                    )
            self._run(POISON)
            size, rows = tensors.sizes[self._out], repeats(ranged.output, m, period, shift, item)
            if not shift:
                gpu.copy(first.address, out, size)
            if any(gpu.ask("count_unlike", gpu.blocks_for(size), out, size, first.address, top, rows)):
                raise WrongResultError(f"a row's bits at m = {m} differ from its bits at m = {top}")
