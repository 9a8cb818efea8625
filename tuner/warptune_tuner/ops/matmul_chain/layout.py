"""Where a chain's layers lie in shared memory and in a warp's registers."""

from dataclasses import dataclass

from warptune_schemas import dtypes
from warptune_schemas.workload import MatmulChain
from warptune_tuner.kernels.cuda.cost import Costed
from warptune_tuner.kernels.views import Matrix


@dataclass(frozen=True)
class Layer:
    weights: Matrix
    width: int
    k: int
    k_blocks: int
    fragments: int
    scales_at: int
    weights_at: int | None
    """In shared memory; or None if there is no room, and warps read them from L2 instead."""
    rolled: bool
    """Whether it is a loop. The compiler's time grows with the square of a straight run of code."""


@dataclass(frozen=True)
class ChainLayout(Costed):
    chain: MatmulChain
    blocks: int
    """16-row blocks of a warp."""
    lane_bytes: int
    """The consecutive bytes of k that a lane holds in each k block."""
    layers: tuple[Layer, ...]

    @property
    def lane_values(self) -> int:
        return self.lane_bytes * 8 // dtypes.BITS[self.chain.dtype]
