"""A chain of layers whose activations never leave registers.

A lane gives a multiply consecutive values of k, but receives its results in pairs, 8 columns apart.
Which weight row each fragment column multiplies is ours to choose, though. So the rows are permuted as
they are loaded, and a lane's pairs come out as the consecutive values that the next layer takes from it.
"""

from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel, define
from warptune_tuner.kernels.cuda.epilogue.fragments import Accumulator, Epilogue
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.load.copies import copy_pieces
from warptune_tuner.kernels.cuda.load.reader import Column, Reader, Row
from warptune_tuner.kernels.cuda.mma.sync import Fragments, Multiplier
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.scheduler.dense import TileScheduler
from warptune_tuner.kernels.steps import apply_steps
from warptune_tuner.kernels.views import Address, Operand, ceil_div
from warptune_tuner.ops.matmul_chain.layout import ChainLayout, Layer

Activations = list[list[list[Expr]]]
"""A lane's words for each k block and each eight of rows."""
_Steps = list[list[Fragments]]
"""One k block as the multiply takes it: for each 16-row block, each step's fragments."""

_COPIES_AT_ONCE = 8


def weight_row(fragment: Expr, column: Expr, lane_values: int) -> Expr:
    """The weight row that a hidden layer multiplies in a fragment's column."""
    pair, block = ir.digits(fragment, lane_values // 2)
    return (4 * block + ir.div(column, 2)) * lane_values + 2 * pair + ir.mod(column, 2)


def _words(activations: Activations) -> list[Expr]:
    return [word for rows in activations for row in rows for word in row]


def _in_registers(activations: Activations) -> Activations:
    return [[[ir.variable(word, "uint32") for word in row] for row in rows] for rows in activations]


def _assign(registers: Activations, values: Activations) -> None:
    for register, word in zip(_words(registers), _words(values), strict=True):
        ir.assign(register, word)


class _Chain:
    def __init__(self, kernel: Kernel, plan: ChainLayout) -> None:
        self.kernel, self.plan, self.dtype = kernel, plan, plan.chain.dtype
        self.quad, self.group = ir.digits(kernel.lane, 4)
        self.multiplier = Multiplier(self.dtype, max(layer.k for layer in plan.layers), kernel.capability)
        self.span = WarpTile(kernel.warp * 16 * plan.blocks, 0, plan.blocks, plan.layers[-1].fragments)
        self.readers = [self._reader(layer.weights, layer) for layer in plan.layers]

    def _reader(self, operand: Operand, layer: Layer) -> Reader:
        reach = layer.k_blocks * 4 * self.plan.lane_bytes // operand.item_bytes
        return Reader(self.kernel, operand, 0, operand.depth, reach)

    def _columns(self, reader: Reader, k_block: Expr) -> list[Column]:
        items = self.plan.lane_bytes // reader.operand.item_bytes
        return reader.columns((4 * k_block + self.quad) * items, self.plan.lane_bytes)

    def _weight_row(self, index: int, fragment: Expr) -> Row:
        last = index == len(self.plan.layers) - 1
        row = 8 * fragment + self.group if last else weight_row(fragment, self.group, self.plan.lane_values)
        return self.readers[index].row(row)

    def write(self) -> None:
        kernel, cost = self.kernel, self.plan.cost
        kernel.launch_next(cost.trigger == "start")
        scheduler = TileScheduler(
            cost.tiling, kernel.geometry.grid.blocks, kernel.block, cost.tiling.problem.max_m
        )
        staging = kernel.shared + kernel.warp * cost.store.warp_bytes
        epilogue = Epilogue(kernel, cost.tiling, cost.store, self.span, staging, self.multiplier.shift)
        kernel.wait_for_previous()
        kernel.launch_next(cost.trigger == "ready")
        self._stage_constants()
        # The first rows travel together with the weights, and later ones during the tile before them.
        arriving = _in_registers(self._load_input(kernel.block))
        if not isa.on_turing():
            isa.ptx("cp.async.wait_all")
        isa.sync_block()
        with scheduler.tiles() as tile:
            activations = [[[ir.let(word) for word in row] for row in rows] for rows in arriving]
            if scheduler.persistent:
                following = ir.let(tile.m + kernel.geometry.grid.blocks)
                with ir.when(following < cost.tiling.cluster_tiles):
                    _assign(arriving, self._load_input(following))
            for index in range(len(self.plan.layers) - 1):
                activations = self._hidden_layer(index, activations)
            epilogue.aim(tile)
            epilogue.preload()
            epilogue.finish(self._last_layer(activations))
        kernel.launch_next(cost.trigger == "loaded")
        epilogue.end()

    def _stage_constants(self) -> None:
        """Weights go to shared memory in the order in which lanes read them, and so meet in no bank."""
        kernel, plan, threads = self.kernel, self.plan, self.kernel.geometry.threads
        for index, layer in enumerate(plan.layers):
            if layer.weights_at is not None:
                self._stage_weights(index, layer.weights_at)
            if dtypes.is_integer(self.dtype) and index < len(plan.layers) - 1:
                scales = kernel.pointer(Address(1 + len(plan.layers) + index))
                with ir.loop(kernel.thread, 8 * layer.fragments, threads) as column:
                    target = kernel.shared + layer.scales_at + 4 * column
                    kernel.copy(target, scales + wide(4 * column), 4, column < layer.width)

    def _stage_weights(self, index: int, at: int) -> None:
        kernel, layer, reader = self.kernel, self.plan.layers[index], self.readers[index]
        items, warps, size = (
            layer.fragments * layer.k_blocks,
            kernel.geometry.threads // 32,
            self.plan.lane_bytes,
        )
        # Copies through registers pay the latency once for all that are issued together.
        together = min(_COPIES_AT_ONCE, ceil_div(items, warps)) if isa.on_turing() else 1
        with ir.loop(kernel.warp, items, warps * together) as first:
            with kernel.holding_stores() as stores:
                for turn in range(together):
                    item = first + turn * warps
                    k_block, fragment = ir.digits(item, layer.k_blocks)
                    target = kernel.shared + at + (32 * item + kernel.lane) * size
                    row, columns = self._weight_row(index, fragment), self._columns(reader, k_block)
                    copy_pieces(reader, [(target, row, columns, turn == 0 or item < items)], size)
            for store in stores:
                store()

    def _load_input(self, tile: Expr) -> Activations:
        tiling, layer = self.plan.cost.tiling, self.plan.layers[0]
        reader = self._reader(tiling.problem.a, layer)
        first = tile * tiling.tile_m + self.span.m + self.group
        rows = [reader.row(first + 8 * eight) for eight in range(2 * self.plan.blocks)]
        blocks = [self._columns(reader, k_block) for k_block in range(layer.k_blocks)]
        return [[reader.fetch(row, columns, self.plan.lane_bytes) for row in rows] for columns in blocks]

    def _steps(self, activations: Activations) -> list[_Steps]:
        pairs = range(0, 2 * self.plan.blocks, 2)
        return [[self.multiplier.a_fragments(rows[at], rows[at + 1]) for at in pairs] for rows in activations]

    def _weights(self, index: int, fragment: Expr, k_block: Expr) -> list[Expr]:
        layer, reader, size = self.plan.layers[index], self.readers[index], self.plan.lane_bytes
        if layer.weights_at is None:
            return reader.fetch(self._weight_row(index, fragment), self._columns(reader, k_block), size)
        item = fragment * layer.k_blocks + k_block
        return isa.load_shared(
            self.kernel.shared + self.kernel.lane * size + (layer.weights_at + 32 * item * size), size
        )

    def _multiply(self, index: int, inputs: Sequence[_Steps], fragments: Sequence[Expr]) -> Accumulator:
        accumulator = self.multiplier.accumulator(self.plan.blocks, len(fragments))
        for k_block, blocks in enumerate(inputs):
            self._add_k_block(accumulator, index, blocks, k_block, fragments)
        return accumulator

    def _add_k_block(
        self, accumulator: Accumulator, index: int, blocks: _Steps, k_block: Expr, fragments: Sequence[Expr]
    ) -> None:
        for place, fragment in enumerate(fragments):
            for step, b in enumerate(self.multiplier.b_fragments(self._weights(index, fragment, k_block))):
                for sums, a in zip(accumulator, blocks, strict=True):
                    self.multiplier.multiply(sums, place, a[step], b)

    def _last_layer(self, activations: Activations) -> Accumulator:
        index, fragments = len(self.plan.layers) - 1, range(self.span.fragments)
        if not self.plan.layers[index].rolled:
            return self._multiply(index, self._steps(activations), fragments)
        accumulator = self.multiplier.accumulator(self.plan.blocks, len(fragments))
        inputs = _in_registers(activations)
        with ir.loop(0, len(inputs)) as k_block:
            self._add_k_block(accumulator, index, self._steps(inputs[:1])[0], k_block, fragments)
            _assign(inputs[:-1], inputs[1:])
        return accumulator

    def _hidden_layer(self, index: int, activations: Activations) -> Activations:
        layer, inputs = self.plan.layers[index], self._steps(activations)
        starts = range(0, layer.fragments, self.plan.lane_values // 2)
        if not layer.rolled:
            return [self._hidden_block(index, inputs, start) for start in starts]
        # Registers have no index, so the outputs move along a queue.
        rows, words = range(2 * self.plan.blocks), self.plan.lane_bytes // 4
        outputs = [[ir.zeros(words) for _ in rows] for _ in starts]
        with ir.loop(0, starts.stop, starts.step) as start:
            _assign(outputs, [*outputs[1:], self._hidden_block(index, inputs, start)])
        return outputs

    def _hidden_block(self, index: int, inputs: Sequence[_Steps], start: Expr) -> list[list[Expr]]:
        """One k block of the next layer's input, from the fragments that begin at `start`."""
        layer, values = self.plan.layers[index], self.plan.lane_values
        accumulator = self._multiply(index, inputs, [start + at for at in range(values // 2)])
        first = 8 * start + self.quad * values
        scales = []
        if dtypes.is_integer(self.dtype):
            at = self.kernel.shared + layer.scales_at + 4 * first
            scales = [
                word for offset in range(0, 4 * values, 16) for word in isa.load_shared(at + offset, 16)
            ]
        end = 8 * start + 4 * values if ir.is_known(start) else 8 * layer.fragments
        rows = []
        for sums in accumulator:
            for half in (0, 1):
                row = [
                    self._activate(sums[4 * (i // 2) + 2 * half + i % 2], scales[i : i + 1])
                    for i in range(values)
                ]
                if end > layer.width:
                    row = [ir.select(first + i < layer.width, x, T.float32(0)) for i, x in enumerate(row)]
                rows.append(self._pack(row))
        return rows

    def _activate(self, total: Expr, scale: Sequence[Expr]) -> Expr:
        activation = self.plan.chain.activation
        steps = ["scale"] * len(scale) + [activation] * (activation != "none")
        if scale:
            total = ir.cast("float32", ir.cast("int32", total) >> self.multiplier.shift)
        return apply_steps(
            steps, total, [isa.as_float(word) for word in scale], convert.GpuFunctions(), ir.let
        )

    def _pack(self, values: Sequence[Expr]) -> list[Expr]:
        per_word, words = 32 // dtypes.BITS[self.dtype], []
        for start in range(0, len(values), per_word):
            if per_word == 2:
                words += convert.pack_pair(values[start], values[start + 1], self.dtype)
                continue
            word = 0
            for at in reversed(range(start, start + per_word, 2)):
                word = convert.pack_integers(values[at], values[at + 1], dtypes.BITS[self.dtype], word)
            words.append(word)
        return words


def chain_program(plan: ChainLayout) -> Program:
    cost = plan.cost
    launch = define(
        "chain", cost.geometry, cost.device.capability, lambda kernel: _Chain(kernel, plan).write()
    )
    return Program(plan.chain, (launch,))
