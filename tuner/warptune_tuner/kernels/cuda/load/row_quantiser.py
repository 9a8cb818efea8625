"""The kernel that rounds rows of 16-bit activations to 8 bits, with one scale for each row.

A team of warps holds a row in registers between finding its largest magnitude and dividing it,
so memory is read once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from warptune_schemas.device import Device
from warptune_schemas.quantisable import GREATEST_FIXED_SCALE, LARGEST_CODE, LEAST_ROW_SCALE
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.load.reader import Reader
from warptune_tuner.kernels.cuda.problem import Problem, QuantiseRows
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Launch
from warptune_tuner.kernels.gemm import Groups
from warptune_tuner.kernels.views import ceil_div, round_up

_VECTOR = 8
"""Values in one 16-byte load."""
_VECTORS_PER_THREAD = 4
_MOST_THREADS = 1024
_FULL_BLOCK_THREADS = 256
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_SATURATED = 1024.0
"""A quotient of this size is beyond every code."""


@dataclass(frozen=True)
class _Teams:
    """How a block's threads share rows."""

    threads: int
    """In one team."""
    vectors: int
    """That a thread holds at once."""
    per_block: int

    @property
    def reach(self) -> int:
        """The values that a team holds at once. A longer row is read twice."""
        return self.threads * self.vectors * _VECTOR


def _plan_teams(depth: int, rows: int, device: Device) -> _Teams:
    vectors = depth // _VECTOR
    threads = min(_MOST_THREADS, round_up(ceil_div(vectors, _VECTORS_PER_THREAD), 32))
    # Small blocks spread a few rows over all SMs, but many of them would be slow to launch.
    per_block = max(1, min(_FULL_BLOCK_THREADS // threads, rows // (2 * device.cores)))
    return _Teams(threads, min(_VECTORS_PER_THREAD, ceil_div(vectors, threads)), per_block)


def _warp_maximum(word: Expr) -> Expr:
    if not isa.on_turing():
        return isa.result("redux.sync.max.u32", word, u32(0xFFFFFFFF))
    for apart in (1, 2, 4, 8, 16):
        word = ir.let(T.max(word, isa.shuffle(word, apart, "bfly")))
    return word


def _divided(value: Expr, scale: Expr, inverse: Expr, may_overflow: bool) -> Expr:
    """The correctly rounded float32 quotient, in a third of a division's instructions.

    A multiply by the inverse alone would round many ties the other way. One correction makes it exact for
    every 16-bit value and every float32 scale, as long as nothing underflows.
    """
    estimate = value * inverse
    if may_overflow:
        estimate = T.max(T.min(estimate, T.float32(_SATURATED)), T.float32(-_SATURATED))
    estimate = ir.let(estimate)
    remainder = isa.result("fma.rn.f32", estimate, scale * -1.0, value, dtype="float32")
    return isa.result("fma.rn.f32", remainder, inverse, estimate, dtype="float32")


class _Team:
    """The threads that quantise one row."""

    def __init__(self, kernel: Kernel, job: QuantiseRows, groups: Groups | None, teams: _Teams) -> None:
        self._kernel, self._job, self._groups, self._teams = kernel, job, groups, teams
        depth = job.source.depth
        self._reader = Reader(kernel, job.source, 0, depth, round_up(depth, teams.reach))
        self._member, self._team = ir.digits(kernel.thread, teams.threads)
        # Backwards: the kernel before wrote the last rows last, and the product reads the first ones first.
        row = ir.let(self._reader.rows - 1 - (kernel.block * teams.per_block + self._team))
        self._exists = teams.per_block == 1 or row >= 0
        self._row = ir.let(T.max(row, 0))
        self._reductions = 0

    def write(self, prefetches: bool) -> None:
        kernel, job = self._kernel, self._job
        # The product may now set itself up and prefetch its weights. It waits for this kernel to end.
        kernel.launch_next()
        if prefetches:
            self._prefetch()
        kernel.wait_for_previous()
        source, largest = self._reader.row(self._row), ir.variable(0, "uint32")
        # The 16-bit rows should leave L2 before their codes do, unless other experts still need them.
        last_use = not job.source.gathered

        def load(first: Expr) -> list[list[Expr]]:
            columns = [self._reader.columns(k, 2 * _VECTOR) for k in self._starts(first)]
            return [self._reader.fetch(source, each, 2 * _VECTOR, last_use=last_use) for each in columns]

        fixed = self._load_fixed_scale()
        with ir.loop(0, job.codes.depth, self._teams.reach) as first:
            vectors = load(first)
            ir.assign(largest, T.max(largest, _largest_magnitude(vectors)))
        scale = self._scale(self._maximum(largest), fixed)
        inverse = isa.result("rcp.rn.f32", scale, dtype="float32")
        with ir.loop(0, job.codes.depth, self._teams.reach) as first:
            self._store(first, vectors if ir.is_known(first) else load(first), scale, inverse)
        leads = ir.all_of(self._exists, ir.equal(self._member, 0))
        isa.store_global(kernel.pointer(job.scales) + wide(self._row) * 4, [isa.as_word(scale)], 4, leads)

    def _prefetch(self) -> None:
        """Ask L2 for the row now. Later, its loads would queue behind the product's prefetch of weights."""
        row, size = ir.cast("uint64", self._reader.row(self._row).address), u32(2 * self._job.source.depth)
        isa.ptx("cp.async.bulk.prefetch.L2.global", row, size, only_if=ir.equal(self._member, 0))

    def _starts(self, first: Expr) -> list[Expr]:
        """Where each of this thread's vectors starts in the row."""
        teams = self._teams
        return [first + (self._member + at * teams.threads) * _VECTOR for at in range(teams.vectors)]

    def _maximum(self, word: Expr) -> Expr:
        """The largest of the team's unsigned words. The whole block must call this."""
        kernel, warps = self._kernel, self._teams.threads // 32
        word = _warp_maximum(word)
        if warps == 1:
            return word
        slots = kernel.shared + self._reductions * kernel.geometry.threads // 8
        self._reductions += 1
        with ir.when(ir.equal(kernel.lane, 0)):
            isa.store_shared(slots + 4 * kernel.warp, [word], 4)
        isa.sync_block()
        slot = self._team * warps + ir.minimum(kernel.lane, warps - 1)
        return _warp_maximum(isa.load_shared(slots + 4 * slot, 4)[0])

    def _group(self) -> Expr:
        """The row's group. A row of no group gets any, as its products are never stored."""
        if not (groups := self._groups):
            return 0
        routing, last = self._kernel.pointer(groups.routing), u32(groups.count - 1)
        if groups.by_row:
            return T.min(isa.load_global(routing + wide(self._row) * 4, 4)[0], last)
        # It is the first group that ends after the row, which is the one with the most groups behind it.
        behind = ir.variable(0, "uint32")
        with ir.loop(self._member, groups.count, self._teams.threads) as group:
            end = ir.cast("int32", isa.load_global(routing + wide(group) * 4, 4)[0])
            ir.assign(behind, T.max(behind, ir.select(end > self._row, last - u32(group), u32(0))))
        return last - self._maximum(behind)

    def _load_fixed_scale(self) -> Expr | None:
        if not (address := self._job.fixed_scale):
            return None
        return isa.load_global(self._kernel.pointer(address) + wide(self._group()) * 4, 4)[0]

    def _scale(self, largest: Expr, fixed: Expr | None) -> Expr:
        """NaN where the row cannot be quantised. int8 has no code for that, so the scale carries it."""
        job, least = self._job, T.float32(LEAST_ROW_SCALE)
        is_sound = largest < u32(_INFINITY_BITS[job.source.dtype])
        if fixed is None:
            size, limit = (
                convert.to_float(largest, job.source.dtype),
                T.float32(LARGEST_CODE[job.codes.dtype]),
            )
            fixed = isa.as_word(T.max(isa.result("div.rn.f32", size, limit, dtype="float32"), least))
        else:
            size = ir.let(isa.as_float(fixed & u32(0x7FFFFFFF)))
            is_sound = ir.all_of(is_sound, size >= least, size <= T.float32(GREATEST_FIXED_SCALE))
        return ir.let(isa.as_float(ir.select(is_sound, fixed, u32(0x7FC00000))))

    def _store(self, first: Expr, vectors: Sequence[Sequence[Expr]], scale: Expr, inverse: Expr) -> None:
        job, codes = self._job, self._job.codes
        target = ir.let(self._kernel.pointer(codes.address) + wide(self._row) * wide(codes.row_stride))
        for k, words in zip(self._starts(first), vectors, strict=True):
            values = [ir.let(convert.to_float(word, job.source.dtype, at)) for word in words for at in (0, 1)]
            quotients = [_divided(value, scale, inverse, job.fixed_scale is not None) for value in values]
            is_inside = ir.all_of(self._exists, codes.depth % self._teams.reach == 0 or k < codes.depth)
            isa.store_global(target + wide(k), convert.pack(quotients, codes.dtype), _VECTOR, is_inside)


def _largest_magnitude(vectors: Sequence[Sequence[Expr]]) -> Expr:
    """The bits of a 16-bit float. They are compared as integers, so that a NaN is the largest."""
    words = [word for vector in vectors for word in vector]
    upper, lower = (reduce(T.max, (word & u32(mask) for word in words)) for mask in (0x7FFF0000, 0x7FFF))
    return T.max(upper >> u32(16), lower)


def row_quantiser(problem: Problem, device: Device, prefetches: bool = False) -> tuple[Launch, ...]:
    """Return the problem's quantising launch, if it has one."""
    if not (job := problem.quantise_rows):
        return ()
    teams = _plan_teams(job.codes.depth, problem.max_m, device)
    blocks, threads = ceil_div(problem.max_m, teams.per_block), teams.threads * teams.per_block
    grid = Grid(blocks, teams.per_block, 1, job.source.rows.per_m) if problem.dynamic else Grid(blocks)
    # Each warp has a word for the row's magnitude, and one for its group.
    geometry = Geometry(grid, threads, 8 * (threads // 32) * (teams.threads > 32))

    def body(kernel: Kernel) -> None:
        _Team(kernel, job, problem.groups, teams).write(prefetches)

    return (define("quantise", geometry, device.capability, body),)
