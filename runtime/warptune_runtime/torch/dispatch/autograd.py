"""A layer that needs gradients, as the compiler traces it: up to three products, each on a kernel or not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.custom_op import run_named
from warptune_runtime.torch.ops.base import Call, Product, given_fields
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.linear_backward import linear_gradients

Trainable = Linear


class Kernels(NamedTuple):
    """The name of each product's route, or None if PyTorch runs it."""

    forward: str | None
    dgrad: str | None
    wgrad: str | None


def is_trainable(call: Call) -> bool:
    """Whether it is one plain product, with at most a bias, a sum and a ReLU.

    The gradient of any other step needs that step's input, which a fused kernel does not store.
    """
    if not isinstance(call, Linear) or len(call.weights) > 1:
        return False
    steps = given_fields(call.epilogue).keys()
    return (
        given_fields(call).keys() <= {"is_kn", "epilogue"}
        and steps <= {"addend", "activation"}
        and call.epilogue.activation in (None, "relu")
    )


def weight_and_bias(call: Trainable) -> tuple[Tensor, Tensor | None]:
    return call.weights[0], call.biases[0]


def gradient_products(call: Trainable, dy: Tensor, weight_dtype: torch.dtype) -> Sequence[Product]:
    """Those that give the gradients of the input and of the weight."""
    return linear_gradients(call, dy, weight_dtype)


def run_trained(call: Trainable, kernels: Kernels) -> Tensor:
    # The weight's gradient bypasses autocast's copy, as its kernel writes the parameter's own dtype.
    weight, cast = weight_and_bias(call)[0], call.autocast()
    out: Tensor = _Layer.apply(cast, kernels, cast.x, weight, weight_and_bias(cast)[1], cast.epilogue.addend)
    return out


def _run(product: Product, name: str | None) -> Tensor:
    return product.on_pytorch() if name is None else run_named(product, name)


class _Layer(torch.autograd.Function):
    """It only ever runs on a compiler's fake tensors, so keeping the whole call costs no memory."""

    @staticmethod
    def forward(context: Any, call: Trainable, kernels: Kernels, *operands: Tensor | None) -> Tensor:
        out = private.unviewed(_run(call, kernels.forward))
        context.call, context.kernels, context.operands = call, kernels, operands
        needs_dgrad, needs_wgrad = context.needs_input_grad[2:4]
        context.save_for_backward(
            out if call.epilogue.activation else None,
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
            dy.reshape(-1, dy.shape[-1]).sum(0) if needs_bias else None,
            dy.sum_to_size(addend.shape) if needs_addend else None,
        )
