"""The kernel that prepares operands in the workspace: repacking, and counting bits."""

import math

from warptune_schemas.device import Device
from warptune_tuner.kernels.cuda.emit import ir, isa
from warptune_tuner.kernels.cuda.emit.ir import Expr, T, wide
from warptune_tuner.kernels.cuda.emit.kernel import Kernel, define
from warptune_tuner.kernels.cuda.emit.reader import Reader
from warptune_tuner.kernels.cuda.problem import BitCount, Problem, Repack
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch
from warptune_tuner.kernels.cuda.views import ceil_div, round_up

_THREADS = 256
_BLOCKS_PER_SM = 8


def _shape(job: Repack) -> tuple[int, int, int]:
    """Bytes that a thread writes, such pieces in a row, and how many neighbouring threads share a row."""
    row_bytes = job.source.taps * job.depth * job.source.item_bytes
    size = math.gcd(16, job.depth * job.source.item_bytes)
    pieces = row_bytes // size
    # From a transposed source a warp reads along rows, but still writes whole 32-byte sectors.
    return size, pieces, pieces if job.source.k_major else min(2, pieces)


def _threads(job: Repack | BitCount, batch: int) -> int:
    if isinstance(job, BitCount):
        return batch * job.rows * 32
    _, pieces, abreast = _shape(job)
    return batch * job.rows * round_up(pieces, abreast)


def _repack(kernel: Kernel, job: Repack, index: Expr) -> None:
    size, pieces, abreast = _shape(job)
    parts = ir.digits(index, abreast, job.rows, ceil_div(pieces, abreast))
    low, row, high, batch = (ir.cast("int32", part) for part in parts)
    piece = ir.let(high * abreast + low)
    reader = Reader(kernel, job.source, batch, job.depth, job.source.taps * job.depth)
    with ir.when(ir.all_of(piece < pieces, row < reader.rows)):
        words = reader.fetch(
            reader.row(row), reader.columns(piece * (size // job.source.item_bytes), size), size
        )
        offset = ((wide(batch) * job.rows + wide(row)) * pieces + wide(piece)) * size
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


def prelude(problem: Problem, device: Device) -> tuple[Launch, ...]:
    """One launch for all of the problem's jobs, each with its own blocks; none if it has no job."""
    jobs: list[Repack | BitCount] = [*problem.repacks, *problem.bit_counts]
    if not jobs:
        return ()
    totals = [_threads(job, problem.batch) for job in jobs]
    blocks = [min(ceil_div(total, _THREADS), _BLOCKS_PER_SM * device.cores) for total in totals]

    def body(kernel: Kernel) -> None:
        kernel.wait_for_previous()
        kernel.launch_next()
        for number, job in enumerate(jobs):
            block = kernel.block - sum(blocks[:number])
            dtype = "int32" if totals[number] < 2**30 else "int64"
            with (
                ir.when(ir.within(block, blocks[number])),
                ir.loop(
                    block * _THREADS + kernel.thread, totals[number], blocks[number] * _THREADS, dtype
                ) as index,
            ):
                if isinstance(job, Repack):
                    _repack(kernel, job, index)
                else:
                    _count_bits(kernel, job, index)

    return (define("prepare", Geometry(Grid(sum(blocks)), _THREADS), device.capability, body),)
