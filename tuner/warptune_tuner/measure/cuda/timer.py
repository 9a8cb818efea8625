"""Device time per call, from graph replays on a cold L2, with no other process on the GPU."""

import statistics
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warptune_schemas import dtypes
from warptune_schemas.errors import HostFaultError
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.devices import rates
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tensors import Rotation

_WATCH_NS = 2_500_000
"""Longer than the turn that the GPU gives one process."""
_INTERRUPTION_NS = 100_000
_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Pace:
    """How much care a timing takes."""

    most_sets: int
    replay_us: float
    rounds: int


BRIEF = Pace(most_sets=96, replay_us=400, rounds=3)
CAREFUL = Pace(most_sets=4096, replay_us=2000, rounds=9)


@dataclass(frozen=True)
class Sweep:
    """The calls of one replay."""

    sets: list[list[int]]
    laps: int
    covers_l2: bool

    @property
    def calls(self) -> list[list[int]]:
        return self.sets * self.laps


class Timer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._filler = Memory(2 * gpu.device.l2_bytes)
        gpu.fill(self._filler.address, self._filler.size, 0)

    def floor_us(self, workload: Workload) -> float:
        """No kernel is this fast: the card's peaks are doubled, as they are known only roughly."""
        device, peak = self._gpu.device, rates(self._gpu.device)
        macs_per_us = peak.macs_per_cycle * 16 / dtypes.BITS[workload.dtype] * device.cores * peak.clock_mhz
        # A strided convolution need not read all of its input.
        moved = (
            workload.output.bytes_at(workload.extents[1])
            if workload.op == "conv2d"
            else workload.tensor_bytes
        )
        return max(workload.flops / 2 / macs_per_us / 2, moved / peak.dram_bytes_per_us / 2.5)

    def sweep(self, workload: Workload, rotation: Rotation, pace: Pace) -> Sweep:
        sets = rotation.sets[: pace.most_sets]
        likely_us = 2 + 2.5 * self.floor_us(workload)
        covers_l2 = len(sets) >= rotation.needed
        return Sweep(
            sets, max(1, round(pace.replay_us / likely_us / len(sets))) if covers_l2 else 1, covers_l2
        )

    def _flush(self) -> None:
        gpu, words = self._gpu, self._filler.size // 8
        gpu.launch("sweep", gpu.blocks_for(words), self._filler.address, words, gpu.report.address)

    def _disturbed(self) -> bool:
        return bool(struct.unpack_from("Q", self._gpu.ask("watch", 1, _WATCH_NS))[0] > _INTERRUPTION_NS)

    def medians_us(self, replays: Sequence[tuple[Callable[[], None], Sweep]], pace: Pace) -> list[float]:
        """Per call, over interleaved rounds. The first round warms up, and the order turns each time."""
        count = len(replays)
        order = [(start + step) % count for start in range(pace.rounds + 1) for step in range(count)]
        work: list[Callable[[], None]] = []
        places = []
        for replay, sweep in (replays[index] for index in order):
            # Tensors too small to displace each other are pushed out of L2 between replays, untimed.
            work += [replay] if sweep.covers_l2 else [self._flush, replay]
            places.append(len(work) - 1)
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            durations = self._gpu.durations_us(work)
            if not self._disturbed():
                break
            if time.monotonic() > deadline:
                raise HostFaultError(
                    "another process keeps using the GPU, so no time taken on it can be trusted"
                )
            time.sleep(0.1)
        timed = list(zip(order, places, strict=True))[count:]
        return [
            statistics.median(durations[place] for turn, place in timed if turn == index) / len(sweep.calls)
            for index, (_, sweep) in enumerate(replays)
        ]
