"""A plan's estimate and its features, from the cycles that one step of keys takes, as fitted on an H200."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from warptune_tuner.kernels.cuda.arch import rates, usable_sms
from warptune_tuner.kernels.cuda.cost import LATENCY_US, LAUNCH_US, TRIGGERS
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.attention.layout import Layout, MmaLayout, WgmmaLayout

_SM_BYTES_PER_CYCLE = 45
_SOFTMAX_CYCLES_PER_KEY = 5.8
"""For 16 rows on a quarter of an SM, whose four exponentials in a cycle would allow 4."""
_STEP_CYCLES, _TILE_CYCLES = 320, 800
"""The waits that one warp meets in every step, and at the start and the end of a row tile."""
_REFILL_CYCLES = 2000
"""Between row tiles, if the next one's queries cannot be loaded before the last one is stored."""
_RAMP_STEPS = 0.35
"""How long an SM is underused as a row tile starts and ends."""
_EXPOSED = 0.3
"""The share of a warp's softmax that delays its multiplies if it has neither neighbours nor overlap."""
_COLD_START_US, _PREFETCH_DELAY = 1.4, 0.6
"""A prefetch saves the first, but delays the previous kernel by this share of its own time."""


def _soft_maximum(*limits: float) -> float:
    """Limits overlap imperfectly, so this ranks better than the largest alone."""
    return float(sum(limit**4 for limit in limits) ** 0.25)


@dataclass(frozen=True)
class AttentionPlan:
    layout: WgmmaLayout | MmaLayout
    registers: int
    multiply_cycles: float
    """That a quarter of an SM takes for both products of 16 rows in one step."""
    overlap: float
    """The share of its multiplies during which a warp takes a softmax of its own."""

    @cached_property
    def _terms(self) -> dict[str, float]:
        layout: Layout = self.layout
        tiling, geometry, peak = layout.tiling.usual, layout.geometry, rates(layout.device)
        workload, sms = tiling.workload, usable_sms(layout.device, geometry.cluster)
        work = tiling.work
        together = min(geometry.blocks_per_sm, ceil_div(work, sms))
        steps, waves = float(tiling.most_steps), float(ceil_div(work, sms))
        if workload.causal and waves > 1:
            share = 1 - workload.visible_keys / workload.lengths[1] / 2
            steps, waves = (
                min(steps, steps * share + 0.5),
                work / sms + (0.2 if tiling.longest_first else 0.6),
            )
        depth = ceil_div(tiling.rows, 64)
        softmax = _SOFTMAX_CYCLES_PER_KEY * tiling.tile_n + 60 + workload.head_dim / 2 * (not layout.lazy)
        alone = softmax + self.multiply_cycles * (1 - self.overlap) + _STEP_CYCLES
        alone *= getattr(layout, "blocks", 1)
        late = LATENCY_US * peak.clock_mhz / (layout.stages - 1 or 0.5)
        restart = _RAMP_STEPS * alone + _REFILL_CYCLES * (layout.query_stages == 1 and waves > together)
        exposed = _EXPOSED * min(softmax, self.multiply_cycles) * (not self.overlap)
        rounds, step_us = max(1, waves / together), steps / peak.clock_mhz
        ahead = min(getattr(layout, "prefetch_steps", 0), steps)
        prefetched = min(workload.moved_bytes, min(work, sms * together) * ahead * 2 * tiling.key_bytes)
        partial_bytes = 2 * (tiling.workspace_bytes - tiling.partials.offset)
        return {
            "tensor_us": waves * step_us * (depth * (self.multiply_cycles + 50) + exposed / together)
            + rounds * restart / together / peak.clock_mhz,
            "softmax_us": waves * step_us * depth * softmax,
            "latency_us": rounds * step_us * max(alone, late * (steps > layout.stages)),
            "sm_load_us": waves * step_us * 2 * tiling.key_bytes / _SM_BYTES_PER_CYCLE,
            "dram_us": workload.moved_bytes / peak.dram_bytes_per_us,
            "epilogue_us": (min(alone, 1500) + _TILE_CYCLES) / peak.clock_mhz,
            "reduction_us": 0.3 * tiling.in_cluster + tiling.cluster_bytes / 13 / peak.clock_mhz,
            "extra_us": LAUNCH_US * (tiling.merges_later + bool(workload.mask))
            + partial_bytes / peak.dram_bytes_per_us,
            "prefetch_us": _PREFETCH_DELAY * prefetched / peak.dram_bytes_per_us if ahead else _COLD_START_US,
            "waves": work / sms,
            "wave_fill": work / (ceil_div(work, sms) * layout.device.cores),
            "together": together,
            "steps": steps,
        }

    @cached_property
    def estimate_us(self) -> float:
        terms = self._terms
        limits = (terms[f"{name}_us"] for name in ("tensor", "softmax", "latency", "sm_load", "dram"))
        serial = sum(terms[f"{name}_us"] for name in ("epilogue", "reduction", "extra", "prefetch"))
        return _soft_maximum(*limits) + serial

    def features(self) -> Mapping[str, float]:
        layout, tiling, total = self.layout, self.layout.tiling.usual, self.estimate_us
        heads, queries, _, _ = tiling.workload.extents
        covered = tiling.row_tiles * tiling.tile_m * tiling.key_tiles * tiling.tile_n
        shares = {
            name.replace("_us", "_share"): value / total if name.endswith("_us") else value
            for name, value in self._terms.items()
        }
        return shares | {
            "tile_fill": heads * queries * tiling.workload.visible_keys / covered,
            "cluster": layout.geometry.cluster,
            "threads": layout.geometry.threads,
            "registers": self.registers,
            "shared_bytes": layout.geometry.shared_bytes,
            "stages_to_steps": layout.stages / self._terms["steps"],
            "bytes_in_flight": 2 * layout.stages * tiling.key_bytes * self._terms["together"],
            "trigger": TRIGGERS.index(layout.trigger),
        }

    def program(self) -> Program:
        from warptune_tuner.ops.attention.mma_kernel import mma_program
        from warptune_tuner.ops.attention.wgmma_kernel import wgmma_program

        return (
            wgmma_program(self.layout) if isinstance(self.layout, WgmmaLayout) else mma_program(self.layout)
        )
