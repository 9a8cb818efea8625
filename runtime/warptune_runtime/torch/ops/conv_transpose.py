"""A transposed convolution as an ordinary one with channels for each pixel of a stride, then a shuffle."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    Plan,
    Rival,
    Runner,
    autocast,
    autocast_bias,
    check_operands,
    fixed,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.conv import (
    NO_BATCH,
    ConvKey,
    PerAxis,
    as_images,
    channels_last,
    gives_planes,
    pair,
    stored_as,
)


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    padding: int
    output_padding: int

    def out_size(self) -> int:
        return (self.size - 1) * self.stride - 2 * self.padding + self.kernel + self.output_padding

    def taps(self) -> int:
        """How many input pixels reach one of the result."""
        return -(-self.kernel // self.stride)

    def margin(self) -> int:
        """The least padding with which the ordinary convolution reaches both ends of the result."""
        first, last = self.padding // self.stride, (self.padding + self.out_size() - 1) // self.stride
        return max(self.taps() - 1 - first, last - self.size + 1, 0)

    def kept(self) -> slice:
        """Of the shuffled pixels."""
        start = self.padding - (self.taps() - 1 - self.margin()) * self.stride
        return slice(start, start + self.out_size())


class Transposition(NamedTuple):
    """A layer's sizes. One over a line has a height of 1."""

    in_channels: int
    out_channels: int
    groups: int
    down: Axis
    across: Axis

    def fields(self) -> dict[str, object]:
        """Those of the ordinary convolution's workload, but for its batch and dtype."""
        inputs, outputs, groups, down, across = self
        return {
            "op": "conv2d", "height": down.size, "width": across.size, "in_channels": inputs,
            "out_channels": outputs * down.stride * across.stride, "kernel": (down.taps(), across.taps()),
            "padding": (down.margin(), across.margin()), "groups": groups,
        }  # fmt: skip

    def filter(self, weight: Tensor) -> Tensor:
        """Channels-last. A group's output channels go by the pixel's row, then its column."""
        inputs, outputs, groups, down, across = self
        rows, columns = (down.taps(), down.stride), (across.taps(), across.stride)
        if down.kernel % down.stride or across.kernel % across.stride:
            weight = functional.pad(
                weight, (0, -across.kernel % across.stride, 0, -down.kernel % down.stride)
            )
        weight = weight.reshape(groups, inputs // groups, outputs // groups, *rows, *columns)
        if rows[0] * columns[0] > 1:
            weight = weight.flip(3, 5)
        weight = weight.permute(0, 4, 6, 2, 3, 5, 1).contiguous()
        return weight.view(-1, rows[0], columns[0], inputs // groups).permute(0, 3, 1, 2)

    def shuffled(self, pixels: Tensor, bias: Tensor | None, is_planar: bool) -> Tensor:
        """The layer's result from that of the ordinary convolution."""
        _, outputs, groups, down, across = self
        images, _, height, width = pixels.shape
        pixels = pixels.unflatten(1, (groups, down.stride, across.stride, outputs // groups))
        sides = height * down.stride, width * across.stride
        if is_planar:
            out = pixels.permute(0, 1, 4, 5, 2, 6, 3).reshape(images, outputs, *sides)
        else:
            out = pixels.permute(0, 5, 2, 6, 3, 1, 4).reshape(images, *sides, outputs).permute(0, 3, 1, 2)
        out = out[:, :, down.kept(), across.kept()]
        out = out if bias is None else out + bias[:, None, None]
        return out.contiguous(memory_format=torch.contiguous_format if is_planar else torch.channels_last)


class ConvTranspose(NamedTuple):
    """`conv_transpose1d` or `conv_transpose2d`. The last two fields are those of `Conv`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: PerAxis
    padding: PerAxis
    output_padding: PerAxis
    groups: int
    dilation: PerAxis
    is_planar: bool | None = None
    prefers_channels_last: bool = False

    @property
    def is_required(self) -> bool:
        return False

    def tensors(self) -> Sequence[Tensor | None]:
        return self[:3]

    def signature(self) -> Hashable:
        x, weight = self.x, self.weight
        return x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride(), self[3:]

    def autocast(self) -> "ConvTranspose":
        return self._replace(x=autocast(self.x), weight=autocast(self.weight), bias=autocast_bias(self.bias))

    def transposition(self) -> Transposition:
        axes = self.weight.dim() - 2
        if self.x.dim() != self.weight.dim():
            raise NoPlanError(NO_BATCH)
        if axes not in (1, 2):
            raise NoPlanError(f"no kernel computes a transposed convolution over {axes} axes")
        if max(pair(self.dilation, axes, 1)) > 1:
            raise NoPlanError("no kernel computes a transposed convolution that is dilated")
        inputs, outputs, groups = fixed((*self.weight.shape[:2], self.groups))
        if self.x.shape[1] != inputs or groups < 1 or inputs % groups:
            raise NoPlanError(MISMATCHED)
        sizes = [pair(each, axes, 1) for each in (self.x.shape[2:], self.weight.shape[2:], self.stride)]
        down, across = map(Axis, *sizes, pair(self.padding, axes, 0), pair(self.output_padding, axes, 0))
        for axis in (down, across):
            if not 0 <= axis.output_padding < axis.stride or axis.padding < 0 or axis.out_size() < 1:
                raise NoPlanError("its padding does not fit its stride and its input")
        return Transposition(inputs, outputs * groups, groups, down, across)

    def plans(self) -> Sequence[Plan]:
        x, layer = self.x, self.transposition()
        check_operands(x, self.weight, self.bias, layer.out_channels)
        key = ConvKey(workload_of(**layer.fields(), batch=1, dtype=workload_dtype(x)))
        sides = layer.down.out_size(), layer.across.out_size()
        shape = (x.shape[0], layer.out_channels, *sides[4 - x.dim() :])
        is_planar = gives_planes(x, self.weight) if self.is_planar is None else self.is_planar
        return [ConvTransposePlan(key, x.shape[0], shape, layer, is_planar)]

    def unfused(self) -> Sequence[Call]:
        return [self]

    def on_pytorch(self) -> Tensor:
        convolve = functional.conv_transpose1d if self.weight.dim() == 3 else functional.conv_transpose2d
        return stored_as(convolve(*self[:8]), self.is_planar)


@dataclass
class ConvTransposePlan(Plan):
    key: ConvKey
    layer: Transposition
    is_planar: bool

    def run(self, call: ConvTranspose, runner: Runner) -> Tensor:  # type: ignore[override]
        pixels = self._convolve(runner, as_images(call.x), self.layer.filter(as_images(call.weight)))
        # Inductor stores the shuffled pixels as their readers need them, which is mostly channels-last.
        out = self.layer.shuffled(pixels, call.bias, self.is_planar and not runner.op_name)
        out = out.contiguous() if self.is_planar else out
        return out.squeeze(2) if len(self.shape) == 3 else out

    def _convolve(self, runner: Runner, x: Tensor, filter_: Tensor) -> Tensor:
        conv = self.key.workload
        return channels_last(runner, [x, filter_], (x.shape[0], conv.out_channels, *conv.out_size), False)

    def rival(self, call: ConvTranspose) -> Rival:  # type: ignore[override]
        return partial(self._contest, call)

    def _contest(
        self, call: ConvTranspose, runner: Runner, size: int
    ) -> tuple[Callable[[], object], Callable[[], object]]:
        """With the filter's rearranging and the shuffle, unless Inductor does those along with other work."""

        def ones(shape: Sequence[int]) -> Tensor:
            tensor = torch.ones(fixed(shape), dtype=call.x.dtype, device=call.x.device)
            return stored_as(tensor, self.is_planar and not call.prefers_channels_last)

        x, weight = ones((size, *call.x.shape[1:])), ones(call.weight.shape)
        sample = call._replace(x=x, weight=weight, bias=None, is_planar=None)
        if call.prefers_channels_last:
            return sample.on_pytorch, partial(
                self._convolve, runner, as_images(x), self.layer.filter(as_images(weight))
            )
        sample = sample._replace(bias=None if call.bias is None else x.new_ones(self.layer.out_channels))
        return sample.on_pytorch, partial(self.run, sample, runner)
