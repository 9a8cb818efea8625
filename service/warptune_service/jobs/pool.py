"""Lends stations to jobs one batch at a time, to whichever has waited longest."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from warptune_schemas.device import Device
from warptune_schemas.fleet import Worker
from warptune_service.jobs.stations import Station, lanes
from warptune_service.targets import identity


@dataclass(frozen=True, eq=False)
class Need:
    """Stations with this device, other than the workers to `avoid`."""

    job_id: str
    device: Device
    avoid: Collection[str] = ()

    def fits(self, station: Station) -> bool:
        worker = station.worker
        return identity(worker.hardware) == identity(self.device) and worker.id not in self.avoid


class Pool:
    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._stations: dict[str, Station] = {}
        self._loans: list[tuple[Station, Need]] = []
        self._waiting: list[Need] = []

    def add(self, station: Station) -> None:
        with self._changed:
            self._stations[station.worker.id] = station
            self._changed.notify_all()
        self.on_change()

    def remove(self, worker_id: str) -> None:
        with self._changed:
            self._stations.pop(worker_id, None)
            self._changed.notify_all()
        self.on_change()

    def workers(self) -> list[Worker]:
        with self._changed:
            jobs = {station: need.job_id for station, need in reversed(self._loans)}
            return [s.worker.model_copy(update={"job": jobs.get(s)}) for s in self._stations.values()]

    def is_busy(self) -> bool:
        return bool(self._loans or self._waiting)

    def fitting(self, need: Need) -> list[Station]:
        with self._changed:
            return [station for station in self._stations.values() if need.fits(station)]

    def idle(self, need: Need) -> list[Station]:
        with self._changed:
            return [station for station in self.fitting(need) if not self._load(station)]

    def borrow(self, need: Need, most: int, stopped: threading.Event) -> list[Station]:
        """Wait for a station, and take up to `most` if no other job wants them.

        The list is empty if `stopped` is set, or no station fits any more.
        """
        with self._changed:
            self._waiting.append(need)
            try:
                while not stopped.is_set() and self.fitting(need):
                    ahead = self._waiting[: self._waiting.index(need)]
                    free = [
                        station
                        for station in sorted(self.fitting(need), key=self._load)
                        if self._load(station) < lanes(need.device)
                        and not any(n.fits(station) for n in ahead)
                    ]
                    if free:
                        rivals = sum(other.fits(free[0]) for other in self._waiting)
                        taken = free[: max(1, min(most, len(self.idle(need)) // rivals))]
                        self._loans += [(station, need) for station in taken]
                        return taken
                    self._changed.wait(0.25)
                return []
            finally:
                self._waiting.remove(need)
                self._changed.notify_all()

    def give_back(self, station: Station, need: Need) -> None:
        with self._changed:
            self._loans.remove((station, need))
            self._changed.notify_all()

    def _load(self, station: Station) -> int:
        return sum(lent is station for lent, _ in self._loans)
