"""What is left of a batch normalisation in training, once a convolution has given its statistics."""

from typing import Any

import torch
from torch import Tensor


def apply_batch_stats(
    stats: Tensor, x: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, momentum: float, epsilon: float, has_relu: bool,
) -> Tensor:  # fmt: skip
    """`stats` has the mean and the variance of each channel of x. The compiler fuses the rest."""
    (mean, variance), count = stats.unbind(), x.numel() // x.shape[1]
    with torch.no_grad():
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                # Like PyTorch's op, this keeps the version, as an earlier call in eval mode saves the tensor.
                running.data.copy_(momentum * new + (1 - momentum) * running.float())
    out: Tensor = _Normalise.apply(x, weight, bias, mean, (variance + epsilon).rsqrt(), epsilon, has_relu)
    return out


def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor
) -> Tensor:
    shape = (-1, *[1] * (x.dim() - 2))
    out = (x.float() - mean.view(shape)) * inverse_deviation.view(shape)
    out = out if weight is None else out * weight.view(shape)
    return (out if bias is None else out + bias.view(shape)).to(x.dtype)


class _Normalise(torch.autograd.Function):
    """The gradient of x is PyTorch's own, which includes what flows through the statistics."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor,
        inverse_deviation: Tensor, epsilon: float, has_relu: bool,
    ) -> Tensor:  # fmt: skip
        # A copy, because PyTorch's own layer lets its bias be overwritten before the backward pass.
        kept_bias = bias.clone() if has_relu and bias is not None else None
        context.save_for_backward(x, weight, kept_bias, mean, inverse_deviation)
        context.epsilon, context.has_relu = epsilon, has_relu
        out = _normalised(x, weight, bias, mean, inverse_deviation)
        return out.relu() if has_relu else out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, *stats), dy = context.saved_tensors, gradients[0]
        if context.has_relu:
            # Both passes over dy read x anyway, so this spares them the ReLU's result.
            dy = torch.ops.aten.threshold_backward(dy, _normalised(x, weight, bias, *stats), 0)
        weight = None if weight is None else weight.float()  # The op wants it typed as the statistics are.
        wanted = list(context.needs_input_grad[:3])
        found = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, *stats, True, context.epsilon, wanted
        )
        own = (each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
        return *own, None, None, None, None
