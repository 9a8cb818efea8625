"""A transposed convolution, which is the gradient of an ordinary one's input: a `conv2d_dgrad`."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    Plan,
    autocast,
    autocast_bias,
    check_operands,
    example_of,
    fixed,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.conv import (
    NO_BATCH,
    ConvKey,
    ConvPlan,
    PerAxis,
    gives_planes,
    pair,
    sides_of,
    stored_as,
    with_any_size,
)
from warptune_runtime.torch.ops.conv_shuffle import ShuffledPlan
from warptune_runtime.torch.ops.epilogue import NO_EPILOGUE, Epilogue
from warptune_schemas.conv2d_gradients import Conv2dDgrad


class ConvTranspose(NamedTuple):
    """`conv_transpose1d` or `conv_transpose2d`. The last three fields are those of `Conv`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: PerAxis
    padding: PerAxis
    output_padding: PerAxis
    groups: int
    dilation: PerAxis
    epilogue: Epilogue = NO_EPILOGUE
    is_planar: bool | None = None
    prefers_channels_last: bool = False

    @property
    def is_required(self) -> bool:
        return False

    def tensors(self) -> Sequence[Tensor | None]:
        return *self[:3], *self.epilogue.norm, self.epilogue.addend

    def signature(self) -> Hashable:
        x, weight = self.x, self.weight
        return (
            x.shape, x.stride(), x.dtype, x.device, weight.shape, weight.stride(), self.bias is None,
            self[3:8], self.epilogue.signature(), self[9:],
        )  # fmt: skip

    def autocast(self) -> "ConvTranspose":
        return self._replace(x=autocast(self.x), weight=autocast(self.weight), bias=autocast_bias(self.bias))

    def fields(self) -> dict[str, object]:
        """Those of its workload's geometry. They describe the convolution that leads from the result to x."""
        axes = self.weight.dim() - 2
        if self.x.dim() != self.weight.dim():
            raise NoPlanError(NO_BATCH)
        if axes not in (1, 2):
            raise NoPlanError(f"no kernel computes a transposed convolution over {axes} axes")
        inputs, depth, groups = fixed((*self.weight.shape[:2], self.groups))
        if self.x.shape[1] != inputs:
            raise NoPlanError(MISMATCHED)
        kernel, stride, dilation = (
            pair(each, axes, 1) for each in (self.weight.shape[2:], self.stride, self.dilation)
        )
        padding, extra = pair(self.padding, axes, 0), pair(self.output_padding, axes, 0)
        if not all(0 <= each < step for each, step in zip(extra, stride, strict=True)):
            raise NoPlanError("its output padding is not less than its stride")
        size = map(example_of, sides_of(self.x, self.weight))
        height, width = map(_least_side, size, kernel, stride, padding, dilation)
        return {
            "op": "conv2d_dgrad", "height": height + extra[0], "width": width + extra[1],
            "in_channels": depth * groups, "out_channels": inputs, "kernel": kernel, "stride": stride,
            "padding": padding, "dilation": dilation, "groups": groups,
        }  # fmt: skip

    def plans(self) -> Sequence[Plan]:
        x, fields = self.x, self.fields() | {"batch": 1, "dtype": workload_dtype(self.x)}
        plain, image = workload_of(**fields), sides_of(x, self.weight)
        check_operands(x, self.weight, self.bias, plain.in_channels)
        sides = plain.in_size_for(image)
        shape = (x.shape[0], plain.in_channels, *sides[4 - x.dim() :])
        fields["epilogue"] = ["bias"] * (self.bias is not None) + self.epilogue.steps(shape, 1, x)
        is_planar = gives_planes(x, self.weight) if self.is_planar is None else self.is_planar
        layouts = ("nchw", "nhwc") if is_planar and not self.prefers_channels_last else ("nhwc", "nchw")
        keys = (
            ConvDgradKey(workload_of(**fields, layout=layout), False, self.epilogue.fixed_epsilon())
            for layout in layouts
        )
        plans = with_any_size([ConvPlan(key, x.shape[0], shape, is_planar, ()) for key in keys], image, sides)
        if self.epilogue.signature() == NO_EPILOGUE.signature() and max(plain.dilation) == 1:
            plans.append(ShuffledPlan.of(plain, x.shape[0], shape, is_planar))
        return plans

    def unfused(self) -> Sequence[Call]:
        return [self._replace(epilogue=NO_EPILOGUE)]

    def on_pytorch(self) -> Tensor:
        convolve = functional.conv_transpose1d if self.weight.dim() == 3 else functional.conv_transpose2d
        return stored_as(self.epilogue.on_pytorch(convolve(*self[:8])), self.is_planar)


def _least_side(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    """Of the result, with no output padding."""
    return (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1


@dataclass(frozen=True)
class ConvDgradKey(ConvKey):
    """Its inputs are dy, the filter, any bias and the epilogue's operands, with the workload's axes."""

    workload: Conv2dDgrad  # type: ignore[assignment]

    @property
    def _pixels(self) -> int:
        return int(math.prod(self.workload.out_size))

    @property
    def _channels(self) -> int:
        conv = self.workload
        return max(conv.out_channels, conv.in_channels * math.prod(conv.stride))

    def _call(self, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Call:
        conv = self.workload
        geometry = conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation
        return ConvTranspose(x, weight, bias, *geometry, epilogue)
