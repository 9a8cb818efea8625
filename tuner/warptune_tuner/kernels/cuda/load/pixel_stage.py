"""How `Pixels` lie in a stage: in panels that have a line of channels for each pixel."""

from dataclasses import dataclass

from warptune_tuner.kernels.pixels import BLOCK_PIXELS, PATCH_SIDE, Pixels
from warptune_tuner.kernels.views import ceil_div, round_up


@dataclass(frozen=True)
class PixelStage:
    """One k block of a tile. Each of TMA's boxes is a panel, or in a patch a whole filter column's.

    The taps of a column read the same lines of a patch, each a little lower, so those are loaded once.
    """

    pixels: Pixels
    rows: int

    @property
    def line_bytes(self) -> int:
        return self.pixels.panel_rows * self.pixels.item_bytes

    @property
    def box_panels(self) -> int:
        return self.pixels.image.y.taps if self.pixels.in_patches else 1

    @property
    def boxes(self) -> int:
        return ceil_div(self.rows, self.box_panels * self.pixels.panel_rows)

    @property
    def patch_lines(self) -> int:
        y = self.pixels.image.y
        return (PATCH_SIDE - 1) * y.stride + y.span

    @property
    def box_bytes(self) -> int:
        return (PATCH_SIDE * self.patch_lines if self.pixels.in_patches else BLOCK_PIXELS) * self.line_bytes

    @property
    def size(self) -> int:
        return round_up(self.boxes * self.box_bytes, 1024)

    @property
    def panel_stride(self) -> int:
        if self.box_panels == 1:
            return self.box_bytes
        return self.pixels.image.y.dilation * PATCH_SIDE * self.line_bytes

    @property
    def eight_stride(self) -> int:
        """From eight pixels of k to the next eight."""
        return 8 * self.line_bytes * (self.pixels.image.y.stride if self.pixels.in_patches else 1)

    def objection(self, sharers: int) -> str | None:
        image = self.pixels.image
        if not self.pixels.transposable or self.line_bytes < 32:
            return "TMA cannot address these pixels"
        if image.taps > 1 and self.rows % self.pixels.panel_rows:
            return "a tile must hold whole panels"
        if not self.pixels.in_patches:
            return None
        if self.box_panels > 1 and self.rows != self.box_panels * self.pixels.panel_rows:
            return "a tile of patches is one filter column"
        fits = sharers == 1 and image.x.stride <= 8 and self.patch_lines <= 256
        return None if fits else "TMA cannot load this patch"
