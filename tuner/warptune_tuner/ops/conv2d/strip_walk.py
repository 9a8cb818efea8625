"""A block's walk down its strip: the lines that it copies, and each channel's fragments of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from warptune_schemas.formula import Length
from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32, wide
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.views import Address, Linear
from warptune_tuner.ops.conv2d.strip_layout import COLUMNS, IMAGES, PASS_COLUMNS, WARP_CHANNELS, StripLayout

Load = Callable[[Expr, Expr], None]
"""Copies one step's line to a stage."""


class StripWalk:
    """In global memory, a thread has 8 channels of one image, in every fourth column."""

    def __init__(self, kernel: Kernel, plan: StripLayout) -> None:
        self.kernel, self.plan, conv = kernel, plan, plan.conv
        self.height, self.width = map(kernel.length, plan.sizes[1])
        by_batch = conv.span and not conv.has_formulas
        images = kernel.extent(Linear(0, 1) if by_batch else Linear(conv.images))
        channel_block, self.slice = ir.digits(kernel.block, plan.channel_blocks)
        strip, band, group = ir.digits(self.slice, kernel.length(plan.strips), plan.bands)
        self._pieces = plan.channels // 8
        self.piece, self.column, self.image_in_block = ir.digits(kernel.thread, self._pieces, PASS_COLUMNS)
        self.first_channel, self.first_x = ir.let(channel_block * plan.channels), ir.let(strip * COLUMNS)
        self.channel = ir.let(self.first_channel + 8 * self.piece)
        self.image = ir.let(group * IMAGES + self.image_in_block)
        self.x, self.y = ir.let(self.first_x + self.column), ir.let(band * kernel.length(plan.band_lines))
        self.exists = ir.let(ir.all_of(self.image < images, self.channel < conv.groups))
        self.lines = ir.let(T.max(0, ir.minimum(kernel.length(plan.band_lines), self.height - self.y)))
        has_work = ir.all_of(self.lines > 0, group * IMAGES < images)
        self.steps = ir.let(ir.select(has_work, self.lines + (conv.kernel[0] - 1), 0))
        self.lane_low, self.lane_high = ir.digits(kernel.lane, 4)

    def pixel(self, size: Sequence[Length], y: Expr, x: Expr) -> Expr:
        """Its number among all of a tensor's pixels, in this thread's image."""
        return (wide(self.image) * self.kernel.wide(size[0]) + wide(y)) * self.kernel.wide(size[1]) + wide(x)

    def address(self, tensor: int, pixel: Expr, item_bytes: int = 2) -> Expr:
        items = pixel * wide(self.plan.conv.groups) + wide(self.channel)
        return self.kernel.pointer(Address(tensor)) + items * wide(item_bytes)

    def _in_stage(self, image: Expr, column: Expr, piece: Expr) -> Expr:
        """Images take their pieces in different orders, so that a fragment's pixels lie in all the banks."""
        return 16 * ((image * PASS_COLUMNS + column) * self._pieces + (piece ^ ir.mod(image, self._pieces)))

    def loader(self, tensor: int, under_windows: bool, offset: int = 0) -> Load:
        """Lines are zero outside the image, and past the last column that a window reads."""
        kernel, plan, pixel_bytes = self.kernel, self.plan, 2 * self.plan.conv.groups
        size, padding = (plan.sizes[0], plan.padding) if under_windows else (plan.sizes[1], (0, 0))
        columns = COLUMNS + (plan.conv.kernel[1] - 1) * under_windows
        (height, width), count = map(kernel.length, size), self.steps if under_windows else self.lines
        # Not bound: TVM fails on the unsigned form of a value that it knows may be negative.
        y, x = ir.variable(self.y - padding[0]), ir.variable(self.x - padding[1])
        first = ir.let(self.address(tensor, self.pixel(size, y, x)))
        target = ir.let(offset + self._in_stage(self.image_in_block, self.column, self.piece))
        wanted = {
            start: ir.let(ir.all_of(self.exists, ir.within(x + start, width), self.column + start < columns))
            for start in range(0, columns, PASS_COLUMNS)
        }

        def load(stage: Expr, step: Expr) -> None:
            inside = ir.let(ir.all_of(step < count, ir.within(y + step, height)))
            line = ir.let(first + wide(step) * wide(width) * wide(pixel_bytes))
            for number, (start, valid) in enumerate(wanted.items()):
                place = stage + target + number * plan.pass_bytes
                isa.copy_async(place, line + wide(start * pixel_bytes), 16, ir.all_of(inside, valid))

        return load

    def place(self, image: Expr, column: Expr) -> Expr:
        """Of the warp's channels in a stage. `after` moves on from it."""
        half, piece = ir.digits(self.kernel.warp, 2)
        within, number = ir.digits(column, PASS_COLUMNS)
        return ir.let(number * self.plan.pass_bytes + self._in_stage(image, within, piece) + 8 * half)

    def after(self, images: int, columns: int) -> int:
        """Both are multiples of four."""
        return images * PASS_COLUMNS * 2 * self.plan.channels + columns // PASS_COLUMNS * self.plan.pass_bytes

    @contextmanager
    def pipeline(self, loaders: Sequence[Load], prepare: Callable[[], None]) -> Iterator[tuple[Expr, Expr]]:
        """Loop over each step and its stage. `prepare` runs while the first lines are on their way."""
        kernel, plan = self.kernel, self.plan

        def fill(stage: Expr, step: Expr) -> None:
            for load in loaders:
                load(stage, step)
            isa.ptx("cp.async.commit_group")

        kernel.launch_next(plan.trigger == "start")
        kernel.wait_for_previous()
        kernel.launch_next(plan.trigger == "ready")
        last = kernel.shared + (plan.stages - 1) * plan.stage_bytes
        for step in range(plan.stages - 1):
            fill(kernel.shared + step * plan.stage_bytes, step)
        prepare()
        stage, free = ir.variable(kernel.shared), ir.variable(last)
        with ir.loop(0, self.steps) as step:
            isa.ptx("cp.async.wait_group", plan.stages - 2)
            isa.sync_block()
            fill(free, step + (plan.stages - 1))
            yield step, ir.let(stage)
            ir.assign(free, stage)
            ir.assign(stage, ir.select(ir.equal(stage, last), kernel.shared, stage + plan.stage_bytes))
        kernel.launch_next(plan.trigger == "loaded")
        isa.ptx("cp.async.wait_group", 0)
        isa.sync_block()


def by_channel(low: Expr, high: Expr) -> list[Expr]:
    """Load two pixels from these places, and return a word for each of the warp's channels with both."""
    pairs = zip(*(isa.load_shared(place, 2 * WARP_CHANNELS) for place in (low, high)), strict=True)
    return [isa.result("prmt.b32", *pair, u32(order)) for pair in pairs for order in (0x5410, 0x7632)]
