"""Sums along rows: over runs of columns, over whole rows, and of an earlier kernel's partial sums.

Each is a tree of shuffles or a loop over a cluster's blocks, so its order is fixed.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.axes import TileAxes
from warptune_tuner.kernels.cuda.epilogue.layout import moment_bytes
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.gemm import StepOperand
from warptune_tuner.kernels.steps import Moments

QUAD, ACROSS_QUADS = (1, 2), (4, 8, 16)
"""The lane bits in which the holders of one line along N differ, and those of one along M."""
_CHAINS = 4
_LOADS_IN_FLIGHT = 8


def lane_sum(terms: Sequence[Expr], bits: Sequence[int]) -> Expr:
    """The sum of these terms over the lanes that differ in `bits`. Each of them gets the same value."""
    chains = [ir.let(reduce(operator.add, terms[at::_CHAINS])) for at in range(min(_CHAINS, len(terms)))]
    total = ir.let(reduce(operator.add, chains))
    for bit in bits:
        total = ir.let(total + isa.as_float(isa.shuffle(isa.as_word(total), bit, "bfly")))
    return total


class RowMeans:
    """Loads an operand that has several terms in each row, as their means."""

    def __init__(self, kernel: Kernel, tiling: Tiling, span: WarpTile, operand: StepOperand) -> None:
        self._kernel, self._tiling, self._span, self._operand = kernel, tiling, span, operand
        # A single row gets the whole warp, so that a decoding step waits for one round of loads.
        self._lanes = max(4, 32 >> (tiling.problem.max_m - 1).bit_length())
        self._held = ir.zeros(-(-span.fragments // 4) if tiling.swap else span.blocks * span.halves)
        self._row_tile = ir.variable(-1)

    def load(self, axes: TileAxes) -> list[Expr]:
        """Return them as an ordinary row operand is held. A further tile of the same rows loads nothing."""
        span, lane, swap = self._span, self._kernel.lane, self._tiling.swap
        row_tile = axes.tile.n if swap else axes.tile.m
        with ir.when(T.Not(ir.equal(self._row_tile, row_tile))):
            ir.assign(self._row_tile, row_tile)
            if swap:
                for eight in range(min(span.fragments, -(-self._tiling.problem.max_m // 8))):
                    word, held = self._eight(axes, 8 * eight, ir.mod(lane, 8)), self._held[eight // 4]
                    ir.assign(held, ir.select(ir.equal(ir.div(lane, 8), eight % 4), word, held))
            else:
                for at, held in enumerate(self._held):
                    first = span.block_stride * (at // span.halves) + 8 * (at % span.halves)
                    if first < self._tiling.problem.max_m:
                        ir.assign(held, self._eight(axes, first, ir.div(lane, 4)))
        return self._held

    def _eight(self, axes: TileAxes, first: int, wanted: Expr) -> Expr:
        """Sum eight of the warp's rows from `first` on, and return the mean of the `wanted`th as a word."""
        terms, lanes, span = self._operand.terms, self._lanes, self._span
        member, team = ir.digits(self._kernel.lane, lanes)
        row = (axes.n(span.n + team) if self._tiling.swap else axes.m(span.m + team))(first)
        start = ir.let(self._kernel.pointer(self._operand.address) + wide(row.index) * (4 * terms))
        width, total = math.gcd(4, terms), ir.variable(T.float32(0), "float32")
        loads = min(_LOADS_IN_FLIGHT, -(-terms // (width * lanes)))
        reach = loads * lanes * width
        with ir.loop(0, terms, reach) as done:
            places = [done + (member + load * lanes) * width for load in range(loads)]
            vectors = [
                isa.load_global(
                    start + wide(4 * at), 4 * width, ir.all_of(row.valid, terms % reach == 0 or at < terms)
                )
                for at in places
            ]
            ir.assign(total, total + lane_sum([isa.as_float(word) for each in vectors for word in each], ()))
        mean = lane_sum([total], [bit for bit in (*QUAD, *ACROSS_QUADS) if bit < lanes]) * (1 / terms)
        return isa.shuffle(isa.as_word(mean), ir.mod(wanted * lanes, 32))


class ClusterMoments:
    """The moments of whole rows, which lie along N across a cluster.

    Each warp pushes those of its own columns to the same warp of every block. It takes them about their
    own mean, so that nothing cancels when the mean is large.
    """

    def __init__(
        self, kernel: Kernel, tiling: Tiling, blocks: int, rank: Expr, buffer: Expr, barriers: Expr
    ) -> None:
        assert tiling.problem.further
        self._is_centred = tiling.problem.further.step.moments == "centred"
        self._lane, self._rank, self._blocks = kernel.lane, rank, blocks
        self._peers, self._columns = tiling.cluster_n, tiling.tile_n
        self._bytes = moment_bytes(tiling, blocks)
        self._quad, group = ir.digits(kernel.lane, 4)
        self._buffer = buffer + kernel.warp * self._bytes + 16 * group
        self._barrier = barriers + 8 * kernel.warp

    def _slot(self, block: int, sender: Expr) -> Expr:
        return self._buffer + (block * self._peers + sender) * 128

    def _own(self, values: Sequence[Expr]) -> Moments:
        mean = T.float32(0)
        if self._is_centred:
            mean = ir.let(lane_sum(values, QUAD) * (1 / self._columns))
            values = [ir.let(value - mean) for value in values]
        return Moments(mean, lane_sum([value * value for value in values], QUAD) * (1 / self._columns))

    def send(self, rows: Sequence[Sequence[Expr]]) -> None:
        """Takes a lane's values in each of its rows, two rows to a block."""
        self._sent = [self._own(row) for row in rows]
        if self._peers == 1:
            return  # A block that is launched with no cluster may not push, even to itself.
        words = [isa.as_word(moment) for own in self._sent for moment in own]
        for first in range(0, self._peers, 4):
            peer = first + self._quad
            with ir.when(first + 4 <= self._peers or peer < self._peers):
                barrier = isa.in_peer(self._barrier, peer)
                for block in range(self._blocks):
                    target = isa.in_peer(self._slot(block, self._rank), peer)
                    isa.push_to_peer(target, words[4 * block : 4 * block + 4], barrier)

    def receive(self) -> list[Moments]:
        if self._peers == 1:
            return self._sent
        isa.barrier_expect(self._barrier, self._bytes, ir.equal(self._lane, 0))
        isa.barrier_wait(self._barrier, 0)
        found = []
        for block in range(self._blocks):
            vectors = [isa.load_shared(self._slot(block, sender), 16) for sender in range(self._peers)]
            for at in (0, 2):
                found.append(
                    self._joined([Moments(*map(isa.as_float, each[at : at + 2])) for each in vectors])
                )
        return found

    def _joined(self, parts: Sequence[Moments]) -> Moments:
        mean, terms = T.float32(0), [part.variance for part in parts]
        if self._is_centred:
            mean = ir.let(lane_sum([part.mean for part in parts], ()) * (1 / len(parts)))
            terms += [(part.mean - mean) * (part.mean - mean) for part in parts]
        return Moments(mean, ir.let(lane_sum(terms, ()) * (1 / len(parts))))
