"""The source of kernels that tunes what a model asks for, and decides at which sizes each kernel runs."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from warptune.backend import open_tuner
from warptune.inputs.listing import Entry
from warptune.jobs import (
    Backend,
    Result,
    add_page,
    fetch_kernel,
    model_name,
    queue_jobs,
    tune_all,
    tuning_tasks,
    without_waiting,
)
from warptune.torch.timers import speedup_at, write_us
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch.dispatch.source import (
    UNBOUNDED,
    Choice,
    KernelSource,
    Request,
    hardware_of,
    objections,
    runs_on,
)
from warptune_runtime.torch.dispatch.table import QUANTISED
from warptune_runtime.torch.options import Options
from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.experts import Moe
from warptune_schemas.job import MAX_SIZES, JobOptions
from warptune_schemas.workload import Attention, Matmul, Workload, parse_workload

_UNTIMED = "it was not timed beside the vendor's, so the kernel serves every size"
_MAX_CPU_ELEMENTS = 2**24
"""Of a tensor in one launch on a CPU, where checking a kernel takes about 100 bytes for each."""
_MAX_CPU_SCORES = 2**17
"""Of a call, by default. PyTorch's attention is the faster on a CPU, so larger kernels would be wasted."""
_TIMED_FLOPS = 10**9
"""On a CPU, a bucket with more work takes the verdict of the one below, unless an example is in it."""
_VARIANT_TRIALS = 12
"""For a layer with a norm fused in. Its search starts from the plain layer's fastest schedules."""

Gain = tuple[float | None, str]
"""A speed-up, if one is known, and over what."""


@dataclass(frozen=True)
class Target:
    """The device to tune for, and where, when the model's tensors are on the meta device."""

    job: JobOptions
    open_tuner: Callable[[], AbstractContextManager[Backend]]


@dataclass(frozen=True)
class _Task:
    request: Request
    workload: Workload
    sizes: list[int]
    limit: int


class TunerSource(KernelSource):
    can_tune = True

    def __init__(self, options: Options, target: Target | None = None, name: str | None = None) -> None:
        """`name` is the model's, for its page. The backend does not know it, so the program's stands in."""
        super().__init__()
        self.options, self.target = options, target
        self.name = name or f"{model_name(sys.argv[0] or 'python')}, compiled"
        self.failures: dict[Workload, str] = {}
        """Why each job that was tried brought no kernel."""
        self._tuned: set[tuple[Workload, str | None]] = set()

    def fetch(self, requests: Sequence[Request]) -> None:
        groups: dict[tuple[torch.device, bool], dict[Workload, _Task]] = defaultdict(dict)
        for request in requests:
            job = self._job(request.device)
            for task in self._tasks(request, job):
                if job and (task.workload, job.device) not in self._tuned:
                    self._tuned.add((task.workload, job.device))
                    groups[request.device, self._is_predicted(request)][task.workload] = task
        for (device, _), tasks in groups.items():
            try:
                kernels = self._tune(sorted(tasks.values(), key=lambda task: -task.workload.flops), device)
            except BaseException:
                self._tuned = {each for each in self._tuned if each[0] not in tasks}
                raise
            for workload, kernel in kernels.items():
                if isinstance(kernel, str):
                    self.refusals[tasks[workload].request.key.workload] = self.failures[workload] = kernel
                else:
                    self.add(self._choose(tasks[workload], kernel))

    def write_us(self, size_bytes: int, device: torch.device) -> float:
        return 0.0 if device.type == "meta" else write_us(size_bytes, device)

    def _is_predicted(self, request: Request) -> bool:
        """A spare kernel is timed beside PyTorch afterwards. On the meta device only a search can do that."""
        return request.is_spare and not self.target

    def _has_any_size(self, request: Request) -> bool:
        """Whether a kernel for any size of image takes these too. A larger example would ask for another."""
        workload = request.key.workload
        known = self.find(workload, request.device) if workload.has_formulas else ()
        return any(all(map(choice.covers, request.sizes)) for choice in known)

    def _job(self, device: torch.device) -> JobOptions | None:
        """How to tune for tensors on this device. None if no kernel can take them."""
        if self.target:
            return self.target.job.model_copy(update={"sizes": None})
        if (hardware := hardware_of(device)) is None:
            return None
        key = hardware.key if hardware.is_gpu else None
        return JobOptions(
            trials=self.options.trials, seconds=self.options.seconds, arch=hardware.arch, device=key
        )

    def _tasks(self, request: Request, job: JobOptions | None) -> Iterator[_Task]:
        key, options = request.key, self.options
        if job is None:
            self.refusals[key.workload] = f"it runs on {request.device.type}"
            return
        if (request.is_spare and options.max_growth == 0) or self._has_any_size(request):
            return
        fields = key.workload.model_dump(mode="json")
        if (options.batch_invariant or request.batch_invariant) and hasattr(key.workload, "batch_invariant"):
            fields["batch_invariant"] = True
        limit = key.max_size(options, request.sizes, request.limit)
        if request.is_variant and request.limit:
            limit = min(limit, request.limit)
        takes_all = key.is_required or bool(fields.get("batch_invariant"))
        sizes = sorted(size for size in request.sizes if size <= limit or takes_all)
        if request.is_exact and not sizes:
            self.refusals[key.workload] = key.too_large
        reach = _reach(key.workload, limit) if job.arch == "cpu" else limit
        if isinstance(key.workload, Conv2dWgrad | Attention):
            # Its size is no count of independent rows, so it cannot be launched in slices.
            limit = reach = max([reach, *sizes])
        # A size that takes several launches needs a range, as its last launch is shorter.
        exact = [size for size in sizes if size <= reach] if request.is_exact else []
        extents: list[tuple[object, list[int], int]] = [(size, [size], size) for size in exact]
        if len(exact) < len(sizes) or not request.is_exact:
            searched = sorted({min(size, reach) for size in sizes})[:MAX_SIZES]
            extents.append(({"min": 1, "max": reach}, searched, UNBOUNDED if takes_all else limit))
        for extent, searched, last in extents:
            try:
                if key.workload.has_formulas:
                    own = key.workload.up_to(reach).model_dump(mode="json")
                else:
                    own = fields | {key.workload.dynamic_field: extent}
                yield _Task(request, parse_workload(own), searched, last)
            except InvalidWorkloadError as error:
                self.refusals[key.workload] = str(error)

    def _tune(self, tasks: Sequence[_Task], device: torch.device) -> Mapping[Workload, Kernel | str]:
        """For each workload, a kernel that had the full search at its sizes, or why there is none."""
        job, workloads = self._job(device), [task.workload for task in tasks]
        assert job is not None
        if is_spare := self._is_predicted(tasks[0].request):
            job = job.model_copy(update={"trials": 0})
        elif all(task.request.is_variant for task in tasks):
            trials = _VARIANT_TRIALS if job.trials is None else min(job.trials, _VARIANT_TRIALS)
            job = job.model_copy(update={"trials": trials})
        if device.type == "cuda":
            # Work that is still queued would disturb the first measurements.
            torch.cuda.synchronize(device)
        # With no sizes, every bucket would get the full search.
        sizes = {task.workload: task.sizes or [span.min] for task in tasks if (span := task.workload.span)}
        with (
            (self.target.open_tuner if self.target else open_tuner)() as backend,
            ThreadPoolExecutor(8) as threads,
        ):

            def fetch(result: Result) -> Kernel | str:
                return fetch_kernel(backend, result.record) if result.record else str(result.error)

            used = [task for task in tasks if task.request.callers] or tasks
            if not is_spare:
                add_page(backend, self.name, map(_entry, used), job, self._say)
            first = job if self.options.wait else without_waiting(backend, job)
            results = tune_all(backend, workloads, first, False if self.options.quiet else None, sizes=sizes)
            # A predicted kernel is built as it is fetched, which is after the progress bar has ended.
            if predicted := sum(each.record.origin == "predicted" for each in results if each.record):
                self._say(f"Building and checking the predicted kernels: {predicted}")
            found = dict(zip(workloads, threads.map(fetch, results), strict=True))
            if not self.options.wait:
                queue_jobs(tuning_tasks(backend, workloads, job, sizes), results, self._say)
        kernels = {
            workload: each
            for workload, each in found.items()
            if isinstance(each, Kernel) and runs_on(each, device)
        }
        checked = zip(kernels, objections(list(kernels.values()), device), strict=True)
        return found | {workload: objection for workload, objection in checked if objection}

    def _say(self, line: str) -> None:
        if not self.options.quiet:
            print(line, file=sys.stderr)

    def _choose(self, task: _Task, kernel: Kernel) -> Choice:
        if task.request.device.type != "meta":
            kernel.open()
        gains = dict(self._gains(task, kernel))
        # PyTorch's bits are not a batch-invariant kernel's, so no size may go to it.
        takes_all = task.request.key.is_required or getattr(task.workload, "batch_invariant", False)
        won = [
            span
            for span, (gain, _) in gains.items()
            if takes_all or gain is None or gain > self.options.min_speedup
        ]
        size = max(task.sizes, default=next(iter(gains)).start)
        speedup, rival = next(gain for span, gain in gains.items() if size in span)
        reason = f"{speedup:.2f}x the speed of {rival} at size {size}" if speedup else rival
        if won and (lost := _joined([span for span in gains if span not in won])):
            reason += "; PyTorch keeps sizes " + ", ".join(f"{low}..{high}" for low, high in lost)
        return Choice(kernel, _joined(won), task.limit, self.options.allow_tf32, reason, speedup)

    def _gains(self, task: _Task, kernel: Kernel) -> Iterator[tuple[range, Gain]]:
        """For each bucket, the sizes that it serves and its gain."""
        record, request, reach = kernel.record, task.request, task.workload.max_size
        buckets = [(range(each.min, each.max + 1), each.vendor) for each in record.buckets or ()]
        can_time = request.device.type != "meta" and not request.key.is_required
        gain: Gain | None = None
        timed_size = 0
        for span, vendor in buckets or [(range(reach, reach + 1), record.vendor)]:
            examples = [size for size in task.sizes if size in span]
            size = max(examples, default=span[-1])
            is_quick = record.arch != "cpu" or task.workload.flops * size / reach < _TIMED_FLOPS
            is_due = (
                is_quick and self.options.min_speedup > 0 and size >= timed_size * request.key.timing_step
            )
            is_faster = vendor is not None and vendor.speedup > self.options.min_speedup
            if vendor and (
                not can_time or (request.rival is None and request.key.trusts_vendor_time(is_faster))
            ):
                gain = vendor.speedup, vendor.library
            elif not can_time:
                gain = None, QUANTISED if request.key.is_required and not request.is_variant else _UNTIMED
            elif examples or is_due or gain is None:
                timed_size = size
                rival = "torchao" if request.rival and isinstance(task.workload, Matmul) else "PyTorch"
                gain = speedup_at(kernel, request, size if examples or is_quick else span[0]), rival
            yield range(span.start, task.limit + 1) if reach in span else span, gain


def _entry(task: _Task) -> Entry:
    return Entry(task.workload, task.request.callers.total() or 1, tuple(filter(None, task.request.callers)))


def _reach(workload: Workload, limit: int) -> int:
    """The end of a range on a CPU, where a layer as wide as a vocabulary takes its rows in slices."""
    if isinstance(workload, Attention):
        return min(limit, max(1, _MAX_CPU_SCORES // math.prod(workload.extents[:3])))
    if isinstance(workload, Conv2dWgrad):
        elements = max(math.prod(each.shape) for each in workload.inputs)
    elif isinstance(workload, Matmul | Moe):
        elements = workload.extents[1] * max(workload.extents[2:])
    else:
        return limit
    return min(limit, 1 << max(3, (_MAX_CPU_ELEMENTS // elements).bit_length() - 1))


def _joined(spans: Sequence[range]) -> tuple[tuple[int, int], ...]:
    """The least and the greatest size of each run of neighbouring spans."""
    runs: list[tuple[int, int]] = []
    for span in spans:
        low = runs.pop()[0] if runs and runs[-1][1] + 1 == span[0] else span[0]
        runs.append((low, span[-1]))
    return tuple(runs)
