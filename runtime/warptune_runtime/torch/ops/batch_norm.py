"""What is left of a batch normalisation in training, once a convolution has given its statistics."""

from typing import Any, Literal

import torch
from torch import Tensor

Sequel = Literal["relu", "sum", None]
"""What alone reads the result. A ReLU is then applied here."""


def apply_batch_stats(
    stats: Tensor, x: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, momentum: float, epsilon: float, sequel: Sequel,
) -> Tensor:  # fmt: skip
    """`stats` has the mean and the variance of each channel of x. The compiler fuses the rest."""
    (mean, variance), count = stats.unbind(), x.numel() // x.shape[1]
    with torch.no_grad():
        for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                # Like PyTorch's op, this keeps the version, as an earlier call in eval mode saves the tensor.
                running.data.copy_(momentum * new + (1 - momentum) * running.float())
    out: Tensor = _Normalise.apply(x, weight, bias, mean, (variance + epsilon).rsqrt(), epsilon, sequel)
    return out


def _kink(mean: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """A sign and a limit: the result is at most 0 where x times the sign is at most the limit."""
    sign = scale.sign()
    centre = sign * mean
    limit = centre - shift / scale.abs().clamp_min(torch.finfo(scale.dtype).tiny)
    # A constant channel lies at its mean, where even a shift that is too small to move the limit decides.
    below = centre.nextafter(torch.full_like(centre, -torch.inf))
    return sign, torch.where(shift > 0, limit.minimum(below), limit)


class _Normalise(torch.autograd.Function):
    """The gradient of x is PyTorch's own, which includes what flows through the statistics.

    It takes two passes over the incoming gradient, and the sequel decides how they read that.
    """

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor,
        inverse_deviation: Tensor, epsilon: float, sequel: Sequel,
    ) -> Tensor:  # fmt: skip
        context.epsilon, context.sequel, shape = epsilon, sequel, (-1, *[1] * (x.dim() - 2))
        scale = (inverse_deviation if weight is None else inverse_deviation * weight).view(shape)
        shift = torch.zeros_like(scale) if bias is None else bias.float().view(shape)
        kink = _kink(mean.view(shape), scale, shift) if sequel == "relu" else (None, None)
        context.save_for_backward(x, weight, mean, inverse_deviation, *kink)
        out = ((x.float() - mean.view(shape)) * scale + shift).to(x.dtype)
        return out.relu() if sequel == "relu" else out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, *stats, sign, limit), dy = context.saved_tensors, gradients[0]
        stored = torch.ops.warptune.stored
        if context.sequel == "relu":
            # Both passes read x anyway. With more than these four operands, Inductor would store the result.
            dy = torch.where(x.float() * stored(sign) <= stored(limit), 0, dy)
        elif context.sequel == "sum":
            # In a residual network, each pass would else add up the gradients of several later blocks.
            dy = stored(dy)
        weight = None if weight is None else weight.float()  # The op wants it typed as the statistics are.
        wanted = list(context.needs_input_grad[:3])
        found = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, *stats, True, context.epsilon, wanted
        )
        own = (each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))
        return *own, None, None, None, None
