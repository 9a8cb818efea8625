"""Rotary embeddings of a warp's finished chunks, with a norm of each head and the write to the KV cache.

The plan gives a lane both halves of every pair that it rotates, so only a head's norm takes shuffles.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.axes import Place, TileAxes
from warptune_tuner.kernels.cuda.epilogue.layout import ROTARY_REGISTERS, HeldHeads
from warptune_tuner.kernels.cuda.epilogue.rows import ACROSS_QUADS, QUAD, lane_sum
from warptune_tuner.kernels.cuda.epilogue.stores import Chunk, WarpTile, Words, gathered, words_of
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.steps import STEPS, Moments
from warptune_tuner.kernels.views import Address

_NAN = 0x7FC00000


class _Tables(NamedTuple):
    """A lane's words of one row."""

    cos: Words
    sin: Words


class RotaryOutputs:
    """A lane's rows and a head's columns go by their distances from its first, as `HeldHeads` lists them."""

    def __init__(self, kernel: Kernel, tiling: Tiling, span: WarpTile) -> None:
        assert tiling.problem.rotary
        self._rotary, self._heads = tiling.problem.rotary, tiling.problem.rotary.heads
        self._kernel, self._span, self._swap = kernel, span, tiling.swap
        self._dtype = tiling.problem.output.dtype
        self._held = HeldHeads.of(tiling, span.blocks, span.block_stride, span.fragments)
        self._neighbours = range(1 if tiling.swap else 2)
        """The values of a word that lie in one row."""
        self._quad, self._group = ir.digits(kernel.lane, 4)

    def preload(self, axes: TileAxes) -> None:
        """Start loading the operands: all of them if they fit the registers, and else the scalars."""
        span, rotary, held = self._span, self._rotary, self._held
        m, n = axes.m(span.m + self._group), axes.n(span.n + 2 * self._quad)
        self._row, column = (n, m(0)) if self._swap else (m, n(0))
        self._within, self._first_head = ir.digits(column.index, self._heads.dim)
        if rotary.epsilon:
            self._epsilon = isa.as_float(isa.load_global(self._kernel.pointer(rotary.epsilon), 4)[0])
        if rotary.position:
            self._position = isa.load_global(self._kernel.pointer(rotary.position), 8)
        self._tables = {row: self._load_tables(row) for row in held.rows if held.early_registers}
        self._weights = {head: self._load_weights(head) for head in range(held.heads) if held.early_registers}

    def _load_head(self, start: Expr, valid: Expr = True) -> Words:
        start, size = ir.let(start + wide(2 * self._within)), 2 * len(self._neighbours)
        return [isa.load_global(start + wide(2 * column), size, valid)[0] for column in self._held.columns]

    def _load_tables(self, distance: int) -> _Tables:
        row, heads = self._row(distance), self._heads
        valid = ir.let(ir.all_of(row.valid, self._first_head < heads.rotated))
        starts = (self._kernel.pointer(each) for each in (self._rotary.cos, self._rotary.sin))
        return _Tables(*(self._load_head(each + wide(row.index) * (2 * heads.dim), valid) for each in starts))

    def _load_weights(self, number: int) -> Words:
        if not self._rotary.weights:
            return []
        is_query = self._first_head + number < self._heads.query_heads
        return self._load_head(ir.select(is_query, *map(self._kernel.pointer, self._rotary.weights)))

    def write(self, chunks: Sequence[Chunk]) -> None:
        words, held = words_of(chunks), self._held
        # The compiler cannot move a load above our stores, so those of several rows go first.
        together = max(1, ROTARY_REGISTERS // (2 * len(held.columns)))
        for first in range(0, len(held.rows), together):
            rows = held.rows[first : first + together]
            tables = {row: self._tables.get(row) or self._load_tables(row) for row in rows}
            for number in range(held.heads):
                with ir.when((head := ir.let(self._first_head + number)) < self._heads.written):
                    weights = self._weights.get(number) or self._load_weights(number)
                    for row in rows:
                        values = self._values(words, row, number)
                        self._store(self._row(row), head, self._rotated(values, head, tables[row], weights))

    def _values(self, words: dict[tuple[int, int, int], Expr], row: int, head: int) -> list[Expr]:
        """The lane's values of one head, from left to right."""
        values = []
        for distance, e in product(self._held.columns, self._neighbours):
            column = head * self._heads.dim + distance + e
            m, n = (column, row) if self._swap else (row, column)
            block, line = divmod(m, self._span.block_stride)
            values.append(ir.let(convert.to_float(words[block, line // 8, n // 8], self._dtype, n % 8)))
        return values

    def _floats(self, words: Words) -> list[Expr]:
        return [convert.to_float(word, self._dtype, e) for word in words for e in self._neighbours]

    def _rotated(self, values: list[Expr], head: Expr, tables: _Tables, weights: Words) -> list[Expr]:
        heads, functions, normed = self._heads, convert.GpuFunctions(), values
        if weights:
            total = lane_sum([x * x for x in values], ACROSS_QUADS if self._swap else QUAD)
            moments = Moments(T.float32(0), ir.let(total * (1 / heads.dim)))
            normed = [
                ir.let(STEPS["rms_norm"].apply(functions, x, moments, weight, self._epsilon))
                for x, weight in zip(values, self._floats(weights), strict=True)
            ]
        half = len(values) // 2
        turned = [*(-x for x in normed[half:]), *normed[:half]]
        operands = zip(normed, turned, self._floats(tables.cos), self._floats(tables.sin), strict=True)
        rotated = [STEPS["rotary"].apply(functions, *each) for each in operands]
        if heads.cache_length:
            rotated = [ir.select(head < heads.rotated, *pair) for pair in zip(rotated, values, strict=True)]
        return [ir.let(each) for each in rotated]

    def _store(self, row: Place, head: Expr, values: list[Expr]) -> None:
        start, valid = ir.let(self._target(row, head)), row.valid
        if length := self._heads.cache_length:
            low, high = self._position
            fits = ir.let(ir.all_of(low < ir.u32(length), ir.equal(high, ir.u32(0))))
            valid = ir.all_of(valid, T.Or(head < self._heads.query_heads, fits))
            values = [ir.select(fits, each, isa.as_float(ir.u32(_NAN))) for each in values]
        pairs = [
            convert.pack_pair(values[at], values[at + 1], self._dtype) for at in range(0, len(values), 2)
        ]
        if self._swap:
            halves = (pair[0] >> ir.u32(shift) for pair in pairs for shift in (0, 16))
            for column, half in zip(self._held.columns, halves, strict=True):
                isa.store_global(start + wide(2 * (self._within + column)), [half], 2, valid)
            return
        for first in range(0, len(pairs), 4):
            words, column = gathered(pairs[first : first + 4], self._kernel.lane, self._quad, 2)
            isa.store_global(start + wide(2 * (8 * first + column)), words, 16, valid)

    def _target(self, row: Place, head: Expr) -> Expr:
        """Where one head of one row starts in the further outputs."""
        heads, (queries, keys, *values) = self._heads, self._rotary.targets

        def start(tensor: Address, count: int, first: int, length: int | None = None) -> Expr:
            at = wide(row.index) * count + wide(head - first)
            at = at * length + wide(self._position[0]) if length else at
            return self._kernel.pointer(tensor) + at * (2 * heads.dim)

        target = start(keys, heads.kv_heads, heads.query_heads, heads.cache_length)
        if values:
            cached = start(values[0], heads.kv_heads, heads.rotated, heads.cache_length)
            target = ir.select(head < heads.rotated, target, cached)
        return ir.select(head < heads.query_heads, start(queries, heads.query_heads, 0), target)
