"""Races our kernels against functions of PyTorch's tensors, on the tuner's own clock."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import geometric_mean

import torch

from warptune_runtime.reference.routing import Routing
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.cuda.gpu import Gpu, Graph, Memory
from warptune_tuner.measure.cuda.library import Library
from warptune_tuner.measure.cuda.oracle import Oracle
from warptune_tuner.measure.cuda.tensors import Rotation
from warptune_tuner.measure.cuda.timer import CAREFUL, Pace, Replay, Sweep, Timer

SCREENING = Pace(most_sets=8, replay_us=100, rounds=2)


@dataclass(frozen=True)
class Entrant:
    call: Callable[..., torch.Tensor]
    tensors: Sequence[torch.Tensor]
    """The call's arguments, whose copies rotate through L2."""
    expected: Callable[[], torch.Tensor]
    tolerance: float = 0.01
    """Of the error's norm over the output's."""
    unpad: Callable[[torch.Tensor], torch.Tensor] = lambda out: out

    def error(self, out: torch.Tensor) -> float:
        expected = self.expected()
        return float(((self.unpad(out).float() - expected).norm() / expected.norm()).nan_to_num(math.inf))


@dataclass
class Result:
    """Microseconds per call. Of several kernels of ours, each mode has its fastest."""

    ours_us: float = math.inf
    ours_serial_us: float = math.inf
    us: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error!s:.400}"


def mean_and_worst(gains: Iterable[float]) -> str:
    """Two cells of a table."""
    gains = list(gains)
    return f"{geometric_mean(gains):.2f} | {min(gains):.2f}" if gains else " | "


class Track:
    def __init__(self) -> None:
        self.gpu = Gpu(0)
        self._timer = Timer(self.gpu)
        torch.cuda.set_stream(torch.cuda.ExternalStream(self.gpu.stream))

    def _theirs(
        self, entrant: Entrant, sweep: Sweep, copies: list[list[torch.Tensor]]
    ) -> tuple[Replay, float]:
        """A graph, and the error of its own output."""
        entrant.call(*copies[0])
        graph = torch.cuda.CUDAGraph()
        # Outputs are held for one rotation, so that they rotate as ours do.
        outputs: deque[torch.Tensor] = deque(maxlen=len(copies))
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            outputs.extend(entrant.call(*tensors) for tensors in copies * sweep.repeats)
        finally:
            graph.capture_end()
        for out in (ends := (outputs[0], outputs[-1])):
            out.fill_(math.nan if out.is_floating_point() else -(2**31))
        graph.replay()
        return (graph.replay, sweep), max(map(entrant.error, ends))

    def _ours(
        self, library: Library, rotation: Rotation, oracle: Oracle, sweep: Sweep, space: Memory, serial: bool
    ) -> Replay:
        def record() -> None:
            for addresses in sweep.calls:
                library.run([*addresses, space.address], serial)

        graph = Graph(self.gpu.stream, record)
        rotation.poison(len(sweep.sets))
        graph()
        for addresses in (sweep.sets[0], sweep.sets[-1]):
            oracle.check(addresses[-1])
        return graph, sweep

    def _captured(
        self, entrants: Mapping[str, Entrant], sweep: Sweep, copies: dict[int, list], failed: dict[str, str]
    ) -> dict[str, Replay]:
        """`copies` owns the graphs' tensors. Entrants with the same arguments share them."""
        replays = {}
        for name, entrant in entrants.items():
            try:
                if (key := id(entrant.tensors)) not in copies:
                    clones = ([each.clone() for each in entrant.tensors] for _ in sweep.sets[1:])
                    copies[key] = [entrant.tensors, *clones]
                replays[name], off = self._theirs(entrant, sweep, copies[key])
                if off > entrant.tolerance:
                    failed[name] = f"the output is off by {off:.3g} of its norm"
            except Exception as error:
                failed[name] = reason(error)
                self.gpu.synchronize()  # Raises if the fault has spoilt the process.
        return replays

    def race(
        self,
        workload: Workload,
        ours: Sequence[Built],
        entrants: Mapping[str, Entrant],
        routing: Routing = "uniform",
        finalists: int | None = None,
    ) -> Result:
        """With `finalists`, all entrants are timed briefly, and only that many of the fastest with care."""
        gpu, result, copies = self.gpu, Result(), {}
        rotation = Rotation(gpu, workload, routing)
        if finalists:
            sweep = self._timer.sweep(workload, rotation, SCREENING)
            replays = self._captured(entrants, sweep, copies, result.failed)
            times = self._timer.medians_us(list(replays.values()), SCREENING) if replays else []
            ranked = [
                name for _, name in sorted(zip(times, replays, strict=True)) if name not in result.failed
            ]
            entrants = {name: entrants[name] for name in ranked[:finalists]}
            copies.clear()
        sweep = self._timer.sweep(workload, rotation, CAREFUL)
        oracle = Oracle(gpu, workload, rotation.m, rotation.sets[0][:-1])
        replays = self._captured(entrants, sweep, copies, result.failed)
        space = Memory(max(built.workspace_bytes for built in ours))
        with ExitStack() as stack:
            libraries = [stack.enter_context(Library(gpu, built, workload, rotation.m)) for built in ours]
            own = [
                self._ours(library, rotation, oracle, sweep, space, serial)
                for serial in (False, True)
                for library in libraries
            ]
            times = [round(us, 3) for us in self._timer.medians_us([*own, *replays.values()], CAREFUL)]
            del own
        count = len(ours)
        result.ours_us, result.ours_serial_us = min(times[:count]), min(times[count : 2 * count])
        for name, us in zip(replays, times[2 * count :], strict=True):
            if name in result.failed:
                result.failed[name] += f", in {us} us"
            else:
                result.us[name] = us
        fastest_us = min(result.ours_us, result.ours_serial_us, *result.us.values())
        if fastest_us < (floor_us := self._timer.floor_us(workload)):
            raise WrongResultError(f"{fastest_us} us is under the roofline of {floor_us:.3g} us")
        return result
