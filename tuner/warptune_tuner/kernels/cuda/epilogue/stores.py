"""Writing finished fragments: straight from registers, or through a warp's own shared memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.axes import TileAxes
from warptune_tuner.kernels.cuda.epilogue.layout import Store
from warptune_tuner.kernels.cuda.program import TensorMap
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import Address, Linear, ceil_div

Words = list[Expr]


@dataclass(frozen=True)
class WarpTile:
    """A warp's part of a tile: `blocks` of 16 along M from `m`, by `fragments` of 8 along N from `n`."""

    m: Expr
    n: Expr
    blocks: int
    fragments: int
    block_stride: int = 16
    halves: int = 2
    """Eights of rows in a block."""
    is_async: bool = False
    """Whether the sums come from `wgmma`, which writes them while later instructions run."""

    def of_output(self, tiling: Tiling) -> "WarpTile":
        """What is left once a gate has paired the sums."""
        sums = tiling.problem.sums_per_output
        if tiling.swap:
            return replace(
                self, m=ir.div(self.m, sums), block_stride=self.block_stride // sums, halves=2 // sums
            )
        return replace(self, n=ir.div(self.n, sums), fragments=self.fragments // sums)


@dataclass(frozen=True)
class Chunk:
    """For each fragment from `first` on, and each half of it, a packed pair of neighbours along N."""

    number: int
    block: int
    first: int
    pairs: Sequence[Sequence[Words]]


def words_of(chunks: Sequence[Chunk]) -> dict[tuple[int, int, int], Expr]:
    """The pairs of 16-bit values, by block, half and fragment."""
    return {
        (chunk.block, half, chunk.first + at): word
        for chunk in chunks
        for at, halves in enumerate(chunk.pairs)
        for half, (word,) in enumerate(halves)
    }


class _Writer:
    def __init__(self, kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr) -> None:
        self._kernel, self._tiling, self._store = kernel, tiling, store
        self._span, self._staging = span, staging
        self._output = tiling.problem.output
        self._item = self._output.item_bytes
        self._quad, self._group = ir.digits(kernel.lane, 4)

    def write(self, axes: TileAxes, chunk: Chunk) -> None:
        raise NotImplementedError

    def drain(self) -> None:
        """Wait for whatever still reads this block's shared memory."""

    def _element(self, pair: Words, e: int) -> Expr:
        return pair[e] if self._item == 4 else pair[0] >> u32(8 * self._item * e)


class DirectStore(_Writer):
    """Uses no shared memory. Lanes of a quad trade pairs until each holds a whole vector."""

    def write(self, axes: TileAxes, chunk: Chunk) -> None:
        pointer, span = self._kernel.pointer(self._output.address), self._span
        rows = axes.m(span.m + self._group)
        for half in range(span.halves):
            row = rows(span.block_stride * chunk.block + 8 * half)
            pairs, done = [pair[half] for pair in chunk.pairs], 0
            while done < len(pairs):
                most = min(self._store.vector_bytes // (2 * self._item), len(pairs) - done)
                count = 4 if most >= 4 else 2 if most >= 2 else 1
                some = pairs[done : done + count]
                words, position = gathered(some, self._kernel.lane, self._quad, self._item)
                cursor, start = axes.n(span.n + position), 8 * (chunk.first + done)
                if most == 0:
                    for e in (0, 1):
                        address, valid = axes.locate(pointer, row, cursor(start + e))
                        isa.store_global(address, [self._element(words, e)], self._item, valid)
                else:
                    address, valid = axes.locate(pointer, row, cursor(start))
                    isa.store_global(address, words, 2 * self._item * count, valid)
                done += count
        if span.is_async and self._item == self._store.vector_bytes == 2:
            # If one element of a pair is never stored, as at m = 1, ptxas 13.0 packs the others anew, and
            # may read their sums before the wait for the last multiply. So every pair is used whole.
            self._kernel.settle(*words_of([chunk]).values())


def gathered(pairs: list[Words], lane: Expr, quad: Expr, item_bytes: int) -> tuple[Words, Expr]:
    """One, two or four fragments' pairs as one vector, and its position among those fragments."""
    if len(pairs) == 1:
        return pairs[0], 2 * quad
    quads = [_trade(lane, pairs[i], pairs[i + 1], 1) for i in range(0, len(pairs), 2)]
    if item_bytes == 1:
        quads = [[low | (high << u32(16))] for low, high in quads]
    if len(quads) == 1:
        return quads[0], 8 * ir.mod(quad, 2) + 4 * ir.div(quad, 2)
    return _trade(lane, quads[0], quads[1], 2), 8 * quad


def _trade(lane: Expr, first: Words, second: Words, bit: int) -> Words:
    """Of two lanes, the lower ends with both `first`s, and the upper with both `second`s."""
    upper = (lane & bit) > 0
    received = [isa.shuffle(ir.select(upper, a, b), bit, "bfly") for a, b in zip(first, second, strict=True)]
    return [
        *(ir.select(upper, other, own) for own, other in zip(first, received, strict=True)),
        *(ir.select(upper, own, other) for own, other in zip(second, received, strict=True)),
    ]


class StagedStore(_Writer):
    """Lays a chunk out as it lies in the output, so that a warp's stores cover whole cache lines."""

    def write(self, axes: TileAxes, chunk: Chunk) -> None:
        buffer, size = self._buffer(chunk.number), self._store.vector_bytes
        isa.sync_warp()
        self._stage(buffer, chunk)
        isa.sync_warp()
        vectors = self._vectors(axes, self._output.address, buffer, chunk.block, chunk.first)
        while loaded := [
            (address, isa.load_shared(at, size), ir.all_of(valid, inside))
            for at, inside, address, valid in islice(vectors, 8)
        ]:
            for address, words, valid in loaded:
                isa.store_global(address, words, size, valid)

    def fetch(self, axes: TileAxes, tensor: Address, chunks: Sequence[tuple[int, range]]) -> None:
        """Start copying the warp's part of a residual to where each chunk will be staged."""
        self.drain()
        isa.sync_warp()
        for number, (block, fragments) in enumerate(chunks):
            for at, inside, address, valid in self._vectors(
                axes, tensor, self._buffer(number), block, fragments.start
            ):
                self._kernel.copy(at, address, self._store.vector_bytes, valid, inside)

    def fetched(self, number: int, count: int) -> list[Expr]:
        """For each of a chunk's fragments and each half of it, the residual's pair."""
        if not number:
            isa.ptx("cp.async.wait_all")
            isa.sync_warp()
        words: list[Expr] = []
        for start in range(0, count, 2):
            matrices = self._span.halves * min(2, count - start)
            at = self._matrix_row(self._buffer(number), start, matrices)
            words += isa.load_matrices(at, matrices, self._tiling.flipped)
        return words

    def _buffer(self, number: int) -> Expr:
        return self._staging + number % self._store.buffers * self._store.buffer_bytes

    def _vectors(
        self, axes: TileAxes, tensor: Address, buffer: Expr, block: int, first: int
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """A lane's pieces of a chunk: places in the buffer and in the tensor, and whether each exists."""
        span, store, flipped = self._span, self._store, self._tiling.flipped
        size = store.vector_bytes
        per_line = store.line_bytes // size
        piece, line = ir.digits(self._kernel.lane, min(32, per_line))
        m, n = span.m + span.block_stride * block, span.n + 8 * first
        along = piece * (size // self._item)
        rows, columns = (
            (axes.n(n + line), axes.m(m + along)) if flipped else (axes.m(m + line), axes.n(n + along))
        )
        pointer = self._kernel.pointer(tensor)
        for turn in range(ceil_div(store.lines * per_line, 32)):
            down, across = divmod(32 * turn, per_line)
            inside = True if 32 * (turn + 1) <= store.lines * per_line else line + down < store.lines
            at = self._at(buffer, ir.select(inside, line + down, 0), (piece + across) * size)
            yield at, inside, *axes.locate(pointer, rows(down), columns(across * size // self._item))

    def _matrix_row(self, buffer: Expr, start: int, matrices: int) -> Expr:
        """This lane's address for moving so many 8x8 matrices, from fragment `start` on."""
        halves = self._span.halves
        row, half, fragment, _ = ir.digits(self._kernel.lane, 8, halves, matrices // halves)
        fragment += start
        if self._tiling.flipped:
            return self._at(buffer, 8 * fragment + row, 16 * half)
        return self._at(buffer, 8 * half + row, 16 * fragment)

    def _at(self, buffer: Expr, line: Expr, byte: Expr) -> Expr:
        return buffer + isa.swizzle(line * self._store.line_bytes + byte, self._store.line_bytes)

    def _stage(self, buffer: Expr, chunk: Chunk) -> None:
        flipped, item = self._tiling.flipped, self._item
        if item == 2 and self._kernel.capability >= 90:
            for start in range(0, len(chunk.pairs), 2):
                words = [half[0] for pair in chunk.pairs[start : start + 2] for half in pair]
                isa.store_matrices(self._matrix_row(buffer, start, len(words)), words, flipped)
            return
        for fragment, pairs in enumerate(chunk.pairs):
            for half, pair in enumerate(pairs):
                m, n = self._group + 8 * half, 2 * self._quad + 8 * fragment
                if flipped:
                    for e in (0, 1):
                        isa.store_shared(self._at(buffer, n + e, m * item), [self._element(pair, e)], item)
                else:
                    isa.store_shared(self._at(buffer, m, n * item), pair, 2 * item)


class TmaStore(StagedStore):
    """Hands each staged chunk to TMA, which clips it to the output while the warp goes on."""

    def __init__(self, kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr) -> None:
        super().__init__(kernel, tiling, store, span, staging)
        problem, output = tiling.problem, self._output
        self._leader = ir.equal(kernel.lane, 0)
        along, across, line_stride = Linear(output.columns), problem.a.rows, output.row_step
        if output.plane_rows:
            along, across, line_stride = across, along, Linear(output.column_stride)
        self._map = kernel.tensor_map(
            TensorMap(
                output.address,
                self._item,
                extents=(along, across, Linear(problem.batch)),
                strides=(line_stride, output.batch_step),
                box=(store.line_bytes // self._item, store.lines, 1),
                swizzle_bytes=store.line_bytes,
            )
        )
        isa.ptx("prefetch.tensormap", self._map, only_if=self._leader)

    def write(self, axes: TileAxes, chunk: Chunk) -> None:
        store, span, tiling, tile = self._store, self._span, self._tiling, axes.tile
        buffer = self._buffer(chunk.number)
        self._wait(store.buffers - 1)
        isa.sync_warp()
        self._stage(buffer, chunk)
        isa.publish_to_async()
        isa.sync_warp()
        m = tile.m * (tiling.tile_m * span.halves // 2) + span.m + span.block_stride * chunk.block
        n = tile.n * (8 * tiling.output_fragments(tiling.tile_n // 8)) + span.n + 8 * chunk.first
        coordinates = (ir.cast("int32", at) for at in (*((m, n) if tiling.flipped else (n, m)), tile.batch))
        with ir.when(self._leader):
            isa.ptx(
                "cp.async.bulk.tensor.3d.global.shared::cta.tile.bulk_group",
                self._map,
                *coordinates,
                u32(buffer),
            )
            isa.ptx("cp.async.bulk.commit_group")

    def drain(self) -> None:
        self._wait(0)

    def _wait(self, unread: int) -> None:
        isa.ptx("cp.async.bulk.wait_group.read", unread)


def make_store(kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr) -> _Writer:
    kinds = {"direct": DirectStore, "staged": StagedStore, "tma": TmaStore}
    return kinds[store.kind](kernel, tiling, store, span, staging)
