"""Checks and times kernels on one GPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from warptune_runtime import driver
from warptune_runtime.reference.routing import Routing
from warptune_schemas.errors import WrongResultError
from warptune_schemas.trial import Check
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.bench import Contest, Timing
from warptune_tuner.measure.cuda import vendor
from warptune_tuner.measure.cuda.gpu import Gpu, Graph, Memory
from warptune_tuner.measure.cuda.library import Library
from warptune_tuner.measure.cuda.oracle import Oracle, check_further
from warptune_tuner.measure.cuda.oracles import Oracles
from warptune_tuner.measure.cuda.tensors import POISON, Rotation
from warptune_tuner.measure.cuda.timer import BRIEF, BRISK, Replay, Sweep, Timer, contest_pace
from warptune_tuner.measure.cuda.vendor.ways import Rival
from warptune_tuner.measure.cuda.verification import verify

_KEPT_WORKLOADS = 8
_FURTHER_ELEMENTS = 2**18
"""Of a trial's further outputs, the host checks about this many. It checks all of the winner's."""
_LONG_FLOOR_US = 25
"""Dependent launch hardly shows in a longer call, so a bucket is not timed without it too."""


class CudaBench:
    def __init__(self, ordinal: int, routing: Routing = "uniform") -> None:
        self._routing = routing
        # Both are slow. The import must end before any timing, which it would starve of the GIL.
        with ThreadPoolExecutor(1) as beside:
            beside.submit(vendor.import_torch)
            self._gpu = Gpu(ordinal)
        self._timer = Timer(self._gpu)
        self._power_limit_w = driver.power_limit_w(ordinal)
        self._kept: dict[Workload, tuple[Rotation, Oracle]] = {}
        self._oracles = Oracles(self._gpu)
        self._kept_rivals: dict[Workload, list[Rival]] = {}
        self._scratch = Memory(0)

    def _forget(self, workload: Workload) -> None:
        self._kept_rivals.pop(workload, None)
        self._kept.pop(workload, None)

    def _make_room(self, workload: Workload) -> None:
        """Jobs take turns, so a few workloads' tensors and references are kept while memory allows."""
        others = [kept for kept in self._kept if kept != workload]
        while others and (
            len(others) >= _KEPT_WORKLOADS
            or 8 * sum(each.tensor_bytes for each in (*others, workload)) > self._gpu.device.memory_bytes // 4
        ):
            self._forget(others.pop(0))
        self._oracles.make_room(workload)

    def _data(self, workload: Workload) -> tuple[Rotation, Oracle]:
        if workload not in self._kept:
            self._make_room(workload)
            rotation = Rotation(self._gpu, workload, self._routing)
            self._kept[workload] = rotation, self._oracles.of(workload, workload, rotation)
        self._kept[workload] = self._kept.pop(workload)
        return self._kept[workload]

    def _workspace(self, size: int) -> int:
        if size > self._scratch.size:
            self._scratch = Memory(0)
            self._scratch = Memory(size)
        self._gpu.fill(self._scratch.address, size, POISON)
        return self._scratch.address

    def _checked_replay(
        self, workload: Workload, library: Library, sweep: Sweep, workspace: int, serial: bool = False
    ) -> Replay:
        """A graph whose own output has been checked: one that captured nothing would time nothing."""
        rotation, oracle = self._data(workload)

        def record() -> None:
            for addresses in sweep.calls:
                library.run([*addresses, workspace], serial)

        graph = Graph(self._gpu.stream, record)
        rotation.poison(len(sweep.sets))
        graph()
        for out in {sweep.sets[0][-1], sweep.sets[-1][-1]}:
            oracle.check(out, rotation.m)
        check_further(self._gpu, workload, rotation.m, sweep.sets[-1], _FURTHER_ELEMENTS)
        return graph, sweep

    def _plausible(self, workload: Workload, latency_us: float) -> float:
        if latency_us < (floor_us := self._timer.floor_us(workload)):
            raise WrongResultError(f"{latency_us:.3g} us is under the roofline of {floor_us:.3g} us")
        return latency_us

    def trial(self, workload: Workload, built: Built) -> Timing:
        rotation, _ = self._data(workload)
        sweep = self._timer.sweep(workload, rotation, BRIEF)
        with Library(self._gpu, built, workload, rotation.m) as library:
            replay = self._checked_replay(workload, library, sweep, self._workspace(built.workspace_bytes))
            (latency_us,) = self._timer.medians_us([replay], BRIEF)
            del replay
        return Timing(self._plausible(workload, latency_us), power_limit_w=self._power_limit_w)

    def contest(self, workload: Workload, contenders: Sequence[Built], vendor: bool) -> Contest:
        rotation, _ = self._data(workload)
        pace = contest_pace(workload)
        sweep = self._timer.sweep(workload, rotation, pace)
        long = workload.span and self._timer.floor_us(workload) > _LONG_FLOOR_US
        modes = (False,) if long else (False, True)
        workspace = self._workspace(max(built.workspace_bytes for built in contenders))
        rivals = self._rivals(workload) if vendor else []
        with ExitStack() as stack:
            libraries = [
                stack.enter_context(Library(self._gpu, built, workload, rotation.m)) for built in contenders
            ]
            replays = [
                self._checked_replay(workload, library, sweep, workspace, serial)
                for library in libraries
                for serial in modes
            ]
            replays += [(rival.replay, rival.sweep) for rival in rivals]
            times = [self._plausible(workload, us) for us in self._timer.medians_us(replays, pace)]
            skewed = self._skewed_us(workload, replays[: len(modes) * len(contenders) : len(modes)])
            del replays
        ours, theirs = times[: len(modes) * len(contenders)], times[len(modes) * len(contenders) :]
        timings = tuple(
            Timing(ours[at], None if long else ours[at + 1], self._power_limit_w, skewed_us)
            for at, skewed_us in zip(range(0, len(ours), len(modes)), skewed, strict=True)
        )
        if not rivals:
            return Contest(timings)
        return Contest(timings, rivals[theirs.index(min(theirs))].library, min(theirs))

    def _skewed_us(self, workload: Workload, replays: Sequence[Replay]) -> Sequence[float | None]:
        """The routing is read on the device, so the same graphs serve for another."""
        rotation, _ = self._data(workload)
        if not workload.routed or rotation.routing != "uniform" or len(replays) < 2:
            return [None] * len(replays)
        rotation.write_routing("skewed")
        try:
            return self._timer.medians_us(replays, BRISK)
        finally:
            rotation.write_routing(rotation.routing)

    def vendor_us(self, workload: Workload) -> float | None:
        replays = [(rival.replay, rival.sweep) for rival in self._rivals(workload)]
        return min(self._timer.medians_us(replays, BRIEF)) if replays else None

    def _rivals(self, workload: Workload) -> list[Rival]:
        rotation, oracle = self._data(workload)
        if workload not in self._kept_rivals:
            self._kept_rivals[workload] = vendor.rivals(
                self._gpu, self._timer, workload, rotation, oracle, self._oracles
            )
        return self._kept_rivals[workload]

    def verify(self, workload: Workload, built: Built, sizes: Sequence[int] = ()) -> Check:
        for bucket in [each for each in self._kept if each.span and each.at(1) == workload.at(1)]:
            self._forget(bucket)
        self._make_room(workload)
        # A job ends here. What it held could leave the check itself, or the next job, short of memory.
        self._forget(workload)
        self._oracles.forget(workload)
        self._scratch = Memory(0)
        return verify(self._gpu, workload, built, sizes or [workload.max_size])
