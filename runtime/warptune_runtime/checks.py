"""Says which argument of a call is wrong, and how.

A library checks its arguments itself, so a call comes here only to size its output or after a refusal.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warptune_runtime.errors import ArgumentError
from warptune_runtime.library import ffi
from warptune_schemas.arguments import DYNAMIC, Argument, size_places
from warptune_schemas.manifest import Manifest
from warptune_schemas.workload import Workload

GPU_ALIGNMENT = 16


@dataclass(frozen=True)
class _Seen:
    dtype: str
    shape: tuple[int, ...]
    device: str
    is_dense: bool
    address: int


def _see(name: str, value: Any) -> _Seen:
    if isinstance(value, np.ndarray):
        return _Seen(str(value.dtype), value.shape, "cpu", value.flags.c_contiguous, value.ctypes.data)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"{name} must be a tensor that supports DLPack, not {type(value).__name__}")
    try:
        tensor = ffi().from_dlpack(value.detach() if getattr(value, "requires_grad", False) else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be passed through DLPack: {error!s:.200}") from None
    device = str(tensor.device).replace("cuda_host", "cpu").replace("cpu:0", "cpu")
    shape = tuple(tensor.shape)
    is_dense = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(tensor.strides)
    )
    # The tvm_ffi that vLLM pins does not give an address. The library then reports a bad alignment itself.
    address = getattr(value if hasattr(value, "data_ptr") else tensor, "data_ptr", int)()
    return _Seen(str(tensor.dtype), shape, device, is_dense, address)


def check_count(manifest: Manifest, inputs: Sequence[Any]) -> None:
    names = [argument.name for argument in manifest.arguments[:-1]]
    if len(inputs) != len(names):
        hint = "; pass the output as out=" if len(inputs) == len(names) + 1 else ""
        raise ArgumentError(
            f"the kernel takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}{hint}"
        )


def check_arguments(manifest: Manifest, inputs: Sequence[Any], out: Any, workspace: Any) -> None:
    """Raise `ArgumentError` for the first fault. `out` and `workspace` may be None."""
    check_count(manifest, inputs)
    values = list(inputs) if out is None else [*inputs, out]
    pairs = list(zip(manifest.arguments, values, strict=False))
    seen = {argument.name: _see(argument.name, value) for argument, value in pairs}
    if workspace is not None:
        seen["workspace"] = _see("workspace", workspace)
    _check_placement(manifest, seen)
    m, arguments = DYNAMIC, manifest.arguments
    if (workload := manifest.record.workload).has_formulas:
        workload = _workload_of_call(workload, [seen[each.name].shape for each in arguments[:-1]])
        arguments = (*workload.inputs, workload.output)
    for argument in arguments[: len(pairs)]:
        m = _check_type(workload, argument, seen[argument.name], m)
    if workspace is not None:
        found = seen["workspace"]
        if found.dtype != "uint8" or math.prod(found.shape) < manifest.workspace_bytes:
            raise ArgumentError(
                f"workspace must be uint8 with at least {manifest.workspace_bytes} elements, "
                f"not {found.dtype} with {math.prod(found.shape)}"
            )


def _workload_of_call(workload: Workload, shapes: Sequence[Sequence[int]]) -> Workload:
    """Read the sizes of a workload that has several from its inputs' shapes."""
    inputs, ranges, sizes = workload.inputs, workload.ranges, {}
    for name, (at, axis) in size_places(inputs, ranges).items():
        argument, shape = inputs[at], list(shapes[at])
        if len(shape) != len(argument.shape):
            raise ArgumentError(f"{argument.name} must have shape {argument.shape_text()}, not {shape}")
        sizes[name], low, high = shape[axis], ranges[name].min, ranges[name].max
        if not low <= sizes[name] <= high:
            raise ArgumentError(f"{argument.name} has shape {shape}, and {name} must be from {low} to {high}")
    if (size := math.prod(sizes[name] for name in workload.size_fields)) > workload.max_size:
        raise ArgumentError(f"{workload.size_name} must be at most {workload.max_size}, not {size}")
    return workload.with_sizes(sizes)


def output_shapes(workload: Workload) -> Callable[[Sequence[Any]], tuple[int, ...]]:
    """Returns a function from the inputs of a workload with several sizes to its output's shape."""
    count = 1 + max(at for at, _ in size_places(workload.inputs, workload.ranges).values())

    @functools.lru_cache(maxsize=256)
    def shape_of(*shapes: tuple[int, ...]) -> tuple[int, ...]:
        return _workload_of_call(workload, shapes).output.shape

    return lambda inputs: shape_of(*[tuple(each.shape) for each in inputs[:count]])


def _check_placement(manifest: Manifest, seen: dict[str, _Seen]) -> None:
    kind = "cpu" if manifest.record.arch == "cpu" else "cuda"
    first_name, first = next(iter(seen.items()))
    for name, found in seen.items():
        if found.device.partition(":")[0] != kind:
            raise ArgumentError(
                f"{name} is on device {found.device}, and a kernel for {manifest.record.arch} needs {kind}"
            )
        if found.device != first.device:
            raise ArgumentError(f"{name} is on device {found.device}, and {first_name} on {first.device}")
        # The library itself says what is wrong with the strides of a tensor that may be a slice.
        if not found.is_dense and name not in manifest.record.workload.strided:
            raise ArgumentError(f"{name} must be contiguous, with row-major strides")
        if (
            kind == "cuda"
            and found.address % GPU_ALIGNMENT
            and name not in manifest.record.workload.broadcast
        ):
            raise ArgumentError(
                f"{name} must be aligned to {GPU_ALIGNMENT} bytes; copy it to get that alignment"
            )


def _check_type(workload: Workload, argument: Argument, found: _Seen, m: int) -> int:
    """Returns m, once an argument has shown it."""
    name = argument.name
    if found.dtype != argument.dtype:
        raise ArgumentError(f"{name} must have dtype {argument.dtype}, not {found.dtype}")
    if m == DYNAMIC and DYNAMIC in argument.shape and len(found.shape) == len(argument.shape):
        assert workload.span
        m = found.shape[argument.shape.index(DYNAMIC)]
        if not workload.span.min <= m <= workload.span.max:
            raise ArgumentError(
                f"{name} has shape {list(found.shape)}, "
                f"and {workload.dynamic_field} must be from {workload.span.min} to {workload.span.max}"
            )
    known = argument if m == DYNAMIC else argument.model_copy(update={"shape": argument.shape_at(m)})
    if widest := workload.broadcast.get(name):
        if len(found.shape) != len(widest) or any(
            a not in (1, b) for a, b in zip(found.shape, widest, strict=True)
        ):
            raise ArgumentError(f"{name} must broadcast to shape {list(widest)}, and has {list(found.shape)}")
    elif found.shape != known.shape:
        wanted = known.shape_text(workload.dynamic_field)
        raise ArgumentError(f"{name} must have shape {wanted}, not {list(found.shape)}")
    return m
