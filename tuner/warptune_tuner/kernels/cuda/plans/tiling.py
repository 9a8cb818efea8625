"""How the output is cut into tiles, and the tiles are shared among blocks.

The multiply has a tall side p, in blocks of 16 or 64, and a fine side q, in steps of 8. They are the
output's rows and columns, or with `swap` its columns and rows, which lets a small m take the fine side.
"""

import math
from dataclasses import dataclass

from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.program import Grid
from warptune_tuner.kernels.cuda.views import Image, Operand, ceil_div


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    swap: bool
    tile_p: int
    tile_q: int
    steps: int
    """Pipeline steps along the whole of k."""
    split_k: int = 1
    cluster_p: int = 1
    cluster_q: int = 1
    group: int = 1
    """Tiles along p that are visited before moving along q, so that a wave's operands fit L2."""
    patch_width: int = 0
    """If set, a tile's rows are a rectangle of pixels this wide, and not a run of them."""

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """Of p, then of q."""
        return (self.problem.b, self.problem.a) if self.swap else (self.problem.a, self.problem.b)

    @property
    def flipped(self) -> bool:
        """Whether the output is contiguous along p, across the pairs that a lane holds."""
        return self.swap != bool(self.problem.output.plane_rows)

    @property
    def store_bytes(self) -> int:
        """The widest store that stays within a tile's contiguous runs."""
        image, output = self.problem.a, self.problem.output
        if self.patch_width and output.plane_rows and isinstance(image, Image):
            return math.gcd(16, math.gcd(self.patch_width, image.x.outputs) * output.item_bytes)
        return output.vector_bytes

    @property
    def tile_rows(self) -> int:
        return self.tile_q if self.swap else self.tile_p

    @property
    def tile_columns(self) -> int:
        return self.tile_p if self.swap else self.tile_q

    @property
    def unit_rows(self) -> int:
        """Rows of a unit: the tiles that one cluster takes together."""
        return self.tile_rows * (self.cluster_q if self.swap else self.cluster_p)

    @property
    def unit_columns(self) -> int:
        return self.tile_columns * (self.cluster_p if self.swap else self.cluster_q)

    @property
    def patches(self) -> tuple[int, int]:
        """Down and across one image."""
        image = self.problem.a
        assert isinstance(image, Image)
        height = self.tile_rows // self.patch_width
        return ceil_div(image.y.outputs, height), ceil_div(image.x.outputs, self.patch_width)

    @property
    def max_rows(self) -> int:
        """With patches, this counts the pixels that hang over an image's edge."""
        if self.patch_width and isinstance(self.problem.a, Image):
            down, across = self.patches
            return self.problem.a.images * down * across * self.tile_rows
        return self.problem.max_m

    @property
    def unit_blocks(self) -> int:
        return self.cluster_p * self.cluster_q * self.split_k

    @property
    def row_units(self) -> int:
        return ceil_div(self.max_rows, self.unit_rows)

    @property
    def column_units(self) -> int:
        return ceil_div(self.problem.n, self.unit_columns)

    @property
    def units(self) -> int:
        return self.problem.batch * self.row_units * self.column_units

    def grid(self, most_units: int) -> Grid:
        blocks = min(self.units, most_units) * self.unit_blocks
        if not self.problem.dynamic:
            return Grid(blocks)
        return Grid(blocks, self.unit_rows, self.problem.batch * self.column_units * self.unit_blocks)

    def objection(self, device: Device) -> str | None:
        """Why this tiling is illegal, or does just what another does."""
        if self.split_k > self.steps:
            return "more splits than steps of k"
        if max(self.units * self.unit_blocks, self.max_rows, self.steps * self.split_k) > MAX_EXTENT:
            return "too many tiles for 32-bit indices"
        if self.problem.repacks and (objection := _copy_objection(self.problem, device)):
            return objection
        if self.group > 1 and min(self.row_units, self.column_units) == 1:
            return "a single line of tiles has one order"
        if self.group >= 2 * (self.column_units if self.swap else self.row_units):
            return "the group is larger than the output"
        return None


def _copy_objection(problem: Problem, device: Device) -> str | None:
    """A copy is padded, and has a row for every input pixel, so it can outgrow the workload's own limits."""
    rows = problem.batch * max(job.rows for job in problem.repacks)
    if max(rows, problem.b.taps * problem.pitch) > MAX_EXTENT:
        return "a repacked operand is too large for 32-bit indices"
    if 2 * problem.workspace_bytes + problem.tensor_bytes > device.memory_bytes:
        return "the workspace would take over half of the free memory"
    return None
