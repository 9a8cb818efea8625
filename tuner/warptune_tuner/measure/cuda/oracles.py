"""The references that a range's trials and contests share, as one takes longer to work out than a contest."""

from warptune_schemas.workload import Workload
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.oracle import Oracle
from warptune_tuner.measure.cuda.tensors import PERIOD, PeriodicOracle, Rotation


class Oracles:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._kept: dict[Workload, dict[Workload, PeriodicOracle]] = {}
        """By range, with the latest used last: its own, and that of what the vendor computes instead."""

    def of(self, bucket: Workload, computed: Workload, rotation: Rotation) -> Oracle:
        """For `computed` on the inputs of `rotation`. It is the bucket itself, or the vendor's form of it."""
        if not (computed.span and computed.repeats_with_size):
            return Oracle(self._gpu, computed, rotation.m, rotation.sets[0][:-1])
        own = self._kept[bucket.at(1)] = self._kept.pop(bucket.at(1), {})
        if (key := computed.at(1)) not in own or own[key].size < min(computed.max_size, PERIOD):
            own[key] = PeriodicOracle(self._gpu, computed)
        return own[key]

    def forget(self, workload: Workload) -> None:
        self._kept.pop(workload.at(1), None)

    def make_room(self, workload: Workload) -> None:
        """Other ranges' references go, until those that stay and this workload fit an eighth of memory."""
        others = {key: sum(each.held_bytes for each in own.values()) for key, own in self._kept.items()}
        others.pop(workload.at(1), None)
        for key in list(others):
            if sum(others.values()) + workload.tensor_bytes > self._gpu.device.memory_bytes // 8:
                del self._kept[key], others[key]
