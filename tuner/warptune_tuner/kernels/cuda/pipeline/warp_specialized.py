"""Hopper's main loop: a producer fills stages while consumer warpgroups multiply them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.epilogue.columns import group_launches
from warptune_tuner.kernels.cuda.epilogue.fragments import Accumulator, Epilogue, interleaved
from warptune_tuner.kernels.cuda.epilogue.reduction import ClusterReduction
from warptune_tuner.kernels.cuda.epilogue.rows import ClusterMoments
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.load.layout import HalvesLayout
from warptune_tuner.kernels.cuda.load.loaders import LOADERS
from warptune_tuner.kernels.cuda.load.prefetch import Prefetch
from warptune_tuner.kernels.cuda.load.repack import prelude
from warptune_tuner.kernels.cuda.load.scales import ScaleLoader, WideScaleLoader
from warptune_tuner.kernels.cuda.load.stage import LoadContext, Loader
from warptune_tuner.kernels.cuda.pipeline.config import WarpSpecialized, with_scales
from warptune_tuner.kernels.cuda.pipeline.state import PipelineState
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.grouped import scheduler_for
from warptune_tuner.kernels.views import ceil_div


class Multiplier(Protocol):
    """Adds one stage at a time to a consumer's sums."""

    in_flight: bool
    """Whether a step's multiplies go on after `step`. Those of the step before have always ended."""
    unrolls: bool
    """Whether a step is short enough for the loop over k to be unrolled."""

    @property
    def accumulator(self) -> Accumulator: ...

    def step(self, number: Expr, started: Expr) -> None: ...

    def step_and_release(self, number: Expr, started: Expr, release: Callable[[], None]) -> None: ...

    def wait(self) -> None: ...


MakeMultiplier = Callable[[Sequence[Loader], int, Expr], Multiplier]
"""Takes both loaders, a consumer's count of 64-row blocks, and its first row in the tile."""


class _Pipeline:
    def __init__(self, kernel: Kernel, plan: WarpSpecialized, make_multiplier: MakeMultiplier) -> None:
        self.make_multiplier = make_multiplier
        self.kernel, self.plan, self.roles = kernel, plan, plan.roles
        self.tiling = tiling = plan.cost.tiling
        self.stages = plan.cost.stages
        self.scales_at = sum(layout.stage_bytes for layout in plan.layouts)
        self.stage_bytes = with_scales(self.scales_at, plan.scales, 1024)
        self.scheduler = scheduler_for(kernel, tiling, plan.shared.table_at)
        context = LoadContext(
            kernel,
            self.scheduler,
            plan.k_blocks,
            plan.promotion_bytes,
            self.stages,
            self.stage_bytes,
            plan.prefetch,
            plan.scales,
            self.scales_at,
        )
        self.loaders = [
            LOADERS[type(layout)](context, layout, side) for side, layout in enumerate(plan.layouts)
        ]
        self.by_threads = any(loader.by_threads for loader in self.loaders) or bool(plan.scales)
        copies_scales = plan.scales is not None and not plan.scales.is_wide
        self.by_cp_async = any(loader.by_cp_async for loader in self.loaders) or copies_scales
        self.by_tma = [loader for loader in self.loaders if not loader.by_threads]
        self.in_halves = any(isinstance(layout, HalvesLayout) for layout in plan.layouts)
        self.peers = tiling.cluster_m * tiling.cluster_n if tiling.multicasts else 1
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
        self.scheduler.prepare()
        ir.branch(kernel.warp >= roles.math_warps, self._producer, self._consumer)

    def _set_up_barriers(self) -> None:
        kernel, roles, splits = self.kernel, self.roles, self.tiling.split_k
        readers = (4 if roles.pingpong else roles.math_warps) * self.peers
        writers = roles.producer_warps * (32 if self.by_cp_async else self.by_threads) + bool(self.by_tma)
        receives = splits > 1 or self.tiling.problem.needs_whole_rows
        barriers = [
            (self.full, self.stages, writers),
            (self.empty, self.stages * self.releases, readers),
            (self.turns, roles.consumers * roles.pingpong, 4),
            (self.reduced, ceil_div(roles.math_warps, splits) * receives, 1),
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
            position = PipelineState(self.stages)
            first = ir.variable(1) if self.plan.plain_prefetch else 0
            with scheduler.tiles() as tile:
                for loader, along in zip(self.loaders, (tile.m, tile.n), strict=True):
                    loader.start(tile, along)
                if self.plan.plain_prefetch:
                    with ir.when(first > 0):
                        self._prefetch(tile, self.plan.plain_prefetch)
                    ir.assign(first, 0)
                scales = self._scale_loader(tile)
                kernel.settle(kernel.shared, *self.loaders[0].origin, *self.loaders[1].origin)
                # Only here, so that the first tile's arithmetic is done by then. Later waits cost nothing.
                kernel.wait_for_previous()
                kernel.launch_next(self.plan.cost.trigger == "ready")
                with ir.loop(tile.first_step, tile.end_step, unroll=not scheduler.persistent) as step:
                    self._fill(position, tile, step, scales)
                    position.advance()
            kernel.launch_next(self.plan.cost.trigger == "loaded")
            if self.by_cp_async:
                isa.ptx("cp.async.wait_all")
            if self.peers > 1:
                self._outlive_releases(position)

    def _prefetch(self, tile: WorkTile, prefetch: Prefetch) -> None:
        """The previous kernel may still be running. L2 stays coherent, so this cannot read stale bytes."""
        tiling, kernel = self.tiling, self.kernel
        row = ir.div(tile.n, tiling.cluster_n) if tiling.swap else ir.div(tile.m, tiling.cluster_m)
        sharers = (
            1 if prefetch.sharers == 1 else ir.let(ir.minimum(self.scheduler.row_clusters, prefetch.sharers))
        )
        end = ir.let(ir.minimum(tile.end_step, tile.first_step + prefetch.steps))
        leads = not self.by_threads or ir.equal(kernel.thread, 32 * self.roles.math_warps)
        with ir.when(leads), ir.loop(tile.first_step + ir.mod(row, sharers), end, sharers) as step:
            self.loaders[not tiling.swap].prefetch(step)

    def _scale_loader(self, tile: WorkTile) -> ScaleLoader | None:
        if not self.plan.scales:
            return None
        origins = [
            each.first_row(tile, along) for each, along in zip(self.loaders, (tile.m, tile.n), strict=True)
        ]
        kind = WideScaleLoader if self.plan.scales.is_wide else ScaleLoader
        return kind(self.kernel, self.plan.scales, tile, origins, 32 * self.roles.producer_warps)

    def _outlive_releases(self, position: PipelineState) -> None:
        """A peer's release must not find this block gone, so wait for the last of each stage."""
        with ir.loop(0, self.stages):
            isa.barrier_wait(self.empty + 8 * position.stage, position.phase ^ 1)
            position.advance()

    def _fill(self, position: PipelineState, tile: WorkTile, step: Expr, scales: ScaleLoader | None) -> None:
        for loader in self.loaders:
            loader.look_ahead(step)
        if scales:
            scales.look_ahead(step)
        if self.releases:
            isa.barrier_wait(self.empty + 8 * position.stage, position.phase ^ 1)
        full = ir.let(self.full + 8 * position.stage)
        target = ir.let(self.kernel.shared + position.stage * self.stage_bytes)
        places = list(zip(self.loaders, (target, target + self.plan.layouts[0].stage_bytes), strict=True))
        if self.by_tma:
            leads = not self.by_threads or ir.equal(self.kernel.warp, self.roles.math_warps)
            with ir.when(leads), ir.when(not self.by_threads or isa.elect()):
                isa.barrier_expect(full, sum(loader.landing_bytes for loader in self.by_tma))
                for loader, place in places:
                    if not loader.by_threads:
                        loader.load(place, step, full)
        if self.releases and any(loader.runs_on for loader in self.loaders):
            following = PipelineState(self.stages, position.stage, position.phase)
            following.advance()
            with ir.when(step + 1 < tile.end_step):
                isa.barrier_wait(self.empty + 8 * following.stage, following.phase ^ 1)
        if self.by_threads:
            for loader, place in places:
                if loader.by_threads:
                    loader.load(place, step, full)
            if scales:
                scales.load(target + self.scales_at, step * self.plan.k_blocks.count)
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
        # In halves, the warp's 16 rows of both blocks give 16 neighbouring outputs.
        warp_rows, block_stride = (32, 16) if self.in_halves and tiling.swap else (16, 64)
        span = WarpTile(
            first_row + warp_rows * quarter, 0, roles.blocks, tiling.tile_n // 8, block_stride, is_async=True
        )
        staging = kernel.shared + self.plan.shared.staging_at + kernel.warp * store.warp_bytes
        shift = convert.nibble_shift(tiling.problem.dtype, tiling.problem.k)
        epilogue = Epilogue(kernel, tiling, store, span, staging, shift, self._moments())
        position = PipelineState(self.stages)
        turn, turns = (group, roles.consumers) if roles.pingpong else (0, 1)
        turn_phase = ir.variable(ir.select(ir.equal(turn, 0), 1, 0))
        position.skip(self.scheduler.steps_before(turn, turns))
        with self.scheduler.tiles(turn, turns) as tile:
            epilogue.aim(tile)
            kernel.wait_for_previous()
            epilogue.preload()
            if roles.pingpong:
                # A barrier tells only two phases apart, so a consumer may not wait on stages before its turn.
                isa.barrier_wait(self.turns + 8 * turn, turn_phase)
                ir.assign(turn_phase, turn_phase ^ 1)
            accumulator = self._multiply(position, tile, first_row, self.turns + 8 * ir.mod(turn + 1, turns))
            position.skip(self.scheduler.steps_after(tile, turns))
            self._finish(epilogue, interleaved(accumulator, tiling.swap) if self.in_halves else accumulator)
        epilogue.end()

    def _moments(self) -> ClusterMoments | None:
        if not self.tiling.problem.needs_whole_rows:
            return None
        buffer, rank = self.kernel.shared + self.plan.shared.reduction_at, self.scheduler.rank_n
        return ClusterMoments(self.kernel, self.tiling, self.roles.blocks, rank, buffer, self.reduced)

    def _multiply(
        self, position: PipelineState, tile: WorkTile, first_row: Expr, next_turn: Expr
    ) -> Accumulator:
        multiplier = self.make_multiplier(self.loaders, self.roles.blocks, first_row)
        previous = ir.variable(0)
        unroll = multiplier.unrolls and not self.scheduler.persistent
        with ir.loop(tile.first_step, tile.end_step, unroll=unroll) as step:
            isa.barrier_wait(self.full + 8 * position.stage, position.phase)
            if any(loader.by_threads and not loader.publishes for loader in self.loaders):
                # In the producer this fence would also wait for the loads of its next step.
                isa.publish_to_async()
            started = step > tile.first_step
            if multiplier.in_flight:
                # This step's multiply is still reading, so only the stage before it is free.
                multiplier.step_and_release(position.stage, started, lambda: self._release(previous, started))
                ir.assign(previous, position.stage)
            else:
                multiplier.step(position.stage, started)
                self._release(position.stage, True)
            position.advance()
        if self.roles.pingpong:
            isa.barrier_arrive(next_turn, ir.equal(self.kernel.lane, 0))
        if multiplier.in_flight:
            multiplier.wait()
            self._release(previous, True)
        return multiplier.accumulator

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
        peer = scheduler.rank_m + tiling.cluster_m * scheduler.rank_n + self.peers * reduction.owner

        def own() -> None:
            reduction.receive(accumulator)
            epilogue.finish(accumulator)

        ir.branch(ir.equal(reduction.owner, scheduler.rank_k), own, lambda: reduction.send(accumulator, peer))


def warp_specialized_program(plan: WarpSpecialized, make_multiplier: MakeMultiplier) -> Program:
    cost, problem = plan.cost, plan.cost.tiling.problem
    main = define(
        "multiply", cost.geometry, 90, lambda kernel: _Pipeline(kernel, plan, make_multiplier).write()
    )
    before = prelude(problem, cost.device, plan.prefetches_rows)
    launches = *before, main, *group_launches(problem, cost.device)
    return Program(problem.workload, launches, problem.workspace_bytes, strided=True)
