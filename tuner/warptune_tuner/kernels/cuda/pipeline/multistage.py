"""The `mma.sync` main loops: pipelined through shared memory, or straight from global memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.epilogue import reduction
from warptune_tuner.kernels.cuda.epilogue.columns import group_launches
from warptune_tuner.kernels.cuda.epilogue.fragments import Epilogue
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.load.copies import LINE_BYTES, CopyLoader, LongCopyLoader, TransposingLoader
from warptune_tuner.kernels.cuda.load.gradient_readers import reader_for
from warptune_tuner.kernels.cuda.load.layout import is_transposed
from warptune_tuner.kernels.cuda.load.reader import Reader
from warptune_tuner.kernels.cuda.load.repack import prelude
from warptune_tuner.kernels.cuda.load.scales import Factors, ScaleLoader, read_factors
from warptune_tuner.kernels.cuda.load.weights import CopyWeightLoader
from warptune_tuner.kernels.cuda.mma.sync import Fragments, Multiplier
from warptune_tuner.kernels.cuda.pipeline.config import DIRECT_BLOCK_BYTES, Multistage, with_scales
from warptune_tuner.kernels.cuda.pipeline.rotation import Stages, asynchronous, through_registers
from warptune_tuner.kernels.cuda.program import Geometry, Launch, Program
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.grouped import scheduler_for
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling

Loader = Callable[[Kernel, Reader, Expr, int, int], CopyLoader]
"""Makes an operand's loader from the arguments of `CopyLoader`."""


class _Block:
    """One block, which has one tile."""

    def __init__(
        self, kernel: Kernel, plan: Multistage, tiling: Tiling, staging_at: int, tile: WorkTile
    ) -> None:
        self.kernel, self.plan, self.tiling, self.tile = kernel, plan, tiling, tile
        warps, problem, store = plan.warps, tiling.problem, plan.cost.store
        self.owner: Expr = kernel.warp
        self.warp_k: Expr = 0
        if warps.k > 1:
            self.owner, self.warp_k = ir.digits(kernel.warp, warps.m * warps.n)
        warp_m, warp_n, _ = ir.digits(self.owner, warps.m, warps.n)
        self.span = WarpTile(
            warp_m * 16 * warps.blocks, warp_n * 8 * warps.fragments, warps.blocks, warps.fragments
        )
        self.multiplier = Multiplier(problem.dtype, problem.k, kernel.capability, problem.bit_op)
        self.accumulator = self.multiplier.accumulator(warps.blocks, warps.fragments)
        staging = kernel.shared + staging_at + self.owner * store.warp_bytes
        self.epilogue = Epilogue(kernel, tiling, store, self.span, staging, self.multiplier.shift)

    def _start(self, finishes: bool) -> None:
        if finishes:
            self.epilogue.aim(self.tile)
        self.kernel.wait_for_previous()
        self.kernel.launch_next(self.plan.cost.trigger == "ready")
        if finishes:
            self.epilogue.preload()

    def _finish(self) -> None:
        self.epilogue.finish(self.accumulator)
        self.epilogue.end()

    def _partial(self, index: Expr) -> Expr:
        """This lane's address in the `index`th block's partial sums."""
        warps = self.plan.warps
        assert self.plan.partials
        slot = wide(index) * (warps.m * warps.n) + wide(self.owner)
        return (
            self.kernel.pointer(self.plan.partials)
            + slot * warps.accumulator_bytes
            + wide(16 * self.kernel.lane)
        )

    def multiply(self, loader: Loader) -> None:
        plan, problem = self.plan, self.tiling.problem
        reach = self.tiling.steps * plan.tile_k_bytes * plan.warps.k // problem.b.item_bytes
        readers = [reader_for(self.kernel, x, self.tile, problem.pitch, reach) for x in self.tiling.operands]
        origins = [self.tile.m * self.tiling.tile_m, self.tile.n * self.tiling.tile_n]
        origins[self.tiling.swap] += self.tile.first_row
        if plan.staged:
            self._pipelined(readers, origins, loader)
        else:
            self._direct(readers, origins)
        self.kernel.launch_next(plan.cost.trigger == "loaded")
        if plan.warps.k > 1:
            self._gather_warps()
        with ir.when(ir.equal(self.warp_k, 0)):
            if plan.partials:
                reduction.save(self.accumulator, self._partial(self.kernel.block), isa.store_global)
            else:
                self._finish()

    def add_partials(self, splits: int) -> None:
        self._start(finishes=True)
        together = min(splits, max(1, 8192 // self.plan.warps.accumulator_bytes))
        together = max(count for count in range(1, together + 1) if splits % count == 0)
        with ir.loop(0, splits, together) as first:
            for split in range(together):
                reduction.add(
                    self.accumulator,
                    self._partial(self.kernel.block * splits + first + split),
                    isa.load_global,
                )
        self._finish()

    def _gather_warps(self) -> None:
        warps, kernel = self.plan.warps, self.kernel
        mine = kernel.shared + self.owner * warps.accumulator_bytes + 16 * kernel.lane
        apart = warps.m * warps.n * warps.accumulator_bytes
        with ir.when(self.warp_k > 0):
            reduction.save(self.accumulator, mine + (self.warp_k - 1) * apart, isa.store_shared)
        isa.sync_block()
        with ir.when(ir.equal(self.warp_k, 0)):
            for other in range(warps.k - 1):
                reduction.add(self.accumulator, mine + other * apart, isa.load_shared)

    def _loaders(
        self, readers: list[Reader], origins: list[Expr], loader: Loader
    ) -> tuple[CopyLoader | CopyWeightLoader, CopyLoader | LongCopyLoader]:
        kernel, tiling, k_bytes = self.kernel, self.tiling, self.plan.tile_k_bytes
        if weights := self.plan.weights:
            line = loader(kernel, readers[1], origins[1], tiling.tile_n, LINE_BYTES)
            return CopyWeightLoader(kernel, weights, self.tile), LongCopyLoader(line, tiling.tile_n, k_bytes)
        a, b = (
            (TransposingLoader if is_transposed(reader.operand, rows) else loader)(
                kernel, reader, origin, rows, k_bytes
            )
            for reader, origin, rows in zip(readers, origins, (tiling.tile_m, tiling.tile_n), strict=True)
        )
        return a, b

    def _pipelined(self, readers: list[Reader], origins: list[Expr], loader: Loader) -> None:
        kernel, tiling, tile = self.kernel, self.tiling, self.tile
        stages, k_bytes = self.plan.cost.stages, self.plan.tile_k_bytes
        a, b = self._loaders(readers, origins, loader)
        b_at = self.plan.a_bytes
        scales_at, scales = b_at + tiling.tile_n * k_bytes, self.plan.scales
        stage_bytes = with_scales(scales_at, scales, 128)
        scale_loader = scales and ScaleLoader(kernel, scales, tile, origins, kernel.geometry.threads)

        def address(step: Expr) -> Expr:
            return ir.let(kernel.shared + ir.mod(step - tile.first_step, stages) * stage_bytes)

        def fill(stage: Expr, step: Expr) -> None:
            a.load(stage, step)
            b.load(stage + b_at, step)
            if scale_loader:
                scale_loader.load(stage + scales_at, ir.div(step, SCALE_BLOCK // k_bytes))

        def multiply(stage: Expr) -> None:
            blocks = [a.rows(stage, self.span.m + 16 * block) for block in range(self.span.blocks)]
            factors = read_factors(scales, stage + scales_at, 0, self.span, kernel.lane) if scales else None
            for at in range(0, k_bytes, 32):
                rows = [self.multiplier.prepare(block(at), 0) for block in blocks]
                self._staged_step(rows, b, stage + b_at, at, factors)

        self._start(finishes=not self.plan.partials)
        if isa.on_turing():
            through_registers(kernel, tile, Stages(stages, address, fill, multiply))
        else:
            asynchronous(tile, Stages(stages, address, fill, multiply))

    def _staged_step(
        self,
        rows: list[Fragments],
        b: CopyLoader | LongCopyLoader,
        b_stage: Expr,
        k_bytes: int,
        factors: Factors | None,
    ) -> None:
        span, multiplier = self.span, self.multiplier
        for first in range(0, span.fragments, 2):
            count = min(2, span.fragments - first)
            words = b.fragments(b_stage, span.n + 8 * first, k_bytes, count)
            for offset in range(count):
                columns = multiplier.prepare(words[offset::count], 1)
                for block, (sums, fragments) in enumerate(zip(self.accumulator, rows, strict=True)):
                    factor = partial(factors, block) if factors else None
                    multiplier.multiply(sums, first + offset, fragments, columns, factor)

    def _direct(self, readers: list[Reader], origins: list[Expr]) -> None:
        span, multiplier, tile = self.span, self.multiplier, self.tile
        item, k_bytes, streaming = readers[0].operand.item_bytes, self.plan.tile_k_bytes, self.plan.streaming
        quad, group = ir.digits(self.kernel.lane, 4)
        firsts, eights = (origins[0] + span.m, origins[1] + span.n), (2 * span.blocks, span.fragments)
        rows = [
            [reader.row(first + group + 8 * eight) for eight in range(count)]
            for reader, first, count in zip(readers, firsts, eights, strict=True)
        ]

        def k_at(step: Expr) -> Expr:
            return ir.let((step * self.plan.warps.k + self.warp_k) * (k_bytes // item) + quad * (16 // item))

        addresses = [row.address for side in rows for row in side]
        if streaming:
            # These are the first loads' very addresses, so nothing is left to add after the wait.
            addresses = [address + wide(k_at(tile.first_step)) * item for address in addresses]
            addresses += [address >> wide(32) for address in addresses]
        self.kernel.settle(*addresses)
        self._start(finishes=not self.plan.partials)
        # With so few fragments each multiply would wait for the last, so two sums take turns.
        paired = streaming and span.blocks * span.fragments <= 2
        second = multiplier.accumulator(span.blocks, span.fragments) if paired else self.accumulator
        with ir.loop(tile.first_step, tile.end_step) as step:
            k = k_at(step)
            # Every load is issued before any is used: the latency is paid once for the whole step.
            loaded = []
            for at in range(0, k_bytes, DIRECT_BLOCK_BYTES):
                columns = [reader.columns(k, 16, at // item) for reader in readers]
                loaded.append(
                    [
                        [readers[side].fetch(row, columns[side], 16, streaming) for row in rows[side]]
                        for side in (0, 1)
                    ]
                )
            for a_words, b_words in loaded:
                blocks = [
                    multiplier.a_fragments(*a_words[2 * block : 2 * block + 2])
                    for block in range(span.blocks)
                ]
                fragments = [multiplier.b_fragments(words) for words in b_words]
                for half, accumulator in enumerate((self.accumulator, second)):
                    for sums, a in zip(accumulator, blocks, strict=True):
                        for fragment, b in enumerate(fragments):
                            multiplier.multiply(sums, fragment, a[half], b[half])
        if paired:
            for total, part in zip(chain(*self.accumulator), chain(*second), strict=True):
                ir.assign(total, total + part)


def _launch(
    name: str,
    geometry: Geometry,
    plan: Multistage,
    tiling: Tiling,
    staging_at: int,
    work: Callable[[_Block], None],
) -> Launch:
    def body(kernel: Kernel) -> None:
        kernel.launch_next(plan.cost.trigger == "start")
        scheduler = scheduler_for(kernel, tiling, plan.table_at)
        scheduler.prepare()
        with scheduler.own_tile() as tile:
            work(_Block(kernel, plan, tiling, staging_at, tile))

    return define(name, geometry, plan.cost.device.capability, body)


def mma_program(plan: Multistage, loader: Loader = CopyLoader) -> Program:
    """A plug-in may pass its own `loader`, which serves every staged operand that is not transposed."""
    cost, tiling = plan.cost, plan.cost.tiling
    launches = [
        *prelude(tiling.problem, cost.device),
        _launch(
            "multiply", cost.geometry, plan, tiling, plan.staging_at, lambda block: block.multiply(loader)
        ),
    ]
    if plan.partials:
        whole, owners = replace(tiling, split_k=1), plan.warps.m * plan.warps.n
        geometry = Geometry(whole.grid(whole.most_cluster_tiles), 32 * owners, owners * cost.store.warp_bytes)
        launches.append(
            _launch("reduce", geometry, plan, whole, 0, lambda block: block.add_partials(tiling.split_k))
        )
    launches += group_launches(tiling.problem, cost.device)
    return Program(tiling.problem.workload, tuple(launches), tiling.problem.workspace_bytes, strided=True)
