"""How good the tuner's choices are, and how long it takes, on workloads that its prior has not seen.

    python -m benchmarks.search.tuning FOLDER
    python -m benchmarks.search.tuning FOLDER --parts quality,range

FOLDER gets the figures in figures.jsonl, as each is known, and the searches' trials in trials.jsonl.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import mean

from benchmarks.kernels.dynamic import unpacked
from benchmarks.search.collect import Collector
from benchmarks.search.varied import EVERY_KIND, varied

from warptune.backend import open_backend
from warptune.jobs import Backend, fetch_kernel, tune_all
from warptune_schemas.job import JobOptions
from warptune_schemas.operation import Range
from warptune_schemas.trial import Candidate, Trial
from warptune_schemas.workload import Matmul, Workload
from warptune_tuner import devices, search
from warptune_tuner.devices import Slot
from warptune_tuner.kernels.space import identity
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.builder import Failure
from warptune_tuner.measure.runner import Runner

SEED, SEARCH_SEEDS, FEW_TRIALS = 4, (0, 1, 2), 8
LLAMA_3_8B = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16",
    "architectures": ["LlamaForCausalLM"],
}  # fmt: skip
TOY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}

Figures = Iterator[tuple[str, object]]


def fresh_workloads(slot: Slot, first: int, count: int) -> list[Workload]:
    known = {trial.workload for trial in search.shipped_trials(slot.device.arch)}
    return list(itertools.islice(varied(SEED, slot.device, known, EVERY_KIND), first, first + count))


def side_by_side(
    collector: Collector, workload: Workload, chosen: dict[object, list[Candidate]]
) -> dict[object, float]:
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
        name: max(
            (
                min(times.values()) / times[key]
                for key in (identity(each.schedule) for each in group)
                if key in times
            ),
            default=0.0,
        )
        for name, group in chosen.items()
    }


def shares(collector: Collector, workload: Workload, trials: int) -> dict[object, float]:
    """Of the best speed: for the prediction, a few trials, and each seed's search with the default budget."""
    chosen: dict[object, list[Candidate]] = {
        "predicted": search.predict(workload, collector.runner.device, collector.prior)
    }
    runs = {"few": (FEW_TRIALS, 0)} | {seed: (trials, seed) for seed in SEARCH_SEEDS}
    for name, (budget, seed) in runs.items():
        history: list[Trial] = []
        while batch := collector.propose(workload, history, trials=budget, seed=seed, stop_early=True):
            history += collector.measure(batch)
        chosen[name] = search.finalists(workload, history)
    # The long search goes on from everything that the others found.
    everything = collector.history[workload]
    collector.search(workload, len({frozenset(each.schedule.items()) for each in everything}) + trials, 0.25)
    chosen["long"] = search.finalists(workload, everything)
    return side_by_side(collector, workload, chosen)


def quality(slot: Slot, options: argparse.Namespace) -> Figures:
    found, path = {}, options.folder / "trials.jsonl"
    path.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as cache, Runner(slot, cache) as runner:
        runner.warm()
        known, jobs = search.shipped_trials(slot.device.arch), 8 if slot.device.is_gpu else 1
        with closing(Collector(runner, path, known, jobs, learn=False)) as collector:
            collector.refit()

            def work(workload: Workload) -> None:
                found[workload] = shares(collector, workload, options.trials or search.DEFAULT_TRIALS)

            collector.each(work, fresh_workloads(slot, 0, options.count))
    for workload, own in found.items():
        yield f"  {workload}", own
    for name, label in (("predicted", "0 trials"), ("few", f"{FEW_TRIALS} trials")):
        values = [own[name] for own in found.values()]
        yield f"Share of the best speed at {label}: mean, worst", [mean(values), min(values)]
    yield (
        f"The default budget, worst of {len(SEARCH_SEEDS)} seeds on each of {len(found)} workloads",
        min(own[seed] for own in found.values() for seed in SEARCH_SEEDS),
    )


def timed(backend: Backend, workloads: list[Workload], job: JobOptions) -> tuple[float, list]:
    start = time.monotonic()
    results = tune_all(backend, workloads, job, progress=False)
    seconds = time.monotonic() - start
    if errors := [f"{workloads[each.index]}: {each.error}" for each in results if each.error]:
        sys.exit("\n".join(errors))
    return seconds, [each.record for each in results]


def warmed(backend: Backend, slot: Slot, options: argparse.Namespace) -> JobOptions:
    """A first job waits for the prior's fit, the builders and PyTorch. The `model` part includes those."""
    first = Matmul(m=Range(min=1, max=64), n=64, k=64, dtype="float16")
    timed(backend, [first], JobOptions(trials=1, arch=slot.device.arch))
    return JobOptions(trials=options.trials, arch=slot.device.arch)


def file(slot: Slot, options: argparse.Namespace) -> Figures:
    with open_backend() as backend:
        job = warmed(backend, slot, options)
        seconds, _ = timed(backend, fresh_workloads(slot, options.count, options.count), job)
    yield "Seconds for each new workload, in a file of them", seconds / options.count


def awkward_sizes(top: int) -> list[int]:
    """Just past the multiples of common tiles, where another row of tiles is nearly empty."""
    rows = (8, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048, 3072, 4096, 6144)
    return [size + 1 for size in rows if size < top]


def span(slot: Slot, options: argparse.Namespace) -> Figures:
    top, n, k = (8192, 5120, 3328) if slot.device.is_gpu else (40, 80, 52)
    workload = Matmul(m=Range(min=1, max=top), n=n, k=k, dtype="bfloat16")
    with open_backend() as backend:
        seconds, [record] = timed(backend, [workload], warmed(backend, slot, options))
        bundle = fetch_kernel(backend, record).bundle
    yield f"Seconds for a range of m from 1 to {top}", seconds
    speedups = {}
    with tempfile.TemporaryDirectory() as scratch, Runner(slot, scratch) as runner:
        built, never = unpacked(bundle, Path(scratch)), threading.Event()
        for size in awkward_sizes(top):
            contest = runner.run("contest", workload.at(size), [built], True, cancel=never, extra_seconds=120)
            if isinstance(contest, Failure):
                sys.exit(f"{workload.at(size)}: {contest.reason}")
            if contest.vendor_us:
                speedups[size] = contest.vendor_us / contest.timings[0].latency_us
    yield "  By size", speedups
    yield "That range's worst size, as vendor time over ours", min(speedups.values(), default=None)


def model(slot: Slot, options: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_8B | ({} if slot.device.is_gpu else TOY)))
        command = [sys.executable, "-m", "warptune", "tune", folder, "--pack", f"{folder}/model.pack"]
        command += ["--arch", slot.device.arch] + ["--max-rows", "16"] * (not slot.device.is_gpu)
        command += ["--trials", str(options.trials)] * bool(options.trials)
        start = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    yield "Seconds for a pack of Llama 3 8B, from an empty database", time.monotonic() - start


PARTS: dict[str, Callable[[Slot, argparse.Namespace], Figures]] = {
    "quality": quality, "file": file, "range": span, "model": model,
}  # fmt: skip


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", default=",".join(PARTS), help="which to measure (%(default)s)")
    parser.add_argument("--count", type=int, default=20, help="workloads for `quality` and for `file`")
    parser.add_argument("--trials", type=int, help="in place of the default budget, to rehearse")
    parser.add_argument("--arch", help="cpu, to rehearse on small shapes")
    options = parser.parse_args(arguments)
    if unknown := set(parts := options.parts.split(",")) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    slots = devices.local_slots(options.arch) or sys.exit(f"this host has no {options.arch} device")
    options.folder.mkdir(parents=True, exist_ok=True)
    sys.setswitchinterval(0.0005)  # Searching threads must not keep the builders waiting.
    for name in ("WARPTUNE_SERVER", "WARPTUNE_DATABASE_URL"):
        os.environ.pop(name, None)
    with (options.folder / "figures.jsonl").open("a", buffering=1) as lines:
        for part in parts:
            with tempfile.TemporaryDirectory() as os.environ["WARPTUNE_HOME"]:
                for name, value in PARTS[part](slots[0], options):
                    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 3))
                    row = {"device": slots[0].device.name, "figure": name.strip(), "value": rounded}
                    print(json.dumps(row), file=lines)
                    print(f"{name}: {rounded}", flush=True)


if __name__ == "__main__":
    main()
