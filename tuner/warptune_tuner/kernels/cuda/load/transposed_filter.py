"""TMA loaders for a transposed convolution: its filter where it lies, and both operands in phases."""

from dataclasses import replace

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.load.layout import PANEL_ROWS, phase_corners
from warptune_tuner.kernels.cuda.load.tma import Im2colLoader, RowLoader, TmaLoader, TransposedLoader
from warptune_tuner.kernels.cuda.program import TensorMap
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.cuda.scheduler.phases import PhaseTile
from warptune_tuner.kernels.phases import Phase
from warptune_tuner.kernels.views import Address, Linear, Matrix, round_up


class _InPhases(TmaLoader):
    _phase: Phase | None = None

    def start(self, work: WorkTile, tile: Expr) -> None:
        super().start(work, tile)
        self._phase = work.phase if isinstance(work, PhaseTile) else None

    def _within_phase(self, k: Expr, tap: Expr, depth: int) -> tuple[Expr, Expr]:
        """Past the phase's last tap, k moves beyond `depth`, where TMA reads zeros."""
        assert self._phase
        exists = ir.let(tap < self._phase.taps)
        return ir.select(exists, k, round_up(depth, self._k_block_items)), ir.let(ir.select(exists, tap, 0))

    def _in_filter(self, k: Expr, tap: Expr) -> tuple[Expr, Expr]:
        if not self._phase:
            return k, tap
        k, tap = self._within_phase(k, tap, self.layout.operand.depth)
        return k, self._phase.filter_tap(tap)


class MirroredLoader(_InPhases, TransposedLoader):
    """A filter whose taps run backwards in memory. TMA has no negative strides, so it counts from the end."""

    def tensor_map(self) -> TensorMap:
        matrix, problem = self.layout.operand, self.context.tiling.problem
        assert isinstance(matrix, Matrix)
        axes = [
            (matrix.rows, Linear(matrix.item_bytes)),
            (Linear(matrix.depth), matrix.k_stride),
            (Linear(matrix.taps), Linear(-matrix.tap_stride)),
            (Linear(problem.batch), matrix.batch_stride),
        ]
        lowest = Address(matrix.address.tensor, matrix.address.offset + (matrix.taps - 1) * matrix.tap_stride)
        box = PANEL_ROWS, self._k_block_items // self.layout.sharers, 1, 1
        return replace(self._encode(axes, box), address=lowest)

    def _after_row(self, k: Expr, tap: Expr) -> list[Expr]:
        k, tap = self._in_filter(k, tap)
        return [k, self.layout.operand.taps - 1 - tap, self.origin[1]]


class PhaseRowLoader(_InPhases, RowLoader):
    """A phase's taps of a filter that has been repacked."""

    def _along(self, k: Expr, tap: Expr, row: Expr, batch: Expr) -> list[Expr]:
        return super()._along(*self._in_filter(k, tap), row, batch)


class PhaseIm2colLoader(_InPhases, Im2colLoader):
    """All phases walk the same windows, and each reads its own offsets in them."""

    def tensor_map(self) -> TensorMap:
        return replace(super().tensor_map(), corners=phase_corners(self._image))

    def _tap(self, channel: Expr, tap: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        assert self._phase
        channel, tap = self._within_phase(channel, tap, self._axes()[0][0].base)
        down, across = self._phase.offsets(tap)
        return channel, (across, down)
