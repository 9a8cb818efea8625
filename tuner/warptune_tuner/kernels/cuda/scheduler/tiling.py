"""How the output is cut into tiles, and the tiles are shared among blocks.

M and N are the modes of the multiply instruction: M comes in blocks of 16 or 64, and N in steps of 8. They
are the output's rows and columns, or with `swap` its columns and rows, which lets a few rows take N.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.formula import Length, divisor
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.program import Grid
from warptune_tuner.kernels.views import Image, Linear, Operand, ceil_div, round_up


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    swap: bool
    tile_m: int
    tile_n: int
    steps: int
    """Pipeline steps along the whole of k."""
    split_k: int = 1
    cluster_m: int = 1
    cluster_n: int = 1
    group: int = 1
    """Tiles along M that are visited before moving along N, so that a wave's operands fit L2."""
    patch_width: int = 0
    """If set, a tile's rows are a rectangle of pixels this wide, and not a run of them."""
    multicasts: bool = True
    """Whether a cluster's blocks share their loads. One that only holds whole rows need not."""

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """The instruction's A, then its B."""
        return (self.problem.b, self.problem.a) if self.swap else (self.problem.a, self.problem.b)

    @property
    def flipped(self) -> bool:
        """Whether the output is contiguous along M, across the pairs that a lane holds."""
        return self.swap != bool(self.problem.output.plane_rows)

    @property
    def store_bytes(self) -> int:
        """The widest store that stays within a tile's contiguous runs."""
        image, output = self.problem.a, self.problem.output
        if self.patch_width and output.plane_rows and isinstance(image, Image):
            return math.gcd(16, math.gcd(self.patch_width, divisor(image.x.outputs)) * output.item_bytes)
        return output.vector_bytes

    @property
    def tile_rows(self) -> int:
        return self.tile_n if self.swap else self.tile_m

    @property
    def tile_columns(self) -> int:
        return self.tile_m if self.swap else self.tile_n

    @property
    def cluster_rows(self) -> int:
        """Of a cluster tile: the tiles that one cluster takes together."""
        return self.tile_rows * (self.cluster_n if self.swap else self.cluster_m)

    @property
    def cluster_columns(self) -> int:
        return self.tile_columns * (self.cluster_m if self.swap else self.cluster_n)

    @property
    def patches(self) -> tuple[Length, Length]:
        """Down and across one plane."""
        image = self.problem.a
        assert isinstance(image, Image)
        height = self.tile_rows // self.patch_width
        return ceil_div(image.y.outputs, height), ceil_div(image.x.outputs, self.patch_width)

    @cached_property
    def rows(self) -> Linear:
        """With patches, this counts the pixels that hang over an image's edge."""
        if self.patch_width and isinstance(self.problem.a, Image):
            return self.problem.a.planes * (math.prod(self.patches) * self.tile_rows)
        return self.problem.a.rows

    @cached_property
    def max_rows(self) -> int:
        """With several sizes, of the call that is timed."""
        return self.problem.sizes.usual(self.rows.at(self.problem.max_size))

    @cached_property
    def most_rows(self) -> int:
        return self.problem.sizes.most(self.rows.at(self.problem.max_size))

    @property
    def output_block_rows(self) -> int:
        """What is left along M of a warp's 16-row block, once a gate has paired its sums."""
        return 16 // self.problem.sums_per_output if self.swap else 16

    def output_fragments(self, fragments: int) -> int:
        """Likewise, along N."""
        return fragments if self.swap else fragments // self.problem.sums_per_output

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @cached_property
    def row_clusters(self) -> int:
        """With groups, the usual number."""
        if groups := self.problem.groups:
            return groups.usual_tiles(self.max_rows, self.cluster_rows)
        return ceil_div(self.max_rows, self.cluster_rows)

    @cached_property
    def column_clusters(self) -> int:
        return ceil_div(self.problem.n, self.cluster_columns)

    @cached_property
    def cluster_tiles(self) -> int:
        return self.problem.products * self.row_clusters * self.column_clusters

    @property
    def most_cluster_tiles(self) -> int:
        if groups := self.problem.groups:
            return groups.most_tiles(self.max_rows, self.cluster_rows) * self.column_clusters
        return self.problem.products * ceil_div(self.most_rows, self.cluster_rows) * self.column_clusters

    @property
    def table_entries(self) -> int:
        """In shared memory, of 8 bytes each: the tiles and the rows before each group."""
        groups = self.problem.groups
        return round_up(groups.count, 32) + 2 if groups and not groups.by_row else 0

    def grid(self, most_clusters: int) -> Grid:
        blocks = min(self.most_cluster_tiles, most_clusters) * self.cluster_size
        if self.problem.groups or not self.problem.dynamic:
            return Grid(blocks)
        abreast = self.problem.products * self.column_clusters * self.cluster_size
        if not self.rows.per_m:
            return Grid(blocks, needed=ceil_div(self.rows.base, self.cluster_rows) * abreast)
        return Grid(blocks, self.cluster_rows, abreast, self.rows.per_m)

    def objection(self, device: Device) -> str | None:
        """Why this tiling is illegal, or does just what another does."""
        phases = self.problem.phases
        least_steps = max(1, self.steps * phases.least_taps // phases.most_taps) if phases else self.steps
        if self.split_k > least_steps:
            return "more splits than steps of k"
        if (
            max(self.most_cluster_tiles * self.cluster_size, self.most_rows, self.steps * self.split_k)
            > MAX_EXTENT
        ):
            return "too many tiles for 32-bit indices"
        if self.problem.repacks and (objection := _copy_objection(self.problem, device)):
            return objection
        if self.group > 1 and min(self.row_clusters, self.column_clusters) == 1:
            return "a single line of tiles has one order"
        if self.group >= 2 * (
            self.column_clusters if self.swap and not self.problem.groups else self.row_clusters
        ):
            return "the group is larger than the output"
        return None


def _copy_objection(problem: Problem, device: Device) -> str | None:
    """A copy is padded, and has a row for every input pixel, so it can outgrow the workload's own limits."""
    rows = max(job.batches * problem.sizes.most(job.rows) for job in problem.repacks)
    if max(rows, problem.b.taps * problem.pitch) > MAX_EXTENT:
        return "a repacked operand is too large for 32-bit indices"
    if 2 * problem.workspace_bytes + problem.workload.tensor_bytes > device.memory_bytes:
        return "the workspace would take over half of the free memory"
    return None
