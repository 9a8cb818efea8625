"""What each main loop needs to know of a plan. Nothing here imports TVM."""

from dataclasses import dataclass

from warptune_tuner.kernels.cuda.cost import Costed
from warptune_tuner.kernels.cuda.load.layout import KBlocks, OperandLayout
from warptune_tuner.kernels.cuda.load.prefetch import Prefetch
from warptune_tuner.kernels.cuda.load.scale_stage import ScaleStage
from warptune_tuner.kernels.cuda.load.weight_stage import WeightStage
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.views import Address, round_up

BARRIER_BYTES = 512
DIRECT_BLOCK_BYTES = 64
"""What a quad of lanes loads from one row at once."""


@dataclass(frozen=True)
class Roles:
    """The warps of a block: consumer warpgroups first, then the producer."""

    consumers: int
    pingpong: bool
    """Consumers take whole tiles in turn, so that one's epilogue hides behind the other's multiply."""
    blocks: int
    """64-row multiplies for each consumer."""
    producer_warps: int
    registers: int
    register_split: tuple[int, int] | None
    """For `setmaxnreg`: the producer's share and a consumer's."""

    @property
    def math_warps(self) -> int:
        return 4 * self.consumers

    @property
    def threads(self) -> int:
        return 32 * (self.math_warps + self.producer_warps)


@dataclass(frozen=True)
class SharedLayout:
    """Offsets in shared memory. The pipeline's stages come first."""

    staging_at: int
    reduction_at: int
    barriers_at: int
    table_bytes: int = 0

    @property
    def table_at(self) -> int:
        return self.barriers_at + BARRIER_BYTES

    @property
    def total_bytes(self) -> int:
        return self.table_at + self.table_bytes


@dataclass(frozen=True)
class WarpSpecialized(Costed):
    roles: Roles
    k_blocks: KBlocks
    layouts: tuple[OperandLayout, OperandLayout]
    promotion_bytes: int
    shared: SharedLayout
    prefetch: int = 0
    scales: ScaleStage | None = None
    plain_prefetch: Prefetch | None = None
    prefetches_rows: bool = False


@dataclass(frozen=True)
class Warps:
    """A block's warps along M, N and K, and each one's 16-row blocks and 8-wide fragments."""

    m: int
    n: int
    k: int
    blocks: int
    fragments: int

    @property
    def threads(self) -> int:
        return 32 * self.m * self.n * self.k

    @property
    def accumulator_bytes(self) -> int:
        """Of one warp."""
        return self.blocks * self.fragments * 512


@dataclass(frozen=True)
class Multistage(Costed):
    warps: Warps
    staged: bool
    tile_k_bytes: int
    staging_at: int
    partials: Address | None
    """Where a split k leaves its sums for a second launch to add."""
    streaming: bool = False
    """Direct loads pass L1 by, which is quicker unless warps share rows."""
    weights: WeightStage | None = None
    scales: ScaleStage | None = None

    @property
    def table_at(self) -> int:
        return self.cost.geometry.shared_bytes - 8 * self.cost.tiling.table_entries

    @property
    def a_bytes(self) -> int:
        """In a stage."""
        return a_stage_bytes(self.cost.tiling, self.tile_k_bytes, self.weights)


def a_stage_bytes(tiling: Tiling, tile_k_bytes: int, weights: WeightStage | None) -> int:
    return round_up(weights.size, 128) if weights else tiling.tile_m * tile_k_bytes


def with_scales(operand_bytes: int, scales: ScaleStage | None, alignment: int) -> int:
    """A stage's size. Its scales follow its operands."""
    return round_up(operand_bytes + scales.size, alignment) if scales else operand_bytes
