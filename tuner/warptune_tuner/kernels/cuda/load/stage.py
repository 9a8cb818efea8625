"""What every operand loader for `wgmma` does: fill its part of a stage, and say how to read it."""

from dataclasses import dataclass

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.load.layout import PANEL_ROWS, KBlocks, OperandLayout
from warptune_tuner.kernels.cuda.load.scale_stage import ScaleStage
from warptune_tuner.kernels.cuda.scheduler.dense import TileScheduler, WorkTile
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import Image

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class LoadContext:
    """What both of a kernel's loaders know."""

    kernel: Kernel
    scheduler: TileScheduler
    k_blocks: KBlocks
    promotion_bytes: int
    stages: int
    stage_bytes: int
    prefetch: int = 0
    """K blocks of quantised weights that are brought into L2 before the previous kernel has ended."""
    scales: ScaleStage | None = None
    scales_at: int = 0

    @property
    def tiling(self) -> Tiling:
        return self.scheduler.tiling

    def k_block(self, step: Expr, index: int) -> tuple[Expr, Expr]:
        """The tap, and the position within it in k blocks, of a stage's `index`th k block."""
        k_blocks, image, taps = self.k_blocks, self.tiling.problem.a, self.tiling.problem.b.taps
        if self.tiling.patch_width and isinstance(image, Image):
            row_taps = taps // image.y.taps
            across, position = self._split(step, row_taps)
            if image.z:
                x, z = ir.digits(across, image.x.taps)
                return (z * image.y.taps + index) * image.x.taps + x, position
            return index * row_taps + across, position
        return self._split(step * k_blocks.count + index, taps)

    def _split(self, number: Expr, taps: int) -> tuple[Expr, Expr]:
        if taps == 1:
            return 0, number
        first, second = ir.digits(number, taps if self.k_blocks.taps_first else self.k_blocks.per_tap)
        return (first, second) if self.k_blocks.taps_first else (second, first)


class Loader:
    """Fills one operand's part of a stage, and tells the multiply how to read it."""

    by_threads = False
    """Whether the whole producer warpgroup runs it, and not one thread that drives TMA."""
    by_cp_async = False
    runs_on = False
    """Whether `load` also writes the start of the next stage, which must then be free too."""
    publishes = False
    """Whether its threads fence their own stores for the multiply, which spares consumers that wait."""
    origin: tuple[Expr, ...] = ()
    """The coordinates that `start` has worked out."""

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        self.context, self.layout, self.side = context, layout, side
        self.landing_bytes: Expr = layout.landing_bytes
        """What each stage receives for the tile that `start` has begun."""

    def prepare(self) -> None:
        """Before the previous kernel has ended."""

    def start(self, work: WorkTile, tile: Expr) -> None:
        """Begin on `work`, which is the `tile`th along this operand's rows."""
        raise NotImplementedError

    def first_row(self, work: WorkTile, tile: Expr) -> Expr:
        """Of this operand's tile."""
        return tile * self.layout.rows + (work.first_row if self.side == self.context.tiling.swap else 0)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        raise NotImplementedError

    def prefetch(self, step: Expr) -> None:
        """Ask L2 for what `load` would read, which is allowed before the previous kernel has ended."""
        raise NotImplementedError

    def look_ahead(self, step: Expr) -> None:
        """Before the wait for a free stage."""

    def move_on(self) -> None:
        """After the stage has been handed over."""

    def descriptor(self, stage: Expr, row: Expr, k_block: int, k_bytes: int) -> Expr:
        """For `wgmma`, given the stage's address in units of 16 bytes."""
        line = self.context.k_blocks.line_bytes
        if self.layout.transposed:
            within, leading, stride = k_bytes * PANEL_ROWS, PANEL_ROWS * line, 1024
        else:
            within, leading, stride = k_bytes, 16, 8 * line
        within += k_block * self.layout.k_block_stride
        return swizzled_descriptor(stage + row * (line // 16), within, leading, stride, line)


def swizzled_descriptor(start: Expr, offset: int, leading: int, stride: int, line_bytes: int) -> Expr:
    """`start` is in units of 16 bytes, and the rest are in bytes."""
    low = start + (offset // 16 + (leading // 16 << 16))
    return ir.cast("uint64", u32(low)) | ir.cast("uint64", stride // 16 << 32) | _mode(line_bytes)


def _mode(line_bytes: int) -> Expr:
    return ir.cast("uint64", _SWIZZLE_MODES[line_bytes]) << ir.cast("uint64", 62)
