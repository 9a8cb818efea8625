"""Operand loaders for `wgmma` that one thread runs, by TMA."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, u32
from warptune_tuner.kernels.cuda.load.layout import PANEL_ROWS, OperandLayout, im2col_corners
from warptune_tuner.kernels.cuda.load.parts import Boxes, Piece
from warptune_tuner.kernels.cuda.load.reader import first_pixel, tap_offsets
from warptune_tuner.kernels.cuda.load.stage import LoadContext, Loader
from warptune_tuner.kernels.cuda.program import TensorMap
from warptune_tuner.kernels.cuda.scheduler.dense import WorkTile, patch_origin
from warptune_tuner.kernels.views import GATE_RUN, Image, Linear, Matrix, Stride

_Axis = tuple[Linear, Linear | Stride]
"""An extent and a stride."""


class TmaLoader(Loader):
    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        super().__init__(context, layout, side)
        self._k_block_items = context.k_blocks.line_bytes // layout.operand.item_bytes
        self._maps = [context.kernel.tensor_map(each) for each in self.tensor_maps()]
        self._map = self._maps[0]
        scheduler, across = context.scheduler, context.tiling.cluster_m
        plane = scheduler.rank_k * across * context.tiling.cluster_n
        # A is the same for the blocks that differ only along N, and the other way round.
        self._part, first, gap = (
            (scheduler.rank_n, plane + scheduler.rank_m, across),
            (scheduler.rank_m, plane + scheduler.rank_n * across, 1),
        )[side]
        self._part = self._part if context.tiling.multicasts else 0
        self._receivers = u32(sum(1 << gap * peer for peer in range(layout.sharers))) << u32(first)

    def tensor_map(self) -> TensorMap:
        raise NotImplementedError

    def tensor_maps(self) -> list[TensorMap]:
        return [self.tensor_map()]

    def _encode(
        self,
        axes: Sequence[_Axis],
        box: tuple[int, ...],
        steps: tuple[int, ...] = (),
        corners: tuple[int, ...] | None = None,
    ) -> TensorMap:
        operand, context = self.layout.operand, self.context
        extents, strides = zip(*axes, strict=True)
        rounds = context.tiling.problem.dtype == "tfloat32"
        shape = extents, strides[1:], box, context.k_blocks.line_bytes, steps, corners
        return TensorMap(operand.address, operand.item_bytes, *shape, rounds, context.promotion_bytes)

    def prepare(self) -> None:
        for each in self._maps:
            isa.ptx("prefetch.tensormap", each)

    def prefetch(self, step: Expr) -> None:
        self.load(0, step, None)

    def _copy(
        self,
        target: Expr,
        coordinates: list[Expr],
        barrier: Expr,
        offsets: tuple[Expr, ...] = (),
        other_map: Expr = None,
    ) -> None:
        """With no barrier, only as far as L2."""
        at = [ir.cast("int32", coordinate) for coordinate in coordinates]
        source = self._map if other_map is None else other_map
        if barrier is None:
            isa.ptx(f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global.tile", source, *at)
            return
        instruction = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global"
        instruction += ".im2col" * bool(offsets) + ".mbarrier::complete_tx::bytes"
        if self.layout.sharers > 1:
            instruction += ".multicast::cluster"
            offsets = (*offsets, self._receivers)
        isa.ptx(instruction, u32(target), source, *at, u32(barrier), *(ir.cast("uint16", x) for x in offsets))


class RowLoader(TmaLoader):
    """A matrix whose k is contiguous."""

    @property
    def _batched(self) -> bool:
        return self.layout.operand.batch_stride != Linear(0)

    def tensor_map(self) -> TensorMap:
        matrix, batch = self.layout.operand, self.context.tiling.problem.batches(self.layout.operand)
        assert isinstance(matrix, Matrix)
        axes: list[_Axis] = [(Linear(matrix.depth), matrix.k_stride)]
        axes += [(Linear(matrix.taps), Linear(matrix.tap_stride))] * (matrix.taps > 1)
        axes += self._row_axes(matrix)
        axes += [(Linear(batch), matrix.batch_step)] * self._batched
        return self._encode(axes, self._box(self.layout.box_rows))

    def _row_axes(self, matrix: Matrix) -> list[_Axis]:
        return [(matrix.rows, matrix.row_step)]

    def _box(self, rows: int) -> tuple[int, ...]:
        return tuple(self._in_order(self._k_block_items, 1, [rows], 1))

    def _along(self, k: Expr, tap: Expr, row: Expr, batch: Expr) -> list[Expr]:
        return self._in_order(k, tap, [row], batch)

    def _in_order(self, k: Expr, tap: Expr, row: Sequence[Expr], batch: Expr) -> list[Expr]:
        return [k, *[tap] * (self.layout.operand.taps > 1), *row, *[batch] * self._batched]

    def start(self, work: WorkTile, tile: Expr) -> None:
        self.origin = ir.let(self.first_row(work, tile) + self._part * self.layout.box_rows), work.batch

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        self._load_by(self._map, target, step, barrier)

    def _load_by(self, tensor_map: Expr, target: Expr, step: Expr, barrier: Expr) -> None:
        target += self._part * self.layout.box_rows * self.context.k_blocks.line_bytes
        for index in range(self.context.k_blocks.count):
            tap, position = self.context.k_block(step, index)
            at = self._along(position * self._k_block_items, tap, *self.origin)
            self._copy(target + index * self.layout.k_block_stride, at, barrier, other_map=tensor_map)


class ResidentLoader(RowLoader):
    """Rows that are the same for every step of every tile, so that each stage is filled only once."""

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        super().__init__(context, layout, side)
        self._unfilled = ir.variable(context.stages)

    def start(self, work: WorkTile, tile: Expr) -> None:
        super().start(work, tile)
        self.landing_bytes = ir.let(ir.select(self._unfilled > 0, self.layout.landing_bytes, 0))

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        with ir.when(self._unfilled > 0):
            super().load(target, step, barrier)

    def move_on(self) -> None:
        ir.assign(self._unfilled, self._unfilled - 1)


class GatedRowLoader(RowLoader):
    """Takes runs of rows from the matrix's two halves in turn, so that it needs no interleaved copy."""

    def _row_axes(self, matrix: Matrix) -> list[_Axis]:
        row, half = Linear(matrix.row_stride), matrix.gate_rows
        return [(Linear(GATE_RUN), row), (Linear(2), row * half), (Linear(half // GATE_RUN), row * GATE_RUN)]

    def _box(self, rows: int) -> tuple[int, ...]:
        return tuple(self._in_order(self._k_block_items, 1, [GATE_RUN, 2, rows // (2 * GATE_RUN)], 1))

    def _along(self, k: Expr, tap: Expr, row: Expr, batch: Expr) -> list[Expr]:
        return self._in_order(k, tap, [0, 0, ir.div(row, 2 * GATE_RUN)], batch)


class _PieceLoader(RowLoader):
    """Rows of several tensors. Its box comes in pieces, each with its own map."""

    _pieces: list[tuple[Expr, Expr, Expr, Expr]]
    """For the present tile: the map, the first row in its tensor and in the box, and whether it exists."""

    def _part_map(self, part: int, rows: int) -> TensorMap:
        assert isinstance(self.layout.operand, Matrix)
        own = self.layout.operand.part(part)
        axes = [(Linear(own.depth), own.k_stride), (own.rows, own.row_step)]
        return replace(self._encode(axes, self._box(rows)), address=own.address)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        line_bytes = self.context.k_blocks.line_bytes
        for tensor_map, row, offset, exists in self._pieces:
            place = target + (self._part * self.layout.box_rows + offset) * line_bytes
            with ir.when(exists):
                for index in range(self.context.k_blocks.count):
                    at = [self.context.k_block(step, index)[1] * self._k_block_items, row]
                    self._copy(place + index * self.layout.k_block_stride, at, barrier, other_map=tensor_map)


class PartsLoader(_PieceLoader):
    """Parts that follow each other. A stage is what it would be if they were one matrix."""

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        self._boxes = Boxes(layout.operand.parts, layout.box_rows)
        super().__init__(context, layout, side)

    def tensor_maps(self) -> list[TensorMap]:
        return list(dict.fromkeys(self._part_map(each.part, each.rows) for each in self._boxes.pieces))

    def _map_of(self, piece: Piece) -> Expr:
        return (
            self.context.kernel.tensor_map(self._part_map(piece.part, piece.rows))
            if piece.rows
            else self._map
        )

    def start(self, work: WorkTile, tile: Expr) -> None:
        super().start(work, tile)
        boxes, origin, self._pieces = self._boxes, self.origin[0], []
        for number in range(boxes.most_pieces):
            pick = partial(boxes.pick, origin, number)
            row = ir.let(origin + pick(lambda piece: piece.offset - boxes.starts[piece.part]))
            exists = number == 0 or pick(lambda piece: piece.rows) > 0
            self._pieces.append((pick(self._map_of), row, pick(lambda piece: piece.offset), exists))
        self.origin = tuple(value for piece in self._pieces for value in piece[:2])


class HalvesLoader(_PieceLoader):
    """A gate's two tensors, in runs so long that a thread still holds both sums of each element.

    Along N a run is half of the tile. Along M it is one of a consumer's two blocks.
    """

    @property
    def _run(self) -> int:
        return self.layout.rows // 2 if self.side else 64

    def tensor_maps(self) -> list[TensorMap]:
        return [self._part_map(half, min(self._run, self.layout.box_rows)) for half in (0, 1)]

    def start(self, work: WorkTile, tile: Expr) -> None:
        layout, run, self._pieces = self.layout, self._run, []
        for offset in range(0, layout.box_rows, run):
            within, half, pair = ir.digits(self._part * layout.box_rows + offset, run, 2)
            tensor_map = ir.let(ir.select(ir.equal(half, 0), *self._maps))
            row = ir.let(tile * (layout.rows // 2) + pair * run + within)
            self._pieces.append((tensor_map, row, offset, True))
        self.origin = tuple(piece[1] for piece in self._pieces)


class DynamicRowLoader(RowLoader):
    """A matrix whose rows are counted only at the call, so that a tile may hang far over their end.

    TMA is much slower to fill a row with zeros than to load it. So a second map has a box of just the
    rows that are left, and the rest of the stage keeps what it held: their products are never stored.
    """

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        super().__init__(context, layout, side)
        last = replace(self.tensor_map(), remainder_axis=1 + (layout.operand.taps > 1))
        self._last_map = context.kernel.tensor_map(last)

    def prepare(self) -> None:
        super().prepare()
        isa.ptx("prefetch.tensormap", self._last_map)

    def start(self, work: WorkTile, tile: Expr) -> None:
        super().start(work, tile)
        layout, rows = self.layout, self.context.kernel.extent(self.layout.operand.rows)
        self._left, whole = ir.let(rows - self.origin[0]), layout.box_rows * layout.sharers
        landing = ir.minimum(rows - ir.minimum(tile * layout.rows, rows), whole)
        self.landing_bytes = ir.let(landing * (layout.landing_bytes // whole))

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        def last() -> None:
            with ir.when(self._left > 0):
                self._load_by(self._last_map, target, step, barrier)

        ir.branch(self._left >= self.layout.box_rows, partial(super().load, target, step, barrier), last)


class TransposedLoader(TmaLoader):
    """A 16-bit matrix whose rows are contiguous. The multiply transposes it as it reads."""

    def tensor_map(self) -> TensorMap:
        matrix = self.layout.operand
        batch = Linear(self.context.tiling.problem.batches(matrix)), matrix.batch_step
        axes = [(matrix.rows, Linear(matrix.item_bytes)), (Linear(matrix.depth), matrix.k_step), batch]
        return self._encode(axes, (PANEL_ROWS, self._k_block_items // self.layout.sharers, 1))

    def start(self, work: WorkTile, tile: Expr) -> None:
        self.origin = ir.let(tile * self.layout.rows), work.batch

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        first_k = self._part * (self._k_block_items // self.layout.sharers)
        for index in range(self.context.k_blocks.count):
            tap, position = self.context.k_block(step, index)
            others = self._after_row(position * self._k_block_items + first_k, tap)
            for row in range(0, self.layout.rows, PANEL_ROWS):
                place = target + index * self.layout.k_block_stride + (row + first_k) * 128
                self._copy(place, [self.origin[0] + row, *others], barrier)

    def _after_row(self, k: Expr, tap: Expr) -> list[Expr]:
        """The coordinates on the other axes."""
        return [k, self.origin[1]]


class _ImageLoader(TmaLoader):
    """Groups lie side by side in the channels, or once repacked, one after another as more images."""

    @property
    def _image(self) -> Image:
        assert isinstance(self.layout.operand, Image)
        return self.layout.operand

    @property
    def _groups_are_images(self) -> bool:
        return bool(self._image.batch_stride.base == self._image.images * self._image.image_stride)

    def _axes(self) -> list[_Axis]:
        image, groups = self._image, self.context.tiling.problem.batch
        channels, images = image.depth * groups, image.count
        if self._groups_are_images:
            channels, images = image.depth, Linear(image.images * groups)
        sizes = Linear(channels), *(Linear(window.size) for window in image.windows), images
        strides = image.item_bytes, *(window.step_bytes for window in image.windows), image.image_stride
        return [(size, Linear(stride)) for size, stride in zip(sizes, strides, strict=True)]

    def _aim(self, group: Expr, number: Expr, outputs: Sequence[Expr]) -> None:
        """At an output pixel of one image, innermost axis first."""
        image, length = self._image, self.context.kernel.length
        self._channel = 0 if self._groups_are_images else ir.let(group * image.depth)
        self._number = ir.let(number + group * length(image.images)) if self._groups_are_images else number
        self._at = first_pixel(image, outputs)
        self.origin = self._number, *reversed(self._at)


class Im2colLoader(_ImageLoader):
    """A run of output pixels, which may wrap over lines and images. TMA walks them."""

    def tensor_map(self) -> TensorMap:
        image = self._image
        steps = 1, *(window.stride for window in image.windows), 1
        return self._encode(
            self._axes(), (self._k_block_items, self.layout.box_rows), steps, im2col_corners(image)
        )

    def start(self, work: WorkTile, tile: Expr) -> None:
        row = tile * self.layout.rows + self._part * self.layout.box_rows
        sides = (self.context.kernel.length(window.outputs) for window in self._image.windows)
        *outputs, number = ir.digits(row, *sides)
        self._aim(work.batch, number, outputs)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        target += self._part * self.layout.box_rows * self.context.k_blocks.line_bytes
        for index in range(self.context.k_blocks.count):
            tap, position = self.context.k_block(step, index)
            channel, offsets = self._tap(self._channel + position * self._k_block_items, tap)
            at = [channel, *self._at, self._number]
            self._copy(target + index * self.layout.k_block_stride, at, barrier, offsets)

    def _tap(self, channel: Expr, tap: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        """The channel to start at, and the tap's offsets."""
        return channel, tuple(tap_offsets(self._image, tap))


class PatchLoader(_ImageLoader):
    """A rectangle of pixels, with the lines under it that the rest of a filter column needs."""

    def tensor_map(self) -> TensorMap:
        stride, outer = self._image.x.stride, (1,) * (len(self._image.windows) - 1)
        box = self._k_block_items, self.context.tiling.patch_width * stride, self.layout.box_rows, *outer
        return self._encode(self._axes(), box, (1, stride, 1, *outer))

    def start(self, work: WorkTile, tile: Expr) -> None:
        kernel, z = self.context.kernel, self._image.z
        plane, y, x = patch_origin(kernel, self.context.tiling, tile)
        *depth, number = ir.digits(plane, kernel.length(z.outputs)) if z else (plane,)
        self._aim(work.batch, number, (x, y, *depth))

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        image, (tap, position) = self._image, self.context.k_block(step, 0)
        offsets = tap_offsets(image, tap) if image.z else (tap * image.x.dilation, 0)
        at = [first + offset for first, offset in zip(self._at, offsets, strict=True)]
        self._copy(target, [self._channel + position * self._k_block_items, *at, self._number], barrier)


class PackedLoader(RowLoader):
    """4-bit values of A, left packed. Consumers widen them in registers, which spares shared memory."""

    def __init__(self, context: LoadContext, layout: OperandLayout, side: int) -> None:
        halved = replace(context.k_blocks, line_bytes=context.k_blocks.line_bytes // 2)
        super().__init__(replace(context, k_blocks=halved), layout, side)

    def fragments(self, stage: Expr, first_row: Expr) -> list[list[Expr]]:
        """A warp's 16 rows as the operands of four multiplies, with k in `WideningLoader`'s order."""
        problem, line_bytes = self.context.tiling.problem, self.context.k_blocks.line_bytes
        exact = not convert.nibble_shift(problem.dtype, problem.k)
        row, piece = ir.digits(self.context.kernel.lane, 16)
        fragments = []
        for first in (0, 32):
            offset = isa.swizzle(row * line_bytes + 16 * piece + first, line_bytes)
            words = isa.load_matrices(stage + first_row * line_bytes + offset, 4, False)
            for pair in (words[:2], words[2:]):
                halves = zip(
                    *(convert.widen_nibbles(word, problem.dtype, exact) for word in pair), strict=True
                )
                fragments.append([ir.variable(word, "uint32") for half in halves for word in half])
        return fragments
