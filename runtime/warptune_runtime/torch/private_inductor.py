"""The private APIs of Inductor that warptune uses. Importing it takes seconds, so only a compilation does."""

from torch._inductor import config, ir, list_mode_options, list_options, lowering
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.triton_combo_kernel import ComboKernel
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

__all__ = [
    "BackendFeature", "ComboKernel", "FloorDiv", "ModularIndexing", "TritonKernel", "TritonScheduling", "V",
    "compile_fx", "compile_fx_inner", "config", "extern_kernels", "ir", "list_mode_options", "list_options",
    "lowering",
]  # fmt: skip
