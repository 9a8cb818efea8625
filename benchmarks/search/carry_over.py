"""How close a prediction, and a search of 8 trials, come to the best speed on a card with no shipped trials.

    python -m benchmarks.search.carry_over trials.jsonl shares.jsonl

Each workload is new to the prior. Its search goes on to `--trials`, and the prediction, the finalists after
8 trials and the last finalists are then timed side by side. The trials can be shipped afterwards.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import threading
from pathlib import Path
from typing import TypeVar

from benchmarks.search.collect import Collector
from benchmarks.search.varied import KINDS, LANGUAGE_KINDS, varied

from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Workload
from warptune_tuner import devices, search
from warptune_tuner.kernels.space import identity
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.builder import Failure
from warptune_tuner.measure.runner import Runner

SEED, FEW_TRIALS = 3, 8
Key = TypeVar("Key")


def shares(collector: Collector, workload: Workload, trials: int) -> dict[int, float] | None:
    """By budget; a choice that fails has a share of 0. None if the deadline came first."""
    runner, history = collector.runner, collector.history[workload]
    chosen = {0: search.predict(workload, runner.device, collector.prior)}
    for budget, explore in ((FEW_TRIALS, 0.125), (trials, 0.25)):
        collector.search(workload, budget, explore)
        chosen[budget] = search.finalists(workload, history)
    if collector.stop.is_set() or not chosen[trials]:
        return None
    return side_by_side(collector, workload, chosen)


def side_by_side(
    collector: Collector, workload: Workload, chosen: dict[Key, list[Candidate]]
) -> dict[Key, float]:
    """Each group's share of the best speed in one contest of them all."""
    runner = collector.runner
    entered = {identity(each.schedule): each for group in chosen.values() for each in group}
    builds = runner.builder.submit_each(list(entered.values()), runner.device, never := threading.Event())
    built = {
        key: each.result()
        for key, each in zip(entered, builds, strict=True)
        if isinstance(each.result(), Built)
    }
    with collector.device_lock:
        contest = runner.run(
            "contest", workload, list(built.values()), False, cancel=never, effort=len(built)
        )
    if isinstance(contest, Failure):
        print(f"{workload}: {contest.status}: {contest.reason}", flush=True)
        return dict.fromkeys(chosen, 0.0)
    times = {key: timing.ranked_us for key, timing in zip(built, contest.timings, strict=True)}
    return {
        budget: max(
            (
                min(times.values()) / times[key]
                for key in (identity(each.schedule) for each in group)
                if key in times
            ),
            default=0.0,
        )
        for budget, group in chosen.items()
    }


def measure(options: argparse.Namespace, runner: Runner) -> list[dict[int, float]]:
    device, found = runner.device, []
    known = [each for each in search.shipped_trials(device.arch) if each.device.key != device.key]
    collector = Collector(runner, options.file, known, 6 if device.is_gpu else 1, learn=False)
    collector.refit()
    drawn = varied(SEED, device, {each.workload for each in known}, (*KINDS, *LANGUAGE_KINDS))

    def work(workload: Workload) -> None:
        if own := shares(collector, workload, options.trials):
            found.append(own)
            row = {"workload": workload.model_dump(mode="json"), "device": device.name, "shares": own}
            lines.write(json.dumps(row) + "\n")

    deadline = threading.Timer(options.seconds, collector.stop.set)
    deadline.start()
    try:
        with options.out.open("w", buffering=1) as lines:
            collector.each(work, list(itertools.islice(drawn, options.count)))
    finally:
        deadline.cancel()
        collector.close()
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="a new .jsonl file for the trials")
    parser.add_argument("out", type=Path, help="the .jsonl file for each workload's shares")
    parser.add_argument("--count", type=int, default=26, help="workloads")
    parser.add_argument("--trials", type=int, default=64, help="for each workload")
    parser.add_argument("--seconds", type=float, default=300, help="stop after this long")
    parser.add_argument("--arch", help="cpu, to use it although there is a GPU")
    options = parser.parse_args(arguments)
    if options.file.exists():
        parser.error(
            f"{options.file} exists, and a search that resumed would have more than {FEW_TRIALS} trials"
        )
    if options.trials <= FEW_TRIALS:
        parser.error(f"--trials must be above {FEW_TRIALS}")
    sys.setswitchinterval(0.0005)  # Searching threads must not keep the builders waiting.
    slots = devices.local_slots(options.arch) or sys.exit(f"this host has no {options.arch} device")
    with tempfile.TemporaryDirectory() as cache, Runner(slots[0], cache) as runner:
        runner.warm()
        found = measure(options, runner) or sys.exit("no workload was finished")
    print(f"{len(found)} workloads on {slots[0].device.name}, against the best of {options.trials} trials")
    for budget in (0, FEW_TRIALS):
        own = [each[budget] for each in found]
        print(f"{budget} trials: mean {statistics.mean(own):.3f}, worst {min(own):.3f}")


if __name__ == "__main__":
    main()
