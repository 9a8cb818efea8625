"""A transposed convolution as packs of format 1 hold it: an ordinary one, and then a pixel shuffle.

That convolution has output channels for each pixel of a stride. No new kernel is tuned for this form.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import Plan, Runner, fixed, workload_of
from warptune_runtime.torch.ops.conv import ConvKey, as_images, channels_last, stored_as
from warptune_schemas.conv2d_gradients import Conv2dDgrad


class _Axis(NamedTuple):
    size: int
    out_size: int
    kernel: int
    stride: int
    padding: int

    def taps(self) -> int:
        """How many input pixels reach one of the result."""
        return -(-self.kernel // self.stride)

    def margin(self) -> int:
        """The least padding with which the ordinary convolution reaches both ends of the result."""
        first, last = self.padding // self.stride, (self.padding + self.out_size - 1) // self.stride
        return max(self.taps() - 1 - first, last - self.size + 1, 0)

    def kept(self) -> slice:
        """Of the shuffled pixels."""
        start = self.padding - (self.taps() - 1 - self.margin()) * self.stride
        return slice(start, start + self.out_size)


@dataclass
class ShuffledPlan(Plan):
    key: ConvKey
    down: _Axis
    across: _Axis
    is_planar: bool

    @classmethod
    def of(cls, layer: Conv2dDgrad, images: int, shape: tuple[int, ...], is_planar: bool) -> Self:
        down, across = map(_Axis, layer.out_size, layer.in_size, layer.kernel, layer.stride, layer.padding)
        workload = workload_of(
            op="conv2d", batch=1, height=down.size, width=across.size, in_channels=layer.out_channels,
            out_channels=layer.in_channels * down.stride * across.stride, kernel=(down.taps(), across.taps()),
            padding=(down.margin(), across.margin()), groups=layer.groups, dtype=layer.dtype,
        )  # fmt: skip
        return cls(ConvKey(workload), images, shape, down, across, is_planar)

    def run(self, call: Any, runner: Runner) -> Tensor:
        conv, down, across = self.key.workload, self.down, self.across
        # A compiler has to guard on the sides.
        fixed(call.x.shape[2:])
        inputs = as_images(call.x), self._filter(as_images(call.weight))
        pixels = channels_last(runner, inputs, (self.size, conv.out_channels, *conv.out_size), False)
        pixels = pixels.unflatten(1, (conv.groups, down.stride, across.stride, -1)).permute(
            0, 5, 2, 6, 3, 1, 4
        )
        out = pixels.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, down.kept(), across.kept()]
        out = (out if call.bias is None else out + call.bias).permute(0, 3, 1, 2)
        return stored_as(out.squeeze(2) if len(self.shape) == 3 else out, self.is_planar)

    def _filter(self, weight: Tensor) -> Tensor:
        """Channels-last. A group's output channels go by the pixel's row, then its column."""
        down, across = self.down, self.across
        weight = functional.pad(weight, (0, -across.kernel % across.stride, 0, -down.kernel % down.stride))
        weight = weight.unflatten(3, (-1, across.stride)).unflatten(2, (-1, down.stride)).flip(2, 4)
        weight = weight.unflatten(0, (self.key.workload.groups, -1)).permute(0, 4, 6, 2, 3, 5, 1)
        return weight.contiguous().flatten(0, 3).permute(0, 3, 1, 2)
