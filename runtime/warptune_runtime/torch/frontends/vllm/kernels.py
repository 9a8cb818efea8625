"""The pack's kernels, as ops that vLLM can compile and capture."""

import functools
import hashlib
import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warptune_runtime.torch.dispatch.coverage import Counts, Coverage
from warptune_runtime.torch.dispatch.custom_op import name_of, publish, run_op
from warptune_runtime.torch.dispatch.record import record_miss
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import UNBOUNDED, Choice, KernelSource
from warptune_runtime.torch.ops.base import MAX_ROWS, LayerKey, NoPlanError
from warptune_runtime.torch.pack.source import PackSource

_RECORDED_SIZES = (1, 8, 16, 32, 64, 128, 256, 512)

_coverage = Coverage()
_op_names: set[str] = set()


def coverage() -> Counts:
    """Counts this process's calls of layers that have a kernel. A CUDA graph counts only at capture."""
    return _coverage.counts()


def checksum() -> str:
    """Of the kernels that layers have taken so far, and of the code that calls them."""
    return hashlib.sha256(repr(sorted(_op_names)).encode()).hexdigest()[:10]


def run(op_name: str, inputs: list[Tensor]) -> Tensor:
    if torch.compiler.is_compiling():
        out: Tensor = torch.ops.warptune.run.default(op_name, inputs)
        return out
    return run_op(op_name, inputs)


@dataclass(frozen=True, eq=False)
class Kernels:
    """Finds the kernels for one engine's layers."""

    device: torch.device
    batch_invariant: bool = False

    @functools.cached_property
    def _source(self) -> KernelSource:
        if not (path := os.environ.get("WARPTUNE_PACK")):
            return KernelSource()
        source = PackSource(path, self.batch_invariant)
        source.check_devices([self.device])
        return source

    @property
    def has_fusions(self) -> bool:
        workloads = (choice.kernel.workload for choice in self._source.choices)
        return not self.batch_invariant and any(each.further_outputs and each.span for each in workloads)

    def has(self, key: LayerKey) -> bool:
        return bool(self._source.find(key.workload, self.device))

    @functools.cache  # noqa: B019
    def op_name(self, key: LayerKey, overlaps: bool) -> str:
        """Load the kernels for this kind of layer. Raises `NoPlanError` if it has to stay with vLLM."""
        route = Route(key, self.device, self._choices(key), _coverage, overlaps=overlaps)
        for choice in route.choices:
            choice.kernel.open()
        _op_names.add(name := name_of(route, f"vllm {overlaps}"))
        # A graph from vLLM's cache calls the kernel without having been traced in this process.
        publish(name, route)
        return name

    def _choices(self, key: LayerKey) -> list[Choice]:
        found = self._source.find(key.workload, self.device)
        found = [choice for choice in found if choice.is_batch_invariant or not self.batch_invariant]
        # Without Inductor to fuse it, PyTorch's gate would cost more than a kernel ever loses by.
        takes_all = key.is_required or self.batch_invariant or key.workload.gated
        ranges = [choice for choice in found if not choice.is_exact and choice.covers(1)]
        if not (ranges if takes_all else found):
            if objection := self._source.refusals.get(key.workload):
                raise NoPlanError(objection)
            for size in _RECORDED_SIZES:
                record_miss(key, size, self.batch_invariant)
            has_pack = isinstance(self._source, PackSource)
            raise NoPlanError(
                f"the pack has no kernel for {key.workload.with_span(1, MAX_ROWS)}"
                if has_pack
                else "there is no pack"
            )
        if not (key.is_required or any(choice.spans for choice in found)):
            raise NoPlanError("its kernel is faster than PyTorch's at no size")
        widened = [replace(choice, spans=((1, UNBOUNDED),), limit=UNBOUNDED) for choice in ranges[:1]]
        return found + widened * bool(takes_all)
