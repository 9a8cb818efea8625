"""Swaps tuned kernels into a model, where they are faster."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from warptune.backend import open_backend
from warptune.inputs.listing import Listing, Skipped
from warptune.runtime.kernel import Kernel
from warptune.runtime.library import local_gpus
from warptune.torch.ops import register
from warptune.torch.regions import LAYERS, Dispatcher, find_regions
from warptune.torch.running import Call, difference, inference_twin
from warptune.torch.sites import Candidate, Fused, find_sites
from warptune.tuning import checked, fetch_kernel, tune_all
from warptune_schemas.job import JobOptions
from warptune_schemas.workload import Workload

_BYPASSED = "PyTorch runs a fused kernel of its own in its place"


@dataclass(frozen=True)
class Decision:
    """What became of one layer, at one shape."""

    name: str
    workload: Workload | None
    swapped: bool
    reason: str
    speedup: float | None = None


@dataclass(frozen=True)
class Report:
    decisions: tuple[Decision, ...]
    difference: float
    """Between the two models' results on the example, as a fraction of the largest value."""

    @property
    def swapped(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.swapped]

    def __str__(self) -> str:
        first: dict[tuple[bool, str, str], str] = {}
        counts: Counter[tuple[bool, str, str]] = Counter()
        for decision in sorted(self.decisions, key=lambda decision: not decision.swapped):
            row = decision.swapped, f" ({decision.workload})" if decision.workload else "", decision.reason
            first.setdefault(row, decision.name)
            counts[row] += 1
        lines = [
            f"warptune swapped {len(self.swapped)} of {len(self.decisions)} layers; "
            f"on the example, results differ by {self.difference:.2g} of the largest value"
        ]
        for row, name in first.items():
            more = f" and {counts[row] - 1} more" if counts[row] > 1 else ""
            lines.append(f"  {'swapped' if row[0] else 'kept   '} {name}{more}{row[1]}: {row[2]}")
        return "\n".join(lines)


def optimize(
    module: Any,
    example_inputs: Any,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    min_speedup: float = 1.0,
    allow_tf32: bool | None = None,
    quiet: bool = False,
) -> Any:
    """A copy of `module` for inference, whose `Linear` and `Conv2d` layers run tuned kernels where faster.

    The copy shares the module's weights. It runs PyTorch's own code for inputs unlike the example's,
    and whenever a gradient is wanted. Its `warptune_report` says what was swapped, and is printed unless
    `quiet`. float32 layers are swapped only where PyTorch itself may round to tfloat32, or `allow_tf32`.
    """
    options = checked(JobOptions, trials=trials, seconds=seconds)
    model, call = inference_twin(module), Call.of(example_inputs)
    for part in model.modules():
        if isinstance(vars(part).get("forward"), Dispatcher):
            del part.forward
    expected = call(model)
    decisions, candidates = [], []
    for region in list(find_regions(model, call)):
        for found in find_sites(region):
            if isinstance(found, Skipped):
                decisions.append(Decision(found.name, None, False, found.reason))
            elif obstacle := _obstacle(found, allow_tf32):
                decisions.append(Decision(found.site.name, found.workload, False, obstacle))
            else:
                candidates.append(found)
    swaps = _swap(candidates, _kernels(candidates, options, quiet), min_speedup)
    actual, ran = _run_and_watch(model, call, [fused for _, fused in swaps if fused is not None])
    decisions += [
        decision if fused is None or fused in ran else replace(decision, swapped=False, reason=_BYPASSED)
        for decision, fused in swaps
    ]
    decisions += _unreached(model, {decision.name for decision in decisions})
    model.warptune_report = Report(tuple(decisions), difference(actual, expected))
    if not quiet:
        print(model.warptune_report, file=sys.stderr)
    return model


def _obstacle(candidate: Candidate, allow_tf32: bool | None) -> str | None:
    device = candidate.site.device
    if device.type not in ("cpu", "cuda"):
        return f"it runs on {device.type}"
    if allow_tf32 is None and candidate.workload.dtype == "tfloat32":
        setting = torch.backends.cudnn if candidate.workload.op == "conv2d" else torch.backends.cuda.matmul
        allow_tf32 = device.type == "cuda" and setting.allow_tf32
    if candidate.workload.dtype == "tfloat32" and not allow_tf32:
        return "float32 would be rounded to tfloat32; use a 16-bit dtype, or allow_tf32=True"
    return None


def _unreached(model: Any, reached: set[str]) -> list[Decision]:
    reason = "the example does not call it as a plain Linear or Conv2d"
    names = [name or "model" for name, part in model.named_modules() if isinstance(part, LAYERS)]
    return [Decision(name, None, False, reason) for name in names if name not in reached]


def _kernels(
    candidates: list[Candidate], options: JobOptions, quiet: bool
) -> dict[tuple[Any, str], Kernel | str]:
    """By device and workload key, a kernel or the reason why there is none."""
    kernels: dict[tuple[Any, str], Kernel | str] = {}
    for device in {candidate.site.device for candidate in candidates}:
        listing = Listing.of_model((c.site.name, c.workload) for c in candidates if c.site.device == device)
        gpu = local_gpus()[device.index] if device.type == "cuda" else None
        if gpu:
            # Work that is still queued would disturb the first measurements.
            torch.cuda.synchronize(device)
        target = options.model_copy(update={"arch": gpu.arch, "device": gpu.key} if gpu else {"arch": "cpu"})
        with open_backend() as backend:
            results = tune_all(
                backend, [entry.workload for entry in listing], target, False if quiet else None
            )
            for entry, result in zip(listing, results, strict=True):
                kernel = fetch_kernel(backend, result.record) if result.record else str(result.error)
                kernels[device, entry.workload.key] = kernel
    return kernels


def _swap(
    candidates: list[Candidate], kernels: dict[tuple[Any, str], Kernel | str], min_speedup: float
) -> list[tuple[Decision, Fused | None]]:
    decisions: list[tuple[Decision, Fused | None]] = []
    regions = {}
    gains: dict[str, tuple[float, str]] = {}
    for candidate in candidates:
        site, workload = candidate.site, candidate.workload
        kernel = kernels[site.device, workload.key]
        if isinstance(kernel, str):
            decisions.append((Decision(site.name, workload, False, kernel), None))
            continue
        fused, vendor = Fused(site, workload, register(kernel)), kernel.record.vendor
        if kernel.record.id not in gains:
            gains[kernel.record.id] = (
                (vendor.speedup, vendor.library) if vendor else (_race(candidate, fused), "PyTorch")
            )
        speedup, rival = gains[kernel.record.id]
        wins = speedup > min_speedup
        decision = Decision(site.name, workload, wins, f"{speedup:.2f}x the speed of {rival}", speedup)
        decisions.append((decision, fused if wins else None))
        if wins:
            site.swap(fused)
            regions[id(site.region)] = site.region
    for region in regions.values():
        region.graph.recompile()
        Dispatcher.install(region)
    return decisions


def _run_and_watch(model: Any, call: Call, parts: list[Fused]) -> tuple[Any, set[Fused]]:
    """The model's result, and those of `parts` that ran for it."""
    ran: set[Fused] = set()
    hooks = [part.register_forward_pre_hook(lambda part, _: ran.add(part)) for part in parts]
    result = call(model)
    for hook in hooks:
        hook.remove()
    return result, ran


def _race(candidate: Candidate, fused: Fused) -> float:
    """The speed-up over PyTorch in interleaved rounds, for a record with no vendor time."""
    site = candidate.site
    shapes = (site.x, site.out) if site.addition else (site.x,)
    inputs = [torch.ones_like(shape, device=site.device) for shape in shapes]
    with torch.no_grad():
        ours, theirs = (_timer(module, inputs) for module in (fused, site.unfused()))
        return statistics.median(theirs() / ours() for _ in range(7))


def _timer(module: Any, inputs: list[Any]) -> Callable[[], float]:
    def on_cpu() -> float:
        start = time.perf_counter()
        module(*inputs)
        return time.perf_counter() - start

    on_cpu()
    if not inputs[0].is_cuda:
        return on_cpu
    with torch.cuda.device(inputs[0].device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(10):
                module(*inputs)

    def on_gpu() -> float:
        torch.cuda.synchronize(inputs[0].device)
        start = time.perf_counter()
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize(inputs[0].device)
        return time.perf_counter() - start

    return on_gpu
