"""Turns requests into jobs. Every request of a batch is checked before any is stored."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from warptune_schemas.job import BatchRequest, Job, JobRequest, RevalidateRequest
from warptune_service.chooser import Chooser
from warptune_service.jobs import records
from warptune_service.jobs.dispatcher import Dispatcher
from warptune_service.jobs.executor import Executor
from warptune_service.resolver import Resolver, blaming
from warptune_service.store import Store
from warptune_service.store.jobs import Order
from warptune_service.store.kernels import Entry
from warptune_service.targets import identity, named
from warptune_tuner.kernels.registry import check_supported


class Intake:
    def __init__(
        self,
        store: Store,
        executor: Executor,
        dispatcher: Dispatcher,
        resolver: Resolver,
        chooser: Chooser,
        max_queue: int,
    ) -> None:
        self._store, self._executor, self._dispatcher = store, executor, dispatcher
        self._resolver, self._chooser, self._max_queue = resolver, chooser, max_queue

    def submit(self, request: JobRequest) -> Job:
        order = Order(request, *self._resolver.resolve(request))
        unmet = self._unmet(order)
        return self._place([self._checked(unmet) if unmet else order])[0]

    def submit_batch(self, batch: BatchRequest) -> list[Job]:
        items = self._resolver.resolve_batch(batch)
        requests, orders = [item[0] for item in items], [Order(*item) for item in items]
        unmet = {index: work for index, order in enumerate(orders) if (work := self._unmet(order))}
        measuring = [order for order in unmet.values() if order.request.trials != 0]
        self._store.jobs.check_room(measuring, self._max_queue)
        for index, order in unmet.items():
            with blaming(f"workloads.{index}"):
                orders[index] = self._checked(order)
        ranks = sorted(range(len(orders)), key=lambda i: -requests[i].workload.flops * requests[i].count)
        placed = dict(zip(ranks, self._place([orders[index] for index in ranks]), strict=True))
        return [placed[index] for index in range(len(orders))]

    def revalidate(self, request: RevalidateRequest) -> list[Job]:
        if request.workload:
            entries: Iterable[Entry] = self._store.kernels.bests(request.workload).values()
        else:
            entries = (entry for entry in self._store.kernels.everything() if entry.best)
        workers = self._executor.workers(request.arch)
        wanted = {identity(device) for device in named((w.hardware for w in workers), request.device)}
        tools = {identity(w.hardware): w.toolchain for w in workers if identity(w.hardware) in wanted}
        orders = []
        for entry in entries:
            record, key = entry.record, identity(entry.record.hardware)
            if key in tools and (request.force or (not entry.pinned and records.is_stale(entry, tools[key]))):
                job = JobRequest(workload=record.workload, arch=record.arch, device=record.hardware.key)
                self._executor.prepare(record.arch, record.hardware)
                orders.append(Order(job, record.arch, record.hardware, kind="revalidate"))
        counts = self._store.jobs.counts()
        room = self._max_queue - counts.get("queued", 0) - counts.get("running", 0)
        return self._place(orders[: max(1, room)])

    def _unmet(self, order: Order) -> Order | None:
        """The work that an order needs; None if a stored kernel meets it."""
        best = self._store.kernels.best(order.request.workload, order.device) if order.device else None
        if best is None or not order.is_met_by(best):
            return order
        if not self._chooser.needs_replacing(best):
            return None
        # The search still holds, and only the binary must be made again. That has no time limit.
        return replace(order, kind="revalidate", request=order.request.model_copy(update={"seconds": None}))

    def _checked(self, order: Order) -> Order:
        request, arch, device = order.request, order.arch, order.device
        stand_in = device or self._resolver.stand_in(arch, request.device, predicts=request.trials == 0)
        check_supported(request.workload, stand_in)
        if request.trials == 0:
            return replace(order, device=stand_in, predict=True)
        self._executor.prepare(arch, device)
        return order

    def _place(self, orders: Sequence[Order]) -> list[Job]:
        # Only now, when every order is known to be good, is a prediction stored.
        orders = [
            replace(order, answer=self._chooser.predict(order.request.workload, order.device))
            if order.predict and order.device
            else order
            for order in orders
        ]
        jobs = self._store.jobs.submit(orders, self._max_queue)
        for job in jobs:
            if not job.done:
                self._dispatcher.adopt(job.id)
        return jobs
