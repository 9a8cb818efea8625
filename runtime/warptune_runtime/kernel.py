"""A bundle as a function."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warptune_runtime.checks import check_arguments, check_count, output_shapes
from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.errors import ArgumentError, CheckError
from warptune_runtime.library import Run, ffi, library_function, open_library
from warptune_runtime.memory import allocate, is_torch, onto_device, workspaces
from warptune_runtime.saving import write_atomically
from warptune_schemas.arguments import DYNAMIC, Argument
from warptune_schemas.bundle import Bundle, BundleError, pack_bundle, read_bundle
from warptune_schemas.preparing import prepare, prepare_experts, split_prepared
from warptune_schemas.record import KernelRecord
from warptune_schemas.weights import LAYOUT_VERSION
from warptune_schemas.workload import Workload


class Kernel:
    """A tuned kernel: `out = kernel(a, b)`, or `kernel(a, b, out=out)`.

    It takes DLPack tensors, and runs on the current stream of PyTorch's. Threads may share it.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.manifest = bundle.manifest
        self.record: KernelRecord = self.manifest.record
        self.workload: Workload = self.record.workload
        self.arguments: tuple[Argument, ...] = self.manifest.arguments
        """The inputs in calling order, then the output."""
        self.workspace_bytes: int = self.manifest.workspace_bytes
        self._launch = self._launch_on_cpu if self.record.arch == "cpu" else self._launch_on_gpu
        self._dtypes = [numpy_dtype(argument.dtype) for argument in self.arguments]
        self._m_axis = self.arguments[0].shape.index(DYNAMIC) if DYNAMIC in self.arguments[0].shape else None
        self._further_places = self.workload.further_places
        self._run: Run = self._open_and_run
        self.output_shape = output_shapes(self.workload) if self.workload.has_formulas else None
        """With several sizes, a function from the inputs to the output's shape."""

    def __call__(self, *inputs: Any, out: Any = None, workspace: Any = None) -> Any:
        given = out
        try:
            if len(inputs) != len(self._dtypes) - 1:
                check_count(self.manifest, inputs)
            if out is None:
                out = self._new_output(inputs)
            self._launch(inputs, out, workspace)
        except (ArgumentError, CheckError):
            raise
        except Exception as refusal:
            # The library has refused before launching, or a value was no tensor. Find out which.
            try:
                check_arguments(self.manifest, inputs, given, workspace)
            except ArgumentError as error:
                raise error from None
            if isinstance(refusal, ValueError):
                old = self.workload.strided and "contiguous" in str(refusal) and not self.takes_row_strides
                hint = "; this kernel was built without row strides, so tune it again with force=True"
                raise ArgumentError(f"{refusal}{hint * bool(old)}") from None
            raise
        return out

    def prepare(self, codes: Any, scales: Any, zeros: Any = None) -> tuple[Any, ...]:
        """Quantised weights as the kernel takes them: `kernel(a, *kernel.prepare(codes, scales, zeros))`.

        They suit every kernel with the same `dtype`, weight format, n and k. With experts, each argument has
        a leading axis for them, and a `moe` takes one call for `gate_up` and one for `down`. With `parts`,
        it takes one part and gives one tensor, or the rows of all the parts and gives a tensor for each.
        """
        if not self.workload.prepared:
            raise ArgumentError(f"{self.workload} has no weight_dtype, so its weights need no preparing")
        if (version := self.manifest.weight_layout) != LAYOUT_VERSION:
            raise BundleError(
                f"this kernel takes weight layout {version}, and this warptune writes {LAYOUT_VERSION}"
            )
        try:
            prepared = prepare_inputs(self.workload, codes, scales, zeros)
            return tuple(onto_device(each, gpu=self.record.arch != "cpu") for each in prepared)
        except ValueError as error:
            raise ArgumentError(str(error)) from None

    def open(self) -> "Kernel":
        """Load the library now, not at the first call. Raises `BundleError` if it is for another machine.

        A kernel that has never run is checked first, and raises `CheckError` if it fails.
        """
        self._run = open_library(self.bundle)
        return self

    @functools.cached_property
    def takes_row_strides(self) -> bool:
        """Whether `a`, residuals and `out` may be column slices. Loads the library."""
        answer = library_function(self.bundle, "takes_row_strides")
        return bool(answer and answer())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the bundle as a zip, for `warptune.load`."""
        return write_atomically(Path(path), pack_bundle(self.manifest, self.bundle.files))

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.bundle,)

    def __repr__(self) -> str:
        latency = f", {self.record.latency_us:.2f} us" if self.record.latency_us else ""
        return f"<Kernel {self.workload} for {self.record.device} ({self.record.origin}{latency})>"

    def _open_and_run(self, *tensors: Any) -> None:
        self.open()._run(*tensors)

    def _new_output(self, inputs: Sequence[Any]) -> Any:
        first, output = inputs[0], self.arguments[-1]
        if self.output_shape:
            return allocate("out", self.output_shape(inputs), output.dtype, first)
        if self._m_axis is None:
            return allocate("out", output.shape, output.dtype, first)
        m = first.shape[self._m_axis]
        if m > self.workload.max_size:
            raise ValueError(f"m = {m} is out of range")
        return allocate("out", output.shape_at(m), output.dtype, first)

    def _launch_on_gpu(self, inputs: Sequence[Any], out: Any, workspace: Any) -> None:
        # A library that needs no workspace does not look at it.
        if workspace is None and self.workspace_bytes:
            if is_torch(out) and out.is_cuda:
                workspace = workspaces.beside_torch(self.workspace_bytes, out)
            else:
                workspace = allocate("workspace", (self.workspace_bytes,), "uint8", out)
        self._run(*inputs, out, workspace)

    def _launch_on_cpu(self, inputs: Sequence[Any], out: Any, workspace: Any) -> None:
        target = out
        for at in self._further_places:
            if isinstance(inputs[at], np.ndarray) and not inputs[at].flags.behaved:
                raise ArgumentError(f"{self.arguments[at].name} must be writable, and aligned to its items")
        if isinstance(out, np.ndarray):
            flags = out.flags
            if not flags.writeable:
                raise ArgumentError("out is read-only")
            if not flags.aligned and flags.c_contiguous:
                target = out.copy()
        # A library that takes slices tells by itself whether they overlap.
        for argument, value in () if self.takes_row_strides else zip(self.arguments, inputs, strict=False):
            if _overlap(value, out) and not (argument.name.startswith("residual") and _same(value, out)):
                raise ArgumentError(f"out must not overlap {argument.name}")
        if workspace is None:
            workspace = workspaces.beside_numpy(self.workspace_bytes)
        elif isinstance(workspace, np.ndarray) and not workspace.flags.writeable:
            raise ArgumentError("workspace is read-only")
        self._run(*map(_for_cpu, (*inputs, target), self._dtypes), workspace)
        if target is not out:
            out[...] = target


def prepare_inputs(workload: Workload, codes: Any, scales: Any, zeros: Any = None) -> list[Any]:
    """Whichever of the workload's quantised inputs has the shape of `codes`, or all the parts that do."""
    assert workload.weights
    if not workload.routed and len(workload.prepared) == 1:
        return [prepare(workload.weights, codes, scales, zeros)]
    layouts = {
        (*workload.inputs[at].shape[:-3], each.n, each.k): each for at, each in workload.prepared.items()
    }
    if not workload.routed:
        layouts[workload.weights.n, workload.weights.k] = workload.weights
    if (shape := tuple(getattr(codes, "shape", ()))) not in layouts:
        raise ValueError(
            f"codes must have shape {' or '.join(map(str, map(list, layouts)))}, not {list(shape)}"
        )
    if workload.routed:
        return [prepare_experts(layouts[shape], codes, scales, zeros)]
    prepared = prepare(layouts[shape], codes, scales, zeros)
    if layouts[shape] != workload.weights:
        return [prepared]
    return split_prepared(prepared, list(workload.prepared.values()))


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.ctypes.data == second.ctypes.data and first.shape == second.shape
    if is_torch(first) and is_torch(second):
        return bool(first.data_ptr() == second.data_ptr() and first.shape == second.shape)
    return first is second


def _overlap(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return (first.base is not None or second.base is not None) and np.may_share_memory(first, second)
    if is_torch(first) and is_torch(second):
        return bool(-second.nbytes < second.data_ptr() - first.data_ptr() < first.nbytes)
    return False


def _for_cpu(value: Any, dtype: np.dtype[Any]) -> Any:
    """What the library can take for this tensor. It would take the bits of any unsigned type as bfloat16."""
    is_extension = dtype.isbuiltin != 1
    if not isinstance(value, np.ndarray):
        if is_extension and dtype.name not in str(value.dtype):
            raise ValueError(f"a tensor must have dtype {dtype}")
        return value
    if value.dtype != dtype:
        raise ValueError(f"an array must have dtype {dtype}")
    if is_extension:
        value = value.view(np.uint16 if dtype.itemsize == 2 else np.uint8)
    flags = value.flags
    if flags.behaved:
        return value
    if not flags.aligned:
        return value.copy() if flags.c_contiguous else value
    # Only DLPack 1.0 can say that an array is read-only.
    return ffi().from_dlpack(value.__dlpack__(max_version=(1, 0)))


def load(source: bytes | str | os.PathLike[str]) -> Kernel:
    """Load a bundle: a zip, its bytes, or the folder that it unpacks to.

    A bundle holds native code, so load only those that you trust.
    """
    return Kernel(read_bundle(source)).open()
