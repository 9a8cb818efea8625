"""How a patch of an image with few channels lies in a stage, so that `wgmma` reads its windows in place.

Without a swizzle, the multiply reads 16-byte units: those of eight rows side by side, and the next eight
rows' or the next k's at any distance. A unit here is a few neighbouring pixels, and each starts one stride
after the last. So a window's next unit is some later window's first, and is stored once.
"""

from dataclasses import dataclass
from functools import cached_property

from warptune_schemas import dtypes
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.views import Image, ceil_div

UNIT_BYTES = 16
PATCH_WIDTH = 8
THREADS = 128
_ADDRESS_REGISTERS = 32


def pixel_bytes(image: Image) -> int:
    """With the channels padded to a power of two, and to a word at least."""
    return max(4, image.item_bytes << (image.depth - 1).bit_length())


def window_line_bytes(problem: Gemm) -> int:
    """The k block that holds a filter row; 0 if these windows cannot be read in place."""
    image = problem.a
    if not isinstance(image, Image) or image.z:
        return 0
    if problem.products > 1 or problem.b.gate_rows or problem.fixed_order:
        return 0
    # Only TMA rounds to tfloat32 as it loads.
    if dtypes.BITS[problem.dtype] not in (8, 16) or image.x.taps == 1 or image.x.dilation > 1:
        return 0
    pixels, row_bytes = UNIT_BYTES // pixel_bytes(image), image.x.taps * pixel_bytes(image)
    if not pixels or (image.x.taps > pixels and pixels % image.x.stride):
        return 0
    return next((line for line in (32, 64, 128) if row_bytes <= line), 0)


@dataclass(frozen=True)
class Run:
    """Units of a line that keep their first `pixels`, from column `first` on."""

    at: int
    first: int
    columns: int
    pixels: int


@dataclass(frozen=True)
class WindowStage:
    image: Image
    rows: int
    line_bytes: int

    @property
    def unit_pixels(self) -> int:
        return UNIT_BYTES // pixel_bytes(self.image)

    @property
    def _shift(self) -> int:
        """Columns from one of a window's units to its next."""
        return self.unit_pixels // self.image.x.stride

    @property
    def columns(self) -> int:
        return PATCH_WIDTH + (ceil_div(self.image.x.taps, self.unit_pixels) - 1) * self._shift

    @property
    def lines(self) -> int:
        return (self.rows // PATCH_WIDTH - 1) * self.image.y.stride + self.image.y.span

    @cached_property
    def runs(self) -> list[Run]:
        """Whole units, then those in which a window ends, then zeros to the end of the k block.

        A zero weight would not stop a NaN, so no unit may show a pixel from outside the window.
        """
        whole, rest = divmod(self.image.x.taps, self.unit_pixels)
        kinds = [(0, PATCH_WIDTH + (whole - 1) * self._shift, self.unit_pixels)] * (whole > 0)
        kinds += [(whole * self._shift, PATCH_WIDTH, rest)] * (rest > 0)
        kinds += [(0, PATCH_WIDTH, 0)] * (whole + (rest > 0) < self.line_bytes // UNIT_BYTES)
        runs, at = [], 0
        for first, columns, pixels in kinds:
            runs.append(Run(at, first, columns, pixels))
            at += columns * UNIT_BYTES
        return runs

    @property
    def pitch_bytes(self) -> int:
        return sum(run.columns for run in self.runs) * UNIT_BYTES

    @property
    def size(self) -> int:
        return self.lines * self.pitch_bytes

    def unit_at(self, number: int) -> int:
        """Where in a line the first window's `number`th unit lies."""
        pixels = max(0, min(self.unit_pixels, self.image.x.taps - number * self.unit_pixels))
        run = next(run for run in self.runs if run.pixels == pixels)
        return run.at + (number * self._shift * UNIT_BYTES if pixels == self.unit_pixels else 0)

    @property
    def pass_lines(self) -> int:
        """Lines that the producer takes at once, with a thread for each column."""
        return THREADS // self.columns

    @property
    def passes(self) -> int:
        return ceil_div(self.lines, self.pass_lines)

    @property
    def loads(self) -> int:
        """Of one thread for one patch."""
        image = self.image
        return self.passes * self.runs[0].pixels * image.depth * image.item_bytes // image.vector_bytes

    @property
    def registers(self) -> int:
        """A thread has all of its loads in flight together."""
        return self.loads * ceil_div(self.image.vector_bytes, 4) + _ADDRESS_REGISTERS
