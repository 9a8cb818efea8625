"""The two products of a convolution's backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import (
    NoPlanError,
    Plan,
    Product,
    Runner,
    dtype_name,
    fixed,
    static_of,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.conv import (
    TOO_MANY_IMAGES,
    Conv,
    ConvKey,
    as_images,
    channels_last,
    gives_planes,
    pair,
)
from warptune_runtime.torch.ops.conv_transpose import ConvDgradKey, ConvTranspose
from warptune_runtime.torch.ops.epilogue import EpilogueKey
from warptune_runtime.torch.options import Options
from warptune_schemas.conv2d_gradients import Conv2dWgrad

_GEOMETRY = ("stride", "padding", "dilation", "groups")


def conv_gradients(call: Conv, dy: Tensor, weight_dtype: torch.dtype) -> tuple[Product, Product]:
    """The products that give the gradients of the layer's input and of its filter."""
    return ConvGradient(dy, call, False, dy.dtype), ConvGradient(dy, call, True, weight_dtype)


def conv_transpose_gradients(
    call: ConvTranspose, dy: Tensor, weight_dtype: torch.dtype
) -> tuple[Product, Product]:
    """The layer is itself the input's gradient of a convolution, which is therefore its own."""
    adjoint = Conv(dy, call.weight, None, call.stride, call.padding, call.dilation, call.groups)
    adjoint = adjoint._replace(is_planar=gives_planes(call.x, call.x), prefers_channels_last=True)
    return adjoint, ConvGradient(call.x, adjoint, True, weight_dtype)


class ConvGradient(NamedTuple):
    """The gradient of a convolution's input or of its filter, in that operand's own memory format."""

    x: Tensor
    """The gradient of the convolution's result."""
    conv: Conv
    is_wgrad: bool
    dtype: torch.dtype

    def tensors(self) -> Sequence[Tensor]:
        """The kernel's two operands."""
        return self.x, self.conv.x if self.is_wgrad else self.conv.weight

    @property
    def operand(self) -> Tensor:
        """The tensor whose gradient it is."""
        return self.conv.weight if self.is_wgrad else self.conv.x

    @property
    def has_symbolic_sides(self) -> bool:
        return None in map(static_of, self.conv.x.shape[2:])

    def geometry(self) -> dict[str, Any]:
        conv, axes = self.conv, self.conv.weight.dim() - 2
        kernel, stride, dilation = (
            pair(each, axes, 1) for each in (conv.weight.shape[2:], conv.stride, conv.dilation)
        )
        padding = conv.padding_for(kernel, stride, dilation)
        return {
            "kernel": kernel,
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": conv.groups,
        }

    def plans(self) -> Sequence[Plan]:
        images, *sizes = as_images(self.conv.x).shape
        if self.has_symbolic_sides:
            raise NoPlanError("a convolution's gradients need one size of image, and this one's varies")
        channels, height, width, outputs = fixed([*sizes, self.conv.weight.shape[0]])
        workload = workload_of(
            op="conv2d_wgrad" if self.is_wgrad else "conv2d_dgrad", batch=1, height=height, width=width,
            in_channels=channels, out_channels=outputs, dtype=workload_dtype(self.x),
            out_dtype=dtype_name(self.dtype), **self.geometry(),
        )  # fmt: skip
        key = (ConvWgradKey if self.is_wgrad else ConvDgradKey)(workload)
        return [ConvGradientPlan(key, images, tuple(self.operand.shape))]

    def on_pytorch(self) -> Tensor:
        dy, x, weight = map(as_images, (self.x, self.conv.x, self.conv.weight))
        compute = torch.ops.warptune.conv_gradient if self.has_symbolic_sides else _gradient
        gradient: Tensor = compute(dy, x, weight, *map(self.geometry().get, _GEOMETRY), self.is_wgrad)
        return gradient.reshape(self.operand.shape).to(self.dtype)


def _gradient(dy: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    stride, padding, dilation, groups, is_wgrad = settings
    gradients: Sequence[Tensor] = torch.ops.aten.convolution_backward(
        dy, x, weight, None, stride, padding, dilation, False, (0, 0), groups, (not is_wgrad, is_wgrad, False)
    )
    return gradients[bool(is_wgrad)]


def _channels_last_gradient(*arguments: Any) -> Tensor:
    return _gradient(*arguments).contiguous(memory_format=torch.channels_last)


def _fake_gradient(dy: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return torch.empty_like(weight if settings[-1] else x, memory_format=torch.channels_last)


# Inductor guards on the image's size when it lowers `convolution_backward`, so this op hides that one.
_library = torch.library.Library("warptune", "FRAGMENT")
_library.define(
    "conv_gradient(Tensor dy, Tensor x, Tensor weight, int[] stride, int[] padding, int[] dilation, "
    "int groups, bool is_wgrad) -> Tensor"
)
_library.impl("conv_gradient", _channels_last_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("warptune::conv_gradient", _fake_gradient, lib=_library)


@dataclass(frozen=True)
class ConvWgradKey(EpilogueKey):
    """Its inputs are dy and x, with the workload's axes."""

    workload: Conv2dWgrad

    too_large: ClassVar[str] = TOO_MANY_IMAGES

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        return ConvKey(self.workload.forward).max_size(options, sizes, default)

    def allows_tf32(self, device: torch.device) -> bool:
        return ConvKey(self.workload.forward).allows_tf32(device)

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        workload = self.workload
        # PyTorch reads only the shape and the memory format of the operand whose gradient it computes.
        tensors = *inputs, inputs[0].new_empty(workload.output.shape)
        dy, x, weight = (each.permute(0, 3, 1, 2) for each in tensors)
        conv = Conv(x, weight, None, *(getattr(workload, name) for name in _GEOMETRY))
        result = ConvGradient(dy, conv, True, getattr(torch, workload.result_dtype)).on_pytorch()
        return result.permute(0, 2, 3, 1) if out is None else out.copy_(result.permute(0, 2, 3, 1))


@dataclass
class ConvGradientPlan(Plan):
    def run(self, call: ConvGradient, runner: Runner) -> Tensor:  # type: ignore[override]
        operand, inputs = call.operand, list(map(as_images, call.tensors()))
        out = channels_last(runner, inputs, as_images(operand).shape, gives_planes(operand, operand))
        return out.squeeze(2) if operand.dim() == 3 else out
