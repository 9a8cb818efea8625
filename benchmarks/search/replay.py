"""Replay searches over recorded trials, and report the mean fraction of the best speed. Needs no GPU.

    python -m benchmarks.search.replay holdout.jsonl --plot docs/images/search.png

A replayed search may choose only among recorded schedules, and sees each one's first time. Its choice is
scored by the later retimings where there are any, so that a lucky measurement wins nothing.
"""

import argparse
import collections
import math
import random
import statistics
from collections.abc import Callable
from pathlib import Path

from warptune_schemas.trial import Schedule, Trial
from warptune_schemas.workload import Workload
from warptune_tuner import search
from warptune_tuner.kernels.space import Identity, Space, identity
from warptune_tuner.search import archive
from warptune_tuner.search.features import plan_point

BUDGETS = (0, 8, 16, 32)


class Recording:
    """One workload's recorded trials."""

    def __init__(self, trials: list[Trial], without: str | None = None) -> None:
        self.workload, self.device = trials[0].workload, trials[0].device
        space = Space(self.workload, self.device)
        self.first: dict[Identity, Trial] = {}
        self.estimates: dict[Identity, float] = {}
        times = collections.defaultdict(list)
        for trial in trials:
            key, point = identity(trial.schedule), plan_point(space, trial.schedule)
            if point and space.comparable(trial) and trial.schedule["template"] != without:
                self.first.setdefault(key, trial)
                self.estimates[key] = point.log_estimate
                times[key].append(trial.latency_us or math.inf)
        self.schedules = [trial.schedule for trial in self.first.values()]
        self.true_us = {key: statistics.median(each[1:] or each) for key, each in times.items()}
        # Only the best of all templates were retimed.
        contenders = [key for key in times if without or len(times[key]) > 1]
        self.best_us = min(map(self.true_us.__getitem__, contenders), default=math.inf)

    def fraction(self, tried: list[Schedule]) -> float:
        """Of the best speed, reached by the schedule that looked fastest."""
        chosen = min(map(identity, tried), key=lambda key: self.first[key].latency_us or math.inf)
        return min(1.0, self.best_us / self.true_us[chosen])


Strategy = Callable[[Recording, int, int], list[Schedule]]
"""(recording, budget, seed) gives the schedules tried; with a budget of 0, the one predicted."""


def tuner(prior: search.Prior | None, batch: int) -> Strategy:
    def run(recording: Recording, budget: int, seed: int) -> list[Schedule]:
        workload, device, among = recording.workload, recording.device, recording.schedules
        if not budget:
            return [search.predict(workload, device, prior, among=among)[0].schedule]
        history: list[Trial] = []
        while proposed := search.propose(
            workload, device, history, trials=budget, batch=batch, seed=seed, prior=prior, among=among
        ):
            history += [recording.first[identity(candidate.schedule)] for candidate in proposed]
        return [trial.schedule for trial in history]

    return run


def roofline(recording: Recording, budget: int, seed: int) -> list[Schedule]:
    # The recording is in the order of a search, which must not break ties.
    shuffled = random.Random(seed).sample(recording.schedules, len(recording.schedules))
    return sorted(shuffled, key=lambda each: recording.estimates[identity(each)])[: max(budget, 1)]


def at_random(recording: Recording, budget: int, seed: int) -> list[Schedule]:
    rng = random.Random(f"{seed} {recording.workload.key}")
    return rng.sample(recording.schedules, min(max(budget, 1), len(recording.schedules)))


def evaluate(recordings: list[Recording], strategy: Strategy, seeds: int) -> list[float]:
    return [
        statistics.mean(
            each.fraction(strategy(each, budget, seed)) for each in recordings for seed in range(seeds)
        )
        for budget in BUDGETS
    ]


def plot(results: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, fractions), style in zip(results.items(), ("o-", "s--", "^-.", "x:"), strict=True):
        axes.plot(BUDGETS, fractions, style, label=name)
    axes.set(xlabel="Trials", ylabel="Mean fraction of the best speed", xticks=BUDGETS)
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("holdout", type=Path, help="from collect.py --holdout")
    parser.add_argument("--train", type=Path, help="trials to learn from, instead of the shipped ones")
    parser.add_argument("--without", metavar="TEMPLATE", help="as on a card that lacks this template")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args(arguments)
    groups: dict[Workload, list[Trial]] = collections.defaultdict(list)
    for trial in archive.read(options.holdout):
        groups[trial.workload].append(trial)
    recordings = [Recording(group, options.without) for group in groups.values()]
    recordings = [each for each in recordings if each.best_us < math.inf]
    if not recordings:
        parser.error(f"{options.holdout} has no workload that was finished with the installed templates")
    device = recordings[0].device
    training = archive.read(options.train) if options.train else search.shipped_trials(device.arch)
    prior = search.Prior.fit((trial for trial in training if trial.workload not in groups), device.arch)
    strategies = {
        "Model with history": tuner(prior, options.batch),
        "Model with no history": tuner(None, options.batch),
        "Roofline ranking": roofline,
        "Random search": at_random,
    }
    results = {name: evaluate(recordings, strategy, options.seeds) for name, strategy in strategies.items()}
    sizes = [len(each.schedules) for each in recordings]
    title = f"Replay: {len(recordings)} unseen workloads, {device.name}"
    print(f"{title}; {min(sizes)} to {max(sizes)} schedules each; trained on {prior.trial_count} trials\n")
    print("| |", " | ".join(f"{budget} trials" for budget in BUDGETS), "|\n|---|" + "---|" * len(BUDGETS))
    for name, fractions in results.items():
        print(f"| {name} |", " | ".join(f"{fraction:.3f}" for fraction in fractions), "|")
    if options.plot:
        plot(results, title, options.plot)


if __name__ == "__main__":
    main()
