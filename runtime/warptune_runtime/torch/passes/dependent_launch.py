"""Dependent launch for the kernels that Inductor writes, so that ours start while those still run.

Inductor's own `triton.enable_pdl` waits only before touching a buffer of the very last kernel. Ours let their
successors start at once, so older kernels may be running too, and a kernel must wait before any access.
"""

import contextlib
import functools
import weakref
from typing import Any
from unittest import mock

import torch

from warptune_runtime.torch.private_inductor import ComboKernel, TritonKernel, TritonScheduling, V

_FIRST_CAPABILITY = (9, 0)
_PROLOGUE = ("tl.extra.cuda.gdc_launch_dependents()", "tl.extra.cuda.gdc_wait()")
_LEAST_SORTED = 32
_SETTINGS = _PROLOGUE, _LEAST_SORTED
"""What changes the generated code, and so belongs in the key of Inductor's cache."""
_COMBO_START = "\n    pid = tl.program_id(0)\n"


def _has_dependent_launch() -> bool:
    device = V.graph.get_current_device_or_throw()
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY


class _DependentKernel(TritonKernel):
    def codegen_static_numels(self, code: Any) -> None:
        """Inductor calls this at the top of a kernel's body."""
        super().codegen_static_numels(code)  # type: ignore[no-untyped-call]
        if self._overlaps():
            code.writelines(_PROLOGUE)

    def triton_meta_common(self) -> Any:  # type: ignore[override]
        meta: Any = super().triton_meta_common()
        return meta | {"launch_pdl": True} if self._overlaps() else meta

    def want_no_x_dim(self) -> bool:
        """A sort, such as a router's, gets a block for each row. Inductor may choose a far slower size."""
        is_by_row = self.persistent_reduction and len(self.numels) == 2
        is_long = V.graph.sizevars.statically_known_geq(self.features.reduction_numel, _LEAST_SORTED)
        is_sort = is_by_row and is_long and self.features.contains_op("sort")
        return bool(is_sort or super().want_no_x_dim())  # type: ignore[no-untyped-call]

    def _overlaps(self) -> bool:
        return _has_dependent_launch() and not self.cooperative_reduction


def _dependent_combo_kernels() -> contextlib.AbstractContextManager[object]:
    """A combo kernel joins independent ones, and Inductor writes it by other means."""
    write_kernel, write_decorator = ComboKernel.codegen_kernel, ComboKernel.jit_line

    def source(kernel: ComboKernel, *args: Any, **kwargs: Any) -> str:
        # This raises if the body starts otherwise, so no kernel can start early without its wait.
        head, body = write_kernel(kernel, *args, **kwargs).split(_COMBO_START, 1)
        prologue = "".join(f"\n    {line}" for line in _PROLOGUE) if _has_dependent_launch() else ""
        return head + prologue + _COMBO_START + body

    def decorator(kernel: ComboKernel, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(TritonKernel, "_enable_pdl_codegen", staticmethod(_has_dependent_launch)):
            return write_decorator(kernel, *args, **kwargs)

    return mock.patch.multiple(ComboKernel, codegen_kernel=source, jit_line=decorator)


def dependent_launches() -> contextlib.ExitStack:
    """Takes effect at once, and until the result is closed.

    Dynamo compiles one graph at a time, so no other compilation sees the change.
    """
    tag, changes = f"{torch.compiler.config.cache_key_tag} warptune {_SETTINGS}", contextlib.ExitStack()
    if TritonScheduling.kernel_type is _DependentKernel:
        return changes
    changes.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
    changes.enter_context(mock.patch.object(TritonScheduling, "kernel_type", _DependentKernel))
    changes.enter_context(_dependent_combo_kernels())
    return changes


@functools.cache
def enable_dependent_launches() -> None:
    """For the life of the process, where an engine decides when to compile."""
    dependent_launches()


_graphs_with_kernels: "weakref.WeakSet[object]" = weakref.WeakSet()


def make_kernels_wait() -> None:
    """Make Inductor's own dependent launch safe in the graph that is being lowered, under any backend."""
    _graphs_with_kernels.add(V.graph)
    _install_wait()


@functools.cache
def _install_wait() -> None:
    wait_if_needed: Any = TritonKernel._handle_pdl_before_access

    def wait(kernel: TritonKernel, *args: Any, **kwargs: Any) -> None:
        # With no kernel known to come before, Inductor waits ahead of every access.
        is_ours = V.graph in _graphs_with_kernels and V.graph.scheduler is not None
        with (
            mock.patch.object(V.graph.scheduler, "previous_node", None)
            if is_ours
            else contextlib.nullcontext()
        ):
            wait_if_needed(kernel, *args, **kwargs)

    TritonKernel._handle_pdl_before_access = wait  # type: ignore[method-assign, assignment]
