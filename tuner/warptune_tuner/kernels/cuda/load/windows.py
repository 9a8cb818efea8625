"""The loader of images with few channels: a producer warpgroup pads them on their way to shared memory."""

from functools import reduce
from operator import or_

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32, wide
from warptune_tuner.kernels.cuda.load.layout import OperandLayout
from warptune_tuner.kernels.cuda.load.stage import LoadContext, Loader
from warptune_tuner.kernels.cuda.load.window_stage import (
    PATCH_WIDTH,
    THREADS,
    UNIT_BYTES,
    WindowStage,
    pixel_bytes,
)
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile, patch_origin
from warptune_tuner.kernels.views import Image

_Piece = tuple[int, Expr]
"""At most a word of a unit, and the byte at which it starts."""


class WindowLoader(Loader):
    """One stage holds every window of a patch. A thread keeps to one column of units."""

    by_threads = publishes = True

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        super().__init__(context, layout, side)
        assert isinstance(layout.operand, Image)
        self._stage = WindowStage(layout.operand, layout.rows, context.k_blocks.line_bytes)

    def start(self, work: WorkTile, tile: Expr) -> None:
        stage, image, kernel = self._stage, self._stage.image, self.context.kernel
        self._column, self._line = ir.digits(ir.mod(kernel.thread, THREADS), stage.columns)
        number, top, left = patch_origin(kernel, self.context.tiling, tile)
        # Variables, as TVM fails on an unsigned cast of a value that it knows may be negative.
        y = ir.variable(top * image.y.stride - image.y.padding + self._line)
        x = ir.variable((left + self._column) * image.x.stride - image.x.padding)
        offset = wide(y) * kernel.wide(image.y.step_bytes) + wide(x) * wide(image.x.step_bytes)
        self._source = ir.let(
            kernel.pointer(image.address) + wide(number) * kernel.wide(image.image_stride) + offset
        )
        self.origin = y, x

    def _passes(self) -> list[tuple[int, Expr]]:
        """The first line of each, and whether this thread has a part in it."""
        lines, each = self._stage.lines, self._stage.pass_lines
        return [(first, self._line < min(each, lines - first)) for first in range(0, lines, each)]

    def look_ahead(self, step: Expr) -> None:
        image, (y, x) = self._stage.image, self.origin
        width, height = (self.context.kernel.length(window.size) for window in image.windows)
        across = [ir.let(ir.within(x + pixel, width)) for pixel in range(self._stage.runs[0].pixels)]
        self._units = [
            self._fetch(first, ir.let(ir.all_of(busy, ir.within(y + first, height))), across)
            for first, busy in self._passes()
        ]

    def _fetch(self, line: int, inside: Expr, across: list[Expr]) -> list[_Piece]:
        image, pieces = self._stage.image, []
        for pixel, valid in enumerate(across):
            for byte in range(0, image.depth * image.item_bytes, image.vector_bytes):
                offset = line * image.y.step_bytes + pixel * image.x.step_bytes
                offset += byte // image.item_bytes * image.k_stride.base
                source = self.context.kernel.moved(self._source, offset)
                words = isa.load_global(source, image.vector_bytes, ir.all_of(inside, valid))
                pieces += [
                    (pixel * pixel_bytes(image) + byte + 4 * at, word) for at, word in enumerate(words)
                ]
        return pieces

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        stage = self._stage
        own = ir.let(target + self._line * stage.pitch_bytes + self._column * UNIT_BYTES)
        for run in stage.runs:
            with ir.when(ir.all_of(self._column >= run.first, self._column < run.first + run.columns)):
                for (first, busy), pieces in zip(self._passes(), self._units, strict=True):
                    at = own + (first * stage.pitch_bytes + run.at - run.first * UNIT_BYTES)
                    with ir.when(busy):
                        isa.store_shared(
                            at, _words(pieces, run.pixels * pixel_bytes(stage.image)), UNIT_BYTES
                        )
        isa.publish_to_async()

    def descriptor(self, stage: Expr, row: Expr, k_block: int, k_bytes: int) -> Expr:
        first, second = (self._stage.unit_at(k_bytes // UNIT_BYTES + half) for half in (0, 1))
        down = self._stage.image.y.stride * self._stage.pitch_bytes // 16
        within = (k_block * self.layout.k_block_stride + first) // 16
        low = stage + ir.div(row, PATCH_WIDTH) * down + (within + ((second - first) // 16 << 16))
        return ir.cast("uint64", u32(low)) | ir.cast("uint64", down << 32)


def _words(pieces: list[_Piece], kept_bytes: int) -> list[Expr]:
    """A unit, with zeros after its first `kept_bytes`."""
    shifted = [(byte // 4, word << u32(8 * (byte % 4))) for byte, word in pieces if byte < kept_bytes]
    return [reduce(or_, (word for at, word in shifted if at == index), u32(0)) for index in range(4)]
