"""Chooses the kernel that answers a request without a search: a stored one, or a prediction."""

import threading

from warptune_schemas.device import Device
from warptune_schemas.job import BestRequest
from warptune_schemas.problem import ConflictError, NotFoundError
from warptune_schemas.record import KernelRecord
from warptune_schemas.workload import Workload
from warptune_service.jobs import records
from warptune_service.jobs.executor import Executor
from warptune_service.jobs.searcher import Searcher
from warptune_service.resolver import Resolver
from warptune_service.store import Store
from warptune_service.store.kernels import Entry, NewKernel
from warptune_service.targets import identity, matching, only
from warptune_tuner.kernels.registry import check_supported


class Chooser:
    def __init__(
        self, store: Store, executor: Executor, searcher: Searcher, resolver: Resolver, *, fleet: bool
    ) -> None:
        self._store, self._executor, self._searcher = store, executor, searcher
        self._resolver, self._fleet = resolver, fleet
        self._predicting = threading.Lock()

    def best(self, request: BestRequest) -> KernelRecord:
        here = [] if self._fleet else list(map(identity, self._executor.live(request)))
        knows_gpu = request.arch is None and self._executor.knows_gpu()
        cause = None
        for find in (self._store.kernels.bests, self._store.kernels.covering):
            bests = {
                d: entry for d, entry in find(request.workload).items() if not here or identity(d) in here
            }
            if device := only(matching(bests, request, knows_gpu=knows_gpu)):
                record = bests[device].record
                if not self.needs_replacing(bests[device]):
                    return record
                cause = f"kernel {record.id} for {record.workload} has a known race; tune it again"
        if request.predict:
            arch, device = self._resolver.resolve(request)
            return self.predict(request.workload, device or self._resolver.stand_in(arch, request.device))
        place = request.device or request.arch or ("a GPU" if knows_gpu else "cpu")
        raise NotFoundError(cause or f"no kernel for {request.workload} has been measured on {place}")

    def needs_replacing(self, best: Entry) -> bool:
        """Whether it has a known fault. A pin allows no other kernel, so there the fault is an error."""
        record = best.record
        is_faulty = self._store.kernels.has_known_fault(record)
        if is_faulty and best.pinned:
            raise ConflictError(f"kernel {record.id} for {record.workload} has a known race; unpin it")
        return is_faulty

    def predict(self, workload: Workload, device: Device) -> KernelRecord:
        check_supported(workload, device)
        candidates = self._searcher.predict(workload, device)
        record = records.predicted_record(workload, device, candidates, self._searcher.toolchain(device))
        with self._predicting:
            for entry in self._store.kernels.of_workload(workload, device):
                earlier = entry.record
                if earlier == record.model_copy(update={"id": earlier.id, "created_at": earlier.created_at}):
                    return earlier
            self._store.kernels.add(NewKernel(Entry(record)))
        return record
