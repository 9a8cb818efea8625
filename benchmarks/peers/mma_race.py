"""Race our kernels, with `wgmma` forbidden, against baselines that are held to `mma.sync` too. For sm_90.

    python -m benchmarks.peers.mma_race trials.jsonl race.jsonl

The baseline is the fastest configuration of `triton_kernels.py`, or PyTorch's tinygemm where that takes the
format. Trials and rows are appended as they arrive, and the same command resumes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.peers.operands import Operands
from benchmarks.peers.peer_calls import takes_tinygemm, tinygemm
from benchmarks.peers.race import Row, read_rows, remarks
from benchmarks.peers.racing import Track, mean_and_worst
from benchmarks.search.collect import Collector

from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Workload, parse_workload
from warptune_tuner import devices, search
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.runner import Runner

GROUPS = ("small", "medium", "decode", "weight-decode")
_FINALISTS = 4


def listed(groups: Sequence[str]) -> dict[Workload, str]:
    suites = (
        json.loads((Path(__file__).parents[1] / name).read_text())
        for name in ("suite.json", "suite-llm.json")
    )
    known = {name: group for suite in suites for name, group in suite.items()}
    return {parse_workload(fields): name for name in groups for fields in known[name]}


def search_without_wgmma(
    collector: Collector, workloads: list[Workload], trials: int, seconds: float
) -> None:
    """In rounds, so that a deadline leaves all workloads about as well tuned."""
    # The prior still learns from every template, as another card's does.
    collector.hidden = "wgmma"
    deadline = threading.Timer(seconds, collector.stop.set)
    deadline.start()
    try:
        for budget in range(min(16, trials), trials + 16, 16):
            collector.each(partial(collector.search, trials=min(budget, trials), explore=0.125), workloads)
    finally:
        deadline.cancel()


def race(track: Track, collector: Collector, workload: Workload) -> Row:
    from benchmarks.peers.triton_calls import triton_entrants

    runner, history = collector.runner, collector.history[workload]
    if any(each.schedule["template"] == "wgmma" for each in history):
        raise RuntimeError(f"the search did not keep wgmma from {workload}")
    if not (finalists := search.finalists(workload, history)):
        return {"error": "no trial succeeded in time"}
    builds = runner.builder.submit_each(finalists, runner.device, threading.Event())
    if not (ours := [each.result() for each in builds if isinstance(each.result(), Built)]):
        return {"error": builds[0].result().reason}
    operands = Operands(workload)
    entrants = triton_entrants(operands, runner.device.cores)
    if takes_tinygemm(workload):
        entrants["tinygemm"] = tinygemm(operands)
    try:
        result = asdict(track.race(workload, ours, entrants, finalists=_FINALISTS))
    except WrongResultError as error:
        return {"error": str(error)}
    return result | {"trials": len(history), "baselines": len(entrants), "schedule": finalists[0].schedule}


def tables(rows: Sequence[Row]) -> Iterator[str]:
    """Cards with no `wgmma` mostly have no dependent launch either, so the serial figure comes first."""
    timed = [(row, *min(row["us"].items(), key=lambda each: each[1])) for row in rows if row.get("us")]
    yield "| Workload | Trials | Ours, us | With dependent launch | Baseline, us | Baseline |"
    yield "|---|--:|--:|--:|--:|---|"
    for row, name, us in timed:
        times = " | ".join(f"{each:.2f}" for each in (row["ours_serial_us"], row["ours_us"], us))
        yield f"| {parse_workload(row['workload'])} | {row['trials']} | {times} | {name} |"
    yield "\n| Group | Workloads | Speed-up | Worst | With dependent launch | Worst |\n|---|" + "--:|" * 5
    for group in dict.fromkeys(row["group"] for row in rows):
        own = [(row, us) for row, _, us in timed if row["group"] == group]
        cells = (mean_and_worst(us / row[mode] for row, us in own) for mode in ("ours_serial_us", "ours_us"))
        yield f"| {group} | {len(own)} | {' | '.join(cells)} |"


def measure(options: argparse.Namespace, left: dict[Workload, str]) -> None:
    slots = devices.local_slots("sm_90") or sys.exit("this host has no sm_90 device")
    with (
        subprocess.Popen([sys.executable, "-m", "benchmarks.peers.triton_kernels"]) as compiling,
        tempfile.TemporaryDirectory() as cache,
        Runner(slots[0], cache) as runner,
        options.out.open("a", buffering=1) as lines,
    ):
        runner.warm()
        collector = Collector(runner, options.file, search.shipped_trials("sm_90"), jobs=8, learn=False)
        collector.refit()
        search_without_wgmma(collector, list(left), options.trials, options.seconds)
        runner.bench.close()
        compiling.wait()
        track = Track()
        for workload, group in left.items():
            row = {"group": group, "workload": workload.model_dump(mode="json"), "routing": "uniform"}
            print(json.dumps(row | race(track, collector, workload)), file=lines)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the .jsonl file to append trials to")
    parser.add_argument("out", type=Path, help="the .jsonl file to append results to")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--trials", type=int, default=search.DEFAULT_TRIALS, help="for each workload")
    parser.add_argument("--seconds", type=float, default=300, help="stop searching after this long")
    options = parser.parse_args(arguments)
    sys.setswitchinterval(0.0005)  # Searching threads must not keep the builders waiting.
    done = {parse_workload(row["workload"]) for row in read_rows(options.out)}
    if left := {each: group for each, group in listed(options.groups).items() if each not in done}:
        measure(options, left)
    rows = read_rows(options.out)
    print(*remarks(rows, []), *tables(rows), sep="\n")


if __name__ == "__main__":
    main()
