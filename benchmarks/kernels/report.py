"""Turn the output of `warptune bench` into the table and the plot of docs/benchmarks/kernels.md.

python -m benchmarks.kernels.report results.jsonl --plot docs/images/speedup.png
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot

from warptune_schemas.workload import parse_workload


def read(results: Path, suite: Path):
    """Each group's workloads with their records, in the suite's order."""
    records = {
        parse_workload(line["workload"]): line for line in map(json.loads, results.read_text().splitlines())
    }
    groups = {
        name: [
            (workload, records[workload]) for workload in map(parse_workload, listed) if workload in records
        ]
        for name, listed in json.loads(suite.read_text()).items()
    }
    return {name: rows for name, rows in groups.items() if rows}


def speedups(rows, latency="latency_us"):
    return [record["vendor"]["latency_us"] / record[latency] for _, record in rows]


def summary(groups):
    yield "| Group | Workloads | Speed-up | Without dependent launch | Worst |\n|---|--:|--:|--:|--:|"
    for name, rows in groups.items():
        gains, serial = speedups(rows), speedups(rows, "latency_serial_us")
        figures = geometric_mean(gains), geometric_mean(serial), min(gains)
        yield f"| {name} | {len(rows)} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |"


def each_workload(groups):
    yield "group", "workload", "template", "latency_us", "vendor_us", "speedup"
    for name, rows in groups.items():
        for (workload, record), gain in zip(rows, speedups(rows), strict=True):
            figures = record["latency_us"], record["vendor"]["latency_us"], gain
            shape = str(workload).partition(" ")[2]
            yield name, shape, record["schedule"]["template"], *(f"{figure:.2f}" for figure in figures)


def plot(groups, target: Path):
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for line, rows in enumerate(groups.values()):
        gains = speedups(rows)
        axes.scatter(
            gains, [line] * len(gains), s=28, alpha=0.55, color="tab:blue", label=None if line else "workload"
        )
        axes.scatter(
            geometric_mean(gains),
            line,
            marker="|",
            s=300,
            color="black",
            label=None if line else "geometric mean",
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    ticks = (0.8, 1, 1.25, 1.5, 2, 3, 4, 6, 8)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.set_xlabel(f"Vendor time over ours, on {next(iter(groups.values()))[0][1]['device']}")
    axes.legend(loc="upper right", frameon=False, labelspacing=1)
    figure.savefig(target, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--suite", type=Path, default=Path(__file__).parents[1] / "suite.json")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--csv", type=Path, help="a file for each workload's times")
    options = parser.parse_args()
    groups = read(options.results, options.suite)
    print(*summary(groups), sep="\n")
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(each_workload(groups))
    if options.plot:
        plot(groups, options.plot)


if __name__ == "__main__":
    main()
