"""The vendor's ways to compute a convolution: cuDNN through PyTorch, channels-last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from warptune_schemas import dtypes
from warptune_schemas.workload import Conv, Workload
from warptune_tuner.measure.cuda.vendor.norms import before_a_norm
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor, with_fields
from warptune_tuner.measure.cuda.vendor.ways import Way


def _conv(conv: Conv) -> Callable[..., Any] | None:
    if dtypes.BITS[conv.dtype] < 16 or conv.out_dtype:
        return None
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    forms: dict[tuple[str, ...], Callable[..., Any]] = {
        (): lambda x, w: getattr(torch.nn.functional, conv.op)(x, w, None, *geometry),
        ("relu",): lambda x, w: torch.cudnn_convolution_relu(x, w, None, *geometry),
        ("bias", "relu"): lambda x, w, bias: torch.cudnn_convolution_relu(x, w, bias, *geometry),
        ("bias", "residual", "relu"): lambda x, w, bias, z: torch.cudnn_convolution_add_relu(
            x, w, z, 1, bias, *geometry
        ),
    }

    def run(*tensors: Any) -> Any:
        x, *others = (each.movedim(-1, 1) if each.dim() > 3 else each for each in tensors[:-1])
        if conv.upsamples:
            x = torch.nn.functional.interpolate(x, scale_factor=conv.upsampling)
        return forms[conv.steps](x, *others)

    return run if conv.steps in forms else None


def _with_flags(function: Callable[..., Any], flags: dict[str, bool]) -> Callable[..., Any]:
    def run(*tensors: Any) -> Any:
        with torch.backends.cudnn.flags(enabled=True, **flags):
            return function(*tensors)

    return run


def cudnn_ways(conv: Conv) -> list[Way]:
    function = _conv(conv)
    return autotuned_ways(conv, function) if function else []


def autotuned_ways(conv: Workload, function: Callable[..., Any]) -> list[Way]:
    """cuDNN's heuristic choice and several autotuned ones, as its autotuner times too briefly to be trusted.

    PyTorch remembers one choice for each setting of `allow_tf32` and `deterministic`, so each takes its own.
    """
    settings = [(True, False), (True, True)] + [(False, True), (False, False)] * (conv.dtype != "tfloat32")
    flags = [
        {"allow_tf32": tf32, "deterministic": fixed, "benchmark": (tf32, fixed) != settings[-1]}
        for tf32, fixed in settings
    ]
    return [pytorch_way("cuDNN", conv, _with_flags(function, each)) for each in flags]


def _ways(race: Race, conv: Conv, sample: Sequence[int]) -> list[Way]:
    if conv.further_outputs:
        groups = getattr(conv, "norm_groups", None)
        return before_a_norm(conv, sample, partial(_ways, race), *filter(None, [groups]))
    return race.with_pointwise(conv, sample, lambda each, _: cudnn_ways(each))


def _channels_last(conv: Conv) -> tuple[Workload, str]:
    """cuDNN's best layout, with no charge for converting to it. The buffers have the same sizes."""
    if conv.layout == (last := type(conv).model_fields["layout"].default):
        return conv, ""
    return with_fields(conv, layout=last), " (channels-last)"


VENDOR = Vendor(_ways, stand_in=_channels_last, as_output=lambda out: out.movedim(1, -1).contiguous())
