"""One bundle for a range of m, against kernels tuned for single values of m, timed side by side.

python -m benchmarks.dynamic --trials 32
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from warptune_schemas.bundle import read_bundle
from warptune_schemas.workload import parse_workload
from warptune_tuner.kernels.template import Built

SHAPE = {"op": "matmul", "n": 4096, "k": 22016, "dtype": "int8"}
SIZES = (1, 7, 100, 260, 1000, 4096)


def tune(workloads, trials, scratch):
    (scratch / "workloads.json").write_text(json.dumps(workloads))
    command = [sys.executable, "-m", "warptune", "tune", scratch / "workloads.json", "--json"]
    records = json.loads(subprocess.check_output([*command, "--trials", str(trials), "--out", scratch]))
    built = {}
    for record in records:
        bundle, folder = read_bundle(Path(record["path"])), scratch / record["id"]
        folder.mkdir()
        (folder / "kernel.so").write_bytes(bundle.files["kernel.so"])
        built[parse_workload(record["workload"])] = Built(folder, bundle.manifest.workspace_bytes)
    return [built[parse_workload(fields)] for fields in workloads]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="the single values of m")
    options = parser.parse_args()
    workloads = [SHAPE | {"m": m} for m in ({"min": 1, "max": max(options.sizes)}, *options.sizes)]
    with tempfile.TemporaryDirectory() as scratch:
        dynamic, *fixed = tune(workloads, options.trials, Path(scratch))
        from warptune_tuner.measure.cuda.bench import CudaBench

        bench = CudaBench(0)
        for fields, built in zip(workloads[1:], fixed, strict=True):
            contest = bench.contest(parse_workload(fields), [dynamic, built], vendor=False)
            ranged, single = (timing.latency_us for timing in contest.timings)
            print(f"m = {fields['m']}: {ranged:.2f} us against {single:.2f} us, {ranged / single - 1:+.1%}")


if __name__ == "__main__":
    main()
