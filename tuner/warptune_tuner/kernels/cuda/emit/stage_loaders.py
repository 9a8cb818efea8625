"""TMA operand loaders for `wgmma`: how does one slice of k reach shared memory?"""

from dataclasses import dataclass, replace
from functools import partial

from warptune_tuner.kernels.cuda.emit import convert, ir, isa
from warptune_tuner.kernels.cuda.emit.axes import patch_origin
from warptune_tuner.kernels.cuda.emit.ir import Expr, u32
from warptune_tuner.kernels.cuda.emit.kernel import Kernel
from warptune_tuner.kernels.cuda.emit.scheduler import Scheduler
from warptune_tuner.kernels.cuda.plans.feeds import PANEL_ROWS, Feed, Slabs, im2col_corners
from warptune_tuner.kernels.cuda.plans.tiling import Tiling
from warptune_tuner.kernels.cuda.program import TensorMap
from warptune_tuner.kernels.cuda.views import Image, Linear, Matrix

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Setting:
    """What both of a kernel's loaders know."""

    kernel: Kernel
    scheduler: Scheduler
    slabs: Slabs
    promotion_bytes: int
    stages: int
    stage_bytes: int

    @property
    def tiling(self) -> Tiling:
        return self.scheduler.tiling

    def slab(self, step: Expr, index: int) -> tuple[Expr, Expr]:
        """The tap, and the position within it in slabs, of a stage's `index`th slab."""
        slabs, image, taps = self.slabs, self.tiling.problem.a, self.tiling.problem.b.taps
        if self.tiling.patch_width and isinstance(image, Image):
            across, position = self._split(step, image.x.taps)
            return index * image.x.taps + across, position
        return self._split(step * slabs.count + index, taps)

    def _split(self, number: Expr, taps: int) -> tuple[Expr, Expr]:
        if taps == 1:
            return 0, number
        first, second = ir.digits(number, taps if self.slabs.taps_first else self.slabs.per_tap)
        return (first, second) if self.slabs.taps_first else (second, first)


class Loader:
    """Fills one operand's part of a stage, and tells the multiply how to read it."""

    transposed = False
    by_threads = False
    """Whether the whole producer warpgroup runs it, and not one thread that drives TMA."""
    by_cp_async = False
    origin: tuple[Expr, ...] = ()
    """The coordinates that `start` has worked out."""

    def __init__(self, setting: Setting, feed: Feed, side: int) -> None:
        self.setting, self.feed, self.side = setting, feed, side

    def prepare(self) -> None:
        """Before the previous kernel has ended."""

    def start(self, batch: Expr, tile: Expr) -> None:
        raise NotImplementedError

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        raise NotImplementedError

    def look_ahead(self, step: Expr) -> None:
        """Before the wait for a free stage."""

    def move_on(self) -> None:
        """After the stage has been handed over."""

    def descriptor(self, stage: Expr, row: Expr, slab: int, k_bytes: int) -> Expr:
        """For `wgmma`, given the stage's address in units of 16 bytes."""
        line = self.setting.slabs.line_bytes
        if self.transposed:
            within, leading, stride = k_bytes * PANEL_ROWS, PANEL_ROWS * line, 1024
        else:
            within, leading, stride = k_bytes, 16, 8 * line
        low = (
            stage
            + row * (line // 16)
            + ((slab * self.feed.slab_stride + within) // 16 + (leading // 16 << 16))
        )
        return ir.cast("uint64", u32(low)) | ir.cast("uint64", stride // 16 << 32) | _mode(line)


def _mode(line_bytes: int) -> Expr:
    return ir.cast("uint64", _SWIZZLE_MODES[line_bytes]) << ir.cast("uint64", 62)


class TmaLoader(Loader):
    def __init__(self, setting: Setting, feed: Feed, side: int) -> None:
        super().__init__(setting, feed, side)
        self._slab_items = setting.slabs.line_bytes // feed.operand.item_bytes
        self._map = setting.kernel.tensor_map(self.tensor_map())
        scheduler, across = setting.scheduler, setting.tiling.cluster_p
        plane = scheduler.rank_k * across * setting.tiling.cluster_q
        # The p operand is the same for the blocks that differ only in q, and the other way round.
        self._part, first, gap = (
            (scheduler.rank_q, plane + scheduler.rank_p, across),
            (scheduler.rank_p, plane + scheduler.rank_q * across, 1),
        )[side]
        self._receivers = u32(sum(1 << gap * peer for peer in range(feed.sharers))) << u32(first)

    def tensor_map(self) -> TensorMap:
        raise NotImplementedError

    def _encode(
        self,
        axes: list[tuple[Linear, Linear]],
        box: tuple[int, ...],
        steps: tuple[int, ...] = (),
        corners: tuple[int, int, int, int] | None = None,
    ) -> TensorMap:
        operand, setting = self.feed.operand, self.setting
        extents, strides = zip(*axes, strict=True)
        rounds = setting.tiling.problem.dtype == "tfloat32"
        layout = extents, strides[1:], box, setting.slabs.line_bytes, steps, corners
        return TensorMap(operand.address, operand.item_bytes, *layout, rounds, setting.promotion_bytes)

    def prepare(self) -> None:
        isa.ptx("prefetch.tensormap", self._map)

    def _copy(
        self,
        target: Expr,
        coordinates: list[Expr],
        barrier: Expr,
        offsets: tuple[Expr, ...] = (),
        other_map: Expr = None,
    ) -> None:
        instruction = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global"
        instruction += ".im2col" * bool(offsets) + ".mbarrier::complete_tx::bytes"
        if self.feed.sharers > 1:
            instruction += ".multicast::cluster"
            offsets = (*offsets, self._receivers)
        at = [ir.cast("int32", coordinate) for coordinate in coordinates]
        source = self._map if other_map is None else other_map
        isa.ptx(instruction, u32(target), source, *at, u32(barrier), *(ir.cast("uint16", x) for x in offsets))


class RowLoader(TmaLoader):
    """A matrix whose k is contiguous."""

    @property
    def _batched(self) -> bool:
        return self.feed.operand.batch_stride != Linear(0)

    def tensor_map(self) -> TensorMap:
        matrix, batch = self.feed.operand, self.setting.tiling.problem.batch
        assert isinstance(matrix, Matrix)
        axes = [(Linear(matrix.depth), matrix.k_stride)]
        axes += [(Linear(matrix.taps), Linear(matrix.tap_stride))] * (matrix.taps > 1)
        axes += [(matrix.rows, Linear(matrix.row_stride))]
        axes += [(Linear(batch), matrix.batch_stride)] * self._batched
        return self._encode(axes, tuple(self._along(self._slab_items, 1, self.feed.box_rows, 1)))

    def _along(self, k: Expr, tap: Expr, row: Expr, batch: Expr) -> list[Expr]:
        return [k, *[tap] * (self.feed.operand.taps > 1), row, *[batch] * self._batched]

    def start(self, batch: Expr, tile: Expr) -> None:
        self.origin = ir.let(tile * self.feed.rows + self._part * self.feed.box_rows), batch

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        target += self._part * self.feed.box_rows * self.setting.slabs.line_bytes
        for index in range(self.setting.slabs.count):
            tap, position = self.setting.slab(step, index)
            at = self._along(position * self._slab_items, tap, *self.origin)
            self._copy(target + index * self.feed.slab_stride, at, barrier)


class DynamicRowLoader(RowLoader):
    """A matrix whose rows are counted only at the call, so that a tile may hang far over their end.

    TMA is much slower to fill a row with zeros than to load it. Such a tile is therefore loaded in
    strips, and a strip past the end takes the first rows instead: its products are never stored.
    """

    def __init__(self, setting: Setting, feed: Feed, side: int) -> None:
        super().__init__(setting, feed, side)
        self._strip = 8 if feed.box_rows % 16 else 16
        box = tuple(self._along(self._slab_items, 1, self._strip, 1))
        self._strip_map = setting.kernel.tensor_map(replace(self.tensor_map(), box=box))

    def prepare(self) -> None:
        super().prepare()
        isa.ptx("prefetch.tensormap", self._strip_map)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        slabs, box_rows, (first, batch) = self.setting.slabs, self.feed.box_rows, self.origin
        left = ir.let(self.setting.kernel.extent(self.feed.operand.rows) - first)

        def in_strips() -> None:
            with ir.loop(0, box_rows, self._strip) as down:
                row = ir.let(ir.select(down < left, first + down, 0))
                place = ir.let(target + (self._part * box_rows + down) * slabs.line_bytes)
                for index in range(slabs.count):
                    tap, position = self.setting.slab(step, index)
                    at = self._along(position * self._slab_items, tap, row, batch)
                    self._copy(place + index * self.feed.slab_stride, at, barrier, other_map=self._strip_map)

        ir.branch(left > box_rows - self._strip, partial(super().load, target, step, barrier), in_strips)


class TransposedLoader(TmaLoader):
    """A 16-bit matrix whose rows are contiguous. The multiply transposes it as it reads."""

    transposed = True

    def tensor_map(self) -> TensorMap:
        matrix = self.feed.operand
        batch = Linear(self.setting.tiling.problem.batch), matrix.batch_stride
        axes = [(matrix.rows, Linear(matrix.item_bytes)), (Linear(matrix.depth), matrix.k_stride), batch]
        return self._encode(axes, (PANEL_ROWS, self._slab_items // self.feed.sharers, 1))

    def start(self, batch: Expr, tile: Expr) -> None:
        self.origin = ir.let(tile * self.feed.rows), batch

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        first_k = self._part * (self._slab_items // self.feed.sharers)
        for index in range(self.setting.slabs.count):
            k = self.setting.slab(step, index)[1] * self._slab_items + first_k
            for row in range(0, self.feed.rows, PANEL_ROWS):
                place = target + index * self.feed.slab_stride + (row + first_k) * 128
                self._copy(place, [self.origin[0] + row, k, self.origin[1]], barrier)


class _ImageLoader(TmaLoader):
    """Groups lie side by side in the channels, or once repacked, one after another as more images."""

    @property
    def _image(self) -> Image:
        assert isinstance(self.feed.operand, Image)
        return self.feed.operand

    @property
    def _groups_are_images(self) -> bool:
        return self._image.batch_stride.base == self._image.images * self._image.image_stride

    def _axes(self) -> list[tuple[Linear, Linear]]:
        image, groups = self._image, self.setting.tiling.problem.batch
        in_channels, in_images = (1, groups) if self._groups_are_images else (groups, 1)
        sizes = image.depth * in_channels, image.x.size, image.y.size, image.images * in_images
        strides = image.item_bytes, image.x.step_bytes, image.y.step_bytes, image.image_stride
        return [(Linear(size), Linear(stride)) for size, stride in zip(sizes, strides, strict=True)]

    def _aim(self, group: Expr, number: Expr, y: Expr, x: Expr) -> None:
        image = self._image
        self._channel = 0 if self._groups_are_images else ir.let(group * image.depth)
        self._number = ir.let(number + group * image.images) if self._groups_are_images else number
        self._y = ir.let(y * image.y.stride - image.y.padding)
        self._x = ir.let(x * image.x.stride - image.x.padding)
        self.origin = self._number, self._y, self._x


class Im2colLoader(_ImageLoader):
    """A run of output pixels, which may wrap over lines and images. TMA walks them."""

    def tensor_map(self) -> TensorMap:
        image = self._image
        steps = 1, image.x.stride, image.y.stride, 1
        return self._encode(
            self._axes(), (self._slab_items, self.feed.box_rows), steps, im2col_corners(image)
        )

    def start(self, batch: Expr, tile: Expr) -> None:
        row = tile * self.feed.rows + self._part * self.feed.box_rows
        x, y, number = ir.digits(row, self._image.x.outputs, self._image.y.outputs)
        self._aim(batch, number, y, x)

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        image = self._image
        target += self._part * self.feed.box_rows * self.setting.slabs.line_bytes
        for index in range(self.setting.slabs.count):
            tap, position = self.setting.slab(step, index)
            across, down = ir.digits(tap, image.x.taps)
            at = [self._channel + position * self._slab_items, self._x, self._y, self._number]
            offsets = across * image.x.dilation, down * image.y.dilation
            self._copy(target + index * self.feed.slab_stride, at, barrier, offsets)


class PatchLoader(_ImageLoader):
    """A rectangle of pixels, with the lines under it that the rest of a filter column needs."""

    def tensor_map(self) -> TensorMap:
        stride = self._image.x.stride
        box = self._slab_items, self.setting.tiling.patch_width * stride, self.feed.box_rows, 1
        return self._encode(self._axes(), box, (1, stride, 1, 1))

    def start(self, batch: Expr, tile: Expr) -> None:
        self._aim(batch, *patch_origin(self.setting.tiling, tile))

    def load(self, target: Expr, step: Expr, barrier: Expr) -> None:
        across, position = self.setting.slab(step, 0)
        x = self._x + across * self._image.x.dilation
        self._copy(target, [self._channel + position * self._slab_items, x, self._y, self._number], barrier)


class PackedLoader(RowLoader):
    """4-bit values of p, left packed. Consumers widen them in registers, which spares shared memory."""

    def __init__(self, setting: Setting, feed: Feed, side: int) -> None:
        halved = replace(setting.slabs, line_bytes=setting.slabs.line_bytes // 2)
        super().__init__(replace(setting, slabs=halved), feed, side)

    def fragments(self, stage: Expr, first_row: Expr) -> list[list[Expr]]:
        """A warp's 16 rows as the operands of four multiplies, with k in `WideningLoader`'s order."""
        problem, line_bytes = self.setting.tiling.problem, self.setting.slabs.line_bytes
        exact = not convert.nibble_shift(problem.dtype, problem.workload.extents[3])
        row, piece = ir.digits(self.setting.kernel.lane, 16)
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
