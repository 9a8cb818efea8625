"""Host time of one kernel call, beside `torch.mm`'s.

python -m benchmarks.models.host_time [--trials N]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from benchmarks.models.timing import DEVICE, synchronize

import warptune


def host_time(options: argparse.Namespace) -> None:
    """Calls are timed in runs too short to fill the launch queue, so none waits for the GPU."""
    for m, n, k in [(256, 256, 256), (17, 19, 23)]:
        kernel = warptune.tune({"op": "matmul", "m": m, "n": n, "k": k, "dtype": "float16"}, options.trials)
        a, b, out = (
            torch.ones(shape, dtype=torch.float16, device=DEVICE) for shape in ((m, k), (n, k), (m, n))
        )
        ours, theirs = median_call_us(kernel, a, b, out), median_call_us(torch.mm, a, b.T, out)
        print(
            f"host time of {kernel.workload} with out= ({kernel.workspace_bytes} B of workspace): "
            f"{ours:.2f} us; torch.mm: {theirs:.2f} us",
            flush=True,
        )


def median_call_us(function: Callable, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> float:
    rounds = []
    for _ in range(50):
        synchronize()
        start = time.perf_counter()
        for _ in range(100):
            function(a, b, out=out)
        rounds.append((time.perf_counter() - start) / 100 * 1e6)
    return statistics.median(rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="for each workload")
    host_time(parser.parse_args())
