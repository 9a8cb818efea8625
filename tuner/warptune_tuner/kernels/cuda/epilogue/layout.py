"""How a warp's finished fragments reach the output."""

from dataclasses import dataclass, replace

from warptune_schemas.steps import SUM_RUN
from warptune_tuner.kernels.cuda.problem import ColumnPartials, Problem
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.kernels.views import ceil_div, round_up

STORES = ("direct", "direct8", "direct16", "staged", "tma")
"""From registers: as they lie, or shuffled into 8- or 16-byte vectors. Through shared memory: by the
warp's own vector stores, or by TMA."""
ROTARY_REGISTERS = 64
"""The most that a thread gives at one time to the cosines, sines and weights of `rotary`."""
_ROTARY_SCALARS = 4


@dataclass(frozen=True)
class Store:
    kind: str
    vector_bytes: int
    chunk_fragments: int
    """8-wide fragments that are finished and written together."""
    lines: int = 0
    line_bytes: int = 0
    buffers: int = 0
    stages_residual: bool = False
    """Each chunk has a buffer of its own, into which its residual is copied during the multiply."""

    @property
    def buffer_bytes(self) -> int:
        # A swizzled buffer starts where its pattern does: every eight lines.
        return round_up(self.lines * self.line_bytes, max(128, 8 * self.line_bytes))

    @property
    def warp_bytes(self) -> int:
        return self.buffers * self.buffer_bytes

    def deepened(self, chunks: int, room_bytes: int) -> "Store":
        """With as many buffers as fit a warp's room, so that it need not wait for TMA between chunks."""
        if self.kind != "tma" or self.stages_residual:
            return self
        fitting = (n for n in range(2, 9) if chunks % n == 0 and n * self.buffer_bytes <= room_bytes)
        return replace(self, buffers=max(fitting, default=1))


def plan_store(choice: str, tiling: Tiling, fragments: int, capability: int) -> Store | Rejected:
    """For a warp that holds `fragments` along N."""
    output = tiling.problem.output
    item, widest = output.item_bytes, tiling.store_bytes
    if not tiling.swap and fragments % tiling.problem.sums_per_output:
        return Rejected("a warp must hold both sums of each gated element")
    if (
        (further := tiling.problem.further)
        and further.run_means
        and not tiling.swap
        and 8 * fragments % SUM_RUN
    ):
        return Rejected(f"a warp must hold whole runs of {SUM_RUN} columns")
    fragments, rows = tiling.output_fragments(fragments), tiling.output_block_rows
    if choice == "direct":
        return Store("direct", item if tiling.flipped else min(widest, 2 * item), 8)
    if choice.startswith("direct"):
        vector = int(choice.removeprefix("direct"))
        if tiling.flipped or not 2 * item < vector <= min(widest, 8 * item, 2 * item * fragments):
            return Rejected(f"fragments cannot be shuffled into {vector}-byte stores")
        return Store("direct", vector, 8)
    if choice == "tma" and (capability < 90 or tiling.patch_width or not output.suits_tma):
        return Rejected("TMA cannot address the output")
    if tiling.flipped and rows * item >= 16:
        chunk = max(count for count in range(1, 9) if fragments % count == 0)
        return Store(choice, widest, chunk, 8 * chunk, rows * item, 1)
    for line_bytes in () if tiling.flipped else (128, 64, 32, 16):
        if line_bytes >= 8 * item and fragments * 8 * item % line_bytes == 0:
            return Store(choice, widest, line_bytes // (8 * item), rows, line_bytes, 1)
    return Rejected("the tile is too narrow to stage")


def with_column_partials(tiling: Tiling, run_rows: int) -> Tiling | Rejected:
    """With room for the moments of any groups of columns. A warp holds `run_rows` of the output's rows."""
    if not (groups := tiling.problem.column_groups):
        return tiling
    if not tiling.swap:
        return Rejected("a column is summed within a quad, so the rows must lie along N")
    rows = tiling.max_rows // groups.images
    if groups.images > 1 and rows % run_rows:
        return Rejected("a warp's rows must lie in one image")
    runs = ceil_div(rows, run_rows) * tiling.problem.phase_count
    problem, address = tiling.problem.reserve(16 * groups.images * tiling.problem.n * runs)
    return replace(tiling, problem=replace(problem, column_partials=ColumnPartials(address, run_rows, runs)))


@dataclass(frozen=True)
class HeldHeads:
    """What a lane holds for `rotary`, as distances from its first row and from its first column in a head."""

    rows: tuple[int, ...]
    """Without those that no call has."""
    columns: tuple[int, ...]
    """Of each word, which has two neighbours if the columns lie along N."""
    heads: int
    early_registers: int
    """To hold the step's operands from before the multiply; 0 if too many, and they are loaded after it."""

    @classmethod
    def of(cls, tiling: Tiling, blocks: int, block_stride: int, fragments: int) -> "HeldHeads":
        assert tiling.problem.rotary
        heads = tiling.problem.rotary.heads
        along_m = [block * block_stride + half for block in range(blocks) for half in (0, 8)]
        along_n = range(0, 8 * fragments, 8)
        every_row = [first + e for first in along_n for e in (0, 1)] if tiling.swap else along_m
        rows = tuple(row for row in every_row if row < tiling.problem.max_m)
        columns = tuple(column for column in (along_m if tiling.swap else along_n) if column < heads.dim)
        count = (blocks * block_stride if tiling.swap else 8 * fragments) // heads.dim
        registers = len(columns) * (2 * len(rows) + count * heads.is_normed)
        return cls(rows, columns, count, registers if registers <= ROTARY_REGISTERS else 0)


def rotary_registers(tiling: Tiling, blocks: int, block_stride: int, fragments: int) -> int | Rejected:
    """What a thread holds for `rotary` while it multiplies, if its warp's part suits that step."""
    if not tiling.problem.rotary:
        return 0
    heads = tiling.problem.rotary.heads
    if (blocks * block_stride if tiling.swap else 8 * fragments) % heads.dim:
        return Rejected("a warp's part must span whole heads")
    if tiling.swap and heads.dim // 2 % block_stride:
        return Rejected("a lane must hold both values of each pair that it rotates")
    if tiling.swap and heads.is_normed and block_stride > 16:
        return Rejected("a warp must hold all the values of a head that it normalises")
    return HeldHeads.of(tiling, blocks, block_stride, fragments).early_registers + _ROTARY_SCALARS


def moment_bytes(tiling: Tiling, blocks: int) -> int:
    """What a warp receives from its cluster: two float32 values for each of its rows, from each block."""
    return 16 * blocks * 8 * tiling.cluster_n * tiling.problem.needs_whole_rows


def can_stage_residual(problem: Problem) -> bool:
    sizes = [each.item_bytes for each in problem.step_operands if each.reach == "element"]
    return sizes == [2] and problem.output.item_bytes == 2 and problem.sums_per_output == 1


def with_residual(store: Store, chunks: int) -> Store | Rejected:
    if store.kind == "direct" or store.vector_bytes < 16:
        return Rejected("a residual is staged in 16-byte pieces, in the store's buffers")
    return replace(store, buffers=chunks, stages_residual=True)


def residual_registers(tiling: Tiling, blocks: int, fragments: int) -> int:
    """To hold a tile's residuals from before the multiply; 0 if too many, and they are loaded after it."""
    problem, item = tiling.problem, tiling.problem.output.item_bytes
    paired = not tiling.flipped and item < 4 and tiling.store_bytes >= 2 * item
    pairs = blocks * tiling.output_fragments(fragments) * tiling.output_block_rows // 8
    count = sum(each.reach == "element" for each in problem.step_operands) * pairs * (1 if paired else 2)
    return count if count <= 32 else 0


def epilogue_registers(tiling: Tiling, blocks: int, fragments: int) -> int:
    """What a thread holds for the epilogue while it multiplies."""
    problem = tiling.problem
    reaches = [each.reach for each in problem.step_operands] + ["row", "column"] * bool(problem.bit_counts)
    reaches += [each.reach for each in problem.further.operands] if problem.further else []
    along_n = "row" if tiling.swap else "column"
    of_m, of_n = blocks * tiling.output_block_rows // 8, -(-tiling.output_fragments(fragments) // 4)
    return residual_registers(tiling, blocks, fragments) + sum(
        1 if reach == "tensor" else of_n if reach == along_n else of_m for reach in reaches
    )
