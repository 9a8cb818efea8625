"""Seconds to check a pack's kernels when a host first loads them.

    python -m benchmarks.models.first_load PACK ...

Only kernels that have never run are checked, so make the packs with --trials 0.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from warptune_runtime.torch.pack.file import read_pack
from warptune_runtime.verification.verdicts import needs_check, verdicts
from warptune_schemas.bundle import Bundle


def seconds_to_check(bundles: list[Bundle]) -> float:
    with tempfile.TemporaryDirectory() as home:
        os.environ["WARPTUNE_HOME"] = home
        if not any(map(needs_check, bundles)):
            raise SystemExit("the tuner has already checked every kernel of the pack")
        start = time.monotonic()
        found = verdicts(bundles)
        seconds = time.monotonic() - start
    for bundle, verdict in zip(bundles, found, strict=True):
        if verdict.objection:
            raise SystemExit(f"the kernel for {bundle.manifest.record.workload} {verdict.objection}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("packs", nargs="+", type=Path, metavar="PACK")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    options = parser.parse_args()
    # A process remembers its verdicts, so each repeat needs a new one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for pack in options.packs:
            kernels = {each.kernel.record.id: each.kernel for each in read_pack(pack).choices}.values()
            bundles = [each.bundle for each in kernels]
            times = [fresh.submit(seconds_to_check, bundles).result() for _ in range(options.repeats)]
            buckets = sum(len(each.record.buckets or ()) or 1 for each in kernels)
            print(
                f"{pack.name}: {len(bundles)} kernels with {buckets} buckets take",
                f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
