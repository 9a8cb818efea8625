"""A convolution on the ordinary cores. Each input value is loaded once, for all the taps that use it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from warptune_schemas import dtypes
from warptune_schemas.formula import Length
from warptune_schemas.steps import Reach
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.neighbourhood import Element, Neighbourhood, Offset
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling
from warptune_tuner.kernels.steps import apply_steps, operand_reaches
from warptune_tuner.kernels.views import Address
from warptune_tuner.ops.conv2d.stencil_layout import StencilLayout


class Patch:
    """A thread's patch of output pixels, and the tensors around it."""

    def __init__(self, kernel: Kernel, tiling: StencilTiling) -> None:
        self.kernel, self.tiling, self.conv = kernel, tiling, tiling.conv
        self.sum_dtype = "int32" if dtypes.is_integer(self.conv.dtype) else "float32"

    def _place_in_block(self) -> list[Expr]:
        """The thread's part of the channels, and its patch. Neighbours go along the contiguous axis."""
        if self.tiling.planar:
            return ir.digits(self.kernel.thread, self.tiling.block_patches)[::-1]
        return ir.digits(self.kernel.thread, self.tiling.across)

    def _aim(self, patch: Expr) -> None:
        down, across = map(self.kernel.length, self.tiling.image_patches)
        x, y, self.image = ir.digits(patch, across, down)
        self.y, self.x = ir.let(y * self.tiling.height), ir.let(x * self.tiling.width)

    def _tensor(
        self,
        index: int,
        dtype: str,
        shape: Sequence[Length],
        channel: Expr,
        vector_bytes: int,
        steps: tuple[int, int] = (1, 1),
        per: tuple[int, int] = (1, 1),
        lower: Expr = 0,
    ) -> Neighbourhood:
        """A tensor with `steps` pixels for every `per` of the output, from `lower` lines under the patch."""
        kernel, tiling, (channels, height, width) = self.kernel, self.tiling, shape
        strides = (height * width, width, 1) if tiling.planar else (1, width * channels, channels)
        origin = ir.let(ir.div(self.y * steps[0], per[0]) + lower), ir.let(ir.div(self.x * steps[1], per[1]))
        items = wide(self.image) * kernel.wide(math.prod(shape))
        for at, stride in zip((channel, *origin), strides, strict=True):
            items += wide(at) * kernel.wide(stride)
        address = ir.let(self.kernel.pointer(Address(index)) + items * wide(dtypes.item_bytes(dtype)))

        def exists(axis: int, offset: int) -> Expr:
            last = (
                (tiling.image_patches[axis] - 1)
                * (tiling.height, tiling.width)[axis]
                * steps[axis]
                // per[axis]
            )
            size, is_fixed = shape[1 + axis], axis == 1 or ir.is_known(lower)
            is_always = is_fixed and isinstance(size, int) and 0 <= offset < size - last
            return is_always or ir.within(origin[axis] + offset, kernel.length(size))

        def inside(y: int, x: int) -> Expr:
            return ir.all_of(exists(0, y), exists(1, x))

        return Neighbourhood(kernel, address, dtype, strides, 2 * tiling.planar, vector_bytes, inside)

    def _number(self, element: Element) -> Expr:
        widen = convert.to_int32 if self.sum_dtype == "int32" else convert.to_float
        return ir.let(widen(element[0], self.conv.dtype, element[1]))

    def _line_values(
        self, loaded: dict[Offset, Element], y: int, depth: int
    ) -> dict[tuple[int, int | None], Expr]:
        """One input channel of each of the thread's groups, by group and column."""
        tiling = self.tiling
        return {
            (group, x): self._number(loaded[group * tiling.depth + depth, y, x])
            for x, group in product(tiling.reach(1), range(tiling.groups))
        }


class Stencil(Patch):
    def __init__(self, kernel: Kernel, plan: StencilLayout) -> None:
        super().__init__(kernel, plan.tiling)
        tiling, conv, self.plan = self.tiling, self.conv, plan
        patches = kernel.extent(tiling.call_patches)
        self.part, patch = self._place_in_block()
        if tiling.planar:
            patch_blocks = ir.div(patches + (tiling.block_patches - 1), tiling.block_patches)
            patch_block, channel_block = ir.digits(kernel.block, patch_blocks)
        else:
            channel_block, patch_block = ir.digits(kernel.block, tiling.channel_blocks)
        self.first_channel = ir.let(channel_block * tiling.block_channels)
        channel = ir.let(self.first_channel + self.part * tiling.channels)
        patch = ir.let(patch_block * tiling.block_patches + patch)
        placed = kernel.thread < tiling.across * tiling.block_patches
        self.busy = ir.let(ir.all_of(placed, channel < conv.out_channels, patch < patches))
        # An idle thread helps to stage the weights, and until then loads what another does.
        self.channel = ir.let(ir.minimum(channel, conv.out_channels - tiling.channels))
        self._aim(ir.minimum(patch, patches - 1))

    def write(self) -> None:
        kernel, plan, tiling, conv = self.kernel, self.plan, self.tiling, self.conv
        kernel.launch_next(plan.trigger == "start")
        first = ir.div(self.channel, tiling.n) * tiling.depth
        shape = conv.in_channels, *conv.in_size
        source = self._tensor(0, conv.dtype, shape, first, tiling.load_bytes, conv.stride, tiling.upsampling)
        kernel.settle(source.address)
        kernel.wait_for_previous()
        kernel.launch_next(plan.trigger == "ready")

        def load(y: int) -> dict[Offset, Element]:
            return source.load((c, y, x) for x in tiling.reach(1) for c in range(tiling.inputs))

        lines, weights = tiling.reach(0), self._load_weights()
        loaded = [load(y) for y in lines[: plan.lines_ahead]]
        for address, word, wanted in weights:
            with ir.when(wanted):
                isa.store_shared(address, [isa.as_word(self._number((word, 0)))], 4)
        isa.sync_block()
        with ir.when(self.busy):
            offsets = list(product(range(tiling.channels), range(tiling.height), range(tiling.width)))
            sums = dict(zip(offsets, ir.zeros(len(offsets), self.sum_dtype), strict=True))
            weights_at = cache(self._weights) if plan.holds_weights else self._weights
            for number, y in enumerate(lines):
                self._add_line(sums, y, loaded[number], weights_at)
                loaded += map(load, lines[len(loaded) : len(loaded) + 1])
            kernel.launch_next(plan.trigger == "loaded")
            self._finish(sums)

    def _load_weights(self) -> list[tuple[Expr, Expr, Expr]]:
        """This thread's share: each one's place in shared memory, its word, and whether it exists."""
        kernel, tiling, k = self.kernel, self.tiling, self.tiling.k
        (span, at_once), item = tiling.staging_pass, tiling.item_bytes
        position, channel = ir.digits(kernel.thread, span)
        left = ir.minimum(tiling.block_channels, self.conv.out_channels - self.first_channel) - channel
        left = ir.let(ir.select(channel < at_once, left, 0))
        source = self._weight_addresses(channel, position)
        target = ir.let(kernel.shared + 4 * (position * tiling.weight_pitch + channel))
        share = []
        for start, down in product(range(0, k, span), range(0, tiling.block_channels, at_once)):
            wanted = ir.all_of(left > down, start + span <= k or position < k - start)
            (word,) = isa.load_global(source(down, start), item, wanted)
            share.append((target + 4 * (start * tiling.weight_pitch + down), word, wanted))
        return share

    def _weight_addresses(self, channel: Expr, position: Expr) -> Callable[[int, int], Expr]:
        """The addresses of the weights that lie some channels and some values of k on from this one."""
        k, item = self.tiling.k, self.tiling.item_bytes
        first = wide(self.first_channel + channel) * wide(k) + wide(position)
        source = ir.let(self.kernel.pointer(Address(1)) + first * wide(item))
        return lambda down, start: source + wide((down * k + start) * item)

    def _weights(self, tap: int, depth: int) -> list[Expr]:
        """For each of this thread's channels."""
        tiling = self.tiling
        k = depth * math.prod(self.conv.kernel) + tap if tiling.planar else tap * tiling.depth + depth
        address, count = self.kernel.shared + 4 * tiling.channels * self.part, math.gcd(4, tiling.channels)
        return [
            isa.from_word(word, self.sum_dtype)
            for start in range(0, tiling.channels, count)
            for word in isa.load_shared(address + 4 * (k * tiling.weight_pitch + start), 4 * count)
        ]

    def _add_line(
        self,
        sums: dict[Offset, Expr],
        y: int,
        loaded: dict[Offset, Element],
        weights_at: Callable[[int, int], list[Expr]],
    ) -> None:
        tiling, taps_across = self.tiling, self.conv.kernel[1]
        for depth in range(tiling.depth):
            values = self._line_values(loaded, y, depth)
            for (line, down), across in product(tiling.users(y), range(taps_across)):
                weights = weights_at(down * taps_across + across, depth)
                for column, (channel, weight) in product(range(tiling.width), enumerate(weights)):
                    total, x = sums[channel, line, column], tiling.source(1, column, across)
                    if x is not None:
                        ir.assign(total, total + values[channel // tiling.n, x] * weight)

    def _operand(self, index: int, reach: Reach) -> Neighbourhood:
        conv, dtype = self.conv, self.conv.inputs[index].dtype
        if reach == "element":
            return self._like_output(index)
        if reach == "row":
            plane = self._tensor(index, dtype, (1, *conv.out_size), 0, 4)
            return replace(plane, strides=(0, conv.out_size[1], 1), along=2)
        item, by_channel = dtypes.item_bytes(dtype), int(reach == "column")
        address = self.kernel.pointer(Address(index)) + wide(self.channel) * wide(item * by_channel)
        vector_bytes = math.gcd(16, self.tiling.channels * item)
        return Neighbourhood(
            self.kernel, address, dtype, (by_channel, 0, 0), 0, vector_bytes, lambda y, x: True
        )

    def _like_output(self, index: int) -> Neighbourhood:
        shape = self.conv.out_channels, *self.conv.out_size
        return self._tensor(index, self.conv.result_dtype, shape, self.channel, self.tiling.store_bytes)

    def _finish(self, sums: dict[Offset, Expr]) -> None:
        conv = self.conv
        operands = [self._operand(index, reach) for index, reach in enumerate(operand_reaches(conv.steps), 2)]
        loaded = [(operand.dtype, operand.load(sums)) for operand in operands]

        def finished(offset: Offset) -> Expr:
            if not conv.steps and conv.result_dtype == "int32":
                return sums[offset]
            floats = [convert.to_float(each[offset][0], dtype, each[offset][1]) for dtype, each in loaded]
            return apply_steps(
                conv.steps, ir.cast("float32", sums[offset]), floats, convert.GpuFunctions(), ir.let
            )

        self._like_output(len(conv.inputs)).store({offset: finished(offset) for offset in sums})


def stencil_program(plan: StencilLayout) -> Program:
    launch = define(
        "stencil", plan.geometry, plan.device.capability, lambda kernel: Stencil(kernel, plan).write()
    )
    return Program(plan.tiling.conv, (launch,))
