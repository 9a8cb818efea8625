"""How the CPU template cuts a product into blocks, and the scratch memory that they take."""

from dataclasses import dataclass
from typing import ClassVar

from warptune_schemas.device import Device
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.lowering import is_one_product, lower, lowering_of
from warptune_tuner.kernels.views import ceil_div, round_up

LINE_WORDS = 16
"""32-bit words in a cache line."""


def layers(workload: Workload) -> tuple[tuple[int, int], ...]:
    """(n, k) of each product. int1 is multiplied a word at a time, so its k counts words."""
    if several := lowering_of(workload).layers:
        return several.shapes(workload)
    gemm = lower(workload)
    return ((gemm.n, gemm.b.depth if gemm.bit_op else gemm.k),)


@dataclass(frozen=True)
class Blocking:
    workload: Workload
    device: Device
    rows: int
    vectors: int
    lanes: int
    tile_m: int
    tile_n: int
    tile_k: int
    threads: int

    strided: ClassVar[bool] = True
    """Whether the program reads the strides that the launcher leaves at the start of its scratch."""

    @property
    def columns(self) -> int:
        """The width of the register tile."""
        return self.vectors * self.lanes

    @property
    def a_stride(self) -> int:
        # One more line keeps the rows of a register tile out of the same cache set.
        return self.tile_k + LINE_WORDS

    @property
    def scratch_words(self) -> dict[str, int]:
        """A thread's copy of the strides, then its panels."""
        sizes = {
            "strides": 8 * (len(self.workload.inputs) + 1) * bool(self.workload.strided),
            "a": self.tile_m * self.a_stride,
            "b": self.tile_k * self.tile_n,
            "sums": self.tile_m * self.tile_n,
        }
        if several := lowering_of(self.workload).layers:
            sizes |= {
                name: self.tile_m * words for name, words in several.scratch_words(self.workload).items()
            }
        sizes["row_scales"] = self.tile_m * self.workload.quantises_rows
        return {name: round_up(words, LINE_WORDS) for name, words in sizes.items()}

    @property
    def scratch_bytes(self) -> int:
        return 4 * sum(self.scratch_words.values())

    @property
    def blocks_n(self) -> int:
        """A thread that feeds a further product or output needs whole rows, so it shares no columns out."""
        gemm = lower(self.workload)
        takes_rows = not is_one_product(self.workload) or gemm.further or gemm.column_groups or gemm.rotary
        return 1 if takes_rows else ceil_div(gemm.n, self.tile_n)

    @property
    def blocks(self) -> int:
        batch, m, _, _ = self.workload.extents
        if not is_one_product(self.workload):
            return ceil_div(self.workload.max_size, self.tile_m)
        if groups := lower(self.workload).groups:
            return groups.usual_tiles(m, self.tile_m) * self.blocks_n
        return batch * ceil_div(m, self.tile_m) * self.blocks_n
