"""Builds, checks and times candidates on one device."""

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from warptune_schemas.errors import HostFaultError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_tuner.devices import Slot
from warptune_tuner.kernels.registry import template_version
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.bench import Timing
from warptune_tuner.measure.builder import BUILD_SECONDS, Builder, Failure, known_good, result, shared_kernels
from warptune_tuner.measure.final import VENDOR_SECONDS, Final
from warptune_tuner.measure.outcome import Outcome
from warptune_tuner.measure.pool import builder_count
from warptune_tuner.measure.process import POLL_SECONDS, CancelledError
from warptune_tuner.measure.remote import RemoteBench

RUN_SECONDS = 20.0
"""The deadline of a small workload's trial."""

_MAX_REASON = 1000


class Batch:
    """Candidates whose builds have started."""

    def __init__(self) -> None:
        self.abandon = threading.Event()
        self.builds: dict[Future[Built | Failure], Candidate] = {}

    @property
    def built(self) -> bool:
        return all(future.done() for future in self.builds)


class Runner:
    """Owns the child processes of one device. Threads may share it: the device serves one at a time.

    A schedule's fault becomes a trial. The host's raises `HostFaultError`.
    """

    def __init__(
        self,
        slot: Slot,
        cache_dir: Path | str,
        *,
        build_seconds: float = BUILD_SECONDS,
        run_seconds: float = RUN_SECONDS,
    ) -> None:
        self.slot, self.device = slot, slot.device
        self.builder = Builder(cache_dir, build_seconds=build_seconds)
        self.bench = RemoteBench(slot)
        self.batch = max(8, builder_count())
        """A batch size that gives every builder work."""
        self._run_seconds = run_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm(self) -> None:
        """Start the children without waiting for them."""
        self.builder.pool.warm(self.device.is_gpu)
        self.bench.warm()

    def close(self) -> None:
        self.bench.close()
        self.builder.close()

    def start(self, candidates: Sequence[Candidate]) -> Batch:
        """Begin building, so that a later `measure` finds the work done."""
        batch = Batch()
        for candidate in candidates:
            (kernel,) = shared_kernels([candidate], self.device)
            future = self.builder.submit(kernel.workload, [kernel], self.device, batch.abandon)
            batch.builds[future] = candidate
        return batch

    def measure(
        self, candidates: Sequence[Candidate] | Batch, cancel: threading.Event | None = None
    ) -> Generator[Trial, None, None]:
        """One trial for each candidate, as they finish. Ends early, without an error, on `cancel`."""
        cancel = cancel or threading.Event()
        batch = candidates if isinstance(candidates, Batch) else self.start(candidates)
        try:
            self.bench.warm()
            pending = dict(batch.builds)
            while pending:
                future = self._next_build(pending, cancel)
                candidate, built = pending.pop(future), result(future, cancel)
                if isinstance(built, Built):
                    yield self.trial(candidate, self.run("trial", candidate.workload, built, cancel=cancel))
                else:
                    yield self.trial(candidate, built)
        except CancelledError:
            return
        finally:
            batch.abandon.set()

    def vendor_us(self, workload: Workload, cancel: threading.Event) -> float | None:
        """A first look at the vendor's time, or None. Records take theirs from `finish`."""
        with contextlib.suppress(CancelledError):
            answer = self.run("vendor_us", workload, cancel=cancel, extra_seconds=VENDOR_SECONDS)
            return answer if isinstance(answer, float) else None
        return None

    def finish(
        self,
        workload: Workload,
        finalists: Sequence[Candidate],
        *,
        incumbent: Sequence[Candidate] = (),
        vendor: bool = False,
        cancel: threading.Event | None = None,
    ) -> Outcome:
        """Time the finalists side by side, and return the fastest library that passes the full check.

        Raises `NoKernelError` if none does, and `CancelledError` on `cancel`.
        """
        self.bench.warm()
        return Final(self, workload, finalists, incumbent, vendor, cancel or threading.Event()).decide()

    def _next_build(
        self, pending: dict[Future[Built | Failure], Candidate], cancel: threading.Event
    ) -> Future[Built | Failure]:
        """A GPU starts on the first build that ends. A CPU waits for all, as timing would pause them."""
        until = concurrent.futures.FIRST_COMPLETED if self.device.is_gpu else concurrent.futures.ALL_COMPLETED
        while not cancel.is_set():
            concurrent.futures.wait(pending, POLL_SECONDS, until)
            done = [future for future in pending if future.done()]
            if done and (self.device.is_gpu or len(done) == len(pending)):
                # The earliest, which keeps one bucket's candidates together and its reference cached.
                return done[0]
        raise CancelledError

    def run(
        self,
        method: str,
        workload: Workload,
        *arguments: object,
        cancel: threading.Event,
        effort: float = 1,
        extra_seconds: float = 0,
    ) -> Any:
        """A `Bench` method's answer or a `Failure`, allowing as long as `effort` trials take."""
        seconds = self._run_seconds + extra_seconds + effort * self._size_seconds(workload)
        answer = self._call((method, workload, *arguments), seconds, cancel)
        if isinstance(answer, Failure):
            self._require_working_device(cancel)
        return answer

    def _size_seconds(self, workload: Workload) -> float:
        """Generous for the reference, the inputs and a very poor schedule."""
        batch, m, n, _ = workload.extents
        if self.device.is_gpu:
            # The host checks further outputs, against the output that they follow from.
            on_host = batch * m * n * len(workload.further_outputs)
            return workload.flops / 2e11 + workload.tensor_bytes / 2e8 + on_host / 2e6
        return (
            workload.flops / 5e8
            + workload.tensor_bytes / 5e6
            + batch * m * n * (1 + len(workload.steps)) / 1e6
        )

    def _call(self, request: tuple[object, ...], seconds: float, cancel: threading.Event) -> Any:
        with contextlib.nullcontext() if self.device.is_gpu else self.builder.pool.gate.paused(cancel):
            return self.bench.call(request, seconds, cancel)

    def _require_working_device(self, cancel: threading.Event) -> None:
        self.bench.warm()
        candidate = known_good(self.device)
        answer = result(self.builder.submit(candidate.workload, [candidate], self.device, cancel), cancel)
        if isinstance(answer, Built):
            answer = self._call(("trial", candidate.workload, answer), RUN_SECONDS, cancel)
        if isinstance(answer, Failure):
            raise HostFaultError(f"a known-good kernel fails on {self.device.name}: {answer.reason}")

    def trial(self, candidate: Candidate, answer: Timing | Failure) -> Trial:
        if isinstance(answer, Timing) and not 0 < answer.latency_us < math.inf:
            answer = Failure("wrong_result", f"timed at {answer.latency_us} us, which is impossible")
        timing = answer if isinstance(answer, Timing) else None
        return Trial(
            workload=candidate.workload,
            schedule=candidate.schedule,
            device=self.device,
            template_version=template_version(str(candidate.schedule.get("template"))),
            status=answer.status if isinstance(answer, Failure) else "ok",
            reason=_tidy(answer.reason) if isinstance(answer, Failure) else None,
            latency_us=timing.latency_us if timing else None,
            power_limit_w=timing.power_limit_w if timing else None,
        )


def _tidy(reason: str) -> str:
    """Short, and free of bytes that a database refuses."""
    return reason.strip().replace("\0", "").encode(errors="replace").decode()[:_MAX_REASON]
