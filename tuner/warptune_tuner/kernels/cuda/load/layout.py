"""How each operand lies in a pipeline stage, and which copies TMA needs first."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.load.pixel_stage import PixelStage
from warptune_tuner.kernels.cuda.load.weight_stage import BLOCK_BYTES, WeightStage
from warptune_tuner.kernels.cuda.load.window_stage import (
    PATCH_WIDTH,
    WindowStage,
    pixel_bytes,
    window_line_bytes,
)
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.pixels import BLOCK_PIXELS, Pixels
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.kernels.views import (
    GATE_RUN,
    Image,
    Matrix,
    Operand,
    Quantised,
    ceil_div,
    round_up,
)

PANEL_ROWS = 64
"""A transposed operand lies in panels of this many rows: 128 bytes for each k."""
_SPLIT_ROW_CYCLES = 6
_PANEL_LINE_CYCLES, _SPLIT_PANEL_LINE_CYCLES = 0.75, 4
_COPIED_ROW_CYCLES = {16: 3, 8: 3.5, 4: 6}
"""By the width of each `cp.async`."""


@dataclass(frozen=True)
class KBlocks:
    """A stage holds `count` k blocks, each `line_bytes` of k in one tap."""

    line_bytes: int
    count: int
    per_tap: int
    taps_first: bool
    """Whether k runs through the taps before it moves on in the channels."""


@dataclass(frozen=True)
class OperandLayout:
    """An operand's part of a stage. Each subclass is a way to fill it, and has a loader in `LOADERS`."""

    operand: Operand
    rows: int
    sharers: int
    """Blocks that need this very tile. Each loads a part and multicasts it."""
    box_rows: int
    k_block_stride: int
    stage_bytes: int
    landing_bytes: int
    """What arrives in a stage: less than its size where a short operand leaves rows unwritten."""

    transposed: ClassVar[bool] = False
    can_prefetch: ClassVar[bool] = True
    """Whether its loader can ask L2 for a step ahead of time."""

    @property
    def step_bytes(self) -> int:
        """What arrives at every step."""
        return self.landing_bytes

    @property
    def step_l2_bytes(self) -> float:
        """What this block reads for that."""
        return self.step_bytes / self.sharers

    @property
    def request_cycles(self) -> float:
        """The time to ask for one k block, where that is slow."""
        return 0

    def wait_cycles(self, blocks_per_sm: int) -> float:
        """The time for which a step waits for memory, where its loads do not overlap."""
        return 0


class RowLayout(OperandLayout):
    """A box of a matrix's rows, by TMA."""

    @property
    def request_cycles(self) -> float:
        return _SPLIT_ROW_CYCLES * self.box_rows * splits_sectors(self.operand)


class DynamicRowLayout(RowLayout):
    """The last tile has a shorter box, which ends with the rows."""


class GatedRowLayout(RowLayout):
    """A gate's two halves alternate."""


class PartsLayout(RowLayout):
    """The rows come from several tensors."""


class HalvesLayout(RowLayout):
    """A gate's halves come from two tensors, and lie one after the other."""


class ResidentLayout(OperandLayout):
    """Each stage is filled once, and serves every tile."""

    @property
    def step_bytes(self) -> int:
        return 0


class TransposedLayout(OperandLayout):
    """Panels of a matrix whose rows are contiguous for each k, by TMA."""

    transposed = True


class Im2colLayout(OperandLayout):
    """A run of pixels for each tap, by TMA."""


class PatchLayout(OperandLayout):
    """A rectangle of pixels for all the taps of a filter column, by TMA."""


class MirroredLayout(TransposedLayout):
    """Panels of a filter whose taps run backwards in memory."""


class PhaseRowLayout(RowLayout):
    """The taps of a filter that one phase multiplies."""


class PhaseIm2colLayout(Im2colLayout):
    """A run of pixels for each tap of one phase."""


class _PixelLayout(TransposedLayout):
    @property
    def request_cycles(self) -> float:
        """A panel's line takes as long to ask for, however few channels it has."""
        assert isinstance(self.operand, Pixels)
        lines = self.k_block_stride / (2 * self.operand.panel_rows * self.sharers)
        return lines * (
            _SPLIT_PANEL_LINE_CYCLES if self.operand.image.x.step_bytes % 32 else _PANEL_LINE_CYCLES
        )


class PixelRunLayout(_PixelLayout):
    """Panels of channels, with k along pixels that lie one after another."""


class PixelIm2colLayout(_PixelLayout):
    """Panels of channels, each with k along the pixels that its tap reads."""


class PixelPatchLayout(_PixelLayout):
    """Panels of channels, with k over a square of pixels. The taps of a filter column overlap."""


class PackedLayout(OperandLayout):
    """4-bit values as they lie in memory, which the multiply widens in registers."""


class WideningLayout(OperandLayout):
    """4-bit values, which the producer's threads widen to bytes."""

    @property
    def step_l2_bytes(self) -> float:
        return super().step_l2_bytes / 2


class PreparedLayout(OperandLayout):
    """Prepared weights with their scales, by bulk copies."""


class GatherLayout(OperandLayout):
    """Rows in the order of a list, by `cp.async`."""


class CpAsyncLayout(OperandLayout):
    """Rows that start inside sectors, by `cp.async`."""

    can_prefetch = False

    @property
    def request_cycles(self) -> float:
        return _COPIED_ROW_CYCLES[self.operand.vector_bytes] * self.rows


class PlaneLayout(OperandLayout):
    """Panels of an nchw image's planes, by `cp.async`."""

    transposed = True

    @property
    def request_cycles(self) -> float:
        return _COPIED_ROW_CYCLES[plane_vector_bytes(self.operand)] * self.rows


@dataclass(frozen=True)
class WindowLayout(OperandLayout):
    """A patch of an image with few channels, whose windows the multiply reads in place."""

    stage: WindowStage

    def wait_cycles(self, blocks_per_sm: int) -> float:
        # A producer has one patch in flight, so it waits for memory once for each.
        return 20 * self.stage.loads + 1200 / blocks_per_sm


def is_widened(dtype: str) -> bool:
    return dtype in ("int4", "uint4")


def staged_row_bytes(problem: Problem) -> int:
    """Of one tap of a row, as the multiply reads it."""
    return problem.pitch * problem.b.item_bytes * (2 if is_widened(problem.dtype) else 1)


def is_transposed(operand: Operand, rows: int) -> bool:
    """Whether `ldmatrix` will transpose this operand's tile."""
    return operand.transposable and (rows % 64 == 0 or rows in (8, 16, 32))


def splits_sectors(operand: Operand) -> bool:
    """Whether a long row may start inside a 32-byte sector. TMA then takes three times as long over it."""
    return (
        isinstance(operand, Matrix)
        and operand.k_major
        and operand.row_stride > 128
        and operand.row_stride % 32 > 0
    )


def plane_vector_bytes(operand: Operand) -> int:
    """The widest copy along the planes of a 16-bit nchw input under a 1x1 filter; 0 for any other operand."""
    if not isinstance(operand, Image) or operand.k_major or operand.item_bytes != 2:
        return 0
    plain = all(window == window.copied for window in operand.windows)
    return math.gcd(16, operand.k_stride.divisor) if plain else 0


def suits_cp_async(problem: Problem) -> bool:
    """Whether `cp.async` can load rows that TMA is slow with, or that it would need a copy of."""
    # Only TMA rounds to tfloat32 as it loads.
    if problem.dtype == "tfloat32" or is_widened(problem.dtype) or isinstance(problem.b, Quantised):
        return False
    if problem.groups or problem.scales or problem.phases:
        return False
    if isinstance(problem.a, Image):
        return plane_vector_bytes(problem.a) >= 4
    return any(map(_suits_cp_async, (problem.a, problem.b)))


def _suits_cp_async(operand: Operand) -> bool:
    in_order = not (operand.gate_rows or operand.parts)
    return operand.k_major and operand.vector_bytes >= 4 and splits_sectors(operand) and in_order


def in_halves(operand: Operand) -> bool:
    """Whether a gate's two halves are tensors of their own, which no one box of TMA's can interleave."""
    return bool(operand.gate_rows and operand.parts) and not isinstance(operand, Quantised)


def _addressable(operand: Operand, line_bytes: int) -> bool:
    if isinstance(operand, Quantised):
        return True
    if operand.transposable:
        return line_bytes == 128
    # Groups share one channel axis, so a k block must not reach into the next group.
    shared_axis = isinstance(operand, Image) and operand.batch_stride.base != 0
    if shared_axis and operand.depth * operand.item_bytes % line_bytes:
        return False
    return operand.k_major and operand.alignment == 16 and operand.gate_rows % GATE_RUN == 0


@lru_cache(maxsize=1024)
def tma_problem(
    workload: Workload, line_bytes: int, fold: bool | str, by_cp_async: tuple[bool, bool] = (False, False)
) -> Problem | None:
    """With a copy in the workspace of whatever TMA must load, of a and b, but cannot address."""
    problem = problem_of(workload)
    if fold == "shared":
        if not isinstance(problem.a, Image) or line_bytes != window_line_bytes(problem):
            return None
        return problem.with_filter_rows(pixel_bytes(problem.a) // problem.a.item_bytes)
    if fold:
        return problem.folded()
    if is_widened(problem.dtype):
        return problem
    copy_a = not (by_cp_async[0] or _addressable(problem.a, line_bytes))
    copy_b = not (by_cp_async[1] or _addressable(problem.b, line_bytes))
    if copy_a or copy_b:
        # Whole sectors load fastest. The padding stays within the last k block, which is multiplied anyway.
        row_bytes = problem.pitch * problem.b.item_bytes
        problem = problem.repacked(
            copy_a, copy_b, min(line_bytes, 16 if row_bytes <= 16 else 32 if row_bytes <= 32 else 64)
        )
    return problem.with_bit_counts() if problem.bit_op == "xor" else problem


def im2col_corners(image: Image) -> tuple[int, ...]:
    windows = image.windows
    return *(-each.padding for each in windows), *(each.padding - (each.span - 1) for each in windows)


def phase_corners(image: Image) -> tuple[int, int, int, int]:
    """The windows are as many as a phase has pixels, however far its taps reach."""
    x, y = image.x, image.y
    return -x.padding, -y.padding, x.outputs - x.padding - x.size, y.outputs - y.padding - y.size


def _im2col_objection(image: Image, corners: tuple[int, ...]) -> Rejected | None:
    # The axes share 16 bits, for a corner and for a tap's offset.
    reach = 2 ** (16 // len(image.windows))
    fits = all(-reach <= 2 * corner < reach for corner in corners)
    if fits and all(window.stride <= 8 and window.span <= reach for window in image.windows):
        return None
    return Rejected("TMA's im2col mode cannot reach this padding, stride or dilation")


def _pixel_layout(pixels: Pixels, rows: int, sharers: int, k_blocks: KBlocks) -> OperandLayout | Rejected:
    stage, image, count = PixelStage(pixels, rows), pixels.image, k_blocks.count
    if objection := stage.objection(sharers):
        return Rejected(objection)
    sizes = stage.size, stage.size * count, stage.boxes * stage.box_bytes * count
    fields = pixels, rows, sharers, BLOCK_PIXELS // sharers, *sizes
    if pixels.in_patches:
        return PixelPatchLayout(*fields)
    if pixels.is_one_run:
        return PixelRunLayout(*fields)
    return _im2col_objection(image, im2col_corners(image)) or PixelIm2colLayout(*fields)


def _patch_layout(
    image: Image, rows: int, sharers: int, k_blocks: KBlocks, width: int
) -> OperandLayout | Rejected:
    """A stage takes a whole filter column from one load: its taps are the same pixels, a line lower."""
    height = rows // width + image.y.span - 1
    if sharers > 1 or image.y.stride > 1 or image.x.stride > 8 or max(height, width * image.x.stride) > 256:
        return Rejected("TMA cannot load this patch")
    size = height * width * k_blocks.line_bytes
    return PatchLayout(image, rows, 1, height, image.y.dilation * width * k_blocks.line_bytes, size, size)


def window_stage(tiling: Tiling) -> WindowStage | None:
    """If the filter's rows are folded and the image's are not, which leaves that to its loader."""
    problem = tiling.problem
    if not isinstance(problem.a, Image) or problem.a.taps == problem.b.taps:
        return None
    return WindowStage(problem.a, tiling.tile_rows, window_line_bytes(problem))


def _window_layout(tiling: Tiling, stage: WindowStage) -> OperandLayout | Rejected:
    if tiling.patch_width != PATCH_WIDTH or tiling.cluster_size > 1:
        return Rejected(f"windows are read in place from unshared patches {PATCH_WIDTH} pixels wide")
    if stage.image.y.stride * stage.pitch_bytes >= 2**18:
        return Rejected("a descriptor cannot hold this stride")
    sizes = stage.image.y.dilation * stage.pitch_bytes, round_up(stage.size, 1024), stage.size
    return WindowLayout(stage.image, stage.rows, 1, stage.lines, *sizes, stage)


def plan_operand(
    tiling: Tiling, side: int, k_blocks: KBlocks, packed: bool = False, by_cp_async: bool = False
) -> OperandLayout | Rejected:
    """`side` is 0 for A and 1 for B. A `packed` operand keeps its 4-bit values in shared memory."""
    operand = tiling.operands[side]
    rows, sharers = ((tiling.tile_m, tiling.cluster_n), (tiling.tile_n, tiling.cluster_m))[side]
    sharers = sharers if tiling.multicasts else 1
    k_block = rows * k_blocks.line_bytes
    size = k_block * k_blocks.count
    panels = ceil_div(rows, PANEL_ROWS) * PANEL_ROWS * k_blocks.line_bytes
    if isinstance(operand, Quantised):
        stage = WeightStage(operand, rows, k_blocks.count * k_blocks.line_bytes // BLOCK_BYTES)
        sizes = stage.k_block_bytes, round_up(stage.size, 1024), stage.size
        return PreparedLayout(operand, rows, 1, rows, *sizes)
    if isinstance(operand, Pixels):
        return _pixel_layout(operand, rows, sharers, k_blocks)
    windows, phases = window_stage(tiling), tiling.problem.phases
    if windows and isinstance(operand, Image):
        return Rejected("windows do not go by cp.async") if by_cp_async else _window_layout(tiling, windows)
    if operand.gathered:
        if sharers > 1:
            return Rejected("gathered rows cannot be multicast")
        return GatherLayout(operand, rows, 1, rows, k_block, size, size)
    if by_cp_async and isinstance(tiling.problem.a, Image):
        if sharers > 1 or k_blocks.line_bytes < 128 or tiling.patch_width or not plane_vector_bytes(operand):
            return Rejected("of a convolution, cp.async takes only whole lines of unshared planes")
        return PlaneLayout(operand, rows, 1, PANEL_ROWS, panels, panels * k_blocks.count, size)
    if by_cp_async:
        if sharers > 1 or k_blocks.line_bytes < 128 or not _suits_cp_async(operand):
            return Rejected("cp.async takes only whole lines of unshared rows that do not suit TMA")
        return CpAsyncLayout(operand, rows, 1, rows, k_block, size, size)
    if packed:
        if operand.alignment < 16 or operand.gate_rows:
            return Rejected("TMA cannot address these rows")
        return PackedLayout(operand, rows, 1, rows, k_block // 2, size // 2, size // 2)
    if is_widened(tiling.problem.dtype):
        return WideningLayout(operand, rows, 1, rows, k_block, size, size)
    if not operand.k_major:
        size = panels * k_blocks.count
        kind = MirroredLayout if operand.taps > 1 or phases else TransposedLayout
        return kind(operand, rows, sharers, PANEL_ROWS, panels, size, size)
    if rows % ((2 * GATE_RUN if operand.gate_rows else 8) * sharers):
        return Rejected("the tile cannot be shared in whole runs of rows")
    if in_halves(operand):
        return HalvesLayout(operand, rows, sharers, rows // sharers, k_block, size, size)
    if not isinstance(operand, Image):
        box = rows // sharers
        if sharers == 1:
            box = min(box, round_up(tiling.problem.sizes.most(operand.rows.at(tiling.problem.max_size)), 8))
        fields = operand, rows, sharers, box, k_block, size, size // rows * box * sharers
        if operand.gate_rows or operand.parts:
            return (PartsLayout if operand.parts else GatedRowLayout)(*fields)
        if phases:
            return PhaseRowLayout(*fields)
        if windows and tiling.column_clusters == 1:
            return ResidentLayout(*fields)
        # Beside quantised weights even a few rows of zeros would take a good part of TMA's time.
        ragged = operand.rows.varies or operand.rows.base % (box * sharers)
        exact = ragged if isinstance(tiling.problem.b, Quantised) else operand.rows.varies and box > 16
        return (DynamicRowLayout if exact and not tiling.problem.groups else RowLayout)(*fields)
    if tiling.patch_width:
        return _patch_layout(operand, rows, sharers, k_blocks, tiling.patch_width)
    if rejected := _im2col_objection(operand, (phase_corners if phases else im2col_corners)(operand)):
        return rejected
    im2col = PhaseIm2colLayout if phases else Im2colLayout
    return im2col(operand, rows, sharers, rows // sharers, k_block, size, size)
