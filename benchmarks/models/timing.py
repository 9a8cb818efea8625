"""Wall times of PyTorch programs, in interleaved rounds."""

import random
import statistics
import time
from collections.abc import Callable

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def medians(calls: dict[str, Callable[[], object]], rounds: int = 21, repeats: int = 3) -> dict[str, float]:
    """In milliseconds. An unmeasured round comes first.

    The order is shuffled, since a GPU at its power limit is slower after a call that drew more.
    """
    times, rng = {name: [] for name in calls}, random.Random(0)
    for _ in range(1 + rounds):
        for name, call in rng.sample(list(calls.items()), len(calls)):
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            synchronize()
            times[name].append((time.perf_counter() - start) / repeats * 1e3)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def race(title: str, calls: dict[str, Callable[[], object]], rounds: int = 21, repeats: int = 3) -> None:
    """The first call is the baseline."""
    times = medians(calls, rounds, repeats)
    baseline = next(iter(times.values()))
    print(f"{title}:", "; ".join(f"{name} {ms:.3f} ms ({baseline / ms:.2f}x)" for name, ms in times.items()))


def replayer(function: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """The function as one CUDA graph, where there is a GPU."""
    if DEVICE == "cpu":
        return function
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    with torch.cuda.graph(graph, stream=stream):
        out = function()
    # What is compared must come from a replay.
    out.fill_(float("nan"))

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay
