"""The matmuls, convolutions and attention of a PyTorch module, seen by running it once."""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from warptune.inputs.layers import SkipError, conv_fields
from warptune.inputs.listing import Listing
from warptune.inputs.nearest import BLOCKS, Experts, Layer, Weights, findings, matmul_layer
from warptune.torch.examples import Example
from warptune_runtime.torch import private
from warptune_runtime.torch.frontends import eager
from warptune_runtime.torch.ops.attention import Attention
from warptune_runtime.torch.ops.attention_layers import multi_head_attention
from warptune_runtime.torch.ops.base import NoPlanError, dtype_name
from warptune_runtime.torch.ops.conv import channels_last_format
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.expert_layers import arrangement_of, routing_names, routing_of
from warptune_runtime.torch.weights import torchao
from warptune_runtime.torch.weights.experts import QuantisedExperts
from warptune_runtime.torch.weights.linear import QuantisedLinear
from warptune_schemas.dtypes import canonical_dtype
from warptune_schemas.quantisable import scale_blocks

_MATMULS = {
    "mm": 0, "bmm": 0, "mv": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_addmm_activation": 1,
    "_scaled_mm": 0,
}  # fmt: skip
"""Where the first operand stands among the arguments."""
_RESHAPES = {"view", "_unsafe_view", "reshape", "detach", "alias", "squeeze", "unsqueeze"}
_PRODUCT = re.compile(
    r"(mm|mv|matmul|dot|addr|(\b|_|q|\btri)linear|conv(olution|\dd)?|attention|transformer|lstm|gru|rnn"
    r"|[cp]dist|euclidean_dist|matrix_exp|ormqr|householder_product|affine_grid_generator)(_|\b)"
)
_NO_PRODUCT = re.compile(r"upsample|prepack\b|prepack_|unpack\b|unpack_|reorder|flatten_weight")
_OPEN_LIBRARIES = re.compile(r"aten|prims?|profiler|_?quantized|_?c10d.*")
"""PyTorch's own, whose ops are named for what they do."""


def may_multiply(namespace: str, name: str) -> bool:
    """Whether an op multiplies matrices or convolves, or is a custom op, which might."""
    if not _OPEN_LIBRARIES.fullmatch(namespace):
        return True
    name = name.strip("_")
    return bool(_PRODUCT.search(name)) and not _NO_PRODUCT.search(name)


@dataclass
class _Value:
    """A product, or what one operation made of it."""

    step: str | None
    """The epilogue step that this operation is; None if it is none."""
    channels: int = 0
    uses: list["_Value"] = field(default_factory=list)


class _Recorder(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scope = ["model"]
        self.found: list[tuple[str, Layer | SkipError, _Value]] = []
        self.values = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, private.HigherOrderOperator):
            self.note_uses(func.name(), args, kwargs, None)
            self._skip(f"{func.name()} is not looked into")
            return func(*args, **kwargs)
        with self:
            # Tensors made in inference mode bring `linear` and its like here whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.removesuffix("_")
        first = result[0] if isinstance(result, tuple) and result else result
        if name in _RESHAPES and args[0] in self.values:
            self.values[result] = self.values[args[0]]
            return result
        self.note_uses(name, args, kwargs, first)
        if func.namespace == "aten" and (name in _MATMULS or name in ("convolution", "_grouped_mm")):
            self._note_product(name, args, kwargs, result)
        elif name.startswith("_scaled_dot_product_") and "backward" not in name:
            # PyTorch's own layers call it where no function mode sees them, with any mask made additive.
            given = dict(zip(private.argument_names(func), args, strict=False)) | kwargs
            self.note_attention(attn_mask=given.pop("attn_bias", given.pop("attn_mask", None)), **given)
        elif may_multiply(func.namespace, name):
            self._skip(
                f"{name.strip('_')} has no workload"
                if _OPEN_LIBRARIES.fullmatch(func.namespace)
                else f"{func.namespace}::{name} is a custom op, and is not looked into"
            )
        return result

    def _skip(self, reason: str) -> None:
        self.found.append((self.scope[-1], SkipError(reason), _Value(None)))

    def note_attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
        dropout_p: float = 0, is_causal: bool = False, scale: float | None = None, **_: object,
    ) -> None:  # fmt: skip
        call = Attention(query, key, value, attn_mask, is_causal, scale).autocast()
        try:
            if dropout_p or query.is_nested:
                raise NoPlanError("attention with dropout or of nested tensors has no workload")
            layer = Layer(call.fields() | call.lengths(), dtype_name(call.x.dtype))
        except NoPlanError as error:
            return self._skip(str(error))
        return self.found.append((self.scope[-1], layer, _Value(None)))

    def run_experts(
        self, layer: nn.Module, forward: Callable[..., Any], dtype: str | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        given = routing_of(routing_names(type(layer).forward), args, kwargs)
        if given is None or not (fields := _moe_fields(layer, given, dtype)):
            return forward(*args, **kwargs)
        with private.without_dispatch_modes():
            result = torch.empty_like(given[0]) if given[0].is_meta else forward(*args, **kwargs)
        self.note_uses("moe", given, {}, None)
        if fields["m"]:
            self.found.append((self.scope[-1], Layer(fields, fields["dtype"]), _Value(None)))
        return result

    def run_quantised(
        self, forward: Callable[[Tensor], Tensor], fields: dict[str, Any], input: Tensor
    ) -> Tensor:
        """Such a layer is one product, whatever ops it runs."""
        with private.without_dispatch_modes():
            result = forward(input)
        self.note_uses("linear", [input], {}, None)
        found = matmul_layer(input.shape, (fields["n"], fields["k"]), fields["dtype"], b_is_nk=True)
        if source := fields.get("quantise_from"):
            found.quantise_from = found.out_dtype = source
            found.block_scale = BLOCKS if fields.get("block_scale") else None
            found.fixed_scale = fields.get("fixed_scale", False)
            found.steps += [step for step in fields["epilogue"] if step != "bias"]
        else:
            found.weights = Weights(fields["weight_dtype"], fields["group_size"])
        found.steps += ["bias"] * ("bias" in fields["epilogue"])
        value = self.values[result] = _Value(None, found.channels)
        self.found.append((self.scope[-1], found, value))
        return result

    def note_uses(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        tracked = [
            leaf
            for leaf in private.tree_leaves((args, kwargs))
            if torch.is_tensor(leaf) and leaf in self.values
        ]
        for tensor in tracked:
            source = self.values[tensor]
            use = _Value(_step(name, args, kwargs, tensor, source.channels), source.channels)
            source.uses.append(use)
            if use.step:
                self.values[result] = use
            elif result is tensor:
                del self.values[result]
                break

    def _note_product(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        if any(torch.is_tensor(item) and (item.layout != torch.strided or item.is_nested) for item in args):
            return self._skip("a product of sparse, nested or blocked tensors has no workload")
        try:
            if name == "_grouped_mm":
                found = _grouped(*args[:2])
            else:
                found = _conv(args, result) if name == "convolution" else _matmul(name, args, kwargs, result)
        except SkipError as error:
            return self._skip(str(error))
        value = _Value(None, found.channels)
        self.values[result] = value
        return self.found.append((self.scope[-1], found, value))


class _AttentionRecorder(TorchFunctionMode):
    """At the dispatcher, attention has already lost its mask's type, or become two products."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward and args[0].is_meta:
            # No mode sees the call inside PyTorch's function, and the meta device has no fused kernel for it.
            with self, contextlib.suppress(NoPlanError):
                return multi_head_attention(functional.linear, *args, **kwargs)
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        with private.without_dispatch_modes():
            result = func(*args, **kwargs)
            self._recorder.note_attention(*args, **kwargs)
        self._recorder.note_uses("attention", args, kwargs, None)
        return result


def _conv(args: Sequence[Any], result: Tensor) -> Layer:
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = args
    if transposed:
        fields = _transposed(x, weight, (stride, padding, output_padding, groups, dilation))
    else:
        fields = conv_fields(x.shape, weight.shape, stride, padding, dilation, groups)
    layouts = ("ncdhw", "ndhwc") if x.dim() == 5 else ("nchw", "nhwc")
    fields["layout"] = layouts[_is_channels_last(x, result)]
    return Layer(fields, dtype_name(x.dtype), steps=[] if bias is None else ["bias"])


def _transposed(x: Tensor, weight: Tensor, geometry: tuple[Any, ...]) -> dict[str, Any]:
    try:
        return ConvTranspose(x, weight, None, *geometry).fields() | {"batch": len(x)}
    except NoPlanError as error:
        raise SkipError(str(error)) from None


def _is_channels_last(x: Tensor, out: Tensor) -> bool:
    """Whether PyTorch ran this convolution channels-last. Axes of size 1 make some tensors both."""
    if out.dim() < 4 or not out.is_contiguous(memory_format=channels_last_format(out)):
        return False
    return not out.is_contiguous() or x.is_contiguous(memory_format=channels_last_format(x))


def _grouped(a: Tensor, b: Tensor) -> Layer:
    if (a.dim(), b.dim()) != (2, 3):
        raise SkipError("a grouped product has a workload only if its rows are what is grouped")
    is_nk = b.stride(1) == 1
    found = matmul_layer(a.shape, (b.mT if is_nk else b).shape[1:], dtype_name(a.dtype), b_is_nk=is_nk)
    found.experts = Experts(len(b), None)
    return found


def _moe_fields(layer: nn.Module, routing: Sequence[Tensor], dtype: str | None) -> dict[str, Any] | None:
    """None if no `moe` computes the layer, whose own ops are then listed."""
    x, ids, weights = routing
    if isinstance(layer, QuantisedExperts):
        return layer.fields | {"m": ids.numel() // layer.fields["top_k"]}
    if isinstance(how := arrangement_of(layer), str):
        return None
    fields = how.call(x, ids, weights, *[getattr(layer, name) for name in how.tensors]).fields() | {
        "m": len(ids)
    }
    fields["dtype"] = canonical_dtype(dtype or str(fields["dtype"]))
    return fields if fields["dtype"] in ("float16", "bfloat16") else None


def _matmul(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Layer:
    first = _MATMULS[name]
    a, b = args[first : first + 2]
    a_is_km = a.stride(-1) != 1 and a.stride(-2) == 1 and min(a.shape[-2:]) > 1
    b_is_nk = b.dim() > 1 and b.stride(-2) == 1 and b.shape[-2] > 1
    shapes = (a.mT if a_is_km else a).shape, (b.mT if b_is_nk else b).shape
    found = matmul_layer(*shapes, dtype_name(a.dtype), a_is_km, b_is_nk)
    if name == "_scaled_mm" or (result.dtype != a.dtype and a.is_floating_point()):
        found.out_dtype = dtype_name(result.dtype)
    if name == "_scaled_mm":
        found.b_dtype = dtype_name(b.dtype)
        _scale(found, *args[2:5])
    if first:
        found.scale(kwargs.get("alpha", 1))
        found.add((*args[0].shape, 1) if name == "addmv" else args[0].shape, kwargs.get("beta", 1))
    if name == "_addmm_activation":
        found.steps.append("relu" if not kwargs.get("use_gelu") else "gelu_tanh" if a.is_cuda else "gelu")
    return found


def _scale(found: Layer, a_scales: Tensor, b_scales: Tensor, bias: Tensor | None = None) -> None:
    sizes = a_scales.numel(), b_scales.numel()
    if sizes == (1, 1):
        found.steps.append("tensor_scale")
    elif sizes == (found.fields["m"], found.fields["n"]):
        found.steps += ["row_scale", "scale"]
    else:
        m, n, depth = found.fields["m"], scale_blocks(found.fields["n"]), scale_blocks(found.fields["k"])
        found.block_scale = BLOCKS if sizes == (m * depth, n * depth) else f"{sizes[0]} scales by {sizes[1]}"
    found.steps += [] if bias is None else ["bias"]


def _step(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], tensor: Tensor, channels: int
) -> str | None:
    if name in ("relu", "silu", "sigmoid"):
        return name
    if name == "gelu":
        return "gelu_tanh" if kwargs.get("approximate") == "tanh" else "gelu"
    if "batch_norm" in name:
        # It folds into the weights and the bias, unless it takes its statistics from this very batch.
        has_statistics = tensor is args[0] and torch.is_tensor(args[3]) and args[5] is not True
        return "bias" if has_statistics and tensor.shape[1] == channels else None
    if name == "add" and not kwargs:
        other = args[1] if tensor is args[0] else args[0]
        is_vector = torch.is_tensor(other) and other.numel() == channels and channels in other.shape
        return "bias" if is_vector and other is not tensor else None
    return None


def _with_epilogue(found: Layer | SkipError, value: _Value) -> Layer:
    if isinstance(found, SkipError):
        raise found
    is_float = "int" not in (found.quantise_from or found.dtype)
    while is_float and len(value.uses) == 1 and (step := value.uses[0].step):
        value = value.uses[0]
        if step != "bias" or found.steps[-1:] != ["bias"]:
            found.steps.append(step)
        if step != "bias":
            break
    return found


@contextlib.contextmanager
def _without_fused_transformers() -> Iterator[None]:
    """PyTorch's fused transformer layers would hide their matmuls."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _inference_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the module's tensors and that we may hook. Only its quantised layers run kernels."""
    module = eager.plain_module(module)
    tensors = [*module.parameters(), *module.buffers()]
    tensors += [value for part in module.modules() for value in vars(part).values() if torch.is_tensor(value)]
    twin = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors}).eval()
    eager.remove_patches(twin)
    return twin


def module_workloads(module: nn.Module, example_inputs: Any, dtype: str | None) -> Listing:
    twin, recorder = _inference_copy(module), _Recorder()

    def leave(*_: object) -> None:
        recorder.scope.pop()

    for part in twin.modules():
        if isinstance(part, QuantisedLinear):
            part.forward = partial(recorder.run_quantised, part.forward, part.fields)  # type: ignore[method-assign]
        elif isinstance(part, QuantisedExperts) or private.is_experts(type(part)):
            part.forward = partial(recorder.run_experts, part, part.forward, dtype)
        elif isinstance(part, nn.Linear) and (fields := torchao.fields_of(part.weight, part.bias)):
            part.forward = partial(recorder.run_quantised, part.forward, fields)  # type: ignore[method-assign]
    for name, part in twin.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: recorder.scope.append(name or "model"))
        part.register_forward_hook(leave)
    # Compiled parts, such as flex attention, cannot run under the recorder.
    with (
        _without_fused_transformers(),
        torch.compiler.set_stance("force_eager"),
        recorder,
        _AttentionRecorder(recorder),
    ):
        result = Example.of(example_inputs)(twin)
        recorder.note_uses("return", result, {}, None)
    return Listing.of_model(
        finding
        for name, found, value in recorder.found
        for finding in findings(name, partial(_with_epilogue, found, value), dtype)
    )
