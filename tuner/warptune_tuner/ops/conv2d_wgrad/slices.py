"""How a GPU shares out a `conv2d_wgrad`: copies of its operands, slices of its pixels, and their sums."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.arch import rates
from warptune_tuner.kernels.cuda.cost import LAUNCH_US
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import lower
from warptune_tuner.kernels.pixels import Pixels
from warptune_tuner.kernels.views import Address, Image, Linear, round_up
from warptune_tuner.ops.conv2d_wgrad.lowering import WgradProduct, filter_view, images_of


@dataclass(frozen=True)
class Operands:
    copies: Problem
    """Holds the jobs that make them, if any."""
    x: Image
    dy: Image
    folded_channels: int = 0
    """If set, each filter row is one tap of `x`, with this many channels to a pixel."""


def _in_whole_vectors(copies: Problem, image: Image, groups: int) -> tuple[Problem, Image]:
    """Copy a 16-bit image that is planar or has odd channels, if its groups then start at whole vectors."""
    if image.item_bytes != 2 or (image.k_major and image.alignment == 16) or (groups > 1 and image.depth % 8):
        return copies, image
    whole = replace(image, depth=image.depth * groups, batch_stride=Linear(0))
    copies, copy = copies.channels_last(whole, round_up(whole.depth, 8), image.x.copied)
    return copies, replace(copy, depth=image.depth, batch_stride=Linear(2 * image.depth * (groups > 1)))


@lru_cache(maxsize=256)
def in_place(conv: Conv2dWgrad) -> Operands:
    return Operands(replace(problem_of(conv), batch=1), *images_of(conv))


@lru_cache(maxsize=256)
def for_tensor_cores(conv: Conv2dWgrad, fold: bool) -> Operands | None:
    """None if it cannot `fold`."""
    given = in_place(conv)
    copies, dy = _in_whole_vectors(given.copies, given.dy, conv.groups)
    if not fold:
        return Operands(*_in_whole_vectors(copies, given.x, conv.groups), dy)
    if conv.groups > 1 or dy.item_bytes != 2 or not (folded := copies.with_folded_lines(given.x)):
        return None
    return Operands(*folded, dy, folded[1].depth // conv.kernel[1])


@dataclass(frozen=True)
class Slices:
    """Each slice leaves its sums in the workspace, as float32 [group, slice, output channel, row of `x`]."""

    conv: Conv2dWgrad
    operands: Operands
    count: int
    panel_rows: int = 1
    in_patches: bool = False

    @cached_property
    def x(self) -> Pixels:
        return Pixels.of(self.operands.x, self.count, self.panel_rows, self.in_patches)

    @cached_property
    def dy(self) -> Pixels:
        widest = next((rows for rows in (16, 32) if self.operands.dy.depth <= rows), 64)
        return Pixels.of(self.operands.dy, self.count, widest, self.in_patches)

    @property
    def writes_output(self) -> bool:
        """Whether the product's own sums are whole, and lie in the filter's order."""
        conv, x = self.conv, self.operands.x
        in_order = x.taps == 1 or (conv.layout == "nhwc" and x.depth % self.panel_rows == 0)
        return self.count == 1 and in_order and not (self.in_patches or self.operands.folded_channels)

    @property
    def rows(self) -> int:
        """The sums of one output channel. That for its bias's gradient is the last, if it is wanted."""
        return int(self.x.rows.base) + len(self.conv.further_outputs)

    @property
    def partial_bytes(self) -> int:
        return 4 * self.count * self.conv.out_channels * self.rows

    @property
    def partials(self) -> Address:
        return self.operands.copies.reserve(0)[1]

    def sum_us(self, device: Device) -> float:
        """Of the second launch, which mostly finds the sums in L2."""
        return 1.5 * LAUNCH_US + self.partial_bytes / (1.5 * rates(device).dram_bytes_per_us)

    def gemm(self, product: WgradProduct) -> Gemm:
        conv, free = self.conv, self.partials
        if self.writes_output:
            return replace(lower(conv), workload=product, a=self.x, b=self.dy, workspace=free)
        output = filter_view(free, "float32", self.x.rows.base, self.dy.rows.base)
        return Gemm(product, conv.groups * self.count, self.x, self.dy, output)


class _Product(WgradProduct):
    slices: Any

    def placed(self) -> Gemm:
        slices: Slices = self.slices
        return slices.gemm(self)


@lru_cache(maxsize=4096)
def product_of(slices: Slices) -> WgradProduct:
    """The workload that a general template plans."""
    steps = slices.conv.epilogue if slices.writes_output else ()
    fields: dict[str, Any] = dict(slices.conv) | {"epilogue": steps}
    return _Product.model_construct(**fields, slices=slices)
