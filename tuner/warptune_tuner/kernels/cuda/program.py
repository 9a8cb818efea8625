"""A program: the launches that one call makes, in the terms that the launcher understands."""

from dataclasses import dataclass
from typing import Any, Protocol

from warptune_schemas.formula import Formula, Length
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.views import Address, Linear, Stride


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded at each call. Axes run from the innermost; the first has no stride."""

    address: Address
    item_bytes: int
    extents: tuple[Linear, ...]
    strides: tuple[Linear | Stride, ...]
    box: tuple[int, ...]
    """For an im2col map, channels and pixels."""
    swizzle_bytes: int
    steps: tuple[int, ...] = ()
    """Read every nth element of each axis."""
    corners: tuple[int, ...] | None = None
    """Makes it an im2col map: the lower x, y and any z, then the upper ones, of the pixels visited."""
    rounds_to_tf32: bool = False
    promotion_bytes: int = 0
    remainder_axis: int = 0
    """If set, the box along this axis is what whole boxes leave of the call's extent."""


@dataclass(frozen=True)
class RowCount:
    """The call's size: m, or a convolution's batch."""


Parameter = Address | TensorMap | RowCount | Stride | Formula
"""The launcher works out a formula at each call, and passes it as an int64."""


@dataclass(frozen=True)
class Grid:
    """`blocks`, or with a dynamic size no more than `blocks_per_tile` for every `tile_rows` rows."""

    blocks: int
    tile_rows: int = 0
    blocks_per_tile: int = 0
    rows_per_size: int = 1
    needed: Length = None
    """With several sizes, the blocks that a call needs, if those may be fewer."""


@dataclass(frozen=True)
class Geometry:
    grid: Grid
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    blocks_per_sm: int = 1


@dataclass(frozen=True)
class Launch:
    function: Any
    """A TIRx PrimFunc with one argument for each parameter."""
    parameters: tuple[Parameter, ...]
    geometry: Geometry
    overlaps: bool
    """Whether the kernel waits for the one before it, and so may be launched early."""


@dataclass(frozen=True)
class Program:
    workload: Workload
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0
    header: str = ""
    """CUDA to put before the kernels."""
    strided: bool = False
    """Whether the kernels take the strides of `workload.strided` from the call, or need them dense."""


class GpuPlan(Protocol):
    def program(self) -> Program:
        """Write the kernels. This is where TVM is imported."""
