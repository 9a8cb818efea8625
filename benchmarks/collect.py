"""Collect the trials that ship with warptune, or held-out ones for replay.py.

    python -m benchmarks.collect train.jsonl --seconds 540
    python -m benchmarks.collect holdout.jsonl --seconds 420 --holdout
    python -m benchmarks.collect train.jsonl --pack tuner/warptune_tuner/search/data/sm_90.jsonl.xz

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.varied import varied

from warptune_schemas.errors import WarptuneError
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Workload
from warptune_tuner import devices, search
from warptune_tuner.kernels.space import identity, space_for
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.runner import Runner
from warptune_tuner.search import archive

TRAINING_SEED, HOLDOUT_SEED = 1, 2
RETIMED, RETIMINGS = 8, 3


class Collector:
    """Searches several workloads at once, so that some always build while one is timed."""

    def __init__(self, runner: Runner, path: Path, known: list[Trial], learn: bool) -> None:
        self.runner, self.path, self.stop = runner, path, threading.Event()
        self.history: dict[Workload, list[Trial]] = collections.defaultdict(list)
        self.prior, self.known, self.learn = search.Prior(), known, learn
        self.fitted_on, self.count = 0, 0
        self.device_lock, self.fit_lock = threading.Lock(), threading.Lock()
        if path.exists():
            # Drop a line that a kill cut short, or the next would be joined to it.
            with path.open("r+b") as file:
                file.truncate(file.read().rfind(b"\n") + 1)
            self.remember([each for each in archive.read(path) if each.device.key == runner.device.key])

    def remember(self, trials: list[Trial]) -> None:
        self.count += len(trials)
        for trial in trials:
            self.history[trial.workload].append(trial)

    def refit(self) -> None:
        """Whenever the trials have doubled, so that later searches spend theirs near the best."""
        own = [trial for group in list(self.history.values()) for trial in group] if self.learn else []
        trials = self.known + own
        if len(trials) > 2 * self.fitted_on + 200 and self.fit_lock.acquire(blocking=False):
            self.prior, self.fitted_on = search.Prior.fit(trials), len(trials)
            self.fit_lock.release()

    def measure(self, candidates: list[Candidate]) -> None:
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

    def search(self, workload: Workload, trials: int, explore: float) -> None:
        runner = self.runner
        while not self.stop.is_set():
            batch = search.propose(
                workload, runner.device, self.history[workload],
                trials=trials, batch=runner.batch, seed=0, prior=self.prior, explore=explore,
            )  # fmt: skip
            if not batch:
                return
            self.measure(batch)

    def train(self, workload: Workload, trials: int) -> None:
        self.refit()
        self.search(workload, trials, explore=0.25)

    def hold_out(self, workload: Workload, trials: int) -> None:
        """The prediction; a third by search, to include the true best; and the rest at random."""
        history = self.history[workload]
        if not history:
            self.measure(search.predict(workload, self.runner.device, self.prior))
        self.search(workload, trials // 3, explore=0.2)
        tried = {identity(trial.schedule) for trial in history}
        rest = [each for each in self.random_candidates(workload) if identity(each.schedule) not in tried]
        rest, step = rest[: max(0, trials - len(tried))], 2 * self.runner.batch
        for start in range(0, len(rest), step):
            if not self.stop.is_set():
                self.measure(rest[start : start + step])
        if len(history) == len({identity(trial.schedule) for trial in history}):
            best = sorted(
                (each for each in history if each.latency_us), key=lambda each: each.latency_us or 0
            )
            self.measure([*best[:RETIMED]] * RETIMINGS)

    def random_candidates(self, workload: Workload) -> list[Candidate]:
        space, rng = space_for(workload, self.runner.device), random.Random(workload.key)
        seeds = [seed for seed in space.seeds if not isinstance(space.plan(seed), Rejected)]
        drawn = [rng.choice(seeds) for _ in range(1500)]
        mutated = [space.mutate(seed, rng) if rng.random() < 0.7 else seed for seed in drawn]
        legal = {identity(each): each for each in mutated if not isinstance(space.plan(each), Rejected)}
        return [Candidate(workload=workload, schedule=schedule) for schedule in legal.values()]


def collect(options: argparse.Namespace, runner: Runner) -> None:
    started, device = time.monotonic(), runner.device
    known = search.shipped_trials(device.arch) + [
        each for path in options.prior for each in archive.read(path)
    ]
    collector = Collector(runner, options.file, known, learn=not options.holdout)
    deadline = threading.Timer(options.seconds, collector.stop.set)
    deadline.start()
    if options.holdout:
        trained = {*itertools.islice(varied(TRAINING_SEED, device, set()), 600), *(t.workload for t in known)}
        workloads, work = varied(HOLDOUT_SEED, device, trained), collector.hold_out
    else:
        workloads, work = varied(TRAINING_SEED, device, set()), collector.train

    def run(workload: Workload) -> None:
        if collector.stop.is_set():
            return
        work(workload, options.trials or (300 if options.holdout else 64))
        times = [trial.latency_us for trial in collector.history[workload] if trial.latency_us]
        progress = f"{time.monotonic() - started:5.0f} s {collector.count:6} trials"
        print(f"{progress}  {min(times, default=0):9.2f} us  {workload}", flush=True)

    with ThreadPoolExecutor(options.jobs or (4 if device.is_gpu else 1)) as threads:
        try:
            collector.refit()
            list(
                threads.map(
                    run, itertools.islice(workloads, options.count or (20 if options.holdout else 200))
                )
            )
        finally:
            collector.stop.set()
            deadline.cancel()
    measured = sum(map(bool, collector.history.values()))
    print(f"{collector.count} trials of {measured} workloads in {options.file}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path, help="the .jsonl file to append to")
    parser.add_argument("--seconds", type=float, default=540, help="stop after this long")
    parser.add_argument("--holdout", action="store_true", help="measure other workloads thoroughly")
    parser.add_argument("--count", type=int, help="workloads (200; held out, 20)")
    parser.add_argument("--trials", type=int, help="for each workload (64; held out, 300)")
    parser.add_argument("--jobs", type=int, help="workloads in progress at once (4 on a GPU)")
    parser.add_argument("--arch", help="cpu, to use it although there is a GPU")
    parser.add_argument("--prior", type=Path, action="append", default=[], help="more trials to start from")
    parser.add_argument("--pack", type=Path, metavar="OUT", help="measure nothing; compress FILE to OUT")
    options = parser.parse_args(arguments)
    sys.setswitchinterval(0.0005)  # Searching threads must not keep the builders waiting.
    if options.pack:
        archive.write(options.pack, trials := archive.read(options.file))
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
