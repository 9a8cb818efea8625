"""An image as an operand whose k runs over its pixels, as both operands of a filter's gradient do."""

from dataclasses import dataclass
from functools import cached_property

from warptune_tuner.kernels.views import Image, Linear, Matrix, ceil_div, round_up

PATCH_SIDE = 8
BLOCK_PIXELS = PATCH_SIDE**2
"""Pixels go to the slices of k in blocks of this many."""


@dataclass(frozen=True, kw_only=True)
class Pixels(Matrix):
    """The transpose of `image`: a row for each tap and channel. A batch is one slice of k of one group.

    Blocks of pixels are dealt to the slices in turn, so the slices pass through memory together.
    """

    image: Image
    slices: int = 1
    panel_rows: int = 1
    """Channels that are loaded together. Each tap's are padded to whole panels, with values of no use."""
    in_patches: bool = False
    """Whether a block of pixels is a square, and the panels of a filter column follow each other."""

    @classmethod
    def of(cls, image: Image, slices: int = 1, panel_rows: int = 1, in_patches: bool = False) -> "Pixels":
        rows = image.depth if image.taps == 1 else image.taps * round_up(image.depth, panel_rows)
        pixels = image.images * image.y.outputs * image.x.outputs
        depth = ceil_div(pixels, slices * BLOCK_PIXELS) * BLOCK_PIXELS if slices > 1 else pixels
        strides = image.batch_stride, image.k_stride.base, Linear(image.x.step_bytes)
        options = {"image": image, "slices": slices, "panel_rows": panel_rows, "in_patches": in_patches}
        return cls(image.address, image.dtype, Linear(rows), depth, *strides, **options)  # type: ignore[arg-type]

    @property
    def panels(self) -> int:
        """Of one tap."""
        return ceil_div(self.image.depth, self.panel_rows)

    @property
    def is_one_run(self) -> bool:
        """Whether k passes through all of the image's pixels, in their order in memory."""
        y, x = self.image.y, self.image.x
        plain = all(axis == axis.copied for axis in (y, x))
        return plain and y.step_bytes == x.size * x.step_bytes

    @cached_property
    def k_major(self) -> bool:
        return False

    @cached_property
    def alignment(self) -> int:
        return self.image.alignment

    @property
    def transposable(self) -> bool:
        return self.image.k_major and self.item_bytes == 2 and self.alignment == 16 and self.panel_rows >= 8
