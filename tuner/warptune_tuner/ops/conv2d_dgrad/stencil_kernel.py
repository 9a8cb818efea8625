"""The forward pass's stencil, with each group's weights read transposed."""

import math
from collections.abc import Callable

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import define
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.views import Address
from warptune_tuner.ops.conv2d.stencil_kernel import Stencil
from warptune_tuner.ops.conv2d.stencil_layout import StencilLayout
from warptune_tuner.ops.conv2d_dgrad.stencil_layout import Transposed


class _DgradStencil(Stencil):
    def _weight_addresses(self, channel: Expr, position: Expr) -> Callable[[int, int], Expr]:
        tiling, taps = self.tiling, math.prod(self.conv.kernel)
        if tiling.n == tiling.depth == 1:
            return super()._weight_addresses(channel, position)

        def address(down: int, start: int) -> Expr:
            column, group = ir.digits(self.first_channel + channel + down, tiling.n)
            if tiling.planar:
                tap, depth = ir.digits(position + start, taps)
                within = column * taps + tap
            else:
                depth, tap = ir.digits(position + start, tiling.depth)
                within = tap * tiling.n + column
            items = wide(group * tiling.depth + depth) * wide(taps * tiling.n) + wide(within)
            return self.kernel.pointer(Address(1)) + items * wide(tiling.item_bytes)

        return address


def dgrad_stencil_program(plan: StencilLayout) -> Program:
    assert isinstance(plan.tiling.conv, Transposed)
    launch = define(
        "stencil", plan.geometry, plan.device.capability, lambda kernel: _DgradStencil(kernel, plan).write()
    )
    return Program(plan.tiling.conv.gradient, (launch,))
