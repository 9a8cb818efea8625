"""Convolutions over one or two axes. One over a line has a height of 1."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    Plan,
    Runner,
    autocast,
    autocast_bias,
    check_operands,
    fixed,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.epilogue import NO_EPILOGUE, Epilogue, EpilogueKey
from warptune_runtime.torch.options import Options
from warptune_schemas.workload import Conv2d

MAX_BATCH = 32
NO_BATCH = "its input has no batch axis"
_MAX_ELEMENTS = 2**28
"""By default, a convolution of large images takes no more of them than make a tensor of this size."""

PerAxis = int | Sequence[int]


def pair(value: PerAxis, axes: int, height: int) -> tuple[int, ...]:
    """A setting for the height and the width. A line gets `height` for the first."""
    values = fixed(value if isinstance(value, Sequence) else [value])
    return (height, values[0]) if axes == 1 else (values[0], values[-1])


def most_images(options: Options, sizes: Iterable[int], default: int | None, elements: int) -> int:
    """The largest batch to tune for, where an image's larger tensor has so many elements."""
    return options.max_batch or max([default or min(MAX_BATCH, _MAX_ELEMENTS // elements), 1, *sizes])


def as_images(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def gives_planes(x: Tensor, weight: Tensor) -> bool:
    """PyTorch's rule for a result's memory format. A line's is always contiguous."""
    return x.dim() == 3 or not any(
        each.stride(1) == 1 and each.stride(3) >= each.shape[1] for each in (x, weight)
    )


def stored_as(images: Tensor, is_planar: bool | None) -> Tensor:
    """Images or lines in the default layout, channels-last, or with None, as they are."""
    if is_planar is None:
        return images
    return images.contiguous() if is_planar else images.movedim(1, -1).contiguous().movedim(-1, 1)


def channels_last(runner: Runner, inputs: Sequence[Tensor], shape: Sequence[int], is_planar: bool) -> Tensor:
    """Run an `nhwc` kernel on images whose axes are in PyTorch's order, whatever their strides."""
    if runner.op_name:
        x, weight, *rest = inputs
        # As an op of the graph, this copy is made just once if Inductor freezes the weights.
        weight = weight.contiguous(memory_format=torch.channels_last)
        out: Tensor = torch.ops.warptune.convolve(runner.op_name, [x, weight, *rest], is_planar)
        return out
    operands = [runner.dense(each.permute(0, 2, 3, 1)) if each.dim() == 4 else each for each in inputs]
    out = runner(operands, (shape[0], shape[2], shape[3], shape[1])).permute(0, 3, 1, 2)
    return out.contiguous() if is_planar else out


class Conv(NamedTuple):
    """`conv1d` or `conv2d`, then an epilogue."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: PerAxis
    padding: PerAxis | str
    dilation: PerAxis
    groups: int
    epilogue: Epilogue = NO_EPILOGUE
    is_planar: bool | None = None
    """Whether the result is in the default layout or channels-last. By default, as PyTorch has it."""
    prefers_channels_last: bool = False
    """Whether to run an `nhwc` kernel even for a planar result."""

    @property
    def is_required(self) -> bool:
        return False

    def tensors(self) -> Sequence[Tensor | None]:
        return self.x, self.weight, self.bias, *self.epilogue.norm, self.epilogue.addend

    def signature(self) -> Hashable:
        x, weight = self.x, self.weight
        return (
            x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride(), self.bias is None,
            self[3:7], self.epilogue.signature(), self[8:],
        )  # fmt: skip

    def autocast(self) -> "Conv":
        return self._replace(x=autocast(self.x), weight=autocast(self.weight), bias=autocast_bias(self.bias))

    def plans(self) -> Sequence[Plan]:
        x, weight, axes = self.x, self.weight, self.weight.dim() - 2
        if x.dim() != weight.dim():
            raise NoPlanError(NO_BATCH)
        (channels, *image), (outputs, depth, *filter_), [groups] = map(
            fixed, (x.shape[1:], weight.shape, [self.groups])
        )
        check_operands(x, weight, self.bias, outputs)
        if channels != depth * groups:
            raise NoPlanError(MISMATCHED)
        (height, width), kernel = pair(image, axes, 1), pair(filter_, axes, 1)
        stride, dilation = pair(self.stride, axes, 1), pair(self.dilation, axes, 1)
        padding = self.padding_for(kernel, stride, dilation)
        fields = {
            "op": "conv2d", "batch": 1, "height": height, "width": width, "in_channels": channels,
            "out_channels": outputs, "kernel": kernel, "stride": stride, "padding": padding,
            "dilation": dilation, "groups": groups, "dtype": workload_dtype(x),
        }  # fmt: skip
        rows, columns = workload_of(**fields).output.shape[1:3]
        shape = (x.shape[0], outputs, *(rows, columns)[-axes:])
        fields["epilogue"] = ["bias"] * (self.bias is not None) + self.epilogue.steps(shape, 1, x)
        is_planar = gives_planes(x, weight) if self.is_planar is None else self.is_planar

        def plan(patch: tuple[int, ...] = (), **changes: object) -> Plan:
            key = ConvKey(workload_of(**fields | changes), False, self.epilogue.fixed_epsilon())
            return ConvPlan(key, x.shape[0], shape, is_planar, patch)

        plans = [plan()]
        # An embedding of patches needs a copy anyway, for its odd number of channels.
        is_tiled = stride == kernel != (1, 1) and (padding, dilation, groups) == ((0, 0), (1, 1), 1)
        if is_tiled and channels % 8 and weight.is_contiguous():
            sizes = {"height": rows, "width": columns, "in_channels": channels * math.prod(kernel)}
            plans.insert(0 if self.prefers_channels_last else 1, plan(kernel, **sizes, kernel=1, stride=1))
        plans.insert(0 if is_planar and not self.prefers_channels_last else len(plans), plan(layout="nchw"))
        return plans

    def padding_for(
        self, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
    ) -> tuple[int, ...]:
        if not isinstance(self.padding, str):
            return pair(self.padding, self.weight.dim() - 2, 0)
        reach = [
            step * (taps - 1) * (self.padding == "same") for step, taps in zip(dilation, kernel, strict=True)
        ]
        if self.padding != "valid" and (
            self.padding != "same" or any(each % 2 for each in reach) or max(stride) > 1
        ):
            raise NoPlanError("its padding differs on opposite sides")
        return reach[0] // 2, reach[1] // 2

    def unfused(self) -> Sequence[Call]:
        return [self._replace(epilogue=NO_EPILOGUE)]

    def on_pytorch(self) -> Tensor:
        convolve: Callable[..., Tensor] = functional.conv1d if self.weight.dim() == 3 else functional.conv2d
        return stored_as(self.epilogue.on_pytorch(convolve(*self[:7])), self.is_planar)


@dataclass(frozen=True)
class ConvKey(EpilogueKey):
    """Its inputs are x, the filter, any bias and the epilogue's operands, with the workload's axes."""

    workload: Conv2d

    too_large: ClassVar[str] = "the call has more images than max_batch"

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        conv = self.workload
        elements = max(conv.in_channels, conv.out_channels // math.prod(conv.stride)) * math.prod(
            conv.in_size
        )
        return most_images(options, sizes, default, elements)

    def allows_tf32(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]

    def trusts_vendor_time(self, is_faster: bool) -> bool:
        """The vendor's time is for channels-last tensors."""
        return self.workload.layout == "nhwc"

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        conv, is_nhwc = self.workload, self.workload.layout == "nhwc"
        inputs = [each.permute(0, 3, 1, 2) if is_nhwc and each.dim() == 4 else each for each in inputs]
        bias = inputs[2] if "bias" in conv.steps else None
        result = self._call(inputs[0], inputs[1], bias, self.epilogue_of(inputs)).on_pytorch()
        result = result.permute(0, 2, 3, 1) if is_nhwc else result
        return result if out is None else out.copy_(result)

    def _call(self, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Call:
        conv = self.workload
        return Conv(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups, epilogue)


@dataclass
class ConvPlan(Plan):
    key: ConvKey
    is_planar: bool
    patch: tuple[int, ...]
    """If set, the kernel has a 1x1 filter, and each patch of this height and width becomes a pixel."""

    def run(self, call: Conv, runner: Runner) -> Tensor:  # type: ignore[override]
        epilogue, is_line = call.epilogue, len(self.shape) == 3
        inputs = [call.x, call.weight, *([] if call.bias is None else [call.bias]), *epilogue.norm]
        if (addend := epilogue.addend) is not None:
            inputs.append(addend if addend.shape == self.shape else addend.expand(self.shape))
        shape = (*self.shape[:2], 1, self.shape[2]) if is_line else self.shape
        if is_line:
            inputs = list(map(as_images, inputs))
        if self.patch:
            inputs[:2] = self._patches(inputs[0], shape), inputs[1].flatten(1)[:, :, None, None]
        if self.key.workload.layout == "nhwc":
            out = channels_last(runner, inputs, shape, self.is_planar)
        else:
            out = stored_as(runner(list(map(runner.dense, inputs)), shape), self.is_planar)
        return out.squeeze(2) if is_line else out

    def _patches(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Each patch as the channels of one pixel, in the order of the filter as it lies."""
        (images, _, rows, columns), (height, width) = shape, self.patch
        x = (
            x[:, :, : rows * height, : columns * width]
            .unflatten(3, (columns, width))
            .unflatten(2, (rows, height))
        )
        patches = x.permute(0, 2, 4, 1, 3, 5).reshape(images, rows, columns, self.key.workload.in_channels)
        return patches.permute(0, 3, 1, 2)
