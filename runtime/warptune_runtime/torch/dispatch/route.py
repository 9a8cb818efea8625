"""Sends each size of one kind of layer to a kernel or to PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warptune_runtime.errors import MissError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Coverage, Miss, Place, describe
from warptune_runtime.torch.dispatch.launcher import Callee, Launcher
from warptune_runtime.torch.dispatch.record import record_miss
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.ops.base import LayerKey
from warptune_schemas.arguments import size_places

SLOWER = "the kernel for this size is not faster than PyTorch's by min_speedup"
OTHER_SIZE = "its kernels were tuned for other sizes"
COMPILED = "a compiled layer"
ARGUMENT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)
"""What a call raises for tensors that its kernel cannot take."""


@dataclass(frozen=True)
class Absence:
    """Why a route has no kernel."""

    reason: str
    is_tunable: bool = False
    """Whether tuning would bring one, in which case `WARPTUNE_RECORD` lists the workload."""


class Route(Callee):
    def __init__(
        self, key: LayerKey, device: torch.device, choices: Sequence[Choice], coverage: Coverage,
        absence: Absence | None = None, batch_invariant: bool = False, is_host_bound: bool = False,
        overlaps: bool = True,
    ) -> None:  # fmt: skip
        """`choices` come best first, and `absence` explains a size that none of them covers."""
        self.key, self.device, self.choices, self.coverage = key, device, choices, coverage
        self.absence, self._batch_invariant, self._is_host_bound = absence, batch_invariant, is_host_bound
        self.layers = len(getattr(key.workload, "parts", ())) or 1
        """How many of the model's layers one call stands for."""
        self.workload = ranged = key.workload.up_to(1)
        self.first, self.output = ranged.inputs[0], ranged.output
        self.further_outputs = ranged.further_outputs
        counted = ranged.size_fields if ranged.has_formulas else ()
        self._size_places = tuple(size_places(ranged.inputs, counted).values())
        """With several sizes, the inputs and axes whose product is a call's size."""
        self.takes_strides = key.takes_strides
        self._sums_over_size = min(self.output.shape) > 0
        self._launchers = [Launcher(choice.kernel, overlaps, is_host_bound) for choice in choices]
        self.workspace_bytes = max((each.workspace_bytes for each in self._launchers), default=0)
        self.needs_workspace = any(each.needs_workspace for each in self._launchers)
        self._by_size: dict[int, Launcher | Miss] = {}
        with torch.inference_mode(False), private.without_dispatch_modes():
            self.constants = key.constants(device) if choices else None
        self.arranges = self.constants is not None or key.copies_weights

    def choice_at(self, size: int | None) -> Choice | None:
        """The one that runs this size, or else one that could. None stands for a size that varies."""
        able = [choice for choice in self.choices if choice.covers(size)]
        # A prediction claims every size, also those at which a measured kernel lost to PyTorch.
        able = [choice for choice in able if choice.is_measured] or able
        winners = [choice for choice in able if size is None or choice.wins(size)]
        return next(iter(winners + able), None)

    def pick(self, size: int) -> Launcher | Miss:
        if (found := self._by_size.get(size)) is None:
            choice = self.choice_at(size)
            if choice and (
                self.key.is_required or choice.wins(size) or (self._is_host_bound and choice.ties(size))
            ):
                found = self._launchers[self.choices.index(choice)]
            else:
                found = self._miss(size, choice)
            self._by_size[size] = found
        return found

    def _miss(self, size: int, choice: Choice | None) -> Miss:
        if choice:
            absence = Absence(SLOWER)
        elif any(not each.is_exact and size > each.limit for each in self.choices):
            absence = Absence(self.key.too_large, True)
        else:
            absence = self.absence or Absence(OTHER_SIZE, True)
        workload = self.workload.up_to(size)
        workload = workload if workload.has_formulas else workload.at(size)
        return Miss(absence.reason, workload, self.layers, self.key.is_optional, absence.is_tunable)

    def record(self, miss: Miss) -> None:
        if miss.is_tunable and miss.workload:
            record_miss(self.key, miss.workload.max_size, self._batch_invariant)

    def count(self, layer: Place, miss: Miss) -> None:
        """Count a call that PyTorch is about to run."""
        self.record(miss)
        if self.key.is_required:
            raise MissError(f"{describe(layer, miss)}. PyTorch cannot run a quantised layer")
        self.coverage.miss(layer, miss)

    def launch(self, inputs: Sequence[Tensor], out: Tensor, workspace: object) -> None:
        """Fill `out` from the key's flattened inputs, on a kernel or on PyTorch."""
        if self._size_places:
            size = math.prod([inputs[at].shape[axis] for at, axis in self._size_places])
        else:
            size = (inputs[0] if self._sums_over_size else out).shape[0]
        if not size:
            out.zero_()
            return
        launcher = self._by_size.get(size) or self.pick(size)
        if self._size_places and self.key.is_beyond(inputs):
            launcher = Miss(self.key.too_large, is_allowed=self.key.is_optional)
        if isinstance(launcher, Miss):
            self.count(COMPILED, launcher)
            private.without_interception(self.key.fallback, inputs, out)
            return
        if self.arranges:
            inputs = self.key.kernel_inputs(inputs, self.constants)
        if size > launcher.reach:
            launcher.launch_slices(inputs, out, workspace)
        else:
            launcher.launch(inputs, out, workspace)
        self.coverage.served += self.layers


class EagerRunner:
    """Runs a plan at once. An eager model waits for the host, so this leaves every check to the library."""

    op_name: str | None = None

    def __init__(self, route: Route, launcher: Launcher, size: int) -> None:
        self._route, self._launcher, self._size = route, launcher, size

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self._launcher.rows(tensor)

    def __call__(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        route = self._route
        out = self.launch(
            route.key.kernel_inputs(inputs, route.constants) if route.arranges else inputs, shape
        )
        if out is None:
            # The rows are too many for one launch, or a tensor needs a copy, or the result has another dtype.
            out = inputs[0].new_empty(shape, dtype=getattr(torch, route.output.dtype))
            flat = out if route.output.formulas else out.view(route.output.shape_at(self._size))
            route.launch(route.key.flatten(inputs), flat, self._launcher.kept_workspace(out))
        return out

    def launch(self, arguments: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        """Launch the kernel once on its own arguments. None, with nothing launched, if it refuses them."""
        launcher, out = self._launcher, arguments[0].new_empty(shape)
        try:
            launcher.run_folded(
                *arguments, out, launcher.kept_workspace(out) if launcher.needs_workspace else None
            )
        except ARGUMENT_ERRORS:
            return None
        self._route.coverage.served += self._route.layers
        return out
