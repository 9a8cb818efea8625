"""Where a kernel table gets its kernels."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from warptune_runtime.cards import local_gpus
from warptune_runtime.kernel import Kernel
from warptune_runtime.processor import can_run, cpu_device
from warptune_runtime.torch.ops.base import LayerKey, Rival
from warptune_runtime.verification.verdicts import needs_check, verdicts
from warptune_schemas.bundle import this_host
from warptune_schemas.device import Device
from warptune_schemas.several_sizes import SeveralSizes
from warptune_schemas.workload import Matmul, Workload

UNBOUNDED = 2**31
"""The limit of a kernel that serves every size, in as many launches as that takes."""
_TIE_US = 2.5
"""Between our kernels, a call of cuBLASLt costs an H100's host about ten times this more than one of ours."""


@dataclass(frozen=True)
class Choice:
    """A kernel, and the sizes at which it runs."""

    kernel: Kernel
    spans: tuple[tuple[int, int], ...]
    """The least and the greatest size of each run at which it is faster than PyTorch."""
    limit: int
    """The greatest size that it was tuned for. One beyond its workload's range takes several launches."""
    allow_tf32: bool | None = None
    reason: str = ""
    """How it compared with PyTorch, for a report."""
    speedup: float | None = None

    @property
    def is_exact(self) -> bool:
        return self.kernel.workload.span is None

    @property
    def is_measured(self) -> bool:
        return self.kernel.record.origin == "measured"

    @property
    def is_batch_invariant(self) -> bool:
        return bool(getattr(self.kernel.workload, "batch_invariant", False))

    def covers(self, size: int | None) -> bool:
        """Whether it can run this size, or with None, a size that varies."""
        workload = self.kernel.workload
        if size is None or workload.span is None:
            return size == workload.max_size if self.is_exact else True
        return workload.span.min <= size <= self.limit

    def wins(self, size: int) -> bool:
        return any(least <= size <= greatest for least, greatest in self.spans)

    def ties(self, size: int) -> bool:
        """Whether a plain matmul loses less time on the GPU at this size than it would save the host."""
        workload, record = self.kernel.workload, self.kernel.record
        if not isinstance(workload, Matmul) or workload.weights or workload.quantise_from:
            return False
        lost = {
            range(each.min, each.max + 1): each.latency_us - each.vendor.latency_us
            for each in record.buckets or ()
            if each.latency_us and each.vendor and not self.wins(each.max)
        }
        # If a size was given up where the kernel is faster, `min_speedup` asked for more than a tie.
        return min(lost.values(), default=0) >= 0 and any(
            size in span and loss_us < _TIE_US for span, loss_us in lost.items()
        )


@dataclass
class Request:
    """A kernel that a model needs."""

    key: LayerKey
    device: torch.device
    sizes: set[int] = field(default_factory=set)
    """Those that get the full search."""
    is_exact: bool = False
    """Whether no other sizes will come."""
    rival: Rival | None = None
    limit: int | None = None
    """The largest size to serve, unless the source's options name one."""
    batch_invariant: bool = False
    is_variant: bool = False
    """Whether it adds steps to a workload that is already tuned, so that a short search will do."""
    callers: Counter[str] = field(default_factory=Counter)
    """By name, how many of the model's layers call it. A kernel that is kept in reserve has none."""
    is_spare: bool = False
    """Whether it is only for sizes of image that no example has, and so is not worth a search."""


def family_of(workload: Workload) -> Workload:
    """What all the kernels that can serve one layer have in common."""
    if isinstance(workload, SeveralSizes) and workload.has_formulas:
        return workload.for_any_size()
    invariance = {"batch_invariant": False} if hasattr(workload, "batch_invariant") else {}
    return workload.model_copy(update={workload.dynamic_field: 1, **invariance})


def hardware_of(device: torch.device) -> Device | None:
    if device.type == "cuda":
        return local_gpus()[device.index]
    return cpu_device() if device.type == "cpu" else None


def runs_on(kernel: Kernel, device: torch.device) -> bool:
    own, built_for = hardware_of(device), kernel.record.hardware
    if own is None or kernel.manifest.host != this_host() or own.arch != built_for.arch:
        return False
    return own.is_gpu or can_run(built_for.isa)


def objections(kernels: Sequence[Kernel], device: torch.device) -> list[str | None]:
    """Why each of these kernels for the device must not run, if it failed the check of its first load."""
    bundles, is_gpu = [kernel.bundle for kernel in kernels], device.type == "cuda"
    if is_gpu and any(map(needs_check, bundles)) and not torch.cuda.is_current_stream_capturing():
        # The check's own process needs the memory that PyTorch holds and does not use.
        torch.cuda.empty_cache()
    found = verdicts(bundles, device.index if is_gpu else None)
    return [verdict.objection and f"its kernel {verdict.objection}" for verdict in found]


class KernelSource:
    """A fixed set of kernels, such as a pack's. A subclass may add to it on request."""

    can_tune = False
    missing = "no example called a layer of this shape, dtype, device and epilogue"
    """Why there is no kernel for a workload that was never requested."""

    def __init__(self, choices: Iterable[Choice] = ()) -> None:
        """Of two choices that serve the same size, the later is preferred."""
        self.choices: list[Choice] = []
        self.refusals: dict[Workload, str] = {}
        """By family, why a request brought no kernel."""
        self._families: dict[Workload, list[Choice]] = defaultdict(list)
        for choice in choices:
            self.add(choice)

    def add(self, choice: Choice) -> None:
        self.choices.append(choice)
        self._families[family_of(choice.kernel.workload)].append(choice)

    def fetch(self, requests: Sequence[Request]) -> None:
        """Add kernels for these, if it can."""

    def write_us(self, size_bytes: int, device: torch.device) -> float:
        """The time to fill a tensor of this size, or 0 if this source measures nothing."""
        return 0.0

    def find(self, workload: Workload, device: torch.device) -> list[Choice]:
        """The choices of this family, best first. Another card's are used only if this one has none."""
        found = self._families.get(workload, [])[::-1]
        if device.type != "meta":
            found = [each for each in found if runs_on(each.kernel, device) and self.passes(each, device)]
        if found and device.type == "cuda":
            own, other = local_gpus()[device.index].key, found[0].kernel.record.hardware.key
            if not (tuned_here := [choice for choice in found if choice.kernel.record.hardware.key == own]):
                warnings.warn(f"there are no kernels for {own}; using those for {other}", stacklevel=1)
            found = tuned_here or found
        return sorted(found, key=lambda choice: (not choice.is_measured, not choice.is_exact))

    def passes(self, choice: Choice, device: torch.device) -> bool:
        """Whether a kernel for this device may give results. If not, `refusals` says why."""
        kernels = [choice.kernel]
        if needs_check(choice.kernel.bundle):
            # Starting a check takes longer than checking a kernel, so the others come along.
            kernels += [each.kernel for each in self.choices if runs_on(each.kernel, device)]
        if objection := objections(kernels, device)[0]:
            self.refusals[family_of(choice.kernel.workload)] = objection
        return not objection

    def frozen(self) -> "KernelSource":
        """The same kernels, in a source that tunes no more and that the runtime alone can unpickle."""
        source = KernelSource(self.choices)
        source.refusals = dict(self.refusals)
        return source
