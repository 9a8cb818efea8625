"""A filter's gradient on the ordinary cores. Each value is loaded once for all the taps that use it."""

from itertools import product

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.neighbourhood import Element, Neighbourhood, Offset
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.ops.conv2d.stencil_kernel import Patch
from warptune_tuner.ops.conv2d_wgrad.slice_sum import around
from warptune_tuner.ops.conv2d_wgrad.stencil_layout import SUMS_AT_ONCE, WgradStencilLayout

_Loaded = dict[Offset, Element]


class _WgradStencil(Patch):
    def __init__(self, kernel: Kernel, plan: WgradStencilLayout) -> None:
        super().__init__(kernel, plan.tiling)
        tiling, self.plan = self.tiling, plan
        channel_block, self.band, self.slice = ir.digits(kernel.block, tiling.channel_blocks, plan.bands)
        self.first_channel = ir.let(channel_block * tiling.block_channels)
        self.sums = ir.zeros(plan.sums, "float32")
        """In the filter's order: by channel, then by tap, then by the group's input channel."""
        self.biases = ir.zeros(tiling.channels, "float32") if plan.conv.further_outputs else []

    def write(self) -> None:
        kernel, tiling = self.kernel, self.tiling
        part, patch = self._place_in_block()
        channel, patches = (
            ir.let(self.first_channel + part * tiling.channels),
            kernel.extent(tiling.call_patches),
        )
        kernel.launch_next(self.plan.trigger == "start")
        kernel.wait_for_previous()
        kernel.launch_next(self.plan.trigger == "ready")
        busy = ir.all_of(
            kernel.thread < tiling.across * tiling.block_patches, channel < self.conv.out_channels
        )
        first, step = self.slice * tiling.block_patches + patch, self.plan.slices.count * tiling.block_patches
        with ir.when(busy), ir.loop(first, patches, step) as index:
            self._aim(index)
            self._add_patch(channel)
        kernel.launch_next(self.plan.trigger == "loaded")
        for start in range(0, self.plan.sums, SUMS_AT_ONCE):
            self._add_threads(self.sums[start : start + SUMS_AT_ONCE], start)
        if self.biases:
            self._add_threads(self.biases, None)

    def _add_patch(self, channel: Expr) -> None:
        plan, tiling, conv = self.plan, self.tiling, self.plan.conv
        lower = self.band * tiling.conv.kernel[0] * conv.dilation[0] if plan.bands > 1 else 0
        shape, first = (conv.in_channels, conv.height, conv.width), ir.div(channel, tiling.n) * tiling.depth
        x = self._tensor(1, conv.dtype, shape, first, tiling.load_bytes, conv.stride, lower=lower)
        dy = self._tensor(0, conv.dtype, (conv.out_channels, *conv.out_size), channel, plan.dy_bytes)

        def load(y: int) -> tuple[_Loaded, _Loaded]:
            """A line of `x`, and the line of `dy` whose windows start there, if any."""
            starting = [line for line in range(tiling.height) if tiling.source(0, line, 0) == y]
            of_dy = dy.load(product(range(tiling.channels), starting, range(tiling.width)))
            return x.load((c, y, at) for at in tiling.reach(1) for c in range(tiling.inputs)), of_dy

        lines, gradients = tiling.reach(0), dict[Offset, Expr]()
        loaded = [load(y) for y in lines[: plan.lines_ahead]]
        for number, y in enumerate(lines):
            of_x, of_dy = loaded[number]
            gradients |= {offset: self._number(each) for offset, each in of_dy.items()}
            for offset in of_dy if self.biases else ():
                ir.assign(self.biases[offset[0]], self.biases[offset[0]] + gradients[offset])
            self._add_line(y, of_x, gradients, dy)
            loaded += map(load, lines[len(loaded) : len(loaded) + 1])

    def _add_line(self, y: int, loaded: _Loaded, gradients: dict[Offset, Expr], dy: Neighbourhood) -> None:
        tiling, taps_across = self.tiling, self.conv.kernel[1]
        for depth in range(tiling.depth):
            values = self._line_values(loaded, y, depth)
            for (line, down), column in product(tiling.users(y), range(tiling.width)):
                # A zero past the edge of `dy` would turn an infinity that no output has read into NaN.
                with ir.when(dy.inside(line, column)):
                    for across, channel in product(range(taps_across), range(tiling.channels)):
                        total = self.sums[
                            channel * tiling.k + (down * taps_across + across) * tiling.depth + depth
                        ]
                        value = values[channel // tiling.n, tiling.source(1, column, across)]
                        ir.assign(total, total + value * gradients[channel, line, column])

    def _add_threads(self, sums: list[Expr], start: int | None) -> None:
        """Add up sums over the threads that share their channels, and store them. Biases have no `start`."""
        kernel, tiling, slices = self.kernel, self.tiling, self.plan.slices
        pitch = 4 * (tiling.threads + 1)
        if start != 0:
            isa.sync_block()
        for number, total in enumerate(sums):
            isa.store_shared(kernel.shared + number * pitch + 4 * kernel.thread, [isa.as_word(total)], 4)
        isa.sync_block()
        of_part, of_patch = (tiling.block_patches, 1) if tiling.planar else (1, tiling.across)
        with ir.loop(kernel.thread, len(sums) * tiling.across, tiling.threads) as item:
            number, part = ir.digits(item, len(sums))
            total, first = (
                ir.variable(0, "float32"),
                ir.let(kernel.shared + number * pitch + 4 * part * of_part),
            )
            for patch in range(tiling.block_patches):
                ir.assign(total, total + isa.as_float(isa.load_shared(first + 4 * patch * of_patch, 4)[0]))
            if start is None:
                row, channel, is_stored = slices.rows - 1, number, ir.equal(self.band, 0)
            else:
                weight, channel = ir.digits(start + number, tiling.k)
                row, is_stored = self.band * tiling.k + weight, True
            channel = ir.let(self.first_channel + part * tiling.channels + channel)
            column, group = ir.digits(channel, tiling.n)
            line = (wide(group) * wide(slices.count) + wide(self.slice)) * wide(tiling.n) + wide(column)
            items = line * wide(slices.rows) + wide(row)
            address = kernel.pointer(slices.partials) + items * wide(4)
            valid = ir.all_of(is_stored, channel < self.conv.out_channels)
            isa.store_global(address, [isa.as_word(total)], 4, valid)


def wgrad_stencil_program(plan: WgradStencilLayout) -> Program:
    launch = define(
        "stencil", plan.geometry, plan.device.capability, lambda kernel: _WgradStencil(kernel, plan).write()
    )
    return around(plan.slices, plan.device, [launch], writes_output=False)
