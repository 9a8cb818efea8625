"""Attention by `mma.sync`: all threads copy tiles ahead, and each warp takes its own rows through them."""

from collections.abc import Callable, Sequence

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.mma.sync import Multiplier
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.ops.attention import output
from warptune_tuner.ops.attention.layout import K, MmaLayout, Q, V
from warptune_tuner.ops.attention.masks import KeyTile, KeyTiles
from warptune_tuner.ops.attention.scheduler import Scheduler
from warptune_tuner.ops.attention.softmax import Softmax


class _RowTile:
    """One block's work on one row tile."""

    def __init__(self, scheduler: Scheduler, layout: MmaLayout, number: Expr, split: Expr) -> None:
        self._scheduler, self._layout, self._number, self._split = scheduler, layout, number, split
        self._kernel, self._tiling = kernel, tiling = scheduler.kernel, layout.tiling
        workload = tiling.workload
        self._tile = scheduler.numbered(number)
        self._steps = KeyTiles(scheduler, self._tile, split)
        self._multiplier = Multiplier(workload.dtype, workload.head_dim, kernel.capability)
        self._first_rows = [ir.let(16 * (kernel.warp * layout.blocks + at)) for at in range(layout.blocks)]
        self._has_rows = scheduler.row(self._tile, self._first_rows[0]).exists
        self._softmaxes = [
            Softmax(workload, tiling.most_steps == 1, layout.lazy) for _ in range(layout.blocks)
        ]
        self._sums = self._multiplier.accumulator(layout.blocks, workload.head_dim // 8)

    def write(self) -> None:
        kernel, layout, steps = self._kernel, self._layout, self._steps
        self._copy(kernel.shared, self._tiling.tile_m, self._query)
        self._commit()
        ahead = layout.stages - 1
        for stage in range(ahead):
            self._fill(stage, steps.first + stage)
        self._wait(ahead)
        held = [self._queries(at) for at in range(self._tiling.k_steps * layout.queries_in_registers)]
        with ir.loop(steps.first, steps.end) as step:
            # One meeting says both that this stage has landed, and that the one before it has been read.
            self._wait(max(0, ahead - 1))
            self._fill(ir.mod(step - steps.first + ahead, layout.stages), step + ahead)
            if not ahead:
                self._wait(0)
            with ir.when(self._has_rows):
                self._multiply(steps.at(step), ir.let(ir.mod(step - steps.first, layout.stages)), held)
        kernel.launch_next(layout.trigger == "loaded")
        with ir.when(self._has_rows):
            for results in zip(self._first_rows, self._sums, self._softmaxes, strict=True):
                output.store(self._scheduler, self._tile, self._number, self._split, *results, kernel.shared)
        if self._scheduler.persistent:
            isa.sync_block()

    def _commit(self) -> None:
        if not isa.on_turing():
            isa.ptx("cp.async.commit_group")

    def _wait(self, pending: int) -> None:
        if not isa.on_turing():
            isa.ptx("cp.async.wait_group", pending)
        isa.sync_block()

    def _query(self, row: Expr) -> tuple[Expr, Expr]:
        place = self._scheduler.row(self._tile, row)
        return self._scheduler.address(Q, self._tile.batch, place.query, place.head), place.exists

    def _copy(self, target: Expr, rows: int, source: Callable[[Expr], tuple[Expr, Expr]]) -> None:
        """`source` gives a row's address, and whether to read it. Zeros pad the last multiply."""
        kernel, chunks = self._kernel, self._tiling.workload.head_dim // 8
        chunk, first_row = ir.digits(kernel.thread, 8)
        at_once, padded = kernel.geometry.threads // 8, 2 * self._tiling.k_steps
        with kernel.holding_stores() as stores:
            for row in (ir.let(first_row + at) for at in range(0, rows, at_once)):
                address, valid = source(row)
                for first in range(0, padded, 8):
                    kernel.copy(
                        target + output.in_tile(rows, row, chunk, first),
                        address + ir.wide(16 * chunk) + 16 * first,
                        16,
                        ir.all_of(valid, first + 8 <= chunks or chunk < chunks - first),
                        first + 8 <= padded or chunk < padded - first,
                    )
        for store in stores:
            store()

    def _stage(self, tensor: int, stage: Expr) -> Expr:
        start = self._layout.keys_at if tensor == K else self._layout.values_at
        return self._kernel.shared + start + stage * self._tiling.key_bytes

    def _fill(self, stage: Expr, step: Expr) -> None:
        """Keys that no row sees are not read, as they may hold NaN."""
        tile, exists = self._tile, step < self._steps.end
        if exists is not False:
            with ir.when(exists):
                keys = self._steps.at(step)
                for tensor in (K, V):

                    def source(row: Expr, tensor: int = tensor) -> tuple[Expr, Expr]:
                        address = self._scheduler.address(
                            tensor, tile.batch, keys.first_key + row, tile.key_head
                        )
                        return address, keys.is_used(row)

                    self._copy(self._stage(tensor, stage), self._tiling.tile_n, source)
        self._commit()

    def _queries(self, k_step: int) -> list[list[Expr]]:
        row, side = ir.digits(self._kernel.lane, 16)
        offsets = (output.in_tile(self._tiling.tile_m, at + row, side, 2 * k_step) for at in self._first_rows)
        return [isa.load_matrices(self._kernel.shared + offset, 4, transposed=False) for offset in offsets]

    def _add(
        self, sums: Sequence[Sequence[Expr]], a: Sequence[Sequence[Expr]], fragment: int, b: Sequence[Expr]
    ) -> None:
        """`b` has two words for each fragment from `fragment` on."""
        for at in range(0, len(b), 2):
            for block, words in zip(sums, a, strict=True):
                self._multiplier.multiply(block, fragment + at // 2, [words], [b[at : at + 2]])

    def _multiply(self, keys: KeyTile, stage: Expr, held: Sequence[list[list[Expr]]]) -> None:
        tiling, lane, tile_n = self._tiling, self._kernel.lane, self._tiling.tile_n
        scores = self._multiplier.accumulator(self._layout.blocks, tile_n // 8)
        row, side, lower = ir.digits(lane, 8, 2)
        for k_step in range(tiling.k_steps):
            queries = held[k_step] if held else self._queries(k_step)
            address = ir.let(
                self._stage(K, stage) + output.in_tile(tile_n, row + 8 * lower, side, 2 * k_step)
            )
            for key in range(0, tile_n, 16):
                self._add(
                    scores, queries, key // 8, isa.load_matrices(address + 128 * key, 4, transposed=False)
                )
        weights = [ir.registers(tile_n // 4) for _ in scores]
        for block, softmax in enumerate(self._softmaxes):
            upper = self._first_rows[block] + ir.div(lane, 4)
            keys.hide(scores[block], [self._scheduler.row(self._tile, upper + 8 * half) for half in (0, 1)])
            softmax.weigh(scores[block])
            softmax.pack(scores[block], weights[block])
            softmax.rescale(self._sums[block])
        (row, side), chunks = ir.digits(lane, 16), tiling.workload.head_dim // 8
        for key in range(0, tile_n, 16):
            for chunk in range(0, chunks, 2):
                address = self._stage(V, stage) + output.in_tile(tile_n, row, side, chunk) + 128 * key
                values = isa.load_matrices(address, 2 * min(2, chunks - chunk), transposed=True)
                self._add(self._sums, [words[key // 4 :][:4] for words in weights], chunk, values)


def mma_program(layout: MmaLayout) -> Program:
    def body(kernel: Kernel) -> None:
        scheduler = Scheduler(kernel, layout.tiling)
        kernel.launch_next(layout.trigger == "start")
        kernel.wait_for_previous()
        kernel.launch_next(layout.trigger == "ready")
        with scheduler.work() as (number, split):
            _RowTile(scheduler, layout, number, split).write()

    return output.attention_program(layout, body)
