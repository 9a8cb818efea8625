"""Bundles for a range of m, beside kernels tuned for single values of m and the vendor's.

    python -m benchmarks.kernels.dynamic FOLDER

The ranges are tuned first, from an empty database. FOLDER keeps the single kernels for the next run.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from warptune.backend import open_backend
from warptune.jobs import tune_on
from warptune_schemas.bundle import read_bundle
from warptune_schemas.job import JobOptions
from warptune_schemas.operation import Range
from warptune_schemas.workload import Matmul
from warptune_tuner.kernels.template import Built

SHAPES = ((4096, 4096), (3072, 768), (4096, 14336))
SPAN = Range(min=1, max=8192)


def random_sizes(workload, count):
    """Half are uniform, and half uniform in their logarithm, or few would be small."""
    rng, sizes = random.Random(f"{workload.n} {workload.k}"), set()
    while len(sizes) < count:
        uniform = rng.randint(SPAN.min, SPAN.max)
        sizes.add(uniform if len(sizes) % 2 else round(math.exp(rng.uniform(0, math.log(SPAN.max)))))
    return sorted(sizes)


def unpacked(bundle, folder):
    place = folder / bundle.manifest.record.id
    place.mkdir(exist_ok=True)
    (place / "kernel.so").write_bytes(bundle.files["kernel.so"])
    return Built(place, bundle.manifest.workspace_bytes)


def tune_ranges(workloads, home):
    os.environ["WARPTUNE_HOME"] = str(home)
    with open_backend() as backend:
        # A first job waits for the prior's fit and for PyTorch to load.
        tune_on(backend, Matmul(m=64, n=64, k=64, dtype="float16"), JobOptions(trials=1), False)
        for workload in workloads:
            start = time.monotonic()
            kernel = tune_on(backend, workload, JobOptions(), False)
            seconds, buckets = time.monotonic() - start, len(kernel.record.buckets or ())
            print(f"{workload}: {buckets} buckets in {seconds:.1f} s", flush=True)
            yield workload, kernel.bundle


def tune_singles(workloads, folder):
    listing = folder / "workloads.json"
    listing.write_text(json.dumps([each.model_dump(mode="json") for each in workloads]))
    command = [sys.executable, "-m", "warptune", "tune", listing, "--json", "--out", folder / "bundles"]
    records = subprocess.check_output(command, env=os.environ | {"WARPTUNE_HOME": str(folder / "home")})
    bundles = [read_bundle(Path(record["path"])) for record in json.loads(records)]
    return {bundle.manifest.record.workload: bundle for bundle in bundles}


def summary(rows):
    slowdowns = [row["range"] / row["single"] for row in rows]
    gains = [row["vendor"] / row["range"] for row in rows]
    costs = [row["invariant"] / row["range"] for row in rows]
    return (
        f"over a single m's kernel {geometric_mean(slowdowns):.3f}, at worst {max(slowdowns):.3f}; "
        f"speed-up {geometric_mean(gains):.3f}, at worst {min(gains):.3f}; "
        f"batch_invariant takes {geometric_mean(costs):.3f}, at worst {max(costs):.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, default=30, help="values of m for each shape")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    ranges = [Matmul(m=SPAN, n=n, k=k, dtype="bfloat16") for n, k in options.shape or SHAPES]
    invariant = [each.model_copy(update={"batch_invariant": True}) for each in ranges]
    singles = {each: list(map(each.at, random_sizes(each, options.sizes))) for each in ranges}
    with tempfile.TemporaryDirectory() as name, (options.folder / "times.jsonl").open("w") as lines:
        scratch = Path(name)
        bundles = dict(tune_ranges([*ranges, *invariant], options.folder / f"ranges-{time.time_ns()}"))
        bundles |= tune_singles([each for own in singles.values() for each in own], options.folder)
        from warptune_tuner.measure.cuda.bench import CudaBench

        bench = CudaBench(0)
        for plain, fixed_order in zip(ranges, invariant, strict=True):
            rows = []
            for single in singles[plain]:
                contenders = {"range": plain, "invariant": fixed_order, "single": single}
                built = [unpacked(bundles[each], scratch) for each in contenders.values()]
                contest = bench.contest(single, built, vendor=True)
                times = dict(zip(contenders, (each.latency_us for each in contest.timings), strict=True))
                rows.append(
                    {"m": single.m, "n": single.n, "k": single.k, "vendor": contest.vendor_us} | times
                )
                print(json.dumps(rows[-1]), file=lines, flush=True)
            print(f"{plain}: {summary(rows)}", flush=True)


if __name__ == "__main__":
    main()
