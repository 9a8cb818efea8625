"""The custom op through which PyTorch, eager or compiled, calls a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warptune.runtime.checks import GPU_ALIGNMENT
from warptune.runtime.kernel import Kernel
from warptune_schemas.arguments import DYNAMIC

_kernels: dict[str, Kernel] = {}

# Not `torch.library.custom_op`, whose wrappers cost more host time than many a kernel takes.
_library = torch.library.Library("warptune", "DEF")
_library.define("run(str kernel, Tensor[] inputs) -> Tensor")


def _new_output(kernel_id: str, inputs: Sequence[Any]) -> Any:
    arguments, first = _kernels[kernel_id].arguments, inputs[0]
    shape = [
        first.shape[arguments[0].shape.index(DYNAMIC)] if extent == DYNAMIC else extent
        for extent in arguments[-1].shape
    ]
    return first.new_empty(shape, dtype=getattr(torch, arguments[-1].dtype))


def _run(kernel_id: str, inputs: Sequence[Any]) -> Any:
    kernel = _kernels[kernel_id]
    # A compiler is free to hand over other strides and offsets than the eager model would.
    dense = [
        tensor
        if tensor.is_contiguous() and tensor.data_ptr() % GPU_ALIGNMENT == 0
        else tensor.clone(memory_format=torch.contiguous_format)
        for tensor in inputs
    ]
    # torch.compile's CUDA graphs forbid an allocation that outlives the call, as a kept workspace does.
    workspace = (
        inputs[0].new_empty(kernel.workspace_bytes, dtype=torch.uint8) if kernel.workspace_bytes else None
    )
    return kernel(*dense, out=_new_output(kernel_id, inputs), workspace=workspace)


_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("warptune::run", _new_output, lib=_library)


def register(kernel: Kernel) -> str:
    """The name by which `torch.ops.warptune.run` knows the kernel, for the life of the process."""
    _kernels.setdefault(kernel.record.id, kernel.open())
    return kernel.record.id


def as_op(kernel: Kernel) -> Callable[..., Any]:
    """The kernel as a function of tensors that `torch.compile` can trace. It has no gradient."""
    kernel_id = register(kernel)
    return lambda *inputs: torch.ops.warptune.run(kernel_id, list(inputs))
