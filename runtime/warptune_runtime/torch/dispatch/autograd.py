"""A layer that needs gradients, as the compiler traces it: up to three products, each on a kernel or not."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.custom_op import run_named
from warptune_runtime.torch.ops.base import Call, Product, given_fields
from warptune_runtime.torch.ops.conv import Conv, pair
from warptune_runtime.torch.ops.conv_backward import conv_gradients, conv_transpose_gradients
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.epilogue import NO_EPILOGUE, Epilogue
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.linear_backward import linear_gradients

Trainable = Linear | Conv | ConvTranspose

_GRADIENTS: dict[type, Callable[..., Sequence[Product]]] = {
    Linear: linear_gradients, Conv: conv_gradients, ConvTranspose: conv_transpose_gradients,
}  # fmt: skip
_PLAIN_FIELDS = {"is_kn", "epilogue", "is_planar", "prefers_channels_last"}


class Kernels(NamedTuple):
    """The name of each product's route, or None if PyTorch runs it."""

    forward: str | None
    dgrad: str | None
    wgrad: str | None


def is_trainable(call: Call) -> bool:
    """Whether it is one plain product, with at most a bias, a sum and a ReLU.

    The gradient of any other step needs that step's input, which a fused kernel does not store.
    """
    if not isinstance(call, Trainable) or not given_fields(call).keys() <= _PLAIN_FIELDS:
        return False
    epilogue = _epilogue(call)
    if not given_fields(epilogue).keys() <= {"addend", "activation"} or epilogue.activation not in (
        None,
        "relu",
    ):
        return False
    if isinstance(call, Linear):
        return len(call.weights) == 1
    if isinstance(call, ConvTranspose):
        # Further output padding would give the adjoint convolution more pixels than the layer has inputs.
        extra, stride = (pair(each, 2, 1) for each in (call.output_padding, call.stride))
        return call.weight.dim() <= 4 and all(map(operator.lt, extra, stride))
    return call.weight.dim() <= 4


def _epilogue(call: Trainable) -> Epilogue:
    return getattr(call, "epilogue", NO_EPILOGUE)


def weight_and_bias(call: Trainable) -> tuple[Tensor, Tensor | None]:
    return (call.weights[0], call.biases[0]) if isinstance(call, Linear) else (call.weight, call.bias)


def gradient_products(call: Trainable, dy: Tensor, weight_dtype: torch.dtype) -> Sequence[Product]:
    """Those that give the gradients of the input and of the weight."""
    return _GRADIENTS[type(call)](call, dy, weight_dtype)


def run_trained(call: Trainable, kernels: Kernels) -> Tensor:
    # The weight's gradient bypasses autocast's copy, as its kernel writes the parameter's own dtype.
    weight, cast = weight_and_bias(call)[0], call.autocast()
    out: Tensor = _Layer.apply(
        cast, kernels, cast.x, weight, weight_and_bias(cast)[1], _epilogue(cast).addend
    )
    return out


def _run(product: Product, name: str | None) -> Tensor:
    return product.on_pytorch() if name is None else run_named(product, name)


def _bias_gradient(call: Trainable, dy: Tensor) -> Tensor:
    if isinstance(call, Linear):
        return dy.reshape(-1, dy.shape[-1]).sum(0)
    return dy.sum([0, *range(2, dy.dim())])


class _Layer(torch.autograd.Function):
    """It only ever runs on a compiler's fake tensors, so keeping the whole call costs no memory."""

    @staticmethod
    def forward(context: Any, call: Trainable, kernels: Kernels, *operands: Tensor | None) -> Tensor:
        out = private.unviewed(_run(call, kernels.forward))
        context.call, context.kernels, context.operands = call, kernels, operands
        needs_dgrad, needs_wgrad = context.needs_input_grad[2:4]
        context.save_for_backward(
            out if _epilogue(call).activation else None,
            weight_and_bias(call)[0] if needs_dgrad else None,
            call.x if needs_wgrad else None,
        )
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call, [dy], (_, weight, _, addend) = context.call, gradients, context.operands
        needs_dgrad, needs_wgrad, needs_bias, needs_addend = context.needs_input_grad[2:]
        # As PyTorch's own layers do, this raises if an operand that it needs has been overwritten.
        out, *_ = context.saved_tensors
        if out is not None:
            dy = torch.ops.aten.threshold_backward(dy, out, 0)
        dgrad, wgrad = gradient_products(call, dy, weight.dtype)
        return (
            None,
            None,
            _run(dgrad, context.kernels.dgrad) if needs_dgrad else None,
            _run(wgrad, context.kernels.wgrad) if needs_wgrad else None,
            _bias_gradient(call, dy) if needs_bias else None,
            dy.sum_to_size(addend.shape) if needs_addend else None,
        )
