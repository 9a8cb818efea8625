"""Whole models: eager, under `torch.compile` with freezing, and under our backend, each as one CUDA graph.

    python -m benchmarks.models.compiled [NAME ...] [--trials N] [--max-autotune] [--together] [--toy]
    python -m benchmarks.models.compiled [NAME ...] --packs FOLDER [--serve]

"same attention" is `torch.compile` after the changes that our backend makes to calls of attention, and so is
"max-autotune". Its search can choose worse under --together, where it shares the host.
--packs saves each model's pack. With --serve it runs those packs instead, which needs only the runtime.
A difference is the largest one from the eager output, over that output's largest value. Its median is
over the batch: with random weights, rounding sends some tokens to other experts.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from benchmarks.models.timing import DEVICE, medians, replayer, synchronize
from tests.torch.architectures import CASES, Case, Scale
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import compile_fx
from torch._inductor.runtime.benchmarking import benchmarker

from warptune_runtime.torch import compiled_report, save_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends.backend import compile_graph
from warptune_runtime.torch.passes.attention_calls import simplify_attention

OURS = "warptune"
_PATIENCE_S = 1800
_LONG_MS = 40
"""A step that takes eager PyTorch longer than this needs no repeats within a round."""


class Contender(NamedTuple):
    backend: Callable[..., Any]
    freezes: bool = True
    is_ours: bool = False


class Turns(NamedTuple):
    """Models compile side by side, and then have the GPU one at a time."""

    compiled: Any
    gpu: Any


def _simplified(graph: Any, inputs: Any, **settings: Any) -> Any:
    simplify_attention(graph.graph)
    graph.recompile()
    return compile_fx(graph, inputs, **settings)


def contenders_for(name: str, options: argparse.Namespace) -> dict[str, Contender]:
    if options.serve:
        return {OURS: _ours({"pack": options.packs / f"{name}.pack", "quiet": not options.verbose})}
    found = {"compile": Contender(compile_fx)}
    if not name.startswith(("resnet", "unet", "convnext")):
        found["same attention"] = Contender(_simplified)
    if options.max_autotune:
        patches = list_mode_options("max-autotune-no-cudagraphs")
        found["max-autotune"] = Contender(partial(_simplified, config_patches=patches))
    ours = {"trials": options.trials, "min_speedup": options.min_speedup, "quiet": not options.verbose}
    return found | {OURS: _ours(ours)}


def _ours(options: dict[str, Any]) -> Contender:
    return Contender(partial(compile_graph, options=options), freezes=False, is_ours=True)


class _CompiledError(Exception):
    """Ends a first call before it runs anything."""


def compiled(case: Case, contender: Contender) -> Callable[[], torch.Tensor]:
    may_run = False

    def backend(graph: Any, inputs: Any) -> Callable[..., Any]:
        function = contender.backend(graph, inputs)

        def run(*args: Any) -> Any:
            if not may_run:
                raise _CompiledError
            return function(*args)

        return run

    model = case.quantised if contender.is_ours and case.quantised else case.model
    call = partial(case.run, torch.compile(model, backend=backend, fullgraph=True, dynamic=False))
    with inductor_config.patch(freezing=contender.freezes), contextlib.suppress(_CompiledError):
        call()
    may_run = True
    return call


def kernel_times(replay: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    """Microseconds by kernel. Launches overlap, so each is charged from the end of the one before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            replay()
        synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    times: Counter[str] = Counter()
    # The first replay starts on an idle GPU.
    skipped = len(events) // repeats
    for before, event in zip(events[skipped - 1 :], events[skipped:], strict=False):
        times[event.name] += (event.time_range.end - before.time_range.end) / (repeats - 1)
    return dict(times.most_common())


def measure(calls: dict[str, Callable[[], torch.Tensor]]) -> dict[str, Any]:
    replays = {name: replayer(call) for name, call in calls.items()}
    expected = replays["eager"]().clone()
    outs = {name: replay().clone() for name, replay in replays.items()}
    repeats = 1 if DEVICE == "cpu" or medians(replays, 1, 1)["eager"] > _LONG_MS else 10
    result = {
        "difference": {name: difference(out, expected) for name, out in outs.items()},
        "median_difference": {
            name: statistics.median(map(difference, out, expected)) for name, out in outs.items()
        },
        "ms": medians(replays, rounds=20, repeats=repeats),
        "coverage": compiled_report().coverage(),
    }
    if DEVICE == "cuda":
        result["kernels"] = {
            name: kernel_times(replay) for name, replay in replays.items() if name != "eager"
        }
        result["ms_with_no_graph"] = medians(calls, rounds=5, repeats=min(3, repeats))
    return result


@contextlib.contextmanager
def _autotuning_in_turn(gpu: Any) -> Iterator[None]:
    benchmark = benchmarker.benchmark_gpu

    def in_turn(function: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
        function()  # A first call may compile, for which no other model should wait.
        with gpu:
            return benchmark(function, *args, **kwargs)

    with mock.patch.object(benchmarker, "benchmark_gpu", in_turn):
        yield


@contextlib.contextmanager
def _then_wait_for_all(turns: Turns) -> Iterator[None]:
    try:
        yield
    finally:
        turns.compiled.wait(_PATIENCE_S)


def run(name: str, options: argparse.Namespace, turns: Turns) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    contenders, seconds = contenders_for(name, options), {}
    if options.max_autotune and DEVICE == "cuda":
        # Until its processes are up, Inductor compiles candidates in threads, one at a time.
        AsyncCompile.wait_pool_ready()

    def add(titles: list[str]) -> None:
        for title in titles:
            start = time.monotonic()
            calls[title] = compiled(case, contenders[title])
            if title == "max-autotune":
                # Its first call goes on searching, which is mostly compiling.
                calls[title]()
            seconds[title] = round(time.monotonic() - start)
            print(f"{name}: {title} took {seconds[title]} s to compile", file=sys.stderr, flush=True)

    with _then_wait_for_all(turns):
        # The tuner does not take turns with Inductor's own search.
        with _then_wait_for_all(turns) if options.max_autotune else contextlib.nullcontext():
            with torch.device(DEVICE):
                case = options.cases[name](Scale(options.layers, options.toy))
            calls = {"eager": partial(case.run, case.model)}
            with _autotuning_in_turn(turns.gpu):
                add([title for title, each in contenders.items() if not each.is_ours])
        add([title for title, each in contenders.items() if each.is_ours])
    with turns.gpu:
        result = {"name": name, "compile_seconds": seconds, **measure(calls)}
        print(row(result), flush=True)
        if options.packs and not options.serve:
            save_pack(case.quantised or case.model, options.packs / f"{name}.pack")
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(result), file=file)


def row(result: dict[str, Any]) -> str:
    ms, differences = result["ms"], result["difference"]
    cells = [f"{name} {time:.3f} ms, {time / ms[OURS]:.2f}x" for name, time in ms.items()]
    cells.append(
        "difference "
        + ", ".join(f"{name} {differences[name]:.2g}" for name in ("compile", OURS) if name in ms)
    )
    if kernels := result.get("kernels", {}).get(OURS):
        others = sum(time for name, time in kernels.items() if not name.startswith(OURS))
        cells.append(f"{others / sum(kernels.values()):.0%} outside our kernels")
    return f"{result['name']}: {'; '.join(cells)}"


def main(
    words: Sequence[str] | None = None,
    cases: dict[str, Callable[[Scale], Case]] = CASES,
    description: str = __doc__,
) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(cases)}")
    parser.add_argument("--trials", type=int, help="for each workload")
    parser.add_argument("--layers", type=int, default=4, help="of a language model; default: %(default)s")
    parser.add_argument("--min-speedup", type=float, default=1.0, help="0 swaps every layer")
    parser.add_argument("--max-autotune", action="store_true", help="time that mode of torch.compile too")
    parser.add_argument("--together", action="store_true", help="compile all at once; set WARPTUNE_SERVER")
    parser.add_argument("--out", type=Path, help="append each model's times and profiles to this JSONL file")
    parser.add_argument("--verbose", action="store_true", help="print what became of each layer")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try this script on a CPU")
    parser.add_argument("--packs", type=Path, metavar="FOLDER", help="save each model's pack here")
    parser.add_argument("--serve", action="store_true", help="time the packs of --packs, beside eager only")
    options = parser.parse_args(words, argparse.Namespace(cases=cases))
    if options.serve and not options.packs:
        parser.error("--serve needs --packs")
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"there is no model {', '.join(unknown)}; there are {', '.join(cases)}")
    names, context = options.names or list(cases), multiprocessing.get_context("spawn")
    print(
        f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}",
        flush=True,
    )
    failed = []
    for group in [names] if options.together else [[name] for name in names]:
        turns = Turns(context.Barrier(len(group)), context.RLock())
        processes = [context.Process(target=run, name=name, args=(name, options, turns)) for name in group]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        failed += [process.name for process in processes if process.exitcode]
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
