"""Times a kernel beside PyTorch, where its record has no vendor time for what PyTorch would run."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from warptune_runtime.kernel import Kernel
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Coverage
from warptune_runtime.torch.dispatch.launcher import Launcher
from warptune_runtime.torch.dispatch.route import EagerRunner, Route
from warptune_runtime.torch.dispatch.source import Choice, Request

Timer = Callable[[], float]
"""Returns the seconds of one call."""
_REPEATS = 8


def speedup_at(kernel: Kernel, request: Request, size: int) -> float:
    """The median over interleaved rounds."""
    key, device = request.key, request.device
    route = Route(key, device, [Choice(kernel, ((size, size),), size)], Coverage())
    runner = EagerRunner(route, Launcher(kernel), size)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), private.without_dispatch_modes():
        if request.rival:
            functions = request.rival(runner, size)
        else:
            inputs = key.sample_inputs(size, device)
            shape = key.workload.up_to(size).at(size).output.shape
            functions = partial(key.fallback, inputs), partial(runner, inputs, shape)
        # No graph can hold a call that waits for the GPU, as PyTorch's grouped product and torchao's may.
        may_wait = key.workload.routed or (request.rival and key.workload.op == "matmul")
        timer = _host_timer if device.type == "cpu" or may_wait else _graph_timer
        theirs, ours = (timer(function, device) for function in functions)
        return statistics.median(theirs() / ours() for _ in range(7))


def write_us(size_bytes: int, device: torch.device) -> float:
    """The median time to fill a tensor of this size."""
    with private.without_dispatch_modes():
        fill = partial(torch.empty(-(-size_bytes // 4), dtype=torch.int32, device=device).fill_, 1)
        timer = (_graph_timer if device.type == "cuda" else _host_timer)(fill, device)
        return statistics.median(timer() for _ in range(7)) * 1e6


def _host_timer(function: Callable[[], object], device: torch.device) -> Timer:
    def on_host() -> float:
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    on_host()
    return on_host


def _graph_timer(function: Callable[[], object], device: torch.device) -> Timer:
    with torch.cuda.device(device):
        # `torch.cuda.graph` would empty the allocator's cache for each capture.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            function()
            graph.capture_begin(capture_error_mode="thread_local")
            for _ in range(_REPEATS):
                function()
            graph.capture_end()
        torch.cuda.synchronize()

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / _REPEATS

    return on_gpu
