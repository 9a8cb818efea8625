"""Bundles for a range of m or of image sizes, beside kernels tuned for single sizes and the vendor's.

    python -m benchmarks.kernels.dynamic FOLDER
    python -m benchmarks.kernels.dynamic FOLDER --channels 128 --channels 512 --sides 32 256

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
from warptune_schemas.workload import Conv2d, Matmul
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


def any_image(channels, sides):
    layer = {"in_channels": channels, "out_channels": channels, "kernel": 3, "padding": 1}
    return Conv2d(batch=1, height=sides, width=sides, dtype="bfloat16", **layer)


def random_images(workload, count):
    """Each side is a multiple of 4, and uniform in its logarithm."""
    rng, sides = random.Random(workload.in_channels), workload.height

    def side():
        return max(sides.min, int(sides.min * ((sides.max + 3) / sides.min) ** rng.random()) // 4 * 4)

    images = sorted({(side(), side()) for _ in range(count)}, key=math.prod)
    return [workload.with_sizes({"height": height, "width": width}) for height, width in images]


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


def tune_singles(workloads, folder, trials):
    listing = folder / "workloads.json"
    listing.write_text(json.dumps([each.model_dump(mode="json") for each in workloads]))
    command = [sys.executable, "-m", "warptune", "tune", listing, "--json", "--out", folder / "bundles"]
    command += ["--trials", str(trials)] if trials else []
    records = subprocess.check_output(command, env=os.environ | {"WARPTUNE_HOME": str(folder / "home")})
    bundles = [read_bundle(Path(record["path"])) for record in json.loads(records)]
    return {bundle.manifest.record.workload: bundle for bundle in bundles}


def summary(rows):
    slowdowns = [row["range"] / row["single"] for row in rows]
    gains = [row["vendor"] / row["range"] for row in rows]
    line = (
        f"over a single size's kernel {geometric_mean(slowdowns):.3f}, at worst {max(slowdowns):.3f}; "
        f"speed-up {geometric_mean(gains):.3f}, at worst {min(gains):.3f}"
    )
    if costs := [row["invariant"] / row["range"] for row in rows if "invariant" in row]:
        line += f"; batch_invariant takes {geometric_mean(costs):.3f}, at worst {max(costs):.3f}"
    return line


def comparisons(options):
    """For each layer, its ranges by name and its single sizes."""
    for channels in options.channels or ():
        workload = any_image(channels, Range(min=options.sides[0], max=options.sides[1]))
        yield {"range": workload}, random_images(workload, options.sizes)
    for n, k in options.shape or (() if options.channels else SHAPES):
        workload = Matmul(m=SPAN, n=n, k=k, dtype="bfloat16")
        ranges = {"range": workload, "invariant": workload.model_copy(update={"batch_invariant": True})}
        yield ranges, list(map(workload.at, random_sizes(workload, options.sizes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, default=30, help="single sizes for each layer")
    parser.add_argument("--trials", type=int, help="for each single size")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"))
    parser.add_argument("--channels", type=int, action="append", help="of a 3x3 convolution")
    parser.add_argument("--sides", type=int, nargs=2, default=(32, 256), metavar=("MIN", "MAX"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    layers = list(comparisons(options))
    with tempfile.TemporaryDirectory() as name, (options.folder / "times.jsonl").open("w") as lines:
        scratch, home = Path(name), options.folder / f"ranges-{time.time_ns()}"
        bundles = dict(tune_ranges([each for ranges, _ in layers for each in ranges.values()], home))
        bundles |= tune_singles([each for _, own in layers for each in own], options.folder, options.trials)
        from warptune_tuner.measure.cuda.bench import CudaBench

        bench = CudaBench(0)
        for ranges, singles in layers:
            rows = []
            for single in singles:
                contenders = ranges | {"single": single}
                built = [unpacked(bundles[each], scratch) for each in contenders.values()]
                contest = bench.contest(single, built, vendor=True)
                times = dict(zip(contenders, (each.latency_us for each in contest.timings), strict=True))
                rows.append(single.model_dump() | {"vendor": contest.vendor_us} | times)
                print(json.dumps(rows[-1]), file=lines, flush=True)
            print(f"{ranges['range']}: {summary(rows)}", flush=True)


if __name__ == "__main__":
    main()
