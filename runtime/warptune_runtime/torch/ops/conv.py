"""Convolutions over one, two or three axes. One over a line has a height of 1."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    Plan,
    Runner,
    Tracer,
    autocast,
    autocast_bias,
    check_operands,
    example_of,
    fixed,
    static_of,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.epilogue import NO_EPILOGUE, Epilogue, EpilogueKey
from warptune_runtime.torch.options import Options
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.workload import Conv2d, Conv3d

MAX_BATCH = MAX_GROWTH = 32
NO_BATCH = "its input has no batch axis"
TOO_MANY_IMAGES = "the call has more images than max_batch"
TOO_MANY_PIXELS = "the call has more pixels than max_growth times an example's"
_MAX_ELEMENTS = 2**28
"""By default, a convolution of large images takes no more of them than make a tensor of this size."""
_LEAST_ELEMENTS = 2**20
"""By default, a kernel for any size of image takes a tensor of this size, however small the example is."""
_CONVOLUTIONS = "conv1d", "conv2d", "conv3d"

PerAxis = int | Sequence[int]


def pair(value: PerAxis, axes: int, height: int) -> tuple[int, ...]:
    """A setting for each axis. A line gets `height` for the first of two."""
    values = fixed(value if isinstance(value, Sequence) else [value])
    return (height, values[0]) if axes == 1 else values * (axes if len(values) == 1 else 1)


def most_images(options: Options, sizes: Iterable[int], default: int | None, elements: int) -> int:
    """The largest batch to tune for, where an image's larger tensor has so many elements."""
    return options.max_batch or max([default or min(MAX_BATCH, _MAX_ELEMENTS // elements), 1, *sizes])


def as_images(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def gives_planes(x: Tensor, weight: Tensor) -> bool:
    """PyTorch's rule for a result's memory format. A line's is always contiguous."""
    return x.dim() == 3 or not any(
        each.stride(1) == 1 and each.stride(-1) >= each.shape[1] for each in (x, weight)
    )


def stored_as(images: Tensor, is_planar: bool | None) -> Tensor:
    """Images or lines in the default layout, channels-last, or with None, as they are."""
    if is_planar is None:
        return images
    return images.contiguous() if is_planar else images.movedim(1, -1).contiguous().movedim(-1, 1)


def channels_last_format(images: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if images.dim() == 5 else torch.channels_last


def channels_last(runner: Runner, inputs: Sequence[Tensor], shape: Sequence[int], is_planar: bool) -> Tensor:
    """Run a channels-last kernel on images whose axes are in PyTorch's order, whatever their strides."""
    if runner.op_name:
        x, weight, *rest = inputs
        # As an op of the graph, this copy is made just once if Inductor freezes the weights.
        weight = weight.contiguous(memory_format=channels_last_format(weight))
        return cast(Tracer, runner).convolve([x, weight, *rest], is_planar)
    operands = [runner.dense(each.movedim(1, -1)) if each.dim() > 3 else each for each in inputs]
    out = runner(operands, (shape[0], *shape[2:], shape[1])).movedim(-1, 1)
    return out.contiguous() if is_planar else out


def sides_of(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    """They stay symbolic, unless gradients are wanted, whose kernels take one size of image.

    Each such size costs a graph, and at its limit Dynamo would run the whole model uncompiled. So after a
    few sizes the gradients go to PyTorch instead.
    """
    is_trained = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    is_fixed = is_trained and not private.is_recompiled_often()
    return (1,) * (x.dim() == 3) + (fixed(x.shape[2:]) if is_fixed else tuple(x.shape[2:]))


def with_any_size(plans: Sequence["ConvPlan"], image: Sequence[int], result: Sequence[int]) -> list[Plan]:
    """These plans for one size of image, and their likes for any size, which lead if the size is symbolic."""
    for_any_size = [
        replace(each, key=key, size=math.prod(result if each.patch else image, start=each.size))
        for each in plans
        if (key := each.key.for_any_size())
    ]
    return [*for_any_size, *plans] if None in map(static_of, image) else [*plans, *for_any_size]


class Conv(NamedTuple):
    """`conv1d`, `conv2d` or `conv3d`, then an epilogue."""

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
    upsample: tuple[int, ...] = ()
    """If set, each pixel of x is first repeated this often along each side."""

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
        [channels], (outputs, depth, *filter_), [groups] = map(
            fixed, (x.shape[1:2], weight.shape, [self.groups])
        )
        check_operands(x, weight, self.bias, outputs)
        if channels != depth * groups:
            raise NoPlanError(MISMATCHED)
        kernel, stride, dilation = (pair(each, axes, 1) for each in (filter_, self.stride, self.dilation))
        padding, kind = self.padding_for(kernel, stride, dilation), Conv3d if axes == 3 else Conv2d
        image = sides_of(x, weight)
        fields: dict[str, Any] = {
            "op": f"conv{len(image)}d", "batch": 1,
            **dict(zip(kind.axes, map(example_of, image), strict=True)),
            "in_channels": channels, "out_channels": outputs, "kernel": kernel, "stride": stride,
            "padding": padding, "dilation": dilation, "groups": groups, "dtype": workload_dtype(x),
        }  # fmt: skip
        if self.upsample:
            fields["upsample"] = pair(self.upsample, axes, 1)
        sides = workload_of(**fields).out_size_for(image)
        shape = (x.shape[0], outputs, *sides[-axes:])
        fields["epilogue"] = ["bias"] * (self.bias is not None) + self.epilogue.steps(shape, 1, x)
        is_planar = gives_planes(x, weight) if self.is_planar is None else self.is_planar

        def plan(patch: tuple[int, ...] = (), **changes: object) -> ConvPlan:
            key = ConvKey(workload_of(**fields | changes), False, self.epilogue.fixed_epsilon())
            return ConvPlan(key, x.shape[0], shape, is_planar, patch)

        plans = [plan()]
        # An embedding of patches needs a copy anyway, for its odd number of channels.
        is_tiled = stride == kernel and max(kernel) > 1 and (max(padding), max(dilation), groups) == (0, 1, 1)
        if is_tiled and channels % 8 and weight.is_contiguous():
            sizes = dict(zip(kind.axes, map(example_of, sides), strict=True))
            patches = plan(kernel, **sizes, in_channels=channels * math.prod(kernel), kernel=1, stride=1)
            plans.insert(0 if self.prefers_channels_last else 1, patches)
        planes = plan(layout="ncdhw" if axes == 3 else "nchw")
        plans.insert(0 if is_planar and not self.prefers_channels_last else len(plans), planes)
        return with_any_size(plans, image, sides)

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
        return tuple(each // 2 for each in reach)

    def unfused(self) -> Sequence[Call]:
        return [self._replace(epilogue=NO_EPILOGUE)]

    def on_pytorch(self) -> Tensor:
        convolve: Callable[..., Tensor] = getattr(functional, _CONVOLUTIONS[self.weight.dim() - 3])
        x = functional.interpolate(self.x, scale_factor=self.upsample) if self.upsample else self.x
        return stored_as(self.epilogue.on_pytorch(convolve(x, *self[1:7])), self.is_planar)


@dataclass(frozen=True)
class ConvKey(EpilogueKey):
    """Its inputs are x, the filter, any bias and the epilogue's operands, with the workload's axes."""

    workload: Conv2d | Conv3d

    timing_step: ClassVar[int] = 4
    """cuDNN plans anew for each size, which can take a tenth of a second."""

    @property
    def too_large(self) -> str:  # type: ignore[override]
        return TOO_MANY_PIXELS if self.workload.has_formulas else TOO_MANY_IMAGES

    @property
    def _pixels(self) -> int:
        """Of one image of the layer's input."""
        return int(math.prod(self.workload.in_size))

    @property
    def _channels(self) -> int:
        """The elements that the layer's larger tensor has for each of those."""
        conv = self.workload
        return max(conv.in_channels, conv.out_channels * math.prod(conv.upsampling) // math.prod(conv.stride))

    def for_any_size(self) -> Self | None:
        conv = self.workload
        # An image of one pixel comes from pooling, and has that size whatever the model's input.
        if conv.has_formulas or self._pixels == 1:
            return None
        return replace(self, workload=conv.for_any_size())

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        channels = self._channels
        if not self.workload.has_formulas:
            return most_images(options, sizes, default, channels * self._pixels)
        largest, growth = max([1, *sizes]), max(MAX_GROWTH, options.max_batch or 0)
        usual = min(max(growth * largest, _LEAST_ELEMENTS // channels), _MAX_ELEMENTS // channels)
        wanted = default or ((options.max_growth or 0) * largest or usual)
        return min(max(wanted, largest), MAX_EXTENT)

    def allows_tf32(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]

    def trusts_vendor_time(self, is_faster: bool) -> bool:
        """The vendor's time is for channels-last tensors."""
        return not self.workload.is_planar

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        is_last = not self.workload.is_planar
        inputs = [each.movedim(-1, 1) if is_last and each.dim() > 3 else each for each in inputs]
        bias = inputs[2] if "bias" in self.workload.steps else None
        result = self._call(inputs[0], inputs[1], bias, self.epilogue_of(inputs)).on_pytorch()
        result = result.movedim(1, -1) if is_last else result
        return result if out is None else out.copy_(result)

    def _call(self, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Call:
        conv = self.workload
        geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        return Conv(x, weight, bias, *geometry, epilogue, upsample=conv.upsampling if conv.upsamples else ())


@dataclass
class ConvPlan(Plan):
    key: ConvKey
    is_planar: bool
    patch: tuple[int, ...]
    """If set, the kernel has a 1x1 filter, and each patch with these sides becomes a pixel."""

    def run(self, call: Conv, runner: Runner) -> Tensor:  # type: ignore[override]
        epilogue, is_line = call.epilogue, len(self.shape) == 3
        inputs = [call.x, call.weight, *([] if call.bias is None else [call.bias]), *epilogue.norm]
        if (addend := epilogue.addend) is not None:
            inputs.append(addend if addend.shape == self.shape else addend.expand(self.shape))
        shape = (*self.shape[:2], 1, self.shape[2]) if is_line else self.shape
        if is_line:
            inputs = list(map(as_images, inputs))
        if self.patch:
            weight = inputs[1].reshape(shape[1], -1, *(1 for _ in self.patch))
            inputs[:2] = self._patches(inputs[0], shape[2:]), weight
        conv = self.key.workload
        if runner.op_name:
            # A compiler has to guard on each side for which the kernel has no range.
            sides = zip(conv.range_fields[1:], inputs[0].shape[2:], strict=True)
            fixed(side for name, side in sides if name not in conv.ranges)
        if not conv.is_planar:
            out = channels_last(runner, inputs, shape, self.is_planar)
        else:
            out = stored_as(runner(list(map(runner.dense, inputs)), shape), self.is_planar)
        return out.squeeze(2) if is_line else out

    def _patches(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        """Each patch as the channels of one pixel, in the order of the filter as it lies."""
        for axis in reversed(range(len(sides))):
            count, length = sides[axis], self.patch[axis]
            if static_of(count) is None:
                # A compiler would guard on whether a slice is the whole side.
                x = x.index_select(2 + axis, torch.arange(count * length, device=x.device))
            else:
                x = x.narrow(2 + axis, 0, count * length)
            x = x.unflatten(2 + axis, (count, length))
        patches = x.permute(0, *range(2, x.dim(), 2), *range(1, x.dim(), 2))
        return patches.reshape(x.shape[0], *sides, self.key.workload.in_channels).movedim(-1, 1)
