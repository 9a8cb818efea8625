"""Operand loaders for `wgmma` that a whole producer warpgroup runs, for what TMA does badly or not at all."""

from dataclasses import dataclass
from itertools import product

from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.load.layout import PANEL_ROWS, plane_vector_bytes
from warptune_tuner.kernels.cuda.load.reader import Reader, Row
from warptune_tuner.kernels.cuda.load.stage import Loader
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.views import Matrix, ceil_div

_THREADS = 128
_LINE_BYTES = 128
_LINE_ITEMS = 64
"""Of a 16-bit type."""


@dataclass(frozen=True)
class _Share:
    """The piece that a thread copies of every k block, in `row` and in rows at fixed distances below it."""

    row: Row
    rows_left: Expr
    piece: Expr
    place: Expr
    ahead: Expr
    """1 if the piece shares a line of global memory with the end of the k block before, else 0."""


class CpAsyncLoader(Loader):
    """Rows that start inside sectors, copied by `cp.async`.

    A k block of such a row straddles two lines of global memory, and fetching both is slow. So
    threads copy whole lines instead: the end of one k block and the start of the next, which may lie in
    the next stage. The main loop must see that it is free.
    """

    by_threads = by_cp_async = runs_on = True

    def start(self, work: WorkTile, tile: Expr) -> None:
        self._work, kernel, matrix = work, self.context.kernel, self.layout.operand
        reach = self.context.tiling.steps * self.context.k_blocks.count * _LINE_BYTES // matrix.item_bytes
        self._reader = Reader(kernel, matrix, work.batch, matrix.depth, reach)
        self._size = size = matrix.vector_bytes
        self._pieces = _LINE_BYTES // size
        rows_at_once = _THREADS // self._pieces
        # Rows 16 apart start alike in a line. With 4-byte pieces, rows 8 apart do so only in a sector.
        self._period, unit = (16, _LINE_BYTES) if size > 4 else (8, 32)
        slot, first = ir.digits(ir.mod(kernel.thread, _THREADS), self._pieces)
        self._shares = []
        for down in range(0, min(self._period, self.layout.rows), rows_at_once):
            line = first + down
            index = ir.let(tile * self.layout.rows + line)
            row = self._reader.row(index)
            skew = ir.let(ir.div(ir.cast("int32", row.address & (unit - 1)), size))
            piece = ir.let((slot - skew) & (self._pieces - 1))
            rows_left = ir.minimum(self._reader.rows - index, self.layout.rows - line)
            place = isa.swizzle(line * _LINE_BYTES + piece * size, _LINE_BYTES)
            ahead = ir.select(slot >= skew, 1, 0)
            self._shares.append(_Share(row, ir.let(rows_left), piece, ir.let(place), ir.let(ahead)))
        self.origin = tuple(share.place for share in self._shares)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        context, stride = self.context, self.layout.k_block_stride
        count, ring = context.k_blocks.count, context.stages * context.stage_bytes
        beyond = ir.let(target + context.stage_bytes)
        following = ir.let(ir.select(beyond < context.kernel.shared + ring, beyond, beyond - ring))
        with ir.when(ir.equal(step, self._work.first_step)):
            for share in self._shares:
                self._copy(share, target, step * count, share.ahead > 0)
        for index in range(count):
            here, last = target + index * stride, index == count - 1
            for share in self._shares:
                k_block = ir.let(step * count + index + share.ahead)
                place = ir.select(share.ahead > 0, following if last else here + stride, here)
                self._copy(share, place, k_block, not last or k_block < self._work.end_step * count)

    def _copy(self, share: _Share, target: Expr, k_block: Expr, wanted: Expr) -> None:
        matrix = self.layout.operand
        assert isinstance(matrix, Matrix)
        k = (k_block * self._pieces + share.piece) * (self._size // matrix.item_bytes)
        source, valid = map(ir.let, self._reader.locate(share.row, self._reader.column(k)))
        place, rows = ir.let(target + share.place), ir.let(ir.select(wanted, share.rows_left, 0))
        apart = self.context.kernel.stride(matrix.row_step) * ir.wide(self._period)
        for down in range(0, self.layout.rows, self._period):
            # Rows past the end stay unwritten: their products are never stored.
            with ir.when(rows > down):
                # Bypassing L1 is up to 60% slower for these rows.
                isa.copy_async(place + down * _LINE_BYTES, source, self._size, valid, through_l1=True)
            # In PTX, or the compiler would keep every multiple of a call's stride in registers.
            source = isa.result("add.s64", source, apart, dtype="int64")


class GatherLoader(Loader):
    """Rows that lie anywhere, copied by `cp.async`. Those past the group's end stay unwritten."""

    by_threads = by_cp_async = True

    def start(self, work: WorkTile, tile: Expr) -> None:
        kernel, matrix, k_blocks = self.context.kernel, self.layout.operand, self.context.k_blocks
        self._items, pieces = k_blocks.line_bytes // matrix.item_bytes, k_blocks.line_bytes // 16
        reach = self.context.tiling.steps * k_blocks.count * self._items
        self._reader = Reader(kernel, matrix, 0, matrix.depth, reach)
        self._piece, line = ir.digits(ir.mod(kernel.thread, _THREADS), pieces)
        first = ir.let(self.first_row(work, tile) + line)
        self._left = ir.let(ir.minimum(work.end_row - first, self.layout.rows - line))
        self._place = ir.let(isa.swizzle(line * k_blocks.line_bytes + 16 * self._piece, k_blocks.line_bytes))
        downs = range(0, self.layout.rows, _THREADS // pieces)
        self._rows = {down: self._reader.row(first + down) for down in downs}

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        k_blocks, place = self.context.k_blocks, ir.let(target + self._place)
        k = ir.let(
            step * (k_blocks.count * self._items) + self._piece * (16 // self.layout.operand.item_bytes)
        )
        for down, row in self._rows.items():
            with ir.when(self._left > down):
                for index in range(k_blocks.count):
                    source, valid = self._reader.locate(row, self._reader.column(k, index * self._items))
                    at = index * self.layout.k_block_stride + down * k_blocks.line_bytes
                    isa.copy_async(place + at, source, 16, valid)


class PlaneLoader(Loader):
    """The nchw input of a 1x1 filter, whose planes TMA cannot address, copied by `cp.async`.

    A tile's pixels may run on into the next image. The multiply transposes them as it reads.
    """

    by_threads = by_cp_async = True

    def start(self, work: WorkTile, tile: Expr) -> None:
        kernel, image, rows = self.context.kernel, self.layout.operand, self.layout.rows
        reach = self.context.tiling.steps * self.context.k_blocks.count * _LINE_ITEMS
        self._reader = Reader(kernel, image, work.batch, image.depth, reach)
        self._size = plane_vector_bytes(image)
        piece, self._k = ir.digits(ir.mod(kernel.thread, _THREADS), _LINE_BYTES // self._size)
        self._byte, self._panels = ir.let(piece * self._size), []
        for first in range(0, rows, PANEL_ROWS):
            line = first + ir.div(self._byte, image.item_bytes)
            index = ir.let(tile * rows + line)
            # Rows past the end stay unwritten: their products are never stored.
            self._panels.append(
                (self._reader.row(index), ir.let(ir.all_of(line < rows, index < self._reader.rows)))
            )
        self.origin = tuple(row.address for row, _ in self._panels)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        count, at_once = self.context.k_blocks.count, _THREADS * self._size // _LINE_BYTES
        for panel, (row, wanted) in enumerate(self._panels):
            with ir.when(wanted):
                for index, down in product(range(count), range(0, _LINE_ITEMS, at_once)):
                    column = self._reader.column((step * count + index) * _LINE_ITEMS + self._k, down)
                    source, valid = self._reader.locate(row, column)
                    place = isa.swizzle((self._k + down % 8) * _LINE_BYTES + self._byte, _LINE_BYTES)
                    lines = panel * _LINE_ITEMS + down // 8 * 8
                    place += index * self.layout.k_block_stride + lines * _LINE_BYTES
                    isa.copy_async(target + place, source, self._size, valid, through_l1=True)


class WideningLoader(Loader):
    """4-bit values, which Hopper cannot multiply, widened to bytes on their way to shared memory.

    Even values go to one 16-byte piece and odd ones to the next. Both operands do so, and a sum
    does not mind the order of k.
    """

    by_threads = True
    _ROWS_AT_ONCE = 32
    _STEP_WORDS = 16

    def start(self, work: WorkTile, tile: Expr) -> None:
        kernel, layout, steps = self.context.kernel, self.layout, self.context.tiling.steps
        self._work = work
        kernel.wait_for_previous()
        self._reader = Reader(
            kernel, layout.operand, work.batch, layout.operand.depth, steps * self._STEP_WORDS
        )
        self._piece, self._line = ir.digits(ir.mod(kernel.thread, _THREADS), 4)
        turns = range(ceil_div(layout.rows, self._ROWS_AT_ONCE))
        self._rows = [
            self._reader.row(tile * layout.rows + self._line + self._ROWS_AT_ONCE * turn) for turn in turns
        ]
        first = self._fetch(self._work.first_step)
        self._held = [[ir.variable(word, "uint32") for word in words] for words in first]

    def _fetch(self, step: Expr) -> list[list[Expr]]:
        columns = self._reader.columns(step * self._STEP_WORDS + 4 * self._piece, 16)
        return [self._reader.fetch(row, columns, 16) for row in self._rows]

    def look_ahead(self, step: Expr) -> None:
        self._arriving = self._fetch(ir.let(ir.minimum(step + 1, self._work.end_step - 1)))

    def move_on(self) -> None:
        for registers, words in zip(self._held, self._arriving, strict=True):
            for register, word in zip(registers, words, strict=True):
                ir.assign(register, word)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        problem = self.context.tiling.problem
        exact = not convert.nibble_shift(problem.dtype, problem.k)
        places = [
            ir.let(target + isa.swizzle(self._line * 128 + self._piece * 32 + at, 128)) for at in (0, 16)
        ]
        for turn, words in enumerate(self._held):
            left = self.layout.rows - self._ROWS_AT_ONCE * turn
            halves = zip(*(convert.widen_nibbles(word, problem.dtype, exact) for word in words), strict=True)
            with ir.when(left >= self._ROWS_AT_ONCE or self._line < left):
                for place, half in zip(places, halves, strict=True):
                    isa.store_shared(place + self._ROWS_AT_ONCE * 128 * turn, half, 16)
