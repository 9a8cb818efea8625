"""Has Inductor call a kernel as it calls cuBLAS: directly, into buffers that it plans itself.

Through PyTorch's dispatcher, a Python op takes more host time than the launch does. A convolution's result
has PyTorch's strides in the graph. Inductor stores it channels-last, and copies it only where they show.
"""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from warptune_runtime.torch.dispatch.launcher import Callee
from warptune_runtime.torch.passes.channels_last_copies import nhwc_copy, wants_copy
from warptune_runtime.torch.passes.dependent_launch import make_kernels_wait
from warptune_runtime.torch.private_inductor import FloorDiv, V, config, extern_kernels, ir, lowering
from warptune_schemas.formula import Functions
from warptune_schemas.heads import is_cache

_FUNCTIONS: Functions = {"//": FloorDiv, "min": sympy.Min, "max": sympy.Max}
_CONVOLVING = torch.ops.warptune.convolve.default, torch.ops.warptune.run_fused.default
_callees: dict[str, Callee] = {}


def _function_name(name: str) -> str:
    return f"warptune_{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def publish(name: str, callee: Callee) -> None:
    """Generated code looks the function up by name at each call."""
    _callees[name], launch = callee, callee.launch
    if callee.needs_workspace:
        setattr(extern_kernels, _function_name(name), lambda space, *inputs, out: launch(inputs, out, space))
    else:
        setattr(extern_kernels, _function_name(name), lambda *inputs, out: launch(inputs, out, None))


def _stored(tensor: Any, takes_strides: bool) -> Any:
    """A stride of 0 along the last axis is a broadcast mask's."""
    stored = ir.ExternKernel.realize_input(tensor)
    if takes_strides and ir.is_storage_and_layout(stored):
        _, layout = ir.as_storage_and_layout(stored, freeze=True)
        if layout.stride[-1] in (0, 1):
            return stored
    return ir.ExternKernel.require_contiguous(stored)


class _FillBuffers(ir.ExternKernel):
    """A call with several outputs, which it takes as its last inputs and changes in place.

    Inductor would not allocate a result that nothing reads, though the kernel writes it all the same.
    """

    def __init__(self, function: str, arguments: Sequence[Any], outputs: int) -> None:
        nothing = ir.NoneLayout(device=arguments[-1].get_device())
        super().__init__(None, nothing, self.unwrap_storage(arguments), python_kernel_name=function)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [ir.MutationOutput(nothing, each, self) for each in arguments[-outputs:]]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        *inputs, out = self.codegen_args()
        wrapper.writeline(f"{self.python_kernel_name}({', '.join(inputs)}, out={out})")


def _lower_run(name: str, inputs: Sequence[Any], further: Sequence[Any] = ()) -> Any:
    """The kernel also fills the buffers in `further`."""
    if config.triton.enable_pdl:
        make_kernels_wait()
    if V.graph.cpp_wrapper:
        return lowering.fallback_handler(torch.ops.warptune.run.default, False)(name, inputs)
    callee, device = _callees[name], inputs[0].get_device()
    shape = [sympy.sympify(extent) for extent in callee.out_shape(inputs[0].get_size(), _FUNCTIONS)]
    arguments = [_stored(each, callee.takes_strides) for each in inputs]
    if callee.needs_workspace:
        workspace = lowering.empty_strided(
            [max(1, callee.workspace_bytes)], [1], dtype=torch.uint8, device=device
        )
        arguments.insert(0, ir.ExternKernel.realize_input(workspace))
    function, dtype = f"extern_kernels.{_function_name(name)}", getattr(torch, callee.output.dtype)
    if further:
        outputs = [*further, lowering.empty(shape, dtype=dtype, device=device)]
        _FillBuffers(function, [*arguments, *map(ir.ExternKernel.realize_input, outputs)], len(outputs))
        return outputs[-1]
    layout = ir.FixedLayout(device, dtype, shape)
    return ir.TensorBox.create(ir.ExternKernelOut(layout, arguments, python_kernel_name=function))


def _addresses_a_view(graph: fx.Graph) -> bool:
    """Inductor gives `as_strided` the strides that it expects, unless a view stands between."""
    return any(
        "as_strided" in str(node.target) and _is_view(node.args[0])
        for node in graph.nodes
        if node.op == "call_function"
    )


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False)) or getattr(node.target, "__name__", "") == "getitem"


def _nhwc(images: Any, node: fx.Node, copies: bool) -> Any:
    if wants_copy(images, node):
        return nhwc_copy(images)
    if not copies and sum(user.target in _CONVOLVING for user in node.users) > 1:
        # Otherwise each would get a copy of its own, as a convolution's two gradients would of dy.
        images.realize()
    # Before the permutation, which would settle the layout of a buffer that has none yet.
    axes, extern = len(images.get_size()), ir.ExternKernel
    require = extern.require_channels_last_3d if axes == 5 else extern.require_channels_last
    stored = require(lowering.clone(images) if copies else images)
    return lowering.permute(
        stored if isinstance(stored, ir.TensorBox) else ir.TensorBox(stored), [0, *range(2, axes), 1]
    )


def _vector(vector: Any, node: fx.Node) -> Any:
    """Inductor inlines a short frozen one, and would write it out at every call."""
    if node.op != "get_attr" or ir.is_storage_and_layout(vector):
        return vector
    return V.graph.add_tensor_constant(
        operator.attrgetter(str(node.target))(V.graph.module), str(node.target)
    )


def _lower_convolve(kernel: str, inputs: Sequence[Any], is_planar: bool, further: Sequence[Any] = ()) -> Any:
    copies = is_planar and _addresses_a_view(V.graph.current_node.graph)
    nodes: Any = V.graph.current_node.args[1]
    given = zip(inputs, nodes, strict=True)
    operands = [
        _nhwc(each, node, copies) if len(each.get_size()) > 3 else _vector(each, node) for each, node in given
    ]
    last = len(operands[0].get_size()) - 1
    out = lowering.permute(_lower_run(kernel, operands, further), [0, last, *range(1, last)])
    if copies:
        return ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(out))
    return out


def _new_further_outputs(name: str, first: Any) -> list[Any]:
    size, device = first.get_size()[0], first.get_device()
    return [
        lowering.empty(list(each.shape_at(size)), dtype=getattr(torch, each.dtype), device=device)
        for each in _callees[name].further_outputs
        if not is_cache(each)
    ]


def _lower_run_fused(name: str, inputs: Sequence[Any], is_planar: bool | None) -> Any:
    if V.graph.cpp_wrapper:
        return lowering.fallback_handler(torch.ops.warptune.run_fused.default, False)(name, inputs, is_planar)
    further = _new_further_outputs(name, inputs[0])
    if is_planar is None:
        return [_lower_run(name, inputs, further), *further]
    return [_lower_convolve(name, inputs, is_planar, further), *further]


def _lower_run_cached(name: str, inputs: Sequence[Any], keys: Any, values: Any) -> Any:
    if V.graph.cpp_wrapper:
        op = torch.ops.warptune.run_cached.default
        return lowering.fallback_handler(op, False)(name, inputs, keys, values)
    [queries] = _new_further_outputs(name, inputs[0])
    return _lower_run(name, inputs, [queries, keys, values]), queries


def _lower_stored(tensor: Any) -> Any:
    tensor.realize()
    return lowering.clone(tensor)


lowering.register_lowering(torch.ops.warptune.stored.default, type_promotion_kind=None)(_lower_stored)
lowering.register_lowering(torch.ops.warptune.run_cached.default, type_promotion_kind=None)(_lower_run_cached)
lowering.register_lowering(torch.ops.warptune.run_fused.default, type_promotion_kind=None)(_lower_run_fused)
lowering.register_lowering(torch.ops.warptune.convolve.default, type_promotion_kind=None)(_lower_convolve)
lowering.register_lowering(torch.ops.warptune.run.default, type_promotion_kind=None)(_lower_run)
