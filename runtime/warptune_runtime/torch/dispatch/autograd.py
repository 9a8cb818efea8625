"""A layer that needs gradients, as the compiler traces it: up to three products, each on a kernel or not."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.custom_op import FusedRunner, route_named, run_named
from warptune_runtime.torch.ops.base import Call, Product, given_fields
from warptune_runtime.torch.ops.conv import Conv, pair
from warptune_runtime.torch.ops.conv_backward import conv_gradients, conv_transpose_gradients
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose
from warptune_runtime.torch.ops.epilogue import NO_EPILOGUE, Epilogue
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.ops.linear_backward import linear_gradients
from warptune_schemas.steps import ALSO_ACTIVATED

Trainable = Linear | Conv | ConvTranspose
Kernel = tuple[str | None, tuple[str, ...]]
"""The name of a product's route, or None if PyTorch runs it; and its steps beyond the plain product's."""

STATS = "column_stats"
_ACTIVATION_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}
_GRADIENTS: dict[type, Callable[..., Sequence[Product]]] = {
    Linear: linear_gradients, Conv: conv_gradients, ConvTranspose: conv_transpose_gradients,
}  # fmt: skip
_PLAIN_FIELDS = {"is_kn", "epilogue", "is_planar", "prefers_channels_last"}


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


def run_trained(
    call: Trainable, kernels: Sequence[Kernel], sources: Sequence[Tensor], has_bias: bool
) -> Sequence[Tensor]:
    """The layer's result, and any further output.

    If the input gradient's kernel has steps, that gradient goes to `sources` instead: the steps' operands,
    and with statistics, the bias of the layer before. That layer then passes False for `has_bias`.
    """
    # The parameters' gradients bypass autocast's copies, so they are never rounded to 16 bits.
    (weight, bias), cast = weight_and_bias(call), call.autocast()
    if not has_bias:
        assert isinstance(cast, Linear) and cast.biases[0] is not None
        cast, bias = cast._replace(biases=(cast.biases[0].detach(),)), None
    operands = weight, bias, _epilogue(cast).addend, *(sources or [cast.x])
    results: Sequence[Tensor] = _Layer.apply(cast, kernels, *operands)
    return results


def _run(product: Product, kernel: Kernel, operands: Sequence[Tensor] = ()) -> list[Tensor]:
    name, steps = kernel
    if name is None or not steps:
        return [product.on_pytorch() if name is None else run_named(product, name)]
    route = route_named(name, product.x.device)
    plain = route.key.workload.model_copy(update={"epilogue": route.key.workload.steps[: -len(steps)]})
    [plan] = [plan for plan in product.plans() if plan.key.workload.key == plain.key]
    matrices = [each.reshape(-1, each.shape[-1]) for each in operands]
    runner = FusedRunner(plan.key, name, (), matrices, (), ())
    return [plan.run(product, runner), *runner.further]


def _bias_gradient(call: Trainable, dy: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(call, Linear):
        return dy.reshape(-1, dy.shape[-1]).sum(0, dtype=dtype)
    return dy.sum([0, *range(2, dy.dim())], dtype=dtype)


def _source_gradients(dgrad: Product, kernel: Kernel, sources: Sequence[Tensor]) -> list[Tensor]:
    if STATS not in kernel[1]:
        return _run(dgrad, kernel, sources)
    dx, stats = _run(dgrad, kernel, sources[:-1])
    return [dx, stats.view(2, -1)[0] * (dx.numel() // dx.shape[-1])]


class _Layer(torch.autograd.Function):
    """It only ever runs on a compiler's fake tensors, so keeping the whole call costs no memory."""

    @staticmethod
    def forward(
        context: Any, call: Trainable, kernels: Sequence[Kernel], *operands: Any
    ) -> tuple[Tensor, ...]:
        out, *further = map(private.unviewed, _run(call, kernels[0]))
        context.call, context.kernels, context.operands = call, kernels, operands
        needs_wgrad, _, _, *needs_sources = context.needs_input_grad[2:]
        context.activation = next(filter(None, map(ALSO_ACTIVATED.get, kernels[0][1])), None)
        context.set_materialize_grads(False)
        if not context.activation:
            context.mark_non_differentiable(*further)
        context.save_for_backward(
            out if _epilogue(call).activation or context.activation else None,
            weight_and_bias(call)[0] if any(needs_sources) else None,
            call.x if needs_wgrad else None,
            # Of the bias that comes last, no value is read.
            *(operands[3 : -1 if STATS in kernels[1][1] else None] if kernels[1][1] else ()),
        )
        return out, *further

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        call, dy, (weight, bias, addend, *sources) = context.call, gradients[0], context.operands
        needs_wgrad, needs_bias, needs_addend, *needs_sources = context.needs_input_grad[2:]
        # As PyTorch's own layers do, this raises if an operand that it needs has been overwritten.
        out, *_ = context.saved_tensors
        # Only the activation reads such a result, and the next layer may have taken its gradient already.
        if context.activation and gradients[1] is not None:
            dy = _ACTIVATION_BACKWARDS[context.activation](gradients[1], out)
        if dy is None:
            return (None,) * len(context.needs_input_grad)
        if _epilogue(call).activation:
            dy = torch.ops.aten.threshold_backward(dy, out, 0)
        (dgrad, wgrad), (_, of_dgrad, of_wgrad) = gradient_products(call, dy, weight.dtype), context.kernels
        dw, *summed = _run(wgrad, of_wgrad) if needs_wgrad else [None]
        return (
            None,
            None,
            dw,
            summed[0] if summed else _bias_gradient(call, dy, bias.dtype) if needs_bias else None,
            dy.sum_to_size(addend.shape) if needs_addend else None,
            *(_source_gradients(dgrad, of_dgrad, sources) if any(needs_sources) else [None] * len(sources)),
        )
