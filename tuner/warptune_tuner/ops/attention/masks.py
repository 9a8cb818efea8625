"""Which tiles of keys a row tile visits, and which of their scores are hidden.

A mask is first summarised by a small kernel, once for all the heads that share it. A row tile's summary is:

| Words | Hold |
|---|---|
| 1 | How many tiles of keys some row attends to |
| `key_tiles` | For each of those, four times its number, plus `_HAS_UNUSED` and `_VARIES` |
| `key_tiles * key_words` | For every tile, a bit for each key that some row attends to |
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.program import Geometry, Launch
from warptune_tuner.kernels.views import Stride, ceil_div
from warptune_tuner.ops.attention.layout import MASK, Tiling
from warptune_tuner.ops.attention.scheduler import Row, RowTile, Scheduler, tiles_of
from warptune_tuner.ops.attention.softmax import minus_infinity

_HAS_UNUSED, _VARIES = 1, 2
"""Some key is hidden from every row; some key needs the mask itself, as rows differ or it has a bias."""
_MINUS_INFINITY = {"float16": 0xFC00, "bfloat16": 0xFF80}
_SUMMARY_WARPS = 16
_LINES_AT_ONCE = 8


def _keep(score: Expr, condition: Expr) -> None:
    """A select, where a sum would keep the NaN of a hidden key."""
    if condition is not True:
        ir.assign(score, ir.select(condition, score, minus_infinity()))


def _column(index: int) -> int:
    """Of a lane's `index`th score, counted from the lane's first column."""
    return index // 4 * 8 + index % 2


def _is_set(word: Expr, bits: Expr) -> Expr:
    return (u32(word) & u32(bits)) > u32(0)


class _Mask:
    """The mask argument. Its elements are handled as bits."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, workload = scheduler, scheduler.tiling.workload
        self.additive = workload.mask == "additive"
        self._hidden = _MINUS_INFINITY[workload.dtype] if self.additive else 0
        self._key_stride, by_query, by_head = (scheduler.kernel.stride(Stride(MASK, at)) for at in range(3))
        self.by_query, self.by_head = workload.causal or by_query > 0, by_head > 0
        self.first_word = 1 + scheduler.kernel.length(scheduler.tiling.call_key_tiles)
        """Of the bits in a summary."""

    def for_each_stride(self, write: Callable[[], None]) -> None:
        """Write code that reads the mask twice. Where keys are adjacent, its loads need no arithmetic."""
        given, item_bytes = self._key_stride, 1 + self.additive

        def write_with(stride: Expr) -> None:
            self._key_stride = stride
            write()

        ir.branch(
            ir.equal(given, ir.wide(item_bytes)),
            lambda: write_with(ir.wide(item_bytes)),
            lambda: write_with(given),
        )

    def row(self, tile: RowTile, row: Row, first_key: Expr) -> tuple[Expr, Expr]:
        """The address of a row's element for `first_key`, and how many keys it may see from there on."""
        scheduler = self._scheduler
        end = ir.minimum(tile.key_end, row.query + 1) if scheduler.tiling.workload.causal else tile.key_end
        start = scheduler.address(MASK, tile.batch, row.head, row.query)
        return ir.let(start + ir.wide(first_key) * self._key_stride), ir.let(
            ir.select(row.exists, end - first_key, 0)
        )

    def read(self, row: tuple[Expr, Expr], column: int) -> Expr:
        address, count = row
        element, source = ir.variable(self._hidden, "uint32"), address + self._key_stride * column
        size = "u16" if self.additive else "u8"
        with ir.when(count > column):
            isa.ptx(f"ld.global.{size}", element, ir.cast("uint64", source))
        return element

    def attends(self, element: Expr) -> Expr:
        return _is_set(element ^ u32(self._hidden), 0xFFFF)

    def alters(self, element: Expr) -> Expr:
        return _is_set(element, 0x7FFF) if self.additive else ir.equal(element, u32(0))

    def summary(self, tile: RowTile) -> Expr:
        scheduler, tiling = self._scheduler, self._scheduler.tiling
        head_tile = tile.batch * tiling.head_tiles + ir.select(self.by_head, tile.head_tile, 0)
        number = ir.wide(head_tile * scheduler.query_tiles + tile.query_tile)
        return ir.let(
            scheduler.kernel.pointer(tiling.summaries) + number * scheduler.kernel.wide(tiling.summary_bytes)
        )


class KeyTile:
    """One step's keys, where there is no mask."""

    def __init__(self, scheduler: Scheduler, tile: RowTile, number: Expr) -> None:
        self._scheduler, self._tile, self._tiling = scheduler, tile, scheduler.tiling
        self.first_key = ir.let(number * self._tiling.tile_n)
        self._lane_column = 2 * ir.mod(scheduler.kernel.lane, 4)

    @property
    def has_unused(self) -> Expr:
        """Whether the tile has keys that the call has, and no query sees. They may hold NaN."""
        scheduler, workload = self._scheduler, self._tiling.workload
        is_fixed = ir.is_known(scheduler.keys) and ir.is_known(scheduler.queries)
        if not workload.causal or (is_fixed and scheduler.keys <= scheduler.queries):
            return False
        end = ir.minimum(scheduler.keys, self.first_key + self._tiling.tile_n)
        return end > scheduler.queries

    def is_used(self, key: Expr) -> Expr:
        """`key` counts from the tile's first."""
        return self.first_key + key < self._tile.key_end

    def hide(self, scores: Sequence[Expr], rows: Sequence[Row]) -> None:
        """Set the scores that these two rows must not see to minus infinity."""
        keys, tile_n = self._scheduler.keys, self._tiling.tile_n
        if self._tiling.workload.causal:
            with ir.when(self.first_key + tile_n > ir.minimum(keys, self._tile.first_query + 1)):
                self._hide_from(scores, [ir.minimum(keys, row.query + 1) - self.first_key for row in rows])
        elif not ir.is_known(keys):
            with ir.when(self.first_key + tile_n > keys):
                self._hide_from(scores, [keys - self.first_key] * 2)
        elif keys % tile_n:
            with ir.when(self.first_key + tile_n > keys):
                self._hide_from(scores, [keys % tile_n] * 2)

    def _hide_from(self, scores: Sequence[Expr], ends: Sequence[Expr]) -> None:
        limits = [ir.let(end - self._lane_column) for end in ends]
        for index, score in enumerate(scores):
            half = index // 2 % 2
            if not ir.is_known(ends[half]) or _column(index) + 6 >= ends[half]:
                _keep(score, limits[half] > _column(index))


class MaskedKeyTile(KeyTile):
    """One step's keys, as the summary of the mask lists them."""

    def __init__(self, scheduler: Scheduler, tile: RowTile, mask: _Mask, summary: Expr, step: Expr) -> None:
        tiling, self._mask = scheduler.tiling, mask
        (self._entry,) = isa.load_global(summary + ir.wide(4 + 4 * step), 4)
        number = ir.let(ir.cast("int32", self._entry >> u32(2)))
        super().__init__(scheduler, tile, number)
        self._words = summary + ir.wide(4 * (mask.first_word + number * tiling.key_words))

    @property
    def has_unused(self) -> Expr:
        return _is_set(self._entry, _HAS_UNUSED)

    def is_used(self, key: Expr) -> Expr:
        (word,) = isa.load_global(self._words + ir.wide(4 * ir.div(key, 32)), 4)
        return _is_set(word >> u32(ir.mod(key, 32)), 1)

    def hide(self, scores: Sequence[Expr], rows: Sequence[Row]) -> None:
        for score in scores if self._mask.additive else ():
            ir.assign(score, score * T.float32(self._tiling.workload.scale))
        ir.branch(
            _is_set(self._entry, _VARIES),
            lambda: self._mask.for_each_stride(lambda: self._apply_elements(scores, rows)),
            lambda: self._hide_unused(scores),
        )

    def _hide_unused(self, scores: Sequence[Expr]) -> None:
        with ir.when(self.has_unused):
            loaded = [isa.load_global(self._words + 4 * at, 4)[0] for at in range(self._tiling.key_words)]
            words = [ir.let(word >> u32(self._lane_column)) for word in loaded]
            for index, score in enumerate(scores):
                _keep(score, _is_set(words[_column(index) // 32], 1 << _column(index) % 32))

    def _apply_elements(self, scores: Sequence[Expr], rows: Sequence[Row]) -> None:
        mask = self._mask
        starts = [mask.row(self._tile, row, self.first_key + self._lane_column) for row in rows]
        for index, score in enumerate(scores):
            element = mask.read(starts[index // 2 % 2], _column(index))
            if mask.additive:
                ir.assign(score, score + convert.to_float(element, self._tiling.workload.dtype))
            _keep(score, mask.attends(element))


class KeyTiles:
    """The steps from `first` to `end`, of one split of a row tile. With a mask, this reads memory."""

    def __init__(self, scheduler: Scheduler, tile: RowTile, split: Expr) -> None:
        self._scheduler, self._tile, tiling = scheduler, tile, scheduler.tiling
        self._mask = _Mask(scheduler) if tiling.workload.mask else None
        if self._mask:
            self._summary = self._mask.summary(tile)
            count = ir.let(ir.cast("int32", isa.load_global(self._summary, 4)[0]))
        else:
            count = 1 if tiling.key_tiles == 1 else tiles_of(tile.key_end, tiling.tile_n)
        self.first, self.end = (ir.let(ir.div(count * (split + at), scheduler.splits)) for at in (0, 1))
        if tiling.splits == 1:
            self.first = 0
        self.any = not tiling.may_be_empty or self.first < self.end

    def at(self, step: Expr) -> KeyTile:
        if self._mask:
            return MaskedKeyTile(self._scheduler, self._tile, self._mask, self._summary, step)
        return KeyTile(self._scheduler, self._tile, step)


class _Summariser:
    """Shared memory has two words for every 32 keys: those that some row attends to, and that some alters."""

    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        self._kernel, self._tiling = kernel, tiling
        self._scheduler = Scheduler(kernel, tiling)
        self._mask = _Mask(self._scheduler)

    def write(self) -> None:
        kernel, tiling, scheduler = self._kernel, self._tiling, self._scheduler
        head_tiles = ir.let(ir.select(self._mask.by_head, tiling.head_tiles, 1))
        kernel.launch_next()
        kernel.wait_for_previous()
        count = scheduler.batch * scheduler.query_tiles * head_tiles
        with ir.loop(kernel.block, count, kernel.geometry.grid.blocks) as number:
            query_tile, head_tile, batch = ir.digits(number, scheduler.query_tiles, head_tiles)
            tile = scheduler.row_tile(batch, head_tile, query_tile)
            key_tiles = tiles_of(tile.key_end, tiling.tile_n)
            with ir.loop(kernel.thread, key_tiles * tiling.key_words, kernel.geometry.threads) as word:
                isa.store_shared(kernel.shared + 8 * word, [u32(0)] * 2, 8)
            isa.sync_block()
            self._mask.for_each_stride(lambda: self._scan(tile, key_tiles))
            isa.sync_block()
            with ir.when(ir.equal(kernel.warp, 0)):
                self._list(self._mask.summary(tile), key_tiles)
            isa.sync_block()

    def _scan(self, tile: RowTile, key_tiles: Expr) -> None:
        """A warp loads a few rows of a few tiles of keys at once. Repeated rows are read only once."""
        kernel, tiling, mask = self._kernel, self._tiling, self._mask
        heads = ir.let(ir.select(mask.by_head, tiling.pack, 1))
        queries = ir.minimum(tiling.tile_queries, self._scheduler.queries - tile.first_query)
        rows = ir.let(heads * ir.select(mask.by_query, queries, 1))
        down = min(_LINES_AT_ONCE, tiling.tile_queries)
        across = min(_LINES_AT_ONCE // down, ceil_div(tiling.key_tiles, _SUMMARY_WARPS))
        spans = tiles_of(key_tiles, across)
        with ir.loop(kernel.warp, spans * tiles_of(rows, down), _SUMMARY_WARPS) as item:
            span, chunk = ir.digits(item, spans)
            starts = []
            for offset in range(down):
                head, query = ir.digits(ir.let(ir.minimum(chunk * down + offset, rows - 1)), heads)
                row = Row(tile.first_query + query, tile.first_head + head, True)
                starts.append(mask.row(tile, row, span * (across * tiling.tile_n) + kernel.lane))
            columns = {
                (at, word): [mask.read(start, at * tiling.tile_n + 32 * word) for start in starts]
                for at, word in product(range(across), range(tiling.key_words))
            }
            for (at, word), column in columns.items():
                self._note(span * across + at, key_tiles, word, column)

    def _note(self, key_tile: Expr, key_tiles: Expr, word: int, column: Sequence[Expr]) -> None:
        """Each lane has a few rows' elements for one of the word's keys."""
        kernel, tiling = self._kernel, self._tiling
        in_tile = u32(2 ** min(32, tiling.tile_n - 32 * word) - 1)
        writes = ir.all_of(ir.equal(kernel.lane, 0), key_tile < key_tiles)
        for place, test in enumerate((self._mask.attends, self._mask.alters)):
            bits = isa.ballot(reduce(T.Or, map(test, column))) & in_tile
            address = u32(kernel.shared + 8 * (key_tile * tiling.key_words + word) + 4 * place)
            isa.ptx("red.shared.or.b32", address, bits, only_if=writes)

    def _list(self, summary: Expr, key_tiles: Expr) -> None:
        """Each lane takes one tile of keys at a time."""
        kernel, tiling, count = self._kernel, self._tiling, ir.variable(0)
        with ir.loop(0, key_tiles, 32) as first:
            key_tile = ir.let(first + kernel.lane)
            exists, place = (
                key_tile < key_tiles,
                ir.let(ir.minimum(key_tile, key_tiles - 1) * tiling.key_words),
            )
            pairs = [isa.load_shared(kernel.shared + 8 * (place + at), 8) for at in range(tiling.key_words)]
            for at, (used, _) in enumerate(pairs):
                isa.store_global(
                    summary + ir.wide(4 * (self._mask.first_word + place + at)), [used], 4, exists
                )
            live, unused, varies = (
                reduce(operator.or_, words) > u32(0)
                for words in zip(*((a, b & (a ^ b), a & b) for a, b in pairs), strict=True)
            )
            listed = ir.let(ir.all_of(exists, live))
            lanes = isa.ballot(listed)
            before = ir.cast("int32", T.popcount(lanes & ((u32(1) << u32(kernel.lane)) - u32(1))))
            entry = 4 * key_tile + ir.select(unused, _HAS_UNUSED, 0) + ir.select(varies, _VARIES, 0)
            isa.store_global(summary + ir.wide(4 + 4 * (count + before)), [u32(entry)], 4, listed)
            ir.assign(count, count + ir.cast("int32", T.popcount(lanes)))
        isa.store_global(summary, [u32(count)], 4, ir.equal(kernel.lane, 0))


def summary_launch(tiling: Tiling, device: Device) -> Launch:
    grid = tiling.grid(min(tiling.row_tiles, device.cores), 1)
    geometry = Geometry(grid, 32 * _SUMMARY_WARPS, tiling.summary_shared_bytes)
    return define("summarise_mask", geometry, device.capability, lambda k: _Summariser(k, tiling).write())
