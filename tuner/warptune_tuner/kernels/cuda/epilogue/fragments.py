"""Running the epilogue's steps on a warp's accumulator.

Both `wgmma` and `mma.sync` leave a warp with 16x8 fragments. Lane 4g + t holds the four values at
m = g + 8 * half and n = 2t + e, in the order 2 * half + e. So every step runs in registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from warptune_schemas import dtypes
from warptune_schemas.steps import Reach
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.axes import Cursor, Place, TileAxes
from warptune_tuner.kernels.cuda.epilogue.columns import ColumnSums
from warptune_tuner.kernels.cuda.epilogue.further import Fork, FurtherOutputs
from warptune_tuner.kernels.cuda.epilogue.layout import Store, residual_registers
from warptune_tuner.kernels.cuda.epilogue.neighbours import neighbouring_sums
from warptune_tuner.kernels.cuda.epilogue.rotary import RotaryOutputs
from warptune_tuner.kernels.cuda.epilogue.rows import ClusterMoments, RowMeans
from warptune_tuner.kernels.cuda.epilogue.stores import Chunk, StagedStore, WarpTile, make_store
from warptune_tuner.kernels.cuda.load.parts import part_base
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.gemm import StepOperand
from warptune_tuner.kernels.steps import apply_steps
from warptune_tuner.kernels.views import Output

Accumulator = Sequence[Sequence[Expr]]
"""For each 16-row block, four values for each fragment."""


def interleaved(accumulator: Accumulator, swap: bool) -> Accumulator:
    """Sums whose first half gates their second, renamed as if the two had alternated in runs of eight."""
    if swap:
        gate, gated = accumulator
        firsts = range(0, len(gate), 4)
        return [
            [block[first + 2 * half + e] for first in firsts for block in (gate, gated) for e in (0, 1)]
            for half in (0, 1)
        ]
    middle = len(accumulator[0]) // 2
    return [
        [block[half + first + e] for first in range(0, middle, 4) for half in (0, middle) for e in range(4)]
        for block in accumulator
    ]


@dataclass(frozen=True, eq=False)
class _Aim:
    """A lane's first element in the output or in a residual."""

    axes: TileAxes
    m: Cursor
    n: Cursor


def _operands(tiling: Tiling) -> list[StepOperand]:
    """The steps' operands, then the bit counts if there are any."""
    reaches: tuple[Reach, ...] = ("row", "column")
    counts = zip(tiling.problem.bit_counts, reaches, strict=False)
    return [
        *tiling.problem.step_operands,
        *(StepOperand(each.target, "int32", reach, each.rows) for each, reach in counts),
    ]


class Epilogue:
    """One warp's part. `staging` is its own shared memory, and sums are shifted right by `shift`."""

    def __init__(
        self, kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr, shift: int = 0,
        moments: ClusterMoments | None = None,
    ) -> None:  # fmt: skip
        fit = residual_registers(tiling, span.blocks, span.fragments) > 0
        self._holds_residuals = fit and not store.stages_residual
        span = span.of_output(tiling)
        self._kernel, self._tiling, self._span, self._shift = kernel, tiling, span, shift
        self._chunks = [
            (block, range(start, min(start + store.chunk_fragments, span.fragments)))
            for start in range(0, span.fragments, store.chunk_fragments)
            for block in range(span.blocks)
        ]
        self._store = make_store(kernel, tiling, store, span, staging)
        self._staged = self._store if store.stages_residual and isinstance(self._store, StagedStore) else None
        self._operands = _operands(tiling)
        self._along_n: Reach = "row" if tiling.swap else "column"
        self._quad, self._group = ir.digits(kernel.lane, 4)
        self._means = {
            each: RowMeans(kernel, tiling, span, each) for each in dict.fromkeys(self._operands) if each.terms
        }
        further = tiling.problem.further
        self._further = further and FurtherOutputs(kernel, tiling, store, span, staging, moments)
        self._further_operands = further.operands if further else ()
        self._fork = tiling.problem.fork and Fork(kernel, tiling, store, span, staging)
        self._rotary = tiling.problem.rotary and RotaryOutputs(kernel, tiling, span)

    def aim(self, tile: WorkTile) -> None:
        """Work out the tile's addresses, which need not wait for the previous kernel."""
        output = self._tiling.problem.output
        self._out = out = self._aim(tile, output)
        self._kernel.settle(out.axes.locate(self._kernel.pointer(output.address), out.m(0), out.n(0))[0])
        self._aims = {
            each: self._aim(tile, each.view)
            for each in self._operands
            if each.view and (each.view.strided or replace(each.view, address=output.address) != output)
        }
        if self._further:
            self._further.aim(tile)
        if self._fork:
            self._fork.aim(tile)

    def _aim(self, tile: WorkTile, view: Output) -> _Aim:
        axes = TileAxes.of(self._kernel, self._tiling, tile, view)
        return _Aim(axes, axes.m(self._span.m + self._group), axes.n(self._span.n + 2 * self._quad))

    def preload(self) -> None:
        """Start loading the steps' operands, so that they arrive during the multiply."""
        self._held = [[] if operand.terms else self._preload(operand) for operand in self._operands]
        self._further_held = [self._preload(operand) for operand in self._further_operands]
        self._residuals = [self._load_residuals(*chunk) for chunk in self._chunks if self._holds_residuals]
        if self._rotary:
            self._rotary.preload(self._out.axes)
        # Last, as adding them up waits for their loads.
        means = {operand: each.load(self._out.axes) for operand, each in self._means.items()}
        self._held = [means.get(*pair) for pair in zip(self._operands, self._held, strict=True)]

    def _preload(self, operand: StepOperand) -> list[Expr]:
        axes, span, pointer = self._out.axes, self._span, self._kernel.pointer(operand.address)
        if operand.reach == "tensor":
            return isa.load_global(pointer, 4)
        if operand.reach == "element":
            axes = self._aims.get(operand, self._out).axes
            if self._staged:
                self._staged.fetch(axes, operand.address, self._chunks)
            elif not self._holds_residuals:
                self._prefetch(pointer, axes)
            return []
        if operand.reach == self._along_n:
            # Each lane keeps a 32nd of the values, and shuffles hand them round.
            cursor, length = axes.n(span.n + self._kernel.lane), 8 * span.fragments
            places = [(cursor(at), self._kernel.lane < length - at) for at in range(0, length, 32)]
        else:
            places = [
                (self._out.m(span.block_stride * block + at), True)
                for block in range(span.blocks)
                for at in range(0, 8 * span.halves, 8)
            ]
        pointer += wide(axes.tile.batch) * wide(operand.batch_items * operand.item_bytes)
        size, apart = operand.item_bytes, operand.item_bytes * operand.column_items

        def base(index: Expr) -> Expr:
            parts = operand.parts
            return part_base(self._kernel, operand.address, parts, index, size) if parts else pointer

        return [
            isa.load_global(
                base(place.index) + wide(place.index) * apart, size, ir.all_of(place.valid, inside)
            )[0]
            for place, inside in places
        ]

    def _prefetch(self, pointer: Expr, axes: TileAxes) -> None:
        """Bring this warp's part of a residual into L2."""
        span, lane = self._span, self._kernel.lane
        length, line = 8 * span.fragments, 128 // self._tiling.problem.output.item_bytes
        for block in range(span.blocks):
            first = span.m + span.block_stride * block
            if self._tiling.flipped:
                m, n, steps = axes.m(first)(0), lane, range(0, length, 32)
            else:
                m, n, steps = (
                    axes.m(first + ir.mod(lane, 16))(0),
                    ir.div(lane, 16) * line,
                    range(0, length, 2 * line),
                )
            cursor = axes.n(span.n + n)
            for step in steps:
                address, valid = axes.locate(pointer, m, cursor(step))
                isa.prefetch_l2(address, ir.all_of(valid, n + step < length))

    def _aim_again(self) -> None:
        """Where N runs across rows, each element of a residual has an address of its own.

        After a short k, ptxas would work them all out before the multiply, and spill. It moves no shuffle.
        """
        n = self._span.n + 2 * ir.cast("int32", isa.shuffle(self._quad, self._kernel.lane))
        self._aims = {each: replace(aim, n=aim.axes.n(n)) for each, aim in self._aims.items()}

    def finish(self, accumulator: Accumulator) -> None:
        chunks, axes = self._finished_chunks(accumulator), self._out.axes
        if self._further:
            self._further.take(held := list(chunks))
            for chunk in held:
                self._store.write(axes, chunk)
            self._further.write(held, self._further_held)
        elif self._rotary:
            self._rotary.write(held := list(chunks))
            for chunk in held:
                self._store.write(axes, chunk)
        elif self._tiling.problem.column_groups:
            sums = ColumnSums(self._kernel, self._tiling, self._span, axes)
            for chunk in chunks:
                self._store.write(axes, chunk)
                sums.add(chunk)
            sums.write()
        elif self._fork:
            for chunk in chunks:
                self._store.write(axes, self._fork.part(chunk, 0))
                self._fork.write(chunk)
        else:
            for chunk in chunks:
                self._store.write(axes, chunk)

    def _finished_chunks(self, accumulator: Accumulator) -> Iterator[Chunk]:
        if self._aims and self._tiling.flipped and not self._holds_residuals and not self._staged:
            self._aim_again()
        spread: dict[int, list[list[Expr]]] = {}
        residuals = list(self._residuals)
        for number, (block, fragments) in enumerate(self._chunks):
            if self._staged:
                residuals.append(
                    self._staged_residuals(self._staged.fetched(number, len(fragments)), fragments)
                )
            else:
                # The next chunk's loads go first: the compiler cannot move them above our stores.
                ahead = self._chunks[len(residuals) : number + 2]
                residuals += [self._load_residuals(*chunk) for chunk in ahead]
            current = residuals[number]
            pairs = []
            for fragment in fragments:
                if block == 0:
                    spread[fragment] = [self._spread(fragment, e) for e in (0, 1)]
                pairs.append([
                    self._pair(
                        self._sums(accumulator[block], fragment, half),
                        self._span.halves * block + half,
                        spread[fragment],
                        current[fragment, half],
                    )
                    for half in range(self._span.halves)
                ])  # fmt: skip
            yield Chunk(number, block, fragments.start, pairs)

    def _sums(self, block: Sequence[Expr], fragment: int, half: int) -> list[list[Expr]]:
        """For each of two neighbours in the output, its sum, or the two that a gate pairs."""
        if self._tiling.problem.gates_neighbours:
            return neighbouring_sums(self._kernel.lane, block, fragment, half, self._tiling.swap)
        count = self._tiling.problem.sums_per_output
        first, apart = (4 * fragment, 2) if self._tiling.swap else (4 * count * fragment, 4)
        return [[block[first + 2 * half + e + part * apart] for part in range(count)] for e in (0, 1)]

    def end(self) -> None:
        """After the last tile."""
        self._store.drain()
        if self._staged:
            # With a split k, a warp may have fetched a part that another block finishes.
            isa.ptx("cp.async.wait_all")

    def _spread(self, fragment: int, e: int) -> list[Expr]:
        """This lane's word of each operand that runs along N."""
        lane = 8 * fragment % 32 + 2 * self._quad + e
        return [
            isa.shuffle(held[fragment // 4], lane) if operand.reach == self._along_n else None
            for operand, held in zip(self._operands, self._held, strict=True)
        ]

    def _load_residuals(self, block: int, fragments: range) -> dict[tuple[int, int], list[list[Expr]]]:
        """By fragment and half, for each operand, the (word, place) of its two elements."""
        halves, first = range(self._span.halves), self._span.block_stride * block
        rows = {
            aim: [aim.m(first + 8 * half) for half in halves] for aim in (self._out, *self._aims.values())
        }

        def load(operand: StepOperand, fragment: int, half: int) -> list[Expr]:
            aim = self._aims.get(operand, self._out)
            return self._load_pair(operand, aim, rows[aim][half], 8 * fragment) if operand.view else []

        return {
            (fragment, half): [load(operand, fragment, half) for operand in self._operands]
            for fragment in fragments
            for half in halves
        }

    def _staged_residuals(
        self, words: list[Expr], fragments: range
    ) -> dict[tuple[int, int], list[list[Expr]]]:
        """As `_load_residuals`."""
        places = zip(product(fragments, range(self._span.halves)), words, strict=True)
        return {place: [[(word, 0), (word, 1)]] * len(self._operands) for place, word in places}

    def _load_pair(self, operand: StepOperand, aim: _Aim, m: Place, n: int) -> list[Expr]:
        pointer, item = self._kernel.pointer(operand.address), operand.item_bytes
        if not self._tiling.flipped and self._tiling.store_bytes >= 2 * item:
            address, valid = aim.axes.locate(pointer, m, aim.n(n))
            words = isa.load_global(address, 2 * item, valid)
            return [(words[e], 0) if item == 4 else (words[0], e) for e in (0, 1)]
        located = [aim.axes.locate(pointer, m, aim.n(n + e)) for e in (0, 1)]
        return [(isa.load_global(address, item, valid)[0], 0) for address, valid in located]

    def _pair(
        self, sums: list[list[Expr]], row: int, spread: list[list[Expr]], residuals: list[list[Expr]]
    ) -> list[Expr]:
        """Two neighbours along N, finished and packed."""
        problem = self._tiling.problem
        steps, values = problem.steps, []
        for e, parts in enumerate(sums):
            words = []
            for index, operand in enumerate(self._operands):
                if operand.reach == "element":
                    words.append(residuals[index][e])
                elif operand.reach == self._along_n:
                    words.append((spread[e][index], 0))
                else:
                    words.append((self._held[index][0 if operand.reach == "tensor" else row], 0))
            if problem.bit_counts:
                parts = [words.pop()[0] + words.pop()[0] - ir.u32(2) * ir.u32(parts[0])]
            if dtypes.is_integer(problem.dtype):
                parts = [ir.cast("int32", part) >> self._shift for part in parts]
            value = parts[0]
            if steps or problem.output.dtype != "int32":
                floats = [
                    convert.to_float(word, operand.dtype, place)
                    for (word, place), operand in zip(words, self._operands, strict=False)
                ]
                parts = [ir.cast("float32", part) for part in parts]
                value = apply_steps(steps, parts, floats, convert.GpuFunctions(), ir.let)
            values.append(value)
        if not steps and problem.output.dtype == "int32":
            return [ir.u32(value) for value in values]
        if problem.fork:
            pairs = zip(*values, strict=True)
            return [convert.pack_pair(first, second, problem.output.dtype)[0] for first, second in pairs]
        return convert.pack_pair(values[0], values[1], problem.output.dtype)
