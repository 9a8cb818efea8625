"""A pack as a source of kernels."""

import os
from collections.abc import Iterable, Sequence

import torch

from warptune_runtime.errors import PackError
from warptune_runtime.torch.dispatch.source import Choice, KernelSource, family_of, hardware_of, runs_on
from warptune_runtime.torch.pack.file import read_pack
from warptune_schemas.bundle import this_host
from warptune_schemas.device import Device
from warptune_schemas.workload import Matmul


class PackSource(KernelSource):
    missing = "the pack has no kernel for a layer of this shape, dtype and epilogue"

    def __init__(self, path: str | os.PathLike[str], batch_invariant: bool | None = None) -> None:
        """Where a layer has both kinds of kernel, the batch-invariant one runs, unless that is False."""
        pack = read_pack(path)
        self.path, self.aliases = path, pack.aliases
        prefers_invariant = batch_invariant is not False
        preferred = {
            layer
            for each in pack.choices
            if each.is_batch_invariant == prefers_invariant
            for layer in _layers(each)
        }
        super().__init__(
            each
            for each in pack.choices
            if each.is_batch_invariant == prefers_invariant or preferred.isdisjoint(_layers(each))
        )
        self.saved = pack.choices

    def check_devices(self, devices: Sequence[torch.device]) -> None:
        """Raise `PackError` unless some kernel runs on one of these."""
        if any(runs_on(choice.kernel, device) for choice in self.choices for device in devices):
            return
        held = dict.fromkeys(
            _describe(each.kernel.record.hardware, each.kernel.manifest.host) for each in self.choices
        )
        here = dict.fromkeys(
            _describe(own, this_host()) if (own := hardware_of(each)) else str(each) for each in devices
        )
        raise PackError(
            f"{self.path} has no kernels for {' or '.join(here)}, only for {' and '.join(held)}; "
            "move the model to its device first, or add this one with `warptune tune --pack`"
        )


def _layers(choice: Choice) -> Iterable[object]:
    """The layers that a kernel computes, however it joins and fuses them."""
    workload, arch = choice.kernel.workload, choice.kernel.record.arch
    if not isinstance(workload, Matmul):
        return [(arch, family_of(workload))]
    return [
        (arch, n, workload.k, workload.dtype, workload.weight_dtype) for n in workload.parts or [workload.n]
    ]


def _describe(device: Device, host: str) -> str:
    return f"{device.arch}, {device.key}" + f", on {host}" * (host != this_host())
