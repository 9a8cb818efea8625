"""The Hopper main loop: when is a stage filled, multiplied and released?"""

from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_tuner.kernels.cuda.emit import convert, ir, isa
from warptune_tuner.kernels.cuda.emit.epilogue import Accumulator, Epilogue
from warptune_tuner.kernels.cuda.emit.ir import Expr
from warptune_tuner.kernels.cuda.emit.kernel import Kernel, define
from warptune_tuner.kernels.cuda.emit.prelude import prelude
from warptune_tuner.kernels.cuda.emit.reduction import ClusterReduction
from warptune_tuner.kernels.cuda.emit.scheduler import Scheduler
from warptune_tuner.kernels.cuda.emit.stage_loaders import (
    DynamicRowLoader,
    Im2colLoader,
    Loader,
    PackedLoader,
    PatchLoader,
    RowLoader,
    Setting,
    TransposedLoader,
)
from warptune_tuner.kernels.cuda.emit.stores import Span
from warptune_tuner.kernels.cuda.emit.thread_loaders import CpAsyncLoader, PlaneLoader, WideningLoader
from warptune_tuner.kernels.cuda.plans.wgmma import WgmmaPlan
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.views import ceil_div

LOADERS: dict[str, type[Loader]] = {
    "rows": RowLoader,
    "dynamic": DynamicRowLoader,
    "transposed": TransposedLoader,
    "im2col": Im2colLoader,
    "patch": PatchLoader,
    "cp_async": CpAsyncLoader,
    "planes": PlaneLoader,
    "widening": WideningLoader,
    "packed": PackedLoader,
}
_SHAPES = {
    "float16": "k16.f32.f16.f16",
    "bfloat16": "k16.f32.bf16.bf16",
    "tfloat32": "k8.f32.tf32.tf32",
    "float8_e4m3fn": "k32.f32.e4m3.e4m3",
    "float8_e5m2": "k32.f32.e5m2.e5m2",
    "int8": "k32.s32.s8.s8",
    "uint8": "k32.s32.u8.u8",
    "int4": "k32.s32.s8.s8",
    "uint4": "k32.s32.u8.u8",
    "int1": "k256.s32.b1.b1.and.popc",
}


class _Position:
    """A place in the ring of stages, and the parity of the lap."""

    def __init__(self, stages: int, stage: Expr = 0, lap: Expr = 0) -> None:
        self._stages = stages
        self.stage, self.lap = ir.variable(stage), ir.variable(lap)

    def advance(self) -> None:
        wraps = ir.let(ir.equal(self.stage, self._stages - 1))
        ir.assign(self.lap, ir.select(wraps, self.lap ^ 1, self.lap))
        ir.assign(self.stage, ir.select(wraps, 0, self.stage + 1))

    def skip(self, steps: Expr) -> None:
        stage, laps = ir.digits(ir.let(self.stage + steps), self._stages)
        ir.assign(self.lap, self.lap ^ (laps & 1))
        ir.assign(self.stage, stage)


class _Pipeline:
    def __init__(self, kernel: Kernel, plan: WgmmaPlan) -> None:
        self.kernel, self.plan, self.roles = kernel, plan, plan.roles
        self.tiling = tiling = plan.cost.tiling
        self.stages = plan.cost.stages
        self.shape = f"m64n{tiling.tile_q}{_SHAPES[tiling.problem.dtype]}"
        self.stage_bytes = sum(feed.stage_bytes for feed in plan.feeds)
        rows = kernel.extent(tiling.problem.a.rows)
        self.scheduler = Scheduler(tiling, kernel.geometry.grid.blocks, kernel.block, rows)
        setting = Setting(
            kernel, self.scheduler, plan.slabs, plan.promotion_bytes, self.stages, self.stage_bytes
        )
        self.loaders = [LOADERS[feed.loader](setting, feed, side) for side, feed in enumerate(plan.feeds)]
        self.by_threads = any(loader.by_threads for loader in self.loaders)
        self.by_cp_async = any(loader.by_cp_async for loader in self.loaders)
        self.tma_bytes = sum(each.feed.landing_bytes for each in self.loaders if not each.by_threads)
        self.peers = tiling.cluster_p * tiling.cluster_q
        self.releases = (
            self.peers > 1 or self.scheduler.persistent or tiling.steps > self.stages * tiling.split_k
        )
        self.full = kernel.shared + plan.shared.barriers_at
        self.empty = self.full + 8 * self.stages
        self.turns = self.empty + 8 * self.stages
        self.reduced = self.turns + 8 * self.roles.consumers

    def write(self) -> None:
        kernel, roles = self.kernel, self.roles
        kernel.launch_next(self.plan.cost.trigger == "start")
        with ir.when(ir.equal(kernel.thread, 32 * roles.math_warps)):
            for loader in self.loaders:
                loader.prepare()
        self._set_up_barriers()
        ir.branch(kernel.warp >= roles.math_warps, self._producer, self._consumer)

    def _set_up_barriers(self) -> None:
        kernel, roles, splits = self.kernel, self.roles, self.tiling.split_k
        readers = (4 if roles.pingpong else roles.math_warps) * self.peers
        writers = roles.producer_warps * (32 if self.by_cp_async else self.by_threads) + (self.tma_bytes > 0)
        barriers = [
            (self.full, self.stages, writers),
            (self.empty, self.stages * self.releases, readers),
            (self.turns, roles.consumers * roles.pingpong, 4),
            (self.reduced, ceil_div(roles.math_warps, splits) * (splits > 1), 1),
        ]
        for warp, (first, count, arrivals) in enumerate(barriers):
            if count:
                with ir.when(ir.equal(kernel.warp, warp)), ir.when(isa.elect()):
                    for index in range(count):
                        isa.barrier_init(first + 8 * index, arrivals)
        isa.ptx("fence.mbarrier_init.release.cluster")
        if kernel.geometry.cluster > 1:
            isa.arrive_cluster()
            isa.wait_cluster()
        else:
            isa.sync_block()

    def _producer(self) -> None:
        kernel, roles, scheduler = self.kernel, self.roles, self.scheduler
        if roles.register_split:
            isa.ptx("setmaxnreg.dec.sync.aligned.u32", roles.register_split[0])
        leads = self.by_threads or ir.equal(kernel.warp, roles.math_warps)
        with ir.when(leads), ir.when(self.by_threads or isa.elect()):
            position = _Position(self.stages)
            with scheduler.tiles() as tile:
                self.loaders[0].start(tile.batch, tile.p)
                self.loaders[1].start(tile.batch, tile.q)
                kernel.settle(kernel.shared, *self.loaders[0].origin, *self.loaders[1].origin)
                # Only here, so that the first tile's arithmetic is done by then. Later waits cost nothing.
                kernel.wait_for_previous()
                kernel.launch_next(self.plan.cost.trigger == "ready")
                with ir.loop(
                    scheduler.first_step, scheduler.end_step, unroll=not scheduler.persistent
                ) as step:
                    self._fill(position, step)
                    position.advance()
            kernel.launch_next(self.plan.cost.trigger == "loaded")
            if self.by_cp_async:
                isa.ptx("cp.async.wait_all")
            if self.peers > 1:
                self._outlive_releases(position)

    def _outlive_releases(self, position: _Position) -> None:
        """A peer's release must not find this block gone, so wait for the last of each stage."""
        with ir.loop(0, self.stages):
            isa.barrier_wait(self.empty + 8 * position.stage, position.lap ^ 1)
            position.advance()

    def _fill(self, position: _Position, step: Expr) -> None:
        for loader in self.loaders:
            loader.look_ahead(step)
        if self.releases:
            isa.barrier_wait(self.empty + 8 * position.stage, position.lap ^ 1)
        full = ir.let(self.full + 8 * position.stage)
        target = ir.let(self.kernel.shared + position.stage * self.stage_bytes)
        places = list(zip(self.loaders, (target, target + self.plan.feeds[0].stage_bytes), strict=True))
        if self.tma_bytes:
            leads = not self.by_threads or ir.equal(self.kernel.warp, self.roles.math_warps)
            with ir.when(leads), ir.when(not self.by_threads or isa.elect()):
                isa.barrier_expect(full, self.tma_bytes)
                for loader, place in places:
                    if not loader.by_threads:
                        loader.load(place, step, full)
        if self.releases and any(isinstance(loader, CpAsyncLoader) for loader in self.loaders):
            # Its lines run on into the next stage.
            following = _Position(self.stages, position.stage, position.lap)
            following.advance()
            with ir.when(step + 1 < self.scheduler.end_step):
                isa.barrier_wait(self.empty + 8 * following.stage, following.lap ^ 1)
        if self.by_threads:
            for loader, place in places:
                if loader.by_threads:
                    loader.load(place, step, full)
            if self.by_cp_async:
                isa.barrier_arrive_after_copies(full)
            else:
                isa.sync_warp()
                isa.barrier_arrive(full, ir.equal(self.kernel.lane, 0))
        for loader in self.loaders:
            loader.move_on()

    def _consumer(self) -> None:
        kernel, roles, tiling, store = self.kernel, self.roles, self.tiling, self.plan.cost.store
        if roles.register_split:
            isa.ptx("setmaxnreg.inc.sync.aligned.u32", roles.register_split[1])
        quarter, group = ir.digits(kernel.warp, 4)
        first_row = 0 if roles.pingpong else ir.let(group * (64 * roles.blocks))
        span = Span(first_row + 16 * quarter, 0, roles.blocks, tiling.tile_q // 8, block_stride=64)
        staging = kernel.shared + self.plan.shared.staging_at + kernel.warp * store.warp_bytes
        shift = convert.nibble_shift(tiling.problem.dtype, tiling.problem.workload.extents[3])
        epilogue = Epilogue(kernel, tiling, store, span, staging, shift)
        position = _Position(self.stages)
        turn, turns = (group, roles.consumers) if roles.pingpong else (0, 1)
        turn_lap = ir.variable(ir.select(ir.equal(turn, 0), 1, 0))
        position.skip(turn * tiling.steps)
        with self.scheduler.tiles(turn, turns) as tile:
            epilogue.aim(tile)
            kernel.wait_for_previous()
            epilogue.preload()
            if roles.pingpong:
                # A barrier tells only two laps apart, so a consumer may not wait on stages before its turn.
                isa.barrier_wait(self.turns + 8 * turn, turn_lap)
                ir.assign(turn_lap, turn_lap ^ 1)
            accumulator = self._multiply(position, first_row, self.turns + 8 * ir.mod(turn + 1, turns))
            position.skip((turns - 1) * tiling.steps)
            self._finish(epilogue, accumulator)
        epilogue.end()

    def _multiply(self, position: _Position, first_row: Expr, next_turn: Expr) -> Accumulator:
        dtype, scheduler, count = self.tiling.problem.dtype, self.scheduler, self.tiling.tile_q // 2
        promotes = dtypes.is_fp8(dtype)
        allocate = ir.zeros if promotes else ir.registers
        accumulator = [
            allocate(count, "uint32" if dtypes.is_integer(dtype) else "float32")
            for _ in range(self.roles.blocks)
        ]
        previous = ir.variable(0)
        with ir.loop(scheduler.first_step, scheduler.end_step, unroll=not scheduler.persistent) as step:
            isa.barrier_wait(self.full + 8 * position.stage, position.lap)
            if self.by_threads:
                # In the producer this fence would also wait for the loads of its next step.
                isa.publish_to_async()
            stage = ir.let(((self.kernel.shared & 0x3FFFF) >> 4) + position.stage * (self.stage_bytes // 16))
            started = step > scheduler.first_step
            if promotes:
                self._promoted_step(accumulator, stage, first_row)
                self._release(position.stage, True)
            elif isinstance(self.loaders[0], PackedLoader):
                self._register_step(accumulator, position.stage, stage, first_row, started)
                self._release(previous, started)
                ir.assign(previous, position.stage)
            else:
                isa.ptx("wgmma.fence.sync.aligned")
                for slab in range(self.plan.slabs.count):
                    self._issue(accumulator, stage, first_row, slab, slab > 0 or started)
                isa.ptx("wgmma.commit_group.sync.aligned")
                # This step's multiply is still reading, so only the stage before it is free.
                isa.ptx("wgmma.wait_group.sync.aligned", 1)
                self._release(previous, started)
                ir.assign(previous, position.stage)
            position.advance()
        if self.roles.pingpong:
            isa.barrier_arrive(next_turn, ir.equal(self.kernel.lane, 0))
        if not promotes:
            isa.ptx("wgmma.wait_group.sync.aligned", 0)
            for block in accumulator:
                isa.pin(block)
            self._release(previous, True)
        return accumulator

    def _promoted_step(self, accumulator: Accumulator, stage: Expr, first_row: Expr) -> None:
        """Tensor cores sum fp8 products in about 14 bits, so each slab's sum is added in float32."""
        for slab in range(self.plan.slabs.count):
            for block, sums in enumerate(accumulator):
                # Fresh each time: ptxas 13.0 drops the first of two multiplies into the same registers.
                partial = ir.registers(len(sums), "float32")
                isa.ptx("wgmma.fence.sync.aligned")
                self._issue([partial], stage, first_row + 64 * block, slab, False)
                isa.ptx("wgmma.commit_group.sync.aligned")
                isa.ptx("wgmma.wait_group.sync.aligned", 0)
                isa.pin(partial)
                for total, part in zip(sums, partial, strict=True):
                    ir.assign(total, total + part)
                isa.pin(sums)

    def _register_step(
        self, accumulator: Accumulator, number: Expr, stage: Expr, first_row: Expr, started: Expr
    ) -> None:
        """One block's p is widened while the others multiply. By the end, the step before has finished."""
        p, q = self.loaders
        assert isinstance(p, PackedLoader)
        address, row = (
            self.kernel.shared + number * self.stage_bytes,
            first_row + 16 * ir.mod(self.kernel.warp, 4),
        )
        for block, sums in enumerate(accumulator):
            # The multiply reads its registers late, so this block's last one must have ended.
            isa.ptx("wgmma.wait_group.sync.aligned", len(accumulator) - 1)
            fragments = p.fragments(address, row + 64 * block)
            isa.pin([word for words in fragments for word in words])
            isa.ptx("wgmma.fence.sync.aligned")
            for index, words in enumerate(fragments):
                of_q = q.descriptor(stage + p.feed.stage_bytes // 16, 0, 0, 32 * index)
                isa.wgmma(self.shape, sums, words, of_q, index > 0 or started)
            isa.ptx("wgmma.commit_group.sync.aligned")

    def _issue(self, blocks: Accumulator, stage: Expr, first_row: Expr, slab: int, add: Expr) -> None:
        (p, q), dtype = self.loaders, self.tiling.problem.dtype
        modes: Sequence[int] = () if dtypes.is_integer(dtype) else (1, 1)
        if dtypes.BITS[dtype] == 16:
            modes = (*modes, int(p.transposed), int(q.transposed))
        for k_bytes in range(0, self.plan.slabs.line_bytes, 32):
            of_q = q.descriptor(stage + p.feed.stage_bytes // 16, 0, slab, k_bytes)
            for block, registers in enumerate(blocks):
                of_p = p.descriptor(stage, first_row + 64 * block, slab, k_bytes)
                isa.wgmma(self.shape, registers, [of_p], of_q, k_bytes > 0 or add, *modes)

    def _release(self, stage: Expr, only_if: Expr) -> None:
        """Tell every producer that writes to this block."""
        lane, barrier = self.kernel.lane, self.empty + 8 * stage
        if self.releases and self.peers == 1:
            isa.barrier_arrive(barrier, ir.all_of(only_if, ir.equal(lane, 0)))
        elif self.releases:
            peer = self.scheduler.rank_k * self.peers + lane
            isa.barrier_arrive_peer(barrier, peer, ir.all_of(only_if, lane < self.peers))

    def _finish(self, epilogue: Epilogue, accumulator: Accumulator) -> None:
        kernel, scheduler, tiling = self.kernel, self.scheduler, self.tiling
        if tiling.split_k == 1:
            epilogue.finish(accumulator)
            return
        buffer = kernel.shared + self.plan.shared.reduction_at
        reduction = ClusterReduction(
            kernel.warp, kernel.lane, tiling.split_k, scheduler.rank_k, buffer, self.reduced
        )
        peer = scheduler.rank_p + tiling.cluster_p * scheduler.rank_q + self.peers * reduction.owner

        def own() -> None:
            reduction.receive(accumulator)
            epilogue.finish(accumulator)

        ir.branch(ir.equal(reduction.owner, scheduler.rank_k), own, lambda: reduction.send(accumulator, peer))


def wgmma_program(plan: WgmmaPlan) -> Program:
    cost, problem = plan.cost, plan.cost.tiling.problem
    main = define("multiply", cost.geometry, 90, lambda kernel: _Pipeline(kernel, plan).write())
    return Program(problem.workload, (*prelude(problem, cost.device), main), problem.workspace_bytes)
