"""Check random schedules of random workloads, and the hard cases, on a GPU.

    python -m benchmarks.kernels.correctness --hard --matmul 200 --conv2d 100 --narrow 60 --planar 60

Each kernel passes a winner's full check. With PyTorch, each is also loaded as a bundle's library and compared
with `torch.nn.functional` in float64. `--keep DIR` saves a few libraries of each template and loader, and
`compute-sanitizer python -m benchmarks.kernels.correctness --replay DIR` runs those alone.
"""

import argparse
import collections
import json
import pickle
import random
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.random_cases import CONV_KINDS, KINDS, LLM_KINDS, random_schedule, random_workload

from warptune_schemas.errors import WrongResultError
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import parse_workload
from warptune_tuner import devices
from warptune_tuner.kernels.cuda.templates import TEMPLATES
from warptune_tuner.kernels.registry import templates
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.builder import Failure
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.library import Library
from warptune_tuner.measure.runner import Runner

_HARD_CASES = Path(__file__).parents[2] / "tests/hard-cases.json"
_KEPT_PER_KIND = 4


def candidates(options, device):
    rng = random.Random(options.seed)
    if options.hard:
        groups = json.loads(_HARD_CASES.read_text())
        for workload in (parse_workload(fields) for group in groups.values() for fields in group):
            for template in TEMPLATES:
                if schedule := random_schedule(rng, template, workload, device, moves=0):
                    yield "hard", Candidate(workload=workload, schedule=schedule)
    for kind in KINDS + CONV_KINDS + LLM_KINDS:
        left = getattr(options, kind)
        favourite = templates(True)[{"narrow": "stencil", "moe": "moe_wgmma"}.get(kind, "wgmma")]
        while left:
            workload = random_workload(rng, kind, scale=rng.choice((1, 3, 8)))
            template = rng.choice((favourite,) * 3 + TEMPLATES)
            if schedule := random_schedule(rng, template, workload, device):
                left -= 1
                yield kind, Candidate(workload=workload, schedule=schedule)


def sizes_of(workload):
    if workload.span:
        return sorted({workload.span.min, (workload.span.min + workload.span.max) // 2, workload.span.max})
    return []


def way_of_loading(candidate):
    schedule = candidate.schedule
    by_cp_async = schedule.get("cp_async", "none") != "none"
    return by_cp_async, schedule.get("streaming", False), bool(sizes_of(candidate.workload))


def check(options):
    slot, never = devices.local_slots()[0], threading.Event()
    passed, failed, by_torch, kept = (
        collections.Counter(),
        0,
        collections.Counter(),
        collections.defaultdict(list),
    )
    with tempfile.TemporaryDirectory() as cache, Runner(slot, cache) as runner:
        runner.warm()
        started = [(kind, each, runner.start([each])) for kind, each in candidates(options, slot.device)]
        deadline, worst = time.monotonic() + options.seconds, 0.0
        from tests.torch_reference import compare_with_torch

        for kind, candidate, batch in started:
            workload, name = candidate.workload, candidate.schedule["template"]
            answer = built = next(iter(batch.builds)).result()
            if isinstance(built, Built):
                answer = runner.run("verify", workload, built, sizes_of(workload), cancel=never, effort=4)
            try:
                if isinstance(answer, Failure):
                    raise WrongResultError(f"{answer.status}: {answer.reason}")
                if kind not in ("chain", *LLM_KINDS):
                    compare_with_torch(workload, built)
                    by_torch[kind] += 1
                passed[kind, name] += 1
                worst = max(worst, answer.error_to_bound)
            except WrongResultError as error:
                failed += 1
                print(f"FAILED {workload} {json.dumps(candidate.schedule)}\n  {error!s:.300}", flush=True)
                continue
            alike = kept[kind, name, way_of_loading(candidate)]
            if options.keep and kind != "hard" and len(alike) < _KEPT_PER_KIND:
                folder = shutil.copytree(built.folder, options.keep / f"{kind}-{name}-{passed[kind, name]}")
                alike.append((workload, name, Built(folder, built.workspace_bytes)))
            if time.monotonic() > deadline or failed >= options.most_failures:
                break
    if options.keep:
        (options.keep / "cases.pickle").write_bytes(
            pickle.dumps([case for cases in kept.values() for case in cases])
        )
    print(*(f"{kind} {name}: {count}" for (kind, name), count in sorted(passed.items())), sep="; ")
    print(f"also compared with PyTorch: {dict(by_torch)}; worst error {worst:.3f} of its bound")
    print(f"{passed.total()} passed, {failed} failed, of {len(started)}")
    return failed == 0 and passed.total() == len(started)


def replay(folder):
    """Every tensor is an allocation of its exact size, so that the sanitizer sees any overrun."""
    gpu, counts = Gpu(0), collections.Counter()
    for workload, name, built in pickle.loads((folder / "cases.pickle").read_bytes()):
        for m in sizes_of(workload) or [workload.max_size]:
            sizes = [
                *(each.bytes_at(m) for each in (*workload.inputs, workload.output)),
                built.workspace_bytes,
            ]
            memory = [Memory(size) for size in sizes]
            with Library(gpu, built, workload, m) as library:
                library.run([each.address for each in memory])
        counts[name] += 1
    print("replayed", dict(counts))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for kind in KINDS + CONV_KINDS + LLM_KINDS:
        parser.add_argument(f"--{kind}", type=int, default=0, metavar="COUNT")
    parser.add_argument(
        "--hard", action="store_true", help="tests/hard-cases.json, with every template that serves each"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--most-failures", type=int, default=20)
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    if options.replay:
        replay(options.replay)
    elif not check(options):
        sys.exit(1)


if __name__ == "__main__":
    main()
