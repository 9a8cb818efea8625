"""Which of PyTorch's functions multiply, and the call that each makes. Arguments are tensors or nodes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.attention_layers import COMPOSITES
from warptune_runtime.torch.ops.base import Call, NoPlanError
from warptune_runtime.torch.ops.conv import Conv, PerAxis
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.expert_layers import Arrangement
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.moe import Experts


# Each reader has the parameters of the function that it reads.
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call:
    return Linear(input, (weight,), (bias,))


def _matmul(input: Tensor, other: Tensor) -> Call:
    return Linear(input, (other,), (None,), True)


def _mm(input: Tensor, mat2: Tensor) -> Call:
    return _matmul(input, mat2)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Call | None:
    return Linear(mat1, (mat2,), (input,), True) if beta == alpha == 1 else None


def _hashable(setting: Any) -> Any:
    return tuple(setting) if isinstance(setting, list) else setting


def _conv(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1, groups: int = 1,
) -> Call:  # fmt: skip
    return Conv(input, weight, bias, _hashable(stride), _hashable(padding), _hashable(dilation), groups)


def _conv_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: PerAxis = 1, padding: PerAxis = 0,
    output_padding: PerAxis = 0, groups: int = 1, dilation: PerAxis = 1,
) -> Call:  # fmt: skip
    return ConvTranspose(
        input, weight, bias, *map(_hashable, (stride, padding, output_padding, groups, dilation))
    )


# These stand for our own layers in a graph, and for no function of PyTorch's.
def _quantised_linear(x: Tensor, format: str, weight: Tensor, bias: Tensor | None, *scales: Tensor) -> Call:
    return Linear(x, (weight,), (bias,), formats=(format,), scales=scales)


def _quantised_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    matrices: Sequence[Tensor],
    vectors: Sequence[Tensor],
    format: str,
) -> Call:
    return Experts(x, ids, weights, tuple(matrices), tuple(vectors), format=format)


def _experts(how: Sequence[Any], *tensors: Tensor) -> Call:
    return Arrangement(*how).call(*tensors)


OWN_LAYERS: dict[str, Callable[..., Call]] = {
    "quantised_linear": _quantised_linear, "quantised_experts": _quantised_experts, "experts": _experts,
}  # fmt: skip
_READERS: dict[str, Callable[..., Call | None]] = {
    "linear": _linear, "matmul": _matmul, "mm": _mm, "addmm": _addmm, "conv1d": _conv, "conv2d": _conv,
    "conv3d": _conv,
    "conv_transpose1d": _conv_transpose, "conv_transpose2d": _conv_transpose, **OWN_LAYERS,
}  # fmt: skip
_BARE = ("matmul", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "einsum", "tensordot")
"""These multiply activations too, so a call is a layer only if it has a weight."""
_UNSERVED = (
    "bilinear", "conv_transpose3d", "convolution", "conv_tbc", "lstm", "gru", "rnn_tanh",
    "rnn_relu",
    "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_int_mm", "_scaled_mm", "_scaled_mm_v2",
    "_grouped_mm", "_scaled_grouped_mm", "_weight_int8pack_mm", "_weight_int4pack_mm",
)  # fmt: skip
DYNAMIC_QUANTISED = (
    "linear_dynamic", "linear_dynamic_fp16", "linear_relu_dynamic", "linear_relu_dynamic_fp16",
)  # fmt: skip
"""The ops of `torch.ops.quantized` that run the linear layers of `torch.ao.quantization.quantize_dynamic`."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for name in (*_READERS, *_BARE, *_UNSERVED, *COMPOSITES)
    if (function := getattr(torch, name, None) or getattr(functional, name, None))
}
"""Each product of PyTorch's, by its name."""
NAMES: dict[object, str] = {
    **{function: name for name, function in FUNCTIONS.items()},
    **{getattr(Tensor, name): name for name in FUNCTIONS if hasattr(Tensor, name)},
    operator.matmul: "matmul",
    Tensor.__matmul__: "matmul",
}
"""The other way round, for every spelling of it."""


class BareProductError(NoPlanError):
    """A general product, such as an `einsum`, has a weight. It is counted, but `strict` allows it."""


def read_call(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_weight: Callable[[Any], bool]
) -> Call | None:
    """The layer that a call of the function `name` is, or None if it multiplies only activations.

    Raises `NoPlanError` for a layer of a kind that no kernel computes.
    """
    try:
        call = _READERS[name](*args, **kwargs) if name in _READERS else None
    except TypeError:
        call = None  # It has an argument that no layer has, such as `out`.
    if name not in _BARE:
        if call is None:
            raise NoPlanError(f"no kernel computes {name.strip('_')} as it is called here")
        return call
    if isinstance(call, Linear) and is_weight(call.weights[0]) and _axes(call.weights[0]) == 2:
        return call
    given = [*args, *kwargs.values()]
    if any(is_weight(each) for arg in given for each in (arg if isinstance(arg, list | tuple) else [arg])):
        raise BareProductError(f"no kernel computes {name} as it is called here")
    return None


def _axes(operand: Any) -> int:
    return int(operand.meta["example_value"].dim() if isinstance(operand, torch.fx.Node) else operand.dim())
