"""Collect the trials that ship with warptune, or held-out ones for replay.py.

    python -m benchmarks.search.collect train.jsonl --seconds 540
    python -m benchmarks.search.collect train.jsonl --seconds 420 --language --count 120
    python -m benchmarks.search.collect train.jsonl --seconds 240 --predicted
    python -m benchmarks.search.collect holdout.jsonl --seconds 420 --holdout
    python -m benchmarks.search.collect train.jsonl --pack tuner/warptune_tuner/search/data/sm_90.jsonl.xz

Trials are appended as they arrive, and the same command resumes.
"""

import argparse
import collections
import itertools
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.search.varied import (
    LANGUAGE_KINDS,
    PREDICTED_KINDS,
    narrow_groups,
    odd_rows,
    planar_conv,
    varied,
)

from warptune_schemas.device import Device
from warptune_schemas.errors import WarptuneError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_service.jobs.planners import Planners, planner_count
from warptune_tuner import devices, search
from warptune_tuner.kernels.space import identity, space_for
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.runner import Runner
from warptune_tuner.search import archive

TRAINING_SEED, HOLDOUT_SEED, PREDICTED_SEED = 1, 2, 5
RETIMED, RETIMINGS = 8, 3
ROUNDS = 4


def hide(template: str, workload: Workload, device: Device) -> None:
    """Keep a template out of this process's searches for the workload, which share one space."""
    space_for(workload, device).knobs.pop(template, None)


def _planned_without(
    template: str, workload: Workload, device: Device, function: Callable[[Any], Any], item: Any
) -> Any:
    """Each planner is a process with spaces of its own."""
    hide(template, workload, device)
    return function(item)


class Collector:
    """Searches several workloads at once, so that some always build while one is timed."""

    def __init__(self, runner: Runner, path: Path, known: list[Trial], jobs: int, learn: bool) -> None:
        self.runner, self.path, self.stop = runner, path, threading.Event()
        self.history: dict[Workload, list[Trial]] = collections.defaultdict(list)
        self.prior, self.known, self.learn = search.Prior(), known, learn
        self.jobs, self.count, self.started = jobs, 0, time.monotonic()
        self.device_lock = threading.Lock()
        self.hidden: str | None = None
        """A template that no search may propose."""
        self.planners = Planners(planner_count() if runner.device.is_gpu else 1)
        if path.exists():
            # Drop a line that a kill cut short, or the next would be joined to it.
            with path.open("r+b") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
            self.remember([each for each in archive.read(path) if each.device.key == runner.device.key])

    def close(self) -> None:
        self.planners.close()

    def remember(self, trials: list[Trial]) -> None:
        self.count += len(trials)
        for trial in trials:
            self.history[trial.workload].append(trial)

    def refit(self) -> None:
        own = [trial for group in self.history.values() for trial in group] if self.learn else []
        text = archive.encode(self.known + own)
        self.prior = search.Prior.fit_archive(text, self.runner.device.arch, self.planners.map)

    def measure(self, candidates: list[Candidate]) -> list[Trial]:
        batch = self.runner.start(candidates)
        while not (batch.built or self.stop.wait(0.02)):
            pass
        # A whole batch at a time, as changing workloads costs new inputs and a new reference.
        with self.device_lock:
            trials = list(self.runner.measure(batch, self.stop))
            with self.path.open("a") as file:
                file.write(archive.encode(trials))
            self.remember(trials)
        for trial in trials:
            if trial.status != "ok":
                print(f"{trial.status}: {trial.workload} {trial.schedule}: {trial.reason:.300}", flush=True)
        return trials

    def propose(self, workload: Workload, history: list[Trial], **options: Any) -> list[Candidate]:
        parallel = self.planners.map
        if self.hidden:
            hide(self.hidden, workload, self.runner.device)
            without = partial(_planned_without, self.hidden, workload, self.runner.device)

            def parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
                return self.planners.map(partial(without, function), items)

        given = {"batch": self.runner.batch, "prior": self.prior, "parallel": parallel}
        return search.propose(workload, self.runner.device, history, **given, **options)

    def search(self, workload: Workload, trials: int, explore: float) -> None:
        while not self.stop.is_set():
            if not (
                batch := self.propose(
                    workload, self.history[workload], trials=trials, seed=0, explore=explore
                )
            ):
                return
            self.measure(batch)

    def each(self, work: Callable[[Workload], None], workloads: list[Workload]) -> None:
        with ThreadPoolExecutor(self.jobs) as threads:
            try:
                list(threads.map(lambda workload: self.stop.is_set() or work(workload), workloads))
            except BaseException:
                self.stop.set()
                raise
        print(f"{time.monotonic() - self.started:5.0f} s {self.count:6} trials", flush=True)

    def train(self, workloads: list[Workload], trials: int) -> None:
        """In rounds of one batch each, so that every workload's later trials gain from all the others."""
        for budget in range(self.runner.batch, trials + self.runner.batch, self.runner.batch):
            if not self.stop.is_set():
                self.refit()
                self.each(partial(self.search, trials=min(budget, trials), explore=0.15), workloads)

    def challenge(self, workloads: list[Workload], trials: int) -> None:
        """Time what the model would predict, refit, and repeat, as it overrates favourites never timed.

        Each round adds workloads, and goes back to the earlier ones, whose predictions the refit has changed.
        """
        step = -(-len(workloads) // ROUNDS)
        for end in range(step, len(workloads) + step, step):
            if not self.stop.is_set():
                self.refit()
                self.each(partial(self.try_prediction, trials=trials), workloads[:end][::-1])

    def try_prediction(self, workload: Workload, trials: int) -> None:
        """A short search beside it shows what the prediction should have been."""
        history, device = self.history[workload], self.runner.device
        [[predicted]] = self.planners.map(
            partial(search.predict, device=device, prior=self.prior), [workload]
        )
        if all(trial.schedule != predicted.schedule for trial in history):
            self.measure([predicted])
        self.search(workload, trials, explore=0)

    def sample(self, workload: Workload, trials: int) -> None:
        tried = {identity(trial.schedule) for trial in self.history[workload]}
        drawn = random_candidates(workload, self.runner.device)[:trials]
        rest, step = [each for each in drawn if identity(each.schedule) not in tried], 4 * self.runner.batch
        for start in range(0, len(rest), step):
            if not self.stop.is_set():
                self.measure(rest[start : start + step])

    def hold_out(self, workload: Workload, trials: int) -> None:
        """Two thirds at random; the prediction; and the rest by search, to include the true best."""
        self.sample(workload, trials * 2 // 3)
        history = self.history[workload]
        [predicted] = search.predict(workload, self.runner.device, self.prior)
        if all(trial.schedule != predicted.schedule for trial in history):
            self.measure([predicted])
        self.search(workload, trials, explore=0.1)
        if len(history) == len({identity(trial.schedule) for trial in history}):
            timed = [each for each in history if each.latency_us]
            self.measure(sorted(timed, key=lambda each: each.latency_us or 0)[:RETIMED] * RETIMINGS)


def random_candidates(workload: Workload, device: Device) -> list[Candidate]:
    space, rng = space_for(workload, device), random.Random(workload.key)
    seeds = [seed for seed in space.seeds if not isinstance(space.plan(seed), Rejected)]
    drawn = [rng.choice(seeds) for _ in range(1500)]
    mutated = [space.mutate(seed, rng) if rng.random() < 0.7 else seed for seed in drawn]
    legal = {identity(each): each for each in mutated if not isinstance(space.plan(each), Rejected)}
    return [Candidate(workload=workload, schedule=schedule) for schedule in legal.values()]


def training_workloads(device: Device, count: int) -> list[Workload]:
    """Some kinds are too rare in the usual proportions for the model to learn, so they get a share."""
    rare = [(odd_rows, count // 14), (planar_conv, count // 14), (narrow_groups, count // 7)]
    usual = count - sum(share for _, share in rare)
    workloads = list(itertools.islice(varied(TRAINING_SEED, device, set()), usual))
    for kind, share in rare:
        workloads += itertools.islice(varied(TRAINING_SEED, device, set(workloads), [kind]), share)
    return workloads


def held_out_workloads(device: Device, count: int, known: list[Trial]) -> list[Workload]:
    trained = {*training_workloads(device, 600), *(trial.workload for trial in known)}
    return list(itertools.islice(varied(HOLDOUT_SEED, device, trained), count))


def collect(options: argparse.Namespace, runner: Runner) -> None:
    device = runner.device
    known = search.shipped_trials(device.arch) + [
        each for path in options.prior for each in archive.read(path)
    ]
    jobs = options.jobs or (8 if device.is_gpu else 1)
    collector = Collector(runner, options.file, known, jobs, learn=not options.holdout)
    deadline = threading.Timer(options.seconds, collector.stop.set)
    deadline.start()
    try:
        if options.holdout:
            collector.refit()
            workloads = held_out_workloads(device, options.count or 20, known)
            collector.each(partial(collector.hold_out, trials=options.trials or 300), workloads)
        elif options.predicted:
            drawn = varied(PREDICTED_SEED, device, {each.workload for each in known}, PREDICTED_KINDS)
            collector.challenge(list(itertools.islice(drawn, options.count or 240)), options.trials or 12)
        elif options.language:
            drawn = varied(TRAINING_SEED, device, set(), LANGUAGE_KINDS)
            collector.train(list(itertools.islice(drawn, options.count or 120)), options.trials or 64)
        else:
            collector.train(training_workloads(device, options.count or 224), options.trials or 64)
    finally:
        deadline.cancel()
        collector.close()
    measured = sum(map(bool, collector.history.values()))
    print(f"{collector.count} trials of {measured} workloads in {options.file}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the .jsonl file to append to")
    parser.add_argument("--seconds", type=float, default=540, help="stop after this long")
    parser.add_argument("--holdout", action="store_true", help="measure other workloads thoroughly")
    parser.add_argument(
        "--language", action="store_true", help="the kinds of layers that language models have"
    )
    parser.add_argument("--predicted", action="store_true", help="in rounds, on what the model would predict")
    parser.add_argument("--count", type=int, help="workloads (224; predicted, 240; held out, 20)")
    parser.add_argument("--trials", type=int, help="for each workload (64; predicted, 12; held out, 300)")
    parser.add_argument("--jobs", type=int, help="workloads in progress at once (8 on a GPU)")
    parser.add_argument("--arch", help="cpu, to use it although there is a GPU")
    parser.add_argument("--prior", type=Path, action="append", default=[], help="more trials to start from")
    parser.add_argument(
        "--pack", type=Path, metavar="OUT", help="measure nothing; compress FILE, after any --prior, to OUT"
    )
    options = parser.parse_args(arguments)
    sys.setswitchinterval(0.0005)  # Searching threads must not keep the builders waiting.
    if options.pack:
        trials = [each for path in (*options.prior, options.file) for each in archive.read(path)]
        archive.write(options.pack, trials)
        print(f"{len(trials)} trials in {options.pack.stat().st_size} bytes")
        return
    try:
        slots = devices.local_slots(options.arch) or sys.exit(f"this host has no {options.arch} device")
        with tempfile.TemporaryDirectory() as cache, Runner(slots[0], cache) as runner:
            runner.warm()
            collect(options, runner)
    except WarptuneError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
