"""How a stencil's output is shared among threads, and which vectors each of them loads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from warptune_schemas import dtypes
from warptune_schemas.formula import Length, divisor
from warptune_schemas.workload import Conv2d
from warptune_tuner.kernels.call_sizes import CallSizes, call_sizes
from warptune_tuner.kernels.cuda.program import Grid
from warptune_tuner.kernels.views import Linear, ceil_div


def vectors(positions: Iterable[int], widest: int) -> list[range]:
    """The fewest and narrowest aligned vectors, of up to `widest` items, that hold these positions."""
    members: dict[int, list[int]] = {}
    for position in sorted(positions):
        members.setdefault(position // widest, []).append(position)
    found = []
    for held in members.values():
        length = 2 ** (held[0] ^ held[-1]).bit_length()
        start = held[0] // length * length
        found.append(range(start, start + length))
    return found


@dataclass(frozen=True)
class StencilTiling:
    """A thread takes `channels` of a `height` by `width` patch, and `across` threads share the patch."""

    conv: Conv2d
    channels: int
    height: int
    width: int
    across: int
    threads: int

    @property
    def planar(self) -> bool:
        return self.conv.layout == "nchw"

    @property
    def item_bytes(self) -> int:
        return dtypes.item_bytes(self.conv.dtype)

    @property
    def out_bytes(self) -> int:
        return dtypes.item_bytes(self.conv.result_dtype)

    @property
    def depth(self) -> int:
        return self.conv.in_channels // self.conv.groups

    @property
    def n(self) -> int:
        return self.conv.out_channels // self.conv.groups

    @property
    def k(self) -> int:
        return math.prod(self.conv.kernel) * self.depth

    @property
    def groups(self) -> int:
        """Of one thread, as are `inputs` channels and `outputs` elements."""
        return ceil_div(self.channels, self.n)

    @property
    def inputs(self) -> int:
        return self.groups * self.depth

    @property
    def outputs(self) -> int:
        return self.channels * self.height * self.width

    @cached_property
    def image_patches(self) -> tuple[Length, Length]:
        """Down and across."""
        height, width = self.conv.out_size
        return ceil_div(height, self.height), ceil_div(width, self.width)

    @cached_property
    def sizes(self) -> CallSizes:
        return call_sizes(self.conv)

    @cached_property
    def patches(self) -> Length:
        return self.conv.images * math.prod(self.image_patches)

    @property
    def block_patches(self) -> int:
        return self.threads // self.across

    @property
    def block_channels(self) -> int:
        return self.across * self.channels

    @property
    def channel_blocks(self) -> int:
        return ceil_div(self.conv.out_channels, self.block_channels)

    @cached_property
    def blocks(self) -> int:
        """Of the call that is timed."""
        return self.channel_blocks * ceil_div(self.sizes.usual(self.patches), self.block_patches)

    @property
    def call_patches(self) -> Linear:
        by_batch = self.conv.span and not self.conv.has_formulas
        return Linear(0, math.prod(self.image_patches)) if by_batch else Linear(self.patches)

    @property
    def grid(self) -> Grid:
        if not self.conv.span:
            return Grid(self.blocks)
        if self.conv.has_formulas:
            needed = self.channel_blocks * ceil_div(self.patches, self.block_patches)
            return Grid(self.sizes.most(needed), needed=needed)
        return Grid(self.blocks, self.block_patches, self.channel_blocks, self.call_patches.per_m)

    @property
    def weight_pitch(self) -> int:
        """Words from one k to the next in shared memory. The spare vector spreads writes over the banks."""
        return self.block_channels + math.gcd(4, self.channels)

    @property
    def staging_pass(self) -> tuple[int, int]:
        """The values of k, and the channels, whose weights a block's threads copy together."""
        span = min(self.k, self.threads)
        return span, self.threads // span

    @property
    def staged(self) -> int:
        """The weights that each thread copies to shared memory."""
        span, at_once = self.staging_pass
        return ceil_div(self.k, span) * ceil_div(self.block_channels, at_once)

    @property
    def upsampling(self) -> tuple[int, int]:
        """Outputs for each input pixel, down and across. A tap has a source for only one of them."""
        return 1, 1

    @property
    def products(self) -> float:
        """Of one output, on average."""
        return self.k / math.prod(self.upsampling)

    def users(self, y: int) -> list[tuple[int, int]]:
        """Each line of the patch that reads this input line, with its tap."""
        pairs = product(range(self.height), range(self.conv.kernel[0]))
        return [(line, tap) for line, tap in pairs if self.source(0, line, tap) == y]

    def source(self, axis: int, output: int, tap: int) -> int | None:
        """The input line or column under a tap, counted from the patch's first output times the stride."""
        conv = self.conv
        return output * conv.stride[axis] + tap * conv.dilation[axis] - conv.padding[axis]

    def reach(self, axis: int) -> list[int]:
        return self._reaches[axis]

    @cached_property
    def _reaches(self) -> list[list[int]]:
        sources = (
            {self.source(axis, at, tap) for at in range(size) for tap in range(self.conv.kernel[axis])}
            for axis, size in enumerate((self.height, self.width))
        )
        return [sorted(each for each in axis if each is not None) for axis in sources]

    @property
    def load_bytes(self) -> int:
        """The widest vector that is aligned for every thread, and never crosses the image's edge."""
        width = divisor(self.conv.in_size[1])
        items = math.gcd(width, self.width * self.conv.stride[1]) if self.planar else self.inputs
        return math.gcd(16, items * self.item_bytes)

    @property
    def store_bytes(self) -> int:
        items = math.gcd(divisor(self.conv.out_size[1]), self.width) if self.planar else self.channels
        return math.gcd(16, items * self.out_bytes)

    @cached_property
    def line_loads(self) -> list[int]:
        """The sizes of the loads for one line of the input."""
        channels, columns = range(self.inputs), self.reach(1)
        along, others = (columns, channels) if self.planar else (channels, columns)
        loads = vectors(along, self.load_bytes // self.item_bytes)
        return [len(load) * self.item_bytes for load in loads] * len(others)

    @cached_property
    def line_words(self) -> int:
        """The registers that those loads fill."""
        return sum(max(1, size // 4) for size in self.line_loads)

    @property
    def run_bytes(self) -> int:
        """Of the output, that a block writes in one piece."""
        whole = self.planar or self.channel_blocks == 1
        return 512 if whole else min(512, self.block_channels * self.out_bytes)

    def cache_lines(self, output: bool) -> float:
        """About how many one load or store of a warp touches."""
        conv, item = self.conv, self.out_bytes if output else self.item_bytes
        down, along = (1, 1) if output else conv.stride
        if self.planar:
            abreast = min(32, self.sizes.usual(self.image_patches[1]))
            line = self.sizes.usual(conv.out_size[1]) * along * item
            run, gap = abreast * self.width * along * item, self.height * down * line
        else:
            per_channel = item if output else item * self.depth / self.n
            abreast = min(32, self.across)
            run = math.ceil(abreast * self.channels * per_channel)
            gap = math.ceil(self.width * along * conv.out_channels * per_channel)
        return max(1, 32 / abreast * min(gap, run + 96 * (run % 128 > 0)) / 128)
