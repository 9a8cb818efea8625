"""Running an output step on a warp's finished chunks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

from warptune_schemas.steps import SUM_RUN, Reach
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.epilogue.axes import TileAxes
from warptune_tuner.kernels.cuda.epilogue.layout import Store
from warptune_tuner.kernels.cuda.epilogue.rows import ACROSS_QUADS, QUAD, ClusterMoments, lane_sum
from warptune_tuner.kernels.cuda.epilogue.stores import Chunk, WarpTile, make_store, words_of
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.steps import Moments

Cell = tuple[int, int, int, int]
"""One of a lane's elements: its block, half, fragment, and place in a pair."""


class FurtherOutputs:
    """It shares the staging buffers of `out`, whose chunks it follows as a next tile's would."""

    def __init__(
        self, kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr,
        moments: ClusterMoments | None,
    ) -> None:  # fmt: skip
        assert tiling.problem.further
        self._further = further = tiling.problem.further
        assert bool(moments) == bool(further.step.moments)
        self._kernel, self._span, self._moments = kernel, span, moments
        self._tiling = replace(tiling, problem=replace(tiling.problem, output=further.elements))
        self._out_dtype = tiling.problem.output.dtype
        if further.elements.dtype != self._out_dtype:
            # The buffers are laid out for 16 bits.
            store = Store("direct", 1 if tiling.flipped else 8, store.chunk_fragments)
        self._store = make_store(kernel, self._tiling, store, span, staging)
        self._quad, self._group = ir.digits(kernel.lane, 4)
        self._words: dict[tuple[int, int, int], Expr] = {}

    def aim(self, tile: WorkTile) -> None:
        self._axes = TileAxes.of(self._kernel, self._tiling, tile, self._further.elements)

    def _values(self, cells: Iterable[Cell]) -> list[Expr]:
        dtype = self._out_dtype
        return [ir.let(convert.to_float(self._words[cell[:3]], dtype, cell[3])) for cell in cells]

    def take(self, chunks: Sequence[Chunk]) -> None:
        """Call this before `out` is stored, so that the cluster's messages travel meanwhile."""
        span, self._words = self._span, words_of(chunks)
        if self._moments:
            rows = product(range(span.blocks), (0, 1))
            self._moments.send(
                [
                    self._values(product([block], [half], range(span.fragments), (0, 1)))
                    for block, half in rows
                ]
            )

    def write(self, chunks: Sequence[Chunk], held: Sequence[Sequence[Expr]]) -> None:
        """`held` has the step's operands, as the epilogue preloads them."""
        if self._further.run_means:
            self._write_run_means()
        moments = self._moments.receive() if self._moments else None
        for chunk in chunks:
            fragments = range(chunk.first, chunk.first + len(chunk.pairs))
            pairs = [self._fragment(chunk.block, fragment, held, moments) for fragment in fragments]
            self._store.write(self._axes, replace(chunk, pairs=pairs))

    def _fragment(
        self, block: int, fragment: int, held: Sequence[Sequence[Expr]], moments: Sequence[Moments] | None
    ) -> list[list[Expr]]:
        """For each half, a packed pair."""
        further, pairs = self._further, []
        along_n: Reach = "row" if self._tiling.swap else "column"
        operands = list(zip(further.operands, held, strict=True))
        spread = {
            (operand, e): isa.shuffle(words[fragment // 4], 8 * fragment % 32 + 2 * self._quad + e)
            for operand, words in operands
            for e in (0, 1)
            if operand.reach == along_n
        }
        for half in range(self._span.halves):
            line, results = self._span.halves * block + half, []
            for e, value in enumerate(self._values((block, half, fragment, e) for e in (0, 1))):
                arguments = [
                    convert.to_float(
                        spread[each, e] if each.reach == along_n else words[line * (each.reach != "tensor")],
                        each.dtype,
                    )
                    for each, words in operands
                ]
                of_row = [moments[line]] if moments else []
                results.append(ir.let(further.step.apply(convert.GpuFunctions(), value, *of_row, *arguments)))
            pairs.append(convert.pack_pair(results[0], results[1], further.elements.dtype))
        return pairs

    def _write_run_means(self) -> None:
        """A run is a block's 16 lines along M if the columns lie that way, and else two fragments."""
        span, axes, further, swap = self._span, self._axes, self._further, self._tiling.swap
        assert further.run_means and further.step.run_term
        m = axes.m(span.m if swap else span.m + self._group)
        n = axes.n(span.n + 2 * self._quad if swap else span.n)
        leads = ir.equal(self._group if swap else self._quad, 0)
        fragments = range(0, span.fragments, 1 if swap else 2)
        for block, fragment, line in product(range(span.blocks), fragments, (0, 1)):
            if swap:
                row, column = n(8 * fragment + line), m(span.block_stride * block)
                cells = product([block], (0, 1), [fragment], [line])
            else:
                row, column = m(span.block_stride * block + 8 * line), n(8 * fragment)
                cells = product([block], [line], (fragment, fragment + 1), (0, 1))
            terms = [further.step.run_term(value) for value in self._values(cells)]
            mean = lane_sum(terms, ACROSS_QUADS if swap else QUAD) * (1 / SUM_RUN)
            at = wide(row.index) * (further.elements.columns // SUM_RUN) + wide(ir.div(column.index, SUM_RUN))
            address = self._kernel.pointer(further.run_means) + at * 4
            isa.store_global(address, [isa.as_word(mean)], 4, ir.all_of(leads, row.valid, column.valid))


class Fork:
    """The further output of a `ForkStep`. Its chunks alternate with those of `out` in the staging buffers."""

    def __init__(self, kernel: Kernel, tiling: Tiling, store: Store, span: WarpTile, staging: Expr) -> None:
        assert tiling.problem.fork
        self._kernel = kernel
        self._tiling = replace(tiling, problem=replace(tiling.problem, output=tiling.problem.fork))
        self._store = make_store(kernel, self._tiling, store, span, staging)

    def aim(self, tile: WorkTile) -> None:
        self._axes = TileAxes.of(self._kernel, self._tiling, tile, self._tiling.problem.output)

    @staticmethod
    def part(chunk: Chunk, output: int) -> Chunk:
        """One output's chunk, from one that has a word of each for every pair."""
        pairs = [[[words[output]] for words in halves] for halves in chunk.pairs]
        return replace(chunk, number=2 * chunk.number + output, pairs=pairs)

    def write(self, chunk: Chunk) -> None:
        self._store.write(self._axes, self.part(chunk, 1))
