"""Attention on Hopper: one thread loads tiles by TMA, and each warpgroup takes 64 rows through them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.mma.wgmma import SHAPES, wgmma
from warptune_tuner.kernels.cuda.pipeline.state import PipelineState
from warptune_tuner.kernels.cuda.program import Program, TensorMap
from warptune_tuner.kernels.views import Address, Linear, Stride
from warptune_tuner.ops.attention import output
from warptune_tuner.ops.attention.layout import LINE_BYTES, PANEL_COLUMNS, K, Q, V, WgmmaLayout
from warptune_tuner.ops.attention.masks import KeyTile, KeyTiles
from warptune_tuner.ops.attention.scheduler import RowTile, Scheduler
from warptune_tuner.ops.attention.softmax import Softmax

_TURNS, _CLEARED = 1, 8
"""The first of the named barriers that consumers take turns at, and meet at after clearing values."""


class _Ring:
    """The stages of one input. Each thread that makes one has its own position in it."""

    def __init__(self, kernel: Kernel, layout: WgmmaLayout, tensor: int) -> None:
        tiling, workload = layout.tiling, layout.tiling.workload
        batch, queries, keys = map(Linear, workload.lengths)
        self._kernel, self._panels = kernel, tiling.panels
        if tensor == Q:
            self.stages, self._rows, box = (
                layout.query_stages,
                tiling.tile_m,
                (tiling.pack, tiling.tile_queries),
            )
            extents = Linear(workload.heads), queries, batch
        else:
            self.stages, self._rows, box = layout.stages, tiling.tile_n, (1, tiling.tile_n)
            extents = Linear(workload.key_heads), keys, batch
        self._landing_bytes = tiling.panels * box[0] * box[1] * LINE_BYTES
        self._start = kernel.shared + (0, layout.keys_at, layout.values_at)[tensor]
        stages_before = (0, layout.query_stages, layout.query_stages + layout.stages)[tensor]
        self.full = kernel.shared + layout.barriers_at + 16 * stages_before
        self.empty = self.full + 8 * self.stages
        self._tensor_map = TensorMap(
            Address(tensor),
            item_bytes=2,
            extents=(Linear(workload.head_dim), *extents),
            strides=tuple(Stride(tensor, axis) for axis in (1, 2, 3)),
            box=(PANEL_COLUMNS, *box, 1),
            swizzle_bytes=LINE_BYTES,
            promotion_bytes=128 if workload.head_dim % 128 else 256,
        )
        self._position = PipelineState(self.stages)
        self._stage = self._position.stage if self.stages > 1 else 0

    @property
    def map(self) -> Expr:
        return self._kernel.tensor_map(self._tensor_map)

    @property
    def address(self) -> Expr:
        return self._start + self._stage * (self._panels * self._rows * LINE_BYTES)

    def _boxes(self, origin: Sequence[Expr]) -> list[list[Expr]]:
        corners = ((panel * PANEL_COLUMNS, *origin) for panel in range(self._panels))
        return [[ir.cast("int32", at) for at in corner] for corner in corners]

    def prefetch(self, *origin: Expr) -> None:
        for box in self._boxes(origin):
            isa.ptx("cp.async.bulk.prefetch.tensor.4d.L2.global.tile", self.map, *box)

    def fill(self, *origin: Expr) -> None:
        """`origin` is a head, a position and a sequence. TMA writes zeros for what lies beyond the tensor."""
        isa.barrier_wait(self.empty + 8 * self._stage, self._position.phase ^ 1)
        full = ir.let(self.full + 8 * self._stage)
        isa.barrier_expect(full, self._landing_bytes)
        for panel, box in enumerate(self._boxes(origin)):
            target = u32(self.address + panel * self._rows * LINE_BYTES)
            instruction = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            isa.ptx(instruction, target, self.map, *box, u32(full))
        self._position.advance()

    def wait(self) -> None:
        isa.barrier_wait(self.full + 8 * self._stage, self._position.phase)

    def release(self) -> None:
        isa.barrier_arrive(self.empty + 8 * self._stage, ir.equal(self._kernel.lane, 0))
        self._position.advance()

    def descriptors(self, offsets: Sequence[Expr]) -> list[Expr]:
        """For `wgmma`, of places in the current stage. Only values use the panels' distance."""
        panel_distance, eight_lines, swizzled = self._rows * LINE_BYTES // 16 << 16, 64 << 32, 1 << 62
        start = ir.let(((self.address & 0x3FFFF) >> 4) + panel_distance)
        high = ir.cast("uint64", eight_lines | swizzled)
        return [ir.cast("uint64", u32(start + (offset >> 4))) | high for offset in offsets]

    def along_head(self, first_row: Expr, k_steps: int) -> list[Expr]:
        """A descriptor for every 16 of a head's columns."""
        places = (divmod(32 * step, LINE_BYTES) for step in range(k_steps))
        return self.descriptors([(first_row + panel * self._rows) * LINE_BYTES + at for panel, at in places])


class _Block:
    def __init__(self, kernel: Kernel, layout: WgmmaLayout) -> None:
        self.kernel, self.layout, self.tiling = kernel, layout, layout.tiling
        self.scheduler = Scheduler(kernel, layout.tiling)
        self.rings = self.queries, self.keys, self.values = [_Ring(kernel, layout, at) for at in (Q, K, V)]
        self.merged = self.values.empty + 8 * layout.stages

    def write(self) -> None:
        kernel, math_warps = self.kernel, 4 * self.layout.consumers
        kernel.launch_next(self.layout.trigger == "start")
        with ir.when(ir.equal(kernel.thread, 32 * math_warps)):
            for ring in self.rings:
                isa.ptx("prefetch.tensormap", ring.map)
        for warp, ring in enumerate(self.rings):
            with ir.when(ir.equal(kernel.warp, warp)), ir.when(isa.elect()):
                for stage in range(ring.stages):
                    isa.barrier_init(ring.full + 8 * stage, 1)
                    isa.barrier_init(ring.empty + 8 * stage, math_warps)
        if self.tiling.in_cluster:
            with ir.when(ir.equal(kernel.thread, 96)):
                isa.barrier_init(self.merged, 1)
        isa.ptx("fence.mbarrier_init.release.cluster")
        isa.sync_block()
        if self.tiling.in_cluster:
            isa.arrive_cluster()
            isa.wait_cluster()
        ir.branch(kernel.warp >= math_warps, self._produce, self._consume)

    def _produce(self) -> None:
        kernel, layout, scheduler = self.kernel, self.layout, self.scheduler
        if layout.register_split:
            isa.ptx("setmaxnreg.dec.sync.aligned.u32", layout.register_split[0])
        with ir.when(ir.equal(kernel.warp, 4 * layout.consumers)), ir.when(isa.elect()):
            if layout.prefetch_steps:
                self._prefetch()
            kernel.wait_for_previous()
            kernel.launch_next(layout.trigger == "ready")
            with scheduler.work() as (number, split):
                tile = scheduler.numbered(number)
                self.queries.fill(tile.first_head, tile.first_query, tile.batch)
                steps = KeyTiles(scheduler, tile, split)
                with ir.loop(steps.first, steps.end) as step:
                    first_key = steps.at(step).first_key
                    for ring in (self.keys, self.values):
                        ring.fill(tile.key_head, first_key, tile.batch)
            kernel.launch_next(layout.trigger == "loaded")

    def _prefetch(self) -> None:
        """The previous kernel may still be running. L2 stays coherent, so this cannot read stale bytes."""
        split, number = ir.digits(self.kernel.block, self.scheduler.splits)
        with ir.when(number < self.scheduler.row_tiles):
            tile = self.scheduler.numbered(number)
            self.queries.prefetch(tile.first_head, tile.first_query, tile.batch)
            steps = KeyTiles(self.scheduler, tile, split)
            with ir.loop(
                steps.first, ir.minimum(steps.end, steps.first + self.layout.prefetch_steps)
            ) as step:
                for ring in (self.keys, self.values):
                    ring.prefetch(tile.key_head, step * self.tiling.tile_n, tile.batch)

    def _consume(self) -> None:
        kernel, layout = self.kernel, self.layout
        if layout.register_split:
            isa.ptx("setmaxnreg.inc.sync.aligned.u32", layout.register_split[1])
        group = ir.let(ir.div(kernel.warp, 4)) if layout.consumers > 1 else 0
        if layout.pingpong:
            isa.ptx("bar.arrive", u32(_TURNS), u32(256), only_if=ir.equal(group, layout.consumers - 1))
        kernel.wait_for_previous()
        with self.scheduler.work() as (number, split):
            _Consumer(self, group, self.scheduler.numbered(number)).write(number, split)
        if layout.pingpong:
            # The last turn that was handed on is taken, so that no barrier is left half full.
            isa.ptx("bar.sync", u32(_TURNS), u32(256), only_if=ir.equal(group, 0))


class _Consumer:
    """One warpgroup's work on one row tile."""

    def __init__(self, block: _Block, group: Expr, tile: RowTile) -> None:
        self._block, self._group, self._tile = block, group, tile
        self._kernel, self._layout, self._tiling = block.kernel, block.layout, block.tiling
        tiling, workload = block.tiling, block.tiling.workload
        self._first_row = ir.let(16 * block.kernel.warp)
        upper = self._first_row + ir.div(block.kernel.lane, 4)
        self._rows = [block.scheduler.row(tile, upper + 8 * half) for half in (0, 1)]
        self._once = tiling.most_steps == 1
        self._softmax = Softmax(workload, self._once, block.layout.lazy)
        self._accumulates = tiling.may_be_empty or not self._once
        self._sums = (ir.zeros if self._accumulates else ir.registers)(workload.head_dim // 2, "float32")
        self._weights = ir.registers(tiling.tile_n // 4)

    def write(self, number: Expr, split: Expr) -> None:
        steps = KeyTiles(self._block.scheduler, self._tile, split)
        self._block.queries.wait()
        self._query_operands = self._read_queries()
        with ir.when(steps.any):
            if self._once:
                self._step(steps.at(steps.first))
            elif self._layout.overlaps:
                self._overlapped_steps(steps)
            else:
                with ir.loop(steps.first, steps.end) as step:
                    self._step(steps.at(step))
        self._finish(number, split)

    def _read_queries(self) -> list[list[Expr]]:
        tiling, queries = self._tiling, self._block.queries
        if not self._layout.queries_in_registers:
            return [[each] for each in queries.along_head(64 * self._group, tiling.k_steps)]
        row, side = ir.digits(self._kernel.lane, 16)
        offsets = (
            output.in_tile(tiling.tile_m, self._first_row + row, side, 2 * at) for at in range(tiling.k_steps)
        )
        return [isa.load_matrices(queries.address + offset, 4, transposed=False) for offset in offsets]

    def _step(self, keys: KeyTile) -> None:
        self._block.keys.wait()
        with self._turn():
            scores = self._start_scores()
        self._weigh(scores, keys, pending=0)
        self._take_weights(scores)
        self._start_sums(keys)
        self._end_sums()

    def _overlapped_steps(self, steps: KeyTiles) -> None:
        self._block.keys.wait()
        scores = self._start_scores()
        self._weigh(scores, steps.at(steps.first), pending=0, first=True)
        self._softmax.pack(scores, self._weights)
        with ir.loop(steps.first + 1, steps.end) as step:
            before, keys = steps.at(step - 1), steps.at(step)
            self._block.keys.wait()
            with self._turn():
                scores = self._start_scores()
                self._start_sums(before)
            self._weigh(scores, keys, pending=1)
            # ptxas would put the exponentials after the wait for the multiply, unless a branch needs them.
            with ir.when(self._softmax.never()):
                self._block.values.wait()
            self._end_sums()
            self._take_weights(scores)
        self._start_sums(steps.at(steps.end - 1))
        self._end_sums()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._layout.pingpong:
            isa.ptx("bar.sync", u32(_TURNS + self._group), u32(256))
        yield
        if self._layout.pingpong:
            isa.ptx("bar.arrive", u32(_TURNS + ir.mod(self._group + 1, self._layout.consumers)), u32(256))

    def _start_scores(self) -> list[Expr]:
        tiling = self._tiling
        scores, shape = ir.registers(tiling.tile_n // 2, "float32"), self._shape(tiling.tile_n)
        modes = (1, 1, 0) if self._layout.queries_in_registers else (1, 1, 0, 0)
        keys = self._block.keys.along_head(0, tiling.k_steps)
        isa.ptx("wgmma.fence.sync.aligned")
        for step, (a, b) in enumerate(zip(self._query_operands, keys, strict=True)):
            wgmma(shape, scores, a, b, step > 0, *modes)
        isa.ptx("wgmma.commit_group.sync.aligned")
        return scores

    def _weigh(self, scores: Sequence[Expr], keys: KeyTile, pending: int, first: bool = False) -> None:
        """`pending` later groups of multiplies go on meanwhile."""
        isa.ptx("wgmma.wait_group.sync.aligned", pending)
        isa.pin(scores)
        self._block.keys.release()
        keys.hide(scores, self._rows)
        self._softmax.weigh(scores, first)

    def _take_weights(self, scores: Sequence[Expr]) -> None:
        self._softmax.pack(scores, self._weights)
        self._softmax.rescale(self._sums)

    def _start_sums(self, keys: KeyTile) -> None:
        values, shape = self._block.values, self._shape(self._tiling.workload.head_dim)
        values.wait()
        self._clear_unused(keys)
        operands = values.descriptors(range(0, self._tiling.tile_n * LINE_BYTES, 16 * LINE_BYTES))
        isa.pin(self._weights)
        if self._accumulates:
            isa.pin(self._sums)
        isa.ptx("wgmma.fence.sync.aligned")
        for step, b in enumerate(operands):
            wgmma(shape, self._sums, self._weights[4 * step :][:4], b, self._accumulates or step > 0, 1, 1, 1)
        isa.ptx("wgmma.commit_group.sync.aligned")

    def _end_sums(self) -> None:
        isa.ptx("wgmma.wait_group.sync.aligned", 0)
        isa.pin(self._sums)
        self._block.values.release()

    def _clear_unused(self, keys: KeyTile) -> None:
        """A weight of 0 would not remove a NaN. Every consumer clears them all, so none waits for another."""
        kernel, tiling = self._kernel, self._tiling
        if keys.has_unused is False:
            return
        with ir.when(keys.has_unused):
            own = ir.loop(ir.mod(kernel.thread, 128), tiling.tile_n, 128)
            with own as key, ir.when(ir.T.Not(keys.is_used(key))):
                for chunk in range(tiling.workload.head_dim // 8):
                    offset = output.in_tile(tiling.tile_n, key, 0, chunk)
                    isa.store_shared(self._block.values.address + offset, [u32(0)] * 4, 16)
            isa.publish_to_async()
            isa.ptx("bar.sync", u32(_CLEARED + self._group), u32(128))

    def _shape(self, columns: int) -> str:
        return f"m64n{columns}{SHAPES[self._tiling.workload.dtype]}"

    def _finish(self, number: Expr, split: Expr) -> None:
        block, scheduler = self._block, self._block.scheduler
        results = self._first_row, self._sums, self._softmax

        def release() -> None:
            if scheduler.persistent:
                isa.publish_to_async()
                isa.sync_warp()
                block.queries.release()

        if self._tiling.in_cluster:
            buffer = self._kernel.shared + self._layout.partials_at
            output.merge_in_cluster(scheduler, self._tile, split, *results, buffer, block.merged)
        else:
            output.store(scheduler, self._tile, number, split, *results, block.queries.address, release)


def wgmma_program(layout: WgmmaLayout) -> Program:
    return output.attention_program(layout, lambda kernel: _Block(kernel, layout).write())
