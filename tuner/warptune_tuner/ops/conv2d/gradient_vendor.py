"""The vendor's ways to compute either gradient of a convolution: cuDNN through PyTorch, channels-last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from warptune_schemas import dtypes
from warptune_schemas.conv2d_gradients import Conv2dDgrad, Conv2dWgrad
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor
from warptune_tuner.measure.cuda.vendor.ways import Way
from warptune_tuner.ops.conv2d.vendor import VENDOR, autotuned_ways

Gradient = Conv2dDgrad | Conv2dWgrad


def backward(conv: Gradient, dy: Any, x: Any, weights: Any, wanted: int) -> Any:
    """Return the gradient of `x` for a `wanted` of 0, or of `weights` for 1. Only its shape is read."""
    tensors = (each.permute(0, 3, 1, 2) for each in (dy, x, weights))
    geometry = conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups
    mask = [place == wanted for place in range(3)]
    return torch.ops.aten.convolution_backward(*tensors, None, *geometry, mask)[wanted]


def gradient_vendor(call: Callable[..., Any]) -> Vendor[Any]:
    """`call` takes a workload with no epilogue, its inputs and its output."""

    def plain(conv: Gradient, _: Sequence[int]) -> list[Way]:
        if dtypes.BITS[conv.dtype] < 16 or conv.out_dtype or conv.steps:
            return []
        return autotuned_ways(conv, lambda *tensors: call(conv, *tensors))

    def ways(race: Race, conv: Gradient, sample: Sequence[int]) -> list[Way]:
        if not conv.further_outputs:
            return race.with_pointwise(conv, sample, plain)
        at = conv.further_places.start
        bias = pytorch_way("sum", conv, lambda dy, *_: dy.sum((0, 1, 2), dtype=torch.float32))

        def both(product: Way, addresses: Sequence[int]) -> Any:
            bias.call(addresses)
            return product.call([*addresses[:at], addresses[-1]])

        products = ways(race, conv.without_norms(), [*sample[:at], sample[-1]])
        return [Way(f"{each.library} + {bias.library}", partial(both, each)) for each in products]

    return replace(cast(Vendor[Any], VENDOR), ways=ways)
