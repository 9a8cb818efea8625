"""What becomes of a warp's sums: they are stored, or merged with those of the other splits of the keys."""

from collections.abc import Callable, Sequence
from functools import reduce

from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.program import Geometry, Launch, Program
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.attention.layout import LINE_BYTES, Layout
from warptune_tuner.ops.attention.masks import summary_launch
from warptune_tuner.ops.attention.scheduler import RowTile, Scheduler
from warptune_tuner.ops.attention.softmax import Softmax, exp2, exponent_factor, inverse, row_of

_MERGE_THREADS = 128


def in_tile(tile_rows: int, row: Expr, chunk: Expr, first_chunk: int = 0) -> Expr:
    """The offset of a row's 16-byte chunk `first_chunk + chunk`, which lies in the former's panel."""
    panel, first = divmod(first_chunk, LINE_BYTES // 16)
    return row * LINE_BYTES + (((chunk + first) ^ (row & 7)) << 4) + panel * tile_rows * LINE_BYTES


def _store_rows(
    scheduler: Scheduler,
    tile: RowTile,
    first_row: Expr,
    sums: Sequence[Expr],
    softmax: Softmax,
    staging: Expr,
    release: Callable[[], None],
) -> None:
    """Store 16 rows in whole lines, by way of their queries' place in `staging`, which is then released."""
    tiling, lane, chunks = scheduler.tiling, scheduler.kernel.lane, len(sums) // 4
    factors = [inverse(total) for total in softmax.totals()]
    scaled = [ir.let(value * factors[index // 2 % 2]) for index, value in enumerate(sums)]
    words = convert.pack(scaled, tiling.workload.dtype)
    if scheduler.kernel.capability >= 90:
        row, side = ir.digits(lane, 16)
        for chunk in range(0, chunks, 2):
            address = staging + in_tile(tiling.tile_m, first_row + row, side, chunk)
            isa.store_matrices(address, words[2 * chunk : 2 * chunk + 4], transposed=False)
    else:
        column, row = ir.digits(lane, 4)
        for index, word in enumerate(words):
            offset = in_tile(tiling.tile_m, first_row + row + index % 2 * 8, 0, index // 2)
            isa.store_shared(staging + offset + 4 * column, [word], 4)
    isa.sync_warp()
    chunk, row = ir.digits(lane, 8)
    rows, panels = (
        [ir.let(first_row + row + at) for at in range(0, min(16, tiling.rows), 4)],
        range(0, chunks, 8),
    )
    lines = [
        [isa.load_shared(staging + in_tile(tiling.tile_m, row, chunk, first), 16) for first in panels]
        for row in rows
    ]
    release()
    for row, line in zip(rows, lines, strict=True):
        place = scheduler.row(tile, row)
        address = scheduler.address(tiling.out, tile.batch, place.query, place.head) + ir.wide(16 * chunk)
        for first, vector in zip(panels, line, strict=True):
            valid = ir.all_of(place.exists, first + 8 <= chunks or chunk < chunks - first)
            isa.store_global(address + 16 * first, vector, 16, valid)


def _write_partials(
    scheduler: Scheduler,
    first_row: Expr,
    sums: Sequence[Expr],
    softmax: Softmax,
    writer: Callable[[Expr], Callable[[Expr, list[Expr]], None]],
) -> None:
    """`writer(row)` returns a function that puts two words at an offset in that row's partial result."""
    tiling = scheduler.tiling
    column, upper = ir.digits(scheduler.kernel.lane, 4)
    for half, total in enumerate(softmax.totals()[: ceil_div(tiling.rows, 8)]):
        row, words = ir.let(first_row + upper + 8 * half), list(map(isa.as_word, row_of(sums, half)))
        with ir.when(tiling.rows == tiling.tile_m or row < tiling.rows):
            write = writer(row)
            for at in range(0, len(words), 2):
                write(8 * column + 16 * at, words[at : at + 2])
            with ir.when(ir.equal(column, 0)):
                write(4 * tiling.workload.head_dim, [isa.as_word(softmax.maxima[half]), isa.as_word(total)])


def _merge(
    scheduler: Scheduler, tile: RowTile, row: Expr, quad: Expr, load: Callable[[Expr, int], list[Expr]]
) -> None:
    """Store four columns of a row. `load` takes an offset in the row's partial results, and a size."""
    tiling, workload = scheduler.tiling, scheduler.tiling.workload
    place, last = scheduler.row(tile, row), scheduler.splits - 1
    starts = [ir.minimum(split, last) * tiling.partial_bytes for split in range(tiling.splits)]
    with ir.when(place.exists):
        statistics = [list(map(isa.as_float, load(start + 4 * workload.head_dim, 8))) for start in starts]
        vectors = [load(start + 16 * quad, 16) for start in starts]
        largest = ir.let(reduce(T.max, (maximum for maximum, _ in statistics)))
        total, *sums = ir.zeros(5, "float32")
        for split, ((maximum, own_total), vector) in enumerate(zip(statistics, vectors, strict=True)):
            weight = exp2((maximum - largest) * exponent_factor(workload))
            for register, term in zip((total, *sums), (own_total, *map(isa.as_float, vector)), strict=True):
                ir.assign(register, ir.select(last >= split, register + term * weight, register))
        factor = inverse(total)
        words = convert.pack([value * factor for value in sums], workload.dtype)
        address = scheduler.address(tiling.out, tile.batch, place.query, place.head)
        isa.store_global(address + ir.wide(8 * quad), words, 8)


def _in_workspace(scheduler: Scheduler, number: Expr, row: Expr) -> Expr:
    tiling = scheduler.tiling
    rows_before = ir.wide(number) * tiling.rows + ir.wide(row)
    return scheduler.kernel.pointer(tiling.partials) + rows_before * ir.wide(
        scheduler.splits * tiling.partial_bytes
    )


def _save_partials(
    scheduler: Scheduler, number: Expr, split: Expr, first_row: Expr, sums: Sequence[Expr], softmax: Softmax
) -> None:
    """Leave 16 rows of one split in the workspace."""

    def writer(row: Expr) -> Callable[[Expr, list[Expr]], None]:
        start = ir.let(
            _in_workspace(scheduler, number, row) + ir.wide(split * scheduler.tiling.partial_bytes)
        )
        return lambda offset, words: isa.store_global(start + ir.wide(offset), words, 8)

    _write_partials(scheduler, first_row, sums, softmax, writer)


def store(
    scheduler: Scheduler,
    tile: RowTile,
    number: Expr,
    split: Expr,
    first_row: Expr,
    sums: Sequence[Expr],
    softmax: Softmax,
    staging: Expr,
    release: Callable[[], None] = lambda: None,
) -> None:
    """Store 16 rows, or if this call splits its keys, leave them for the kernel that merges the splits."""
    if scheduler.tiling.splits > 1:
        with ir.when(scheduler.splits > 1):
            release()
            _save_partials(scheduler, number, split, first_row, sums, softmax)
    if scheduler.tiling.splits == 1 or scheduler.tiling.splits_vary:
        with ir.when(ir.equal(scheduler.splits, 1)):
            _store_rows(scheduler, tile, first_row, sums, softmax, staging, release)


def merge_in_cluster(
    scheduler: Scheduler,
    tile: RowTile,
    split: Expr,
    first_row: Expr,
    sums: Sequence[Expr],
    softmax: Softmax,
    buffer: Expr,
    barrier: Expr,
) -> None:
    """The blocks own the rows in turn. Each sends its results to their owners, and merges its own rows."""
    kernel, tiling = scheduler.kernel, scheduler.tiling
    splits, head_dim = tiling.splits, tiling.workload.head_dim

    def writer(row: Expr) -> Callable[[Expr, list[Expr]], None]:
        owner, slot = ir.digits(row, splits)
        start = isa.in_peer(buffer + (slot * splits + split) * tiling.partial_bytes, owner)
        arrival = isa.in_peer(barrier, owner)
        instruction = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
        return lambda offset, words: isa.ptx(instruction, start + u32(offset), *words, arrival)

    owned = ir.let(ir.div(tiling.rows + splits - 1 - split, splits))
    isa.barrier_expect(barrier, owned * (splits * (4 * head_dim + 8)), ir.equal(kernel.thread, 0))
    _write_partials(scheduler, first_row, sums, softmax, writer)
    isa.barrier_wait(barrier, 0)
    with ir.loop(kernel.thread, owned * (head_dim // 4), 2 * tiling.tile_m) as item:
        quad, slot = ir.digits(item, head_dim // 4)
        start = ir.let(buffer + slot * (splits * tiling.partial_bytes))
        _merge(
            scheduler, tile, slot * splits + split, quad, lambda at, size: isa.load_shared(start + at, size)
        )


def _merge_launch(layout: Layout) -> Launch:
    tiling, quads = layout.tiling, layout.tiling.workload.head_dim // 4
    blocks_per_tile = ceil_div(tiling.rows * quads, _MERGE_THREADS)

    def body(kernel: Kernel) -> None:
        scheduler = Scheduler(kernel, tiling)
        part, number = ir.digits(kernel.block, blocks_per_tile)
        quad, row = ir.digits(part * _MERGE_THREADS + kernel.thread, quads)
        tile, start = scheduler.numbered(number), ir.let(_in_workspace(scheduler, number, row))
        kernel.launch_next()
        kernel.wait_for_previous()
        with ir.when(ir.all_of(scheduler.splits > 1, number < scheduler.row_tiles, row < tiling.rows)):
            _merge(scheduler, tile, row, quad, lambda at, size: isa.load_global(start + ir.wide(at), size))

    split_tiles = min(tiling.row_tiles, tiling.split_work // 2)
    geometry = Geometry(tiling.grid(split_tiles * blocks_per_tile, blocks_per_tile), _MERGE_THREADS)
    return define("merge_splits", geometry, layout.device.capability, body)


def attention_program(layout: Layout, body: Callable[[Kernel], None]) -> Program:
    """The main kernel, after the summary of any mask and before the merge of any splits."""
    tiling, device = layout.tiling, layout.device
    launches = [summary_launch(tiling, device)] if tiling.workload.mask else []
    launches.append(define("attention", layout.geometry, device.capability, body))
    launches += [_merge_launch(layout)] if tiling.merges_later else []
    return Program(tiling.workload, tuple(launches), tiling.workspace_bytes, strided=True)
