"""Finds the arch and the device that a request means."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from warptune_schemas.device import Device
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.job import BatchItem, BatchRequest, Target
from warptune_schemas.problem import InvalidRequestError
from warptune_service.jobs.executor import Executor
from warptune_service.store import Store
from warptune_service.targets import listed_card, matching, named, only
from warptune_tuner.devices import device_for
from warptune_tuner.kernels.cuda.cards import cards_named


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedWorkloadError, InvalidRequestError) as error:
        raise InvalidRequestError(field, str(error)) from None


class Resolver:
    def __init__(self, store: Store, executor: Executor) -> None:
        self._store, self._executor = store, executor

    def resolve(self, target: Target) -> tuple[str, Device | None]:
        """The arch that is meant, and the device if one is known. Live devices come before past ones."""
        device = only(self._executor.live(target))
        if device is None:
            knows_gpu = target.arch is None and self._executor.knows_gpu()
            device = only(matching(self._store.devices.known(), target, knows_gpu=knows_gpu))
        if device:
            return device.arch, device
        # No table lists processors, so a job may wait for one of any name.
        if target.device and (target.arch != "cpu" or cards_named(target.device)):
            return listed_card(target.device, target.arch, self._known()).arch, None
        return target.arch or "cpu", None

    def stand_in(self, arch: str, name: str | None, *, predicts: bool = True) -> Device:
        """What to plan for until the device that is meant has been seen."""
        if not name or (arch == "cpu" and (not predicts or named([device_for(arch)], name))):
            return device_for(arch)
        return listed_card(name, arch, self._known())

    def resolve_batch(self, batch: BatchRequest) -> list[tuple[BatchItem, str, Device | None]]:
        resolve, items = functools.cache(self.resolve), []
        for index, item in enumerate(batch.requests()):
            with blaming(f"workloads.{index}"):
                items.append((item, *resolve(Target(arch=item.arch, device=item.device))))
        return items

    def _known(self) -> list[Device]:
        return [*self._store.devices.known(), *(worker.hardware for worker in self._executor.pool.workers())]
