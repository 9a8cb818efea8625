"""The private APIs of PyTorch and transformers that warptune uses, so that an upgrade has one place to check.

Dynamo takes seconds to import, so the functions that need it import it. `private_inductor.py` has Inductor's.
"""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, ParamSpec, TypeVar
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._compile import _disable_dynamo
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.overrides import _get_current_function_mode as current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "FakeTensor", "FunctionalTensor", "HigherOrderOperator", "OpOverload", "TorchDispatchMode",
    "current_function_mode", "tree_leaves", "tree_map", "without_dispatch_modes",
]  # fmt: skip

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_C: Any = torch._C
_frames = _C._dynamo.eval_frame

# The state of the thread. These are read at every eager call, so they are PyTorch's C functions themselves.
autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_mode_enabled: Callable[[], bool] = _C._is_torch_function_mode_enabled
torch_function_enabled: Callable[[], bool] = _C._is_torch_function_enabled
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
jit_tracing: Callable[[], bool] = _C._is_tracing
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
without_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
is_alias: Callable[[Tensor, Tensor], bool] = _C._is_alias_of


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_undisturbed(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether nothing of PyTorch's would change or record an op on these tensors now."""
    return not (
        autocast_enabled()
        or function_mode_enabled()
        or dispatch_mode_count()
        or transforms_active()
        or jit_tracing()
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and any_requires_grad(x, weight, bias))
        or x.is_neg()
        or weight.is_neg()
        or (bias is not None and bias.is_neg())
    )


# Tensors and modules.
def has_stock_convolution(layer: nn.Conv2d) -> bool:
    """Whether nobody has replaced the method through which its `forward` convolves."""
    return getattr(layer._conv_forward, "__globals__", None) is vars(nn.modules.conv)


def unviewed(tensor: Tensor) -> Tensor:
    """A new result as PyTorch's own ops return it. Autograd forbids some writes to a view."""
    return tensor if tensor._base is None else tensor.detach()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def autocast_copy(weight: Tensor) -> Tensor:
    """The copy that CUDA's autocast keeps of a weight. The way to it is an op that autocast casts for."""
    copy: Tensor = _C._VariableFunctions.einsum("...->...", (weight,))
    return copy


def watch_for_writes(tensor: Tensor) -> None:
    """Make the storage copy-on-write. With no other owner, a write ends that state and copies nothing."""
    torch._lazy_clone(tensor)


is_unwritten: Callable[[Tensor], bool] = _C._is_cow_tensor
"""Whether nothing has written to the storage since `watch_for_writes`, through any alias."""


def padded(nested: Tensor) -> tuple[Tensor, Tensor]:
    """A nested batch of sequences as a dense one, and a mask that is true for its real tokens."""
    dense, lengths = nested.to_padded_tensor(0.0), nested._nested_tensor_size()[:, :1].to(nested.device)
    return dense, torch.arange(dense.shape[1], device=dense.device) < lengths


def nested(dense: Tensor, is_token: Tensor) -> Tensor:
    return torch._nested_tensor_from_mask(dense, is_token, mask_check=False)


HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
REPLICATE = "_replicate_for_data_parallel"


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


parameters_of: Callable[[nn.Module], Mapping[str, Tensor | None]] = operator.attrgetter("_parameters")
"""A module's own, by name. Reading one as an attribute takes ten times as long."""


def buffers_of(module: nn.Module) -> Mapping[str, Any]:
    return module._buffers


def has_packed_weights(module: nn.Module) -> bool:
    """Whether it is a linear layer of `torch.ao.quantization`, whose weights are no tensors."""
    return "_packed_params" in module._modules


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile` returns, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def is_builtin(function: object) -> bool:
    """Whether it is one of the functions of `torch` that are written in C++."""
    return function is getattr(_C._VariableFunctions, getattr(function, "__name__", "_"), None)


def is_mutating(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def argument_names(op: OpOverload) -> list[str]:
    return [each.name for each in op._schema.arguments]


def run_below_autograd(op: OpOverload, keys: Any, *args: object) -> Any:
    return op.redispatch(keys & _C._after_autograd_keyset, *args)


# Interception. This dispatch key has no user in PyTorch, and lies above autocast and autograd. While a thread
# includes it, only the ops that have a kernel for it come to Python, and they come before they decompose.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._dispatch_key_parse(_KEY_NAME)
is_intercepting: Callable[[], bool] = functools.partial(_C._dispatch_tls_is_dispatch_key_included, _KEY)
set_intercepting: Callable[[bool], None] = functools.partial(_C._dispatch_tls_set_dispatch_key_included, _KEY)
_other_ops = torch.library.Library("_", "IMPL")
_other_ops.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
_intercepted_ops = {name: torch.library.Library(name, "IMPL") for name in ("aten", "quantized")}


def intercept(name: str, handler: Callable[..., Any], namespace: str = "aten") -> None:
    """Send each overload of an op to `handler(overload, *args, **kwargs)` while intercepting."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    for overload in [getattr(packet, each) for each in packet.overloads()] if packet else ():
        if _C._dispatch_has_kernel(overload.name()):
            _intercepted_ops[namespace].impl(overload, functools.partial(handler, overload), _KEY_NAME)


def without_interception(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    was_intercepting = is_intercepting()
    set_intercepting(False)
    try:
        return function(*args, **kwargs)
    finally:
        set_intercepting(was_intercepting)


# Dynamo.
def run_while_tracing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep Dynamo from starting a trace in this function or below it, as it would after a graph break."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


outside_graphs: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo
"""`torch.compiler.disable`, without importing Dynamo."""

set_frame_callback: Callable[[object], object] = _frames.set_eval_frame
"""Returns the previous one. With False, Dynamo runs code whose guards hold and compiles nothing."""


@contextlib.contextmanager
def tracing_with_all_guards(limit: int) -> Iterator[None]:
    """By default, Dynamo notices neither a new hook nor new data in a parameter, and floats are inputs."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    settings = {
        "skip_nnmodule_hook_guards": False, "skip_tensor_guards_with_matching_dict_tags": False,
        "specialize_float": True, "recompile_limit": limit, "suppress_errors": False,
        "record_runtime_overhead": False,
    }  # fmt: skip
    with config.patch(settings), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Keep this thread's ops out of PyTorch's profiler, which would list fake ones as if they ran."""
    _C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _C._autograd._enable_record_function(True)


@run_while_tracing
def is_compiler_at_work() -> bool:
    """Whether this thread is inside `torch.compile`'s compilation, whose own products are no model's."""
    return torch._guards.CompileContext.try_get() is not None


def is_recompiled_often() -> bool:
    """Whether the function that is being compiled has used half of the graphs that Dynamo allows it."""
    if (current := torch._guards.CompileContext.current_compile_id()) is None:
        return False
    from torch._dynamo import config

    return (current.frame_compile_id or 0) >= max(1, config.recompile_limit // 2)


def broke_at_a_side_effect() -> bool:
    """Whether one inside a checkpoint or an autograd function has broken a graph since this last asked."""
    from torch._dynamo.utils import counters

    # Kept among Dynamo's counters, so that whoever clears those clears this too.
    causes, own = counters["graph_break"], counters["warptune"]
    breaks = sum(causes[each] for each in causes if re.match("HOP: .* side effect", each))
    is_new, own["side_effect_breaks"] = breaks > own["side_effect_breaks"], breaks
    return is_new


def traced_code() -> list[CodeType]:
    """Of each function that Dynamo has traced for the graph that a backend is given."""
    return torch._guards.TracingContext.get().traced_code


@contextlib.contextmanager
def tracing_as_eager() -> Iterator[None]:
    """Have Dynamo answer no where code asks if it is being compiled, as some then computes otherwise.

    It also gives up on NumPy, which it would run as PyTorch, and on side effects, which it would defer.
    """
    from torch._dynamo import config
    from torch._dynamo.variables.torch import tracing_state_functions

    answers = tracing_state_functions()
    with (
        mock.patch.dict(answers, {question: False for question, answer in answers.items() if answer}),
        config.patch(trace_numpy=False, side_effect_replay_policy="error"),
    ):
        yield


def with_fused_attention(stand_in: Callable[..., Any], function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` with `stand_in(name, ...)` in place of the fused ops of PyTorch's transformer layers.

    It is for code that Dynamo traces, where the change is seen by no other thread.
    """
    layer, attention = torch._transformer_encoder_layer_fwd, torch._native_multi_head_attention
    torch._transformer_encoder_layer_fwd = functools.partial(stand_in, "_transformer_encoder_layer_fwd")
    torch._native_multi_head_attention = functools.partial(stand_in, "_native_multi_head_attention")
    try:
        return function(*args)
    finally:
        torch._transformer_encoder_layer_fwd, torch._native_multi_head_attention = layer, attention


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph's generated function. Dynamo's modules otherwise wrap it in three more calls."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def source_of(node: fx.Node) -> str | None:
    """The Python expression from which Dynamo read a graph's input, such as `L['self']._modules['up']`."""
    source = getattr(node, "_dynamo_source", None)
    return source.name if source else None


def evaluate_source(source: str) -> Any:
    """The value of such an expression. A backend runs while Dynamo is still tracing the frame."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    return eval(source, {"L": frame.f_locals, "G": frame.f_globals})


def guard_against_hidden_parameters() -> None:
    """Dynamo reads parameters and buffers from their dicts, and would miss an attribute that hides one."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import DictGetItemSource, NNModuleSource, UnspecializedParamBufferSource

    for guard in list(torch._guards.TracingContext.get().guards_context.dynamo_guards):
        source = guard.originating_source
        while isinstance(source, NNModuleSource):
            source = source.base
        if isinstance(source, DictGetItemSource) and isinstance(source.base, UnspecializedParamBufferSource):
            absence = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=source.index)
            install_guard(source.base.base.make_guard(absence))


def is_static_input(node: fx.Node) -> bool:
    """Whether Dynamo takes a graph's input for a parameter or a buffer."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_selective_checkpoint(graph: fx.Graph) -> bool:
    """Whether it is the body of a checkpoint that has a `context_fn`."""
    return graph.owning_module is not None and "_checkpoint_context_fn" in graph.owning_module.meta


def renamed(code: CodeType, name: str) -> CodeType:
    """A copy of the code. Dynamo keeps its graphs, and counts recompilations, for each code object."""
    return code.replace(co_name=name, co_qualname=name)


# transformers.
def is_experts(kind: type) -> bool:
    """Whether this class's `forward` is the one that lets transformers choose an experts implementation."""
    module = getattr(getattr(kind, "forward", None), "__globals__", {}).get("__name__")
    return module == "transformers.integrations.moe"


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    gated: Tensor = experts._apply_gate(gate_up)
    return gated
