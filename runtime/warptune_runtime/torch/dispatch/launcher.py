"""A kernel as PyTorch calls it: on tensors of any strides and alignment, and on any number of rows."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from warptune_runtime.checks import GPU_ALIGNMENT
from warptune_runtime.kernel import Kernel
from warptune_runtime.library import Run, library_function, open_library
from warptune_runtime.memory import workspaces
from warptune_schemas.arguments import DYNAMIC, Argument
from warptune_schemas.formula import FUNCTIONS, Functions, Length, evaluate
from warptune_schemas.workload import Workload


class Callee(ABC):
    """What a compiled graph can call."""

    workload: Workload
    first: Argument
    output: Argument
    further_outputs: Sequence[Argument] = ()
    workspace_bytes: int
    needs_workspace: bool
    takes_strides = False

    @abstractmethod
    def launch(self, inputs: Sequence[Tensor], out: Tensor, workspace: object) -> None: ...

    @functools.cached_property
    def _output_lengths(self) -> tuple[Length, ...]:
        return self.workload.output_lengths

    def out_shape(self, first_shape: Sequence[int], functions: Functions = FUNCTIONS) -> list[int]:
        """The sizes may be symbolic, with `functions` to suit."""
        if self.first.formulas:
            sizes = dict(zip(self.first.formulas, first_shape, strict=True))
            return [evaluate(length, sizes, functions) for length in self._output_lengths]
        size = first_shape[self.first.shape.index(DYNAMIC)] if DYNAMIC in self.first.shape else 0
        return [size if extent == DYNAMIC else extent for extent in self.output.shape]


class Launcher(Callee):
    """Takes a kernel's inputs in calling order. It loads the library at the first launch."""

    def __init__(self, kernel: Kernel, overlaps: bool = True, is_host_bound: bool = False) -> None:
        """Without `overlaps`, a GPU kernel starts only after all earlier work in its stream has ended.

        With `is_host_bound`, that goes for a matmul outside a CUDA graph, as overlapping costs the host time.
        """
        self._is_host_bound = is_host_bound
        self.kernel, self.workload, self._overlaps = kernel, kernel.workload, overlaps
        self.first, self.output = kernel.arguments[0], kernel.arguments[-1]
        self.reach = kernel.workload.max_size
        """The greatest size of one launch."""
        self.workspace_bytes = kernel.workspace_bytes
        self._is_on_cpu = kernel.record.arch == "cpu"
        self.needs_workspace = self._is_on_cpu or self.workspace_bytes > 0

    @functools.cached_property
    def run(self) -> Run:
        """The library's own function, which raises ValueError for a wrong argument before it launches."""
        serial = None if self._overlaps else library_function(self.kernel.bundle, "run_serial")
        return serial or (self._folded if self._is_host_bound else None) or open_library(self.kernel.bundle)

    @functools.cached_property
    def run_folded(self) -> Run:
        """The same, for a matmul's tensors with any leading axes, if the bundle has that."""
        return self._folded or self.run

    @property
    def _folded(self) -> Run | None:
        return library_function(self.kernel.bundle, "run_folded") if self.workload.op == "matmul" else None

    def kept_workspace(self, out: Tensor) -> object:
        if self._is_on_cpu:
            return workspaces.beside_numpy(self.workspace_bytes)
        return workspaces.beside_torch(self.workspace_bytes, out) if self.workspace_bytes else None

    def launch(self, inputs: Sequence[Tensor], out: Tensor, workspace: object) -> None:
        try:
            self.run(*inputs, out, workspace)
        except ValueError:
            # Either dense copies put it right, or `Kernel` says what is wrong.
            read = self.kernel.workload.further_places.start
            self.kernel(*map(_dense, inputs[:read]), *inputs[read:], out=out, workspace=workspace)

    def launch_slices(self, inputs: Sequence[Tensor], out: Tensor, workspace: object) -> None:
        """For a size beyond `reach`."""
        shapes = [argument.shape for argument in self.kernel.arguments[:-1]]
        for start in range(0, len(out), self.reach):
            rows = slice(start, start + self.reach)
            parts = [
                each[tuple(rows if extent == DYNAMIC else slice(None) for extent in shape)]
                for each, shape in zip(inputs, shapes, strict=True)
            ]
            self.launch(parts, target := _aligned(out[rows]), workspace)
            if target.data_ptr() != out[rows].data_ptr():
                out[rows] = target

    def rows(self, x: Tensor) -> Tensor:
        """A matmul's input as a matrix that the kernel can read, with no copy for a slice of columns."""
        rows = x.reshape(-1, x.shape[-1])
        pitch, step = rows.stride()
        is_aligned = (pitch * rows.element_size() | rows.data_ptr()) % GPU_ALIGNMENT == 0
        is_slice = step == 1 and pitch >= rows.shape[1] and is_aligned and self.kernel.takes_row_strides
        return rows if is_slice else rows.contiguous()


def _aligned(out: Tensor) -> Tensor:
    return torch.empty_like(out) if out.data_ptr() % GPU_ALIGNMENT else out


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % GPU_ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
