"""The launch that adds up a filter's slices, always in one order, and applies the epilogue."""

import math
from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.neighbourhood import Neighbourhood, finish
from warptune_tuner.kernels.cuda.load.repack import prelude
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch, Program
from warptune_tuner.kernels.steps import operand_reaches
from warptune_tuner.kernels.views import Address, ceil_div
from warptune_tuner.ops.conv2d_wgrad.slices import Slices

_THREADS = 256
_LOADS = 12
"""That a thread has in flight."""


class _SliceSum:
    """`ways` threads share a vector of the filter, and each adds every `ways`th slice of it.

    The elements of a bias's gradient follow the filter's.
    """

    def __init__(self, slices: Slices) -> None:
        self._slices, self._conv = slices, slices.conv
        self._depth = slices.conv.in_channels // slices.conv.groups
        self._width = math.gcd(4, self._depth) if slices.conv.layout == "nhwc" else 1
        self._weights = math.prod(slices.conv.output.shape)
        self._biases = slices.conv.out_channels * len(slices.conv.further_outputs)
        self._vectors = self._weights // self._width + self._biases
        self._ways = next((ways for ways in (1, 2, 4) if slices.count <= ways * _LOADS), 8)
        self._abreast = _THREADS // self._ways
        shared_bytes = 4 * self._width * _THREADS * (self._ways > 1)
        self.geometry = Geometry(Grid(ceil_div(self._vectors, self._abreast)), _THREADS, shared_bytes)

    def _first_partial(self, kernel: Kernel, element: Expr) -> Expr:
        slices, (height, width) = self._slices, self._conv.kernel
        if self._conv.layout == "nhwc":
            channel, across, down, column = ir.digits(element, self._depth, width, height)
        else:
            across, down, channel, column = ir.digits(element, width, height, self._depth)
        if channels := slices.operands.folded_channels:
            across, channel = 0, across * channels + channel
        x, n = slices.x, slices.dy.rows.base
        row = (down * x.image.x.taps + across) * x.panels * x.panel_rows + channel
        if x.in_patches:
            within, panel = ir.digits(channel, x.panel_rows)
            row = ((across * x.panels + panel) * height + down) * x.panel_rows + within
        if self._biases:
            is_bias = element >= self._weights
            row = ir.select(is_bias, slices.rows - 1, row)
            column = ir.select(is_bias, element - self._weights, column)
        column, group = ir.digits(column, n)
        line = wide(group) * wide(slices.count * n) + wide(column)
        return kernel.pointer(slices.partials) + (line * wide(slices.rows) + wide(row)) * wide(4)

    def write(self, kernel: Kernel) -> None:
        slices, size, ways = self._slices, 4 * self._width, self._ways
        lane, way = ir.digits(kernel.thread, self._abreast)
        vector = ir.let(kernel.block * self._abreast + lane)
        element = ir.minimum(vector, self._vectors - 1)
        element = ir.let((wide(element) if self._vectors >= 2**28 else element) * self._width)
        first, apart = ir.let(self._first_partial(kernel, element)), 4 * slices.dy.rows.base * slices.rows
        kernel.settle(first)
        kernel.wait_for_previous()
        kernel.launch_next()
        sums = ir.zeros(self._width, "float32")
        together = ceil_div(slices.count, ways * ceil_div(slices.count, 2 * ways * _LOADS))
        with ir.loop(0, slices.count, together * ways) as start:
            numbers = [start + way + turn * ways for turn in range(together)]
            loaded = [
                isa.load_global(first + wide(at) * wide(apart), size, at < slices.count) for at in numbers
            ]
            for words in loaded:
                _add(sums, words)
        if ways > 1:
            isa.store_shared(kernel.shared + kernel.thread * size, [isa.as_word(each) for each in sums], size)
            isa.sync_block()
        with ir.when(ir.all_of(ir.equal(way, 0), vector < self._vectors)):
            for other in range(1, ways):
                _add(sums, isa.load_shared(kernel.shared + (other * self._abreast + lane) * size, size))
            with ir.when(not self._biases or element < self._weights):
                self._finish(kernel, element, sums)
            if self._biases:
                self._store_bias(kernel, element - self._weights, sums)

    def _store_bias(self, kernel: Kernel, channel: Expr, sums: Sequence[Expr]) -> None:
        dtype, item = self._conv.result_dtype, dtypes.item_bytes(self._conv.result_dtype)
        address = kernel.pointer(Address(self._conv.further_places.start)) + wide(channel) * wide(item)
        isa.store_global(address, convert.pack(sums, dtype), item, channel >= 0)

    def _finish(self, kernel: Kernel, element: Expr, sums: Sequence[Expr]) -> None:
        conv, offsets = self._conv, [(at, 0, 0) for at in range(self._width)]

        def tensor(number: int, dtype: str, step: int) -> Neighbourhood:
            item = dtypes.item_bytes(dtype)
            address = kernel.pointer(Address(number)) + wide(element) * wide(item * step)
            return Neighbourhood(
                kernel, address, dtype, (step, 0, 0), 0, self._width * item, lambda y, x: True
            )

        operands = [
            tensor(number, conv.inputs[number].dtype, int(reach == "element"))
            for number, reach in enumerate(operand_reaches(conv.steps), 2)
        ]
        out = tensor(len(conv.inputs), conv.result_dtype, 1)
        finish(conv.steps, dict(zip(offsets, sums, strict=True)), operands, out)


def _add(sums: Sequence[Expr], words: Sequence[Expr]) -> None:
    for total, word in zip(sums, words, strict=True):
        ir.assign(total, total + isa.as_float(word))


def around(slices: Slices, device: Device, launches: Sequence[Launch], writes_output: bool) -> Program:
    """Return the whole program: any copies, these launches, and the sum unless they write the output."""
    launches, workspace_bytes = (*prelude(slices.operands.copies, device), *launches), slices.partials.offset
    if writes_output:
        return Program(slices.conv, launches, workspace_bytes)
    total = _SliceSum(slices)
    last = define("add_slices", total.geometry, device.capability, total.write)
    return Program(slices.conv, (*launches, last), workspace_bytes + slices.partial_bytes)
