"""The matmuls and convolutions of a PyTorch module, seen by running it once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from warptune.inputs.layers import Fields, SkipError, conv_fields, float_dtype, layer, matmul_fields
from warptune.inputs.listing import Listing, Skipped
from warptune.torch.running import Call, dtype_name, inference_twin, is_channels_last
from warptune_schemas.workload import Workload

_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
"""Where the first operand stands among the arguments."""
_RESHAPES = {"view", "_unsafe_view", "reshape", "detach", "alias", "squeeze", "unsqueeze"}
_NO_WORKLOAD = ("attention", "lstm", "gru", "rnn", "scaled_mm", "trilinear", "grouped_mm", "qlinear", "qconv")


@dataclass
class _Value:
    """A product, or what one operation made of it."""

    step: str | None
    """The epilogue step that this operation is; None if it is none."""
    channels: int = 0
    uses: list["_Value"] = field(default_factory=list)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, dtype: str | None) -> None:
        super().__init__()
        self.dtype = dtype
        self.scope = ["model"]
        self.found: list[tuple[str, Fields | SkipError, _Value]] = []
        self.values = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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
        if name in _MATMULS or name == "convolution":
            self._note_product(name, args, result)
        elif any(word in name for word in _NO_WORKLOAD) or func.namespace == "quantized":
            self.found.append((self.scope[-1], SkipError(f"{name.strip('_')} has no workload"), _Value(None)))
        return result

    def note_uses(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        tracked = [
            leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf in self.values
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

    def _note_product(self, name: str, args: Any, result: Any) -> None:
        is_conv = name == "convolution"
        value = self.values[result] = _Value(None, result.shape[1 if is_conv else -1])
        try:
            fields = _conv(args, result) if is_conv else _matmul(args, _MATMULS[name])
        except SkipError as error:
            self.found.append((self.scope[-1], error, value))
            return
        dtype = dtype_name(args[_MATMULS.get(name, 0)])
        self.found.append((self.scope[-1], fields | {"dtype": self.dtype or float_dtype(dtype)}, value))


def _conv(args: Any, result: Any) -> Fields:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = args
    if transposed:
        raise SkipError("a transposed convolution has no workload")
    return conv_fields(x.shape, weight.shape, stride, padding, dilation, groups) | {
        "layout": "nhwc" if is_channels_last(x, result) else "nchw",
        "epilogue": [] if bias is None else ["bias"],
    }


def _matmul(args: Any, first: int) -> Fields:
    a, b = args[first : first + 2]
    a_is_km = a.stride(-1) != 1 and a.stride(-2) == 1 and min(a.shape[-2:]) > 1
    b_is_nk = b.dim() > 1 and b.stride(-2) == 1 and b.shape[-2] > 1
    fields = matmul_fields((a.mT if a_is_km else a).shape, (b.mT if b_is_nk else b).shape, a_is_km, b_is_nk)
    if first:
        fields["epilogue"] = [
            "bias" if args[0].numel() == args[0].shape[-1:].numel() == fields["n"] else "residual"
        ]
    return fields


def _step(name: str, args: Any, kwargs: Any, tensor: Any, channels: int) -> str | None:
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


def _with_epilogue(found: tuple[Fields | SkipError, _Value]) -> Fields:
    fields, value = found
    if isinstance(fields, SkipError):
        raise fields
    steps = list(fields.get("epilogue", ()))
    while "int" not in fields["dtype"] and len(value.uses) == 1 and (step := value.uses[0].step):
        value = value.uses[0]
        if step != "bias" or "bias" not in steps:
            steps.append(step)
        if step != "bias":
            break
    if "int" in fields["dtype"] and steps:
        fields = fields | {"out_dtype": "float16"}
    return fields | {"epilogue": steps}


@contextlib.contextmanager
def _without_fused_transformers() -> Iterator[None]:
    """PyTorch's fused transformer layers would hide their matmuls."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def module_workloads(module: Any, example_inputs: Any, dtype: str | None) -> Listing:
    twin, recorder = inference_twin(module), _Recorder(dtype)

    def leave(*_: object) -> None:
        recorder.scope.pop()

    for name, part in twin.named_modules():
        part.register_forward_pre_hook(lambda *_, name=name: recorder.scope.append(name or "model"))
        part.register_forward_hook(leave)
    with _without_fused_transformers(), recorder:
        result = Call.of(example_inputs)(twin)
        recorder.note_uses("return", result, {}, None)
    layers: list[tuple[str, Workload] | Skipped] = [
        layer(name, _with_epilogue, (fields, value)) for name, fields, value in recorder.found
    ]
    return Listing.of_model(layers)
