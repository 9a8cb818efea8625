"""Seconds to a compiled model's first result in a fresh process, with empty and then full compile caches.

    python -m benchmarks.models.start NAME ... [--packs FOLDER] [--trials N] [--toy]

The models are those of benchmarks.models.compiled. The clock runs from before `torch.compile` to the
result, so it includes importing warptune. With --packs the backend runs each model's pack, and otherwise it
asks the tuner.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

WARM_STARTS = 3


def start(name: str, backend: str, caches: str, options: argparse.Namespace) -> tuple[float, int]:
    """The seconds, and how many graphs came from AOTAutograd's cache."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=f"{caches}/triton")
    import torch
    from benchmarks.models.timing import DEVICE, synchronize
    from torch._dynamo.utils import counters

    before = time.monotonic()
    import warptune_runtime.torch  # noqa: F401

    importing = (time.monotonic() - before) * (backend == "warptune")
    from tests.torch.architectures import CASES, Scale

    torch.set_grad_enabled(False)
    with torch.device(DEVICE):
        case = CASES[name](Scale(4, options.toy))
    ours = {"pack": options.packs / f"{name}.pack"} if options.packs else {"trials": options.trials}
    synchronize()
    before = time.monotonic()
    settings = ours | {"quiet": True} if backend == "warptune" else None
    model = case.quantised if backend == "warptune" and case.quantised else case.model
    case.run(torch.compile(model, backend=backend, options=settings, fullgraph=True))
    synchronize()
    return time.monotonic() - before + importing, counters["aot_autograd"]["autograd_cache_hit"]


def starts(name: str, options: argparse.Namespace, backend: str) -> list[tuple[float, int]]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as caches,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        return [fresh.submit(start, name, backend, caches, options).result() for _ in range(1 + WARM_STARTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument(
        "--packs", type=Path, metavar="FOLDER", help="from benchmarks.models.compiled --packs"
    )
    parser.add_argument("--trials", type=int, help="for each workload, without --packs")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try this script on a CPU")
    options = parser.parse_args()

    def compare(name: str) -> None:
        with ThreadPoolExecutor() as threads:
            both = list(threads.map(partial(starts, name, options), ("inductor", "warptune")))
        theirs, ours = (statistics.median(seconds for seconds, _ in each[1:]) for each in both)
        print(
            f"{name}: first {both[0][0][0]:.1f} s plain and {both[1][0][0]:.1f} s ours;",
            f"later {theirs:.2f} s and {ours:.2f} s ({ours / theirs:.2f} times as long),",
            f"with {both[0][-1][1]} and {both[1][-1][1]} cache hits",
            flush=True,
        )

    with ThreadPoolExecutor() as threads:
        list(threads.map(compare, options.names))


if __name__ == "__main__":
    main()
