"""The kernel that prepares operands in the workspace: repacking, quantising and counting bits."""

import math
from functools import reduce

from warptune_schemas.device import Device
from warptune_schemas.formula import Length
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.reader import Reader
from warptune_tuner.kernels.cuda.load.row_quantiser import row_quantiser
from warptune_tuner.kernels.cuda.problem import BitCount, Problem, Quantise, Repack
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch
from warptune_tuner.kernels.views import ceil_div, round_up

_THREADS = 256
_BLOCKS_PER_SM = 8
_BLOCK_LANES = SCALE_BLOCK // 8


def _shape(job: Repack) -> tuple[int, int, int]:
    """Bytes that a thread writes to a row, such pieces in a row, and how many neighbours share a row."""
    source = job.source
    size = math.gcd(16, job.depth * source.item_bytes)
    pieces = source.taps * job.depth * source.item_bytes // size
    # From a transposed source a warp reads along rows, but still writes whole 32-byte sectors.
    along_rows = not source.k_major and source.taps == 1
    return size, pieces, min(4 if job.run > 1 else 2, pieces) if along_rows else pieces


def _threads(job: Repack | BitCount | Quantise, batch: int) -> Length:
    if isinstance(job, Quantise):
        return round_up(job.rows * scale_blocks(job.source.depth) * _BLOCK_LANES, 32)
    if isinstance(job, BitCount):
        return batch * job.rows * 32
    _, pieces, abreast = _shape(job)
    return job.batches * job.rows // job.run * round_up(pieces, abreast)


def _transposed(reader: Reader, row: Expr, k: Expr, size: int, run: int) -> list[list[Expr]]:
    """`size` bytes of each of `run` rows, from one load for each k."""
    item, start = reader.operand.item_bytes, reader.row(row)
    located = (reader.locate(start, column) for column in reader.columns(k, size))
    loaded = [isa.load_global(address, run * item, valid) for address, valid in located]
    places = (divmod(down, 4 // item) for down in range(run))
    return [convert.join([(words[word], place) for words in loaded], item) for word, place in places]


def _repack(kernel: Kernel, job: Repack, index: Expr) -> None:
    (size, pieces, abreast), source = _shape(job), job.source
    parts = ir.digits(index, abreast, kernel.length(job.rows // job.run), ceil_div(pieces, abreast))
    low, run, high, batch = (ir.cast("int32", part) for part in parts)
    piece, row = ir.let(high * abreast + low), ir.let(run * job.run)
    if source.taps > 1 and not source.k_major:
        # An nchw filter's taps are contiguous, so neighbours take the same channels of each.
        tap, within = ir.digits(piece, source.taps)
        piece = ir.let(tap * (pieces // source.taps) + within)
    reader = Reader(kernel, source, batch, job.depth, source.taps * job.depth)
    with ir.when(ir.all_of(piece < pieces, row < reader.rows)):
        k = piece * (size // source.item_bytes)
        if job.run > 1:
            rows = _transposed(reader, row, k, size, job.run)
        else:
            rows = [reader.fetch(reader.row(row), reader.columns(k, size), size)]
        for down, words in enumerate(rows):
            offset = (
                (wide(batch) * kernel.length(job.rows, "int64") + wide(row) + wide(down)) * pieces
                + wide(piece)
            ) * size
            isa.store_global(kernel.pointer(job.target) + offset, words, size)


def _count_bits(kernel: Kernel, job: BitCount, index: Expr) -> None:
    _, row, batch = (ir.cast("int32", part) for part in ir.digits(index, 32, job.rows))
    depth, size = job.source.depth, job.source.vector_bytes
    reader = Reader(kernel, job.source, batch, depth, depth)
    start, total = reader.row(row), ir.variable(0, "uint32")
    with ir.loop(kernel.lane * (size // 4), depth, 8 * size) as k:
        for word in reader.fetch(start, reader.columns(k, size), size):
            ir.assign(total, total + T.popcount(word))
    total = isa.result("redux.sync.add.u32", total, ir.u32(0xFFFFFFFF))
    address = kernel.pointer(job.target) + (wide(batch) * job.rows + wide(row)) * 4
    isa.store_global(address, [total], 4, ir.equal(kernel.lane, 0))


def _quantise(kernel: Kernel, job: Quantise, index: Expr) -> None:
    source, blocks = job.source, scale_blocks(job.source.depth)
    piece, row = (ir.cast("int32", part) for part in ir.digits(index, blocks * _BLOCK_LANES))
    reader = Reader(kernel, source, 0, source.depth, blocks * SCALE_BLOCK)
    words = reader.fetch(reader.row(row), reader.columns(8 * piece, 16), 16)
    values = [ir.let(convert.to_float(word, source.dtype, place)) for word in words for place in (0, 1)]
    # As integers, so that a NaN is the largest.
    largest = ir.let(reduce(T.max, (isa.as_word(value) & u32(0x7FFFFFFF) for value in values)))
    for apart in (1, 2, 4, 8):
        largest = ir.let(T.max(largest, isa.shuffle(largest, apart, "bfly")))
    # The largest code is 1.75 * 2^8, so a mantissa above 1.75 carries.
    exponent = ir.let(T.max((largest + u32(0x1FFFFF)) >> u32(23), u32(9)) - u32(8))
    inverse = ir.let(isa.as_float((u32(254) - exponent) << u32(23)))
    codes = convert.pack([ir.let(value * inverse) for value in values], "float8_e4m3fn")
    scale, exists = (
        ir.select(largest < u32(0x7F800000), exponent << u32(23), u32(0x7FC00000)),
        row < reader.rows,
    )
    isa.store_global(kernel.pointer(job.target) + wide(index) * 8, codes, 8, exists)
    leads = ir.all_of(exists, ir.equal(ir.mod(piece, _BLOCK_LANES), 0))
    isa.store_global(kernel.pointer(job.scales) + wide(ir.div(index, _BLOCK_LANES)) * 4, [scale], 4, leads)


def prelude(problem: Problem, device: Device, prefetches_rows: bool = False) -> tuple[Launch, ...]:
    """The launches that come before the product."""
    return *_preparation(problem, device), *row_quantiser(problem, device, prefetches_rows)


def _preparation(problem: Problem, device: Device) -> tuple[Launch, ...]:
    """One launch for all of the problem's jobs, each with its own blocks; none if it has no job."""
    jobs: list[Repack | BitCount | Quantise] = [*problem.repacks, *problem.bit_counts]
    jobs += [problem.quantise] if problem.quantise else []
    if not jobs:
        return ()
    totals = [_threads(job, problem.batch) for job in jobs]
    most = [problem.sizes.most(total) for total in totals]
    blocks = [min(ceil_div(total, _THREADS), _BLOCKS_PER_SM * device.cores) for total in most]

    def body(kernel: Kernel) -> None:
        kernel.wait_for_previous()
        kernel.launch_next()
        for number, job in enumerate(jobs):
            block = kernel.block - sum(blocks[:number])
            dtype = "int32" if most[number] < 2**30 else "int64"
            total = kernel.length(totals[number], dtype)
            with (
                ir.when(ir.within(block, blocks[number])),
                ir.loop(block * _THREADS + kernel.thread, total, blocks[number] * _THREADS, dtype) as index,
            ):
                if isinstance(job, Repack):
                    _repack(kernel, job, index)
                elif isinstance(job, Quantise):
                    _quantise(kernel, job, index)
                else:
                    _count_bits(kernel, job, index)

    return (define("prepare", Geometry(Grid(sum(blocks)), _THREADS), device.capability, body),)
