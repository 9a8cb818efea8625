"""Device time per call, from graph replays on a cold L2, with no other process on the GPU."""

import statistics
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune_schemas.errors import HostFaultError
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import floor_us
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tensors import Rotation

_WATCH_NS = 2_500_000
"""Longer than the turn that the GPU gives one process."""
_INTERRUPTION_NS = 100_000
_PATIENCE_S = 10.0
_LONG_CALL_US = 100


@dataclass(frozen=True)
class Pace:
    """How much care a timing takes."""

    most_sets: int
    replay_us: float
    rounds: int
    rests: bool = False
    """Idle after each round for as long as it took, so that later rounds do not run on a throttled card."""
    long_rounds: int | None = None
    """For calls so long that they need no round to warm up, and that fewer rounds time as well."""


BRIEF = Pace(most_sets=96, replay_us=400, rounds=3, long_rounds=3)
CAREFUL = Pace(most_sets=4096, replay_us=1000, rounds=9, rests=True)
BRISK = Pace(most_sets=96, replay_us=400, rounds=4, rests=True, long_rounds=3)
"""For the contests of a dynamic size, which has dozens."""
HEAT = Pace(most_sets=96, replay_us=400, rounds=3, long_rounds=1)
"""For choosing which of the vendor's kernels enter such a contest."""


def contest_pace(workload: Workload) -> Pace:
    return BRISK if workload.span else CAREFUL


@dataclass(frozen=True)
class Sweep:
    """The calls of one replay."""

    sets: list[list[int]]
    repeats: int
    covers_l2: bool
    is_long: bool = False

    @property
    def calls(self) -> list[list[int]]:
        return self.sets * self.repeats


Replay = tuple[Callable[[], None], Sweep]


class Timer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._filler = Memory(2 * gpu.device.l2_bytes)
        gpu.fill(self._filler.address, self._filler.size, 0)

    def floor_us(self, workload: Workload) -> float:
        return floor_us(workload, self._gpu.device)

    def sweep(self, workload: Workload, rotation: Rotation, pace: Pace) -> Sweep:
        sets = rotation.sets[: pace.most_sets]
        least_us, covers_l2 = self.floor_us(workload), len(sets) >= rotation.needed
        repeats = max(1, round(pace.replay_us / (2 + 2.5 * least_us) / len(sets))) if covers_l2 else 1
        return Sweep(sets, repeats, covers_l2, is_long=least_us > _LONG_CALL_US)

    def _flush(self) -> None:
        gpu, words = self._gpu, self._filler.size // 8
        gpu.launch("sweep", gpu.blocks_for(words), self._filler.address, words, gpu.report.address)

    def _disturbed(self) -> bool:
        return bool(struct.unpack_from("Q", self._gpu.ask("watch", 1, _WATCH_NS))[0] > _INTERRUPTION_NS)

    def _round(self, replays: Sequence[Replay], turn: int, rests: bool) -> list[float]:
        """Each one's time per call. The order turns with every round."""
        order = [(turn + step) % len(replays) for step in range(len(replays))]
        work: list[Callable[[], None]] = []
        places = {}
        for index in order:
            replay, sweep = replays[index]
            # An untimed flush pushes out tensors too small to displace each other. At the start of a
            # round it also keeps the GPU busy until the host has submitted the first replay.
            work += [replay] if sweep.covers_l2 and work else [self._flush, replay]
            places[index] = len(work) - 1
        durations = self._gpu.durations_us(work)
        time.sleep(sum(durations) / 1e6 * rests)
        return [durations[places[index]] / len(sweep.calls) for index, (_, sweep) in enumerate(replays)]

    def medians_us(self, replays: Sequence[Replay], pace: Pace) -> list[float]:
        """Per call, over interleaved rounds."""
        deadline, warm_ups, count = time.monotonic() + _PATIENCE_S, 1, pace.rounds
        if pace.long_rounds and all(sweep.is_long for _, sweep in replays):
            warm_ups, count = 0, pace.long_rounds
        last = warm_ups + count - 1
        while True:
            rounds = [self._round(replays, turn, pace.rests and turn < last) for turn in range(last + 1)]
            if not self._disturbed():
                return [statistics.median(times) for times in zip(*rounds[warm_ups:], strict=True)]
            if time.monotonic() > deadline:
                raise HostFaultError("another process keeps using the GPU, so no time on it can be trusted")
            time.sleep(0.1)
