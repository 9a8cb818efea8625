"""TMA loaders of `Pixels`, which `wgmma` transposes as it reads."""

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.load.layout import OperandLayout, im2col_corners
from warptune_tuner.kernels.cuda.load.pixel_stage import PixelStage
from warptune_tuner.kernels.cuda.load.reader import first_pixel
from warptune_tuner.kernels.cuda.load.stage import LoadContext, swizzled_descriptor
from warptune_tuner.kernels.cuda.load.tma import TmaLoader
from warptune_tuner.kernels.cuda.program import TensorMap
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile
from warptune_tuner.kernels.pixels import BLOCK_PIXELS, PATCH_SIDE, Pixels
from warptune_tuner.kernels.views import Linear, ceil_div

_Box = tuple[Expr, Expr, Expr]
"""A first channel, and a tap's distances across and down."""


class _PixelLoader(TmaLoader):
    """Past the last pixel TMA reads zeros, so a slice needs to know nothing of the call's size."""

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        assert isinstance(layout.operand, Pixels)
        self._pixels, self._image = layout.operand, layout.operand.image
        self._stage = PixelStage(layout.operand, layout.rows)
        super().__init__(context, layout, side)

    def _map_of(
        self,
        axes: list[tuple[Linear, int]],
        box: tuple[int, ...],
        steps: tuple[int, ...] = (),
        corners: tuple[int, ...] | None = None,
    ) -> TensorMap:
        """`axes` and `box` are those after the channels."""
        pixels, context = self._pixels, self.context
        channels = self._image.depth * context.tiling.problem.batch // pixels.slices
        extents, strides = (Linear(channels), *(each[0] for each in axes)), [each[1] for each in axes]
        shape = extents, tuple(map(Linear, strides)), (pixels.panel_rows, *box), self._stage.line_bytes
        return TensorMap(pixels.address, 2, *shape, steps, corners, promotion_bytes=context.promotion_bytes)

    def _image_axes(self) -> list[tuple[Linear, int]]:
        image = self._image
        windows = [(Linear(each.size), each.step_bytes) for each in (image.x, image.y)]
        return [*windows, (image.count, image.image_stride)]

    def start(self, work: WorkTile, tile: Expr) -> None:
        self._slice, group = ir.digits(work.batch, self._pixels.slices)
        self._boxes = [self._box(group, tile, number) for number in range(self._stage.boxes)]
        self.origin = self._slice, self._boxes[0][0]

    def _box(self, group: Expr, tile: Expr, number: int) -> _Box:
        pixels, image, first = self._pixels, self._image, group * self._image.depth
        if image.taps == 1:
            return ir.let(first + tile * self.layout.rows + number * pixels.panel_rows), 0, 0
        # A box past the last row loads the last one again: its products are never stored.
        last = ceil_div(pixels.rows.base, self._stage.box_panels * pixels.panel_rows) - 1
        panel, across, down = ir.digits(
            ir.minimum(tile * self._stage.boxes + number, last), pixels.panels, image.x.taps
        )
        return ir.let(first + panel * pixels.panel_rows), across * image.x.dilation, down * image.y.dilation

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        for index in range(self.context.k_blocks.count):
            block = ir.let(self.context.k_block(step, index)[1] * self._pixels.slices + self._slice)
            place = target + index * self.layout.k_block_stride
            place += self._part * self.layout.box_rows * self._stage.line_bytes
            origin = self._origin(block)
            for number, box in enumerate(self._boxes):
                self._load_box(place + number * self._stage.box_bytes, box, origin, barrier)

    def _origin(self, block: Expr) -> list[Expr]:
        """The coordinates, after the channel, of this block's part of a block of pixels."""
        return [block * BLOCK_PIXELS + self._part * self.layout.box_rows]

    def _window(self, x: Expr, y: Expr, number: Expr) -> list[Expr]:
        return [*first_pixel(self._image, (x, y)), number]

    def _load_box(self, target: Expr, box: _Box, origin: list[Expr], barrier: Expr) -> None:
        self._copy(target, [box[0], *origin], barrier)

    def descriptor(self, stage: Expr, row: Expr, k_block: int, k_bytes: int) -> Expr:
        own = self._stage
        within = k_block * self.layout.k_block_stride + k_bytes // 16 * own.eight_stride
        start = stage + ir.div(row, self._pixels.panel_rows) * (own.panel_stride // 16)
        return swizzled_descriptor(start, within, own.panel_stride, own.eight_stride, own.line_bytes)


class PixelRunLoader(_PixelLoader):
    """Pixels that lie one after another."""

    def tensor_map(self) -> TensorMap:
        return self._map_of([(self._image.rows, self._image.x.step_bytes)], (self.layout.box_rows,))


class PixelIm2colLoader(_PixelLoader):
    """What one tap sees of a run of output pixels."""

    def tensor_map(self) -> TensorMap:
        image = self._image
        steps = 1, image.x.stride, image.y.stride, 1
        return self._map_of(self._image_axes(), (self.layout.box_rows,), steps, im2col_corners(image))

    def _origin(self, block: Expr) -> list[Expr]:
        (pixel,) = super()._origin(block)
        return self._window(*ir.digits(pixel, self._image.x.outputs, self._image.y.outputs))

    def _load_box(self, target: Expr, box: _Box, origin: list[Expr], barrier: Expr) -> None:
        self._copy(target, [box[0], *origin], barrier, box[1:])


class PixelPatchLoader(_PixelLoader):
    """What a filter column sees of a square of output pixels."""

    def tensor_map(self) -> TensorMap:
        stride = self._image.x.stride
        box = PATCH_SIDE * stride, self._stage.patch_lines, 1
        return self._map_of(self._image_axes(), box, (1, stride, 1, 1))

    def _origin(self, block: Expr) -> list[Expr]:
        image = self._image
        x, y, number = ir.digits(block, image.x.outputs // PATCH_SIDE, image.y.outputs // PATCH_SIDE)
        return self._window(x * PATCH_SIDE, y * PATCH_SIDE, number)

    def _load_box(self, target: Expr, box: _Box, origin: list[Expr], barrier: Expr) -> None:
        self._copy(target, [box[0], origin[0] + box[1], *origin[1:]], barrier)
