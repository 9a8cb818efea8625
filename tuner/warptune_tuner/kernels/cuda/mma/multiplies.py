"""The ways in which `wgmma` multiplies a stage: each one's knobs, registers and cycles.

`mma/wgmma.py` has the code of each. Nothing here imports TVM.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.weights import WeightLayout
from warptune_tuner.kernels.cuda.load.layout import KBlocks, is_widened
from warptune_tuner.kernels.cuda.load.scale_stage import has_wide_scales, scale_stage
from warptune_tuner.kernels.cuda.load.weight_stage import (
    dequantising_cycles,
    held_registers,
    looks_ahead,
    weight_objection,
)
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import Quantised

_INTEGER_WIDTHS = (8, 16, 24, *range(32, 257, 16))
_WEIGHT_KNOBS: Knobs = {
    "swap": (True,),
    "tile_k_bytes": (256, 512, 1024),
    "consumers": (1, 2, 3, 4),
    "cluster_q": (1,),
    "promotion_bytes": (128,),
    "k_steps": (2, 4, 8),
    "prefetch": (0, 4, 8, 16, 32, 64),
}


@dataclass(frozen=True)
class Multiply:
    """Both operands are read from shared memory."""

    tiling: Tiling
    k_blocks: KBlocks
    knobs: Mapping[str, Any] = field(hash=False)

    @classmethod
    def own_knobs(cls, problem: Problem) -> Knobs:
        """Return the knobs that it adds to the template's, or narrows."""
        return {"tile_q": _INTEGER_WIDTHS} if dtypes.is_integer(problem.dtype) else {}

    @property
    def packs_a(self) -> bool:
        """Whether A's 4-bit values stay packed in shared memory."""
        return False

    def objection(self) -> str | None:
        """Return why a simpler schedule does the same."""
        return None

    def registers(self, blocks: int) -> int | Rejected:
        """Return what a consumer's thread holds for its `blocks` of 64 rows."""
        return blocks * self.tiling.tile_n // 2

    def step_cycles(self, is_alone: bool) -> float:
        """`is_alone` says that no other consumer multiplies while this one waits."""
        return self._cycles_at(self._instruction_cycles) + (50 if is_alone else 15)

    @property
    def _instruction_cycles(self) -> float:
        # Half a cycle for each of a multiply's N, but no less than to read its operands from shared memory.
        return max(self.tiling.tile_n / 2, 16 + self.tiling.tile_n / 4)

    def _cycles_at(self, each: float) -> float:
        return self.tiling.tile_m // 64 * self.k_blocks.count * self.k_blocks.line_bytes // 32 * each


class PromotingMultiply(Multiply):
    """fp8: each k block is summed in a second accumulator, and added in float32 with any block scales."""

    @classmethod
    def own_knobs(cls, problem: Problem) -> Knobs:
        if not problem.scales:
            return {}
        wide = {"wide_scales": (False, True)} if has_wide_scales(problem) else {}
        return {"tile_k_bytes": (128, 256, 512), "share_partial": (False, True), **wide}

    @property
    def shares_partial(self) -> bool:
        """Whether a consumer's blocks take turns in one second accumulator, which lets a wider tile fit."""
        return bool(self.knobs.get("share_partial"))

    def registers(self, blocks: int) -> int | Rejected:
        if self.shares_partial and blocks == 1:
            return Rejected("one block has nothing to share its partial sums with")
        needed = (blocks + 1) * self.tiling.tile_n // 2
        if scales := scale_stage(self.tiling, 1):
            # Given the chance, ptxas starts a block's multiply before it has scaled all the last one's sums.
            overlaps = blocks > 1 and not self.shares_partial
            needed += scales.registers(blocks, self.tiling.tile_n // 8) + 16 * overlaps
        return needed

    def step_cycles(self, is_alone: bool) -> float:
        spared = self.tiling.tile_rows / 8 if self.knobs.get("wide_scales") else 0
        return self._cycles_at(self._instruction_cycles) * (1.6 if is_alone else 1.1) + 60 - spared


class WideningMultiply(Multiply):
    """4-bit values are multiplied as bytes. A is widened in shared memory or in registers."""

    @classmethod
    def own_knobs(cls, problem: Problem) -> Knobs:
        return {
            "tile_q": _INTEGER_WIDTHS,
            "tile_k_bytes": (128,),
            "consumers": (1, 2),
            "cluster_p": (1,),
            "cluster_q": (1,),
            "blocks_per_sm": (1,),
            "promotion_bytes": (128,),
            "widen": ("shared", "registers"),
        }

    @property
    def packs_a(self) -> bool:
        return bool(self.knobs["widen"] == "registers")

    def registers(self, blocks: int) -> int:
        return blocks * self.tiling.tile_n // 2 + 16 * blocks * self.packs_a

    def step_cycles(self, is_alone: bool) -> float:
        return max(self._cycles_at(self._instruction_cycles) * (1.1 if self.packs_a else 1.4), 700)


class DequantisingMultiply(Multiply):
    """A is quantised weights, which are dequantised into registers."""

    @classmethod
    def own_knobs(cls, problem: Problem) -> Knobs:
        return _WEIGHT_KNOBS

    @property
    def k_steps(self) -> int:
        """The multiplies that are dequantised for together, and committed as a group."""
        return int(self.knobs["k_steps"])

    @property
    def _weights(self) -> WeightLayout:
        assert isinstance(self.tiling.problem.b, Quantised)
        return self.tiling.problem.b.layout

    def objection(self) -> str | None:
        return weight_objection(self.tiling, self.knobs["prefetch"])

    def registers(self, blocks: int) -> int | Rejected:
        # Else a step would dequantise into the registers that the last one's multiplies still read.
        if self.knobs["tile_k_bytes"] // 32 * blocks // self.k_steps % 2:
            return Rejected("a step needs an even number of groups of multiplies")
        packed = held_registers(self._weights) * (1 + looks_ahead(self.tiling))
        return blocks * self.tiling.tile_n // 2 + 8 * self.k_steps + packed

    def step_cycles(self, is_alone: bool) -> float:
        shorter, longer = sorted((self.tiling.tile_n / 2, dequantising_cycles(self._weights)))
        each = longer + shorter * 0.2 + 24 * is_alone / self.k_steps
        return self._cycles_at(each) + (50 if is_alone else 15)


def multiply_for(problem: Problem) -> type[Multiply]:
    if isinstance(problem.b, Quantised):
        return DequantisingMultiply
    if is_widened(problem.dtype):
        return WideningMultiply
    return PromotingMultiply if dtypes.is_fp8(problem.dtype) else Multiply
