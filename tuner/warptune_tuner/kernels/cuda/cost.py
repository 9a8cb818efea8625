"""One account of a plan's work, from which come its estimate and the cost model's features."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.formula import Formula
from warptune_tuner.kernels.cuda.arch import occupancy, rates, usable_sms
from warptune_tuner.kernels.cuda.epilogue.layout import STORES, Store
from warptune_tuner.kernels.cuda.problem import Problem
from warptune_tuner.kernels.cuda.program import Geometry
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.views import Image, ceil_div

TRIGGERS = ("start", "ready", "loaded")
"""When the next kernel may launch: at once, when the previous one has ended, or after our last load."""

LAUNCH_US = 1.3
LATENCY_US = 0.7
_SM_BYTES_PER_CYCLE = 68
_L2_BYTES_PER_SM_CYCLE = 40
_CLUSTER_BYTES_PER_CYCLE = 13
FAMILIES = ("wgmma", "mma", "mma_direct", "chain", "stencil", "strips")


def triggers(device: Device) -> tuple[str, ...]:
    """Before sm_90 no kernel starts early, so there is nothing to choose."""
    return TRIGGERS if device.capability >= 90 else TRIGGERS[1:2]


def floor_features(problem: Problem, device: Device, estimate_us: float) -> dict[str, float]:
    """The roofline, and how near an estimate comes to it."""
    peak = rates(device)
    math_floor = problem.workload.flops / 2 / peak.macs_per_us(problem.dtype, device.cores)
    memory_floor = problem.tensor_bytes / peak.dram_bytes_per_us
    return {
        "floor_us": max(math_floor, memory_floor),
        "math_to_memory": math_floor / memory_floor,
        "estimate_to_floor": estimate_us / (LAUNCH_US + max(math_floor, memory_floor)),
    }


def _row_quantiser_us(problem: Problem, device: Device) -> float:
    """It reads two bytes of each value and writes one, whatever the schedule."""
    if not problem.quantise_rows:
        return 0.0
    return LAUNCH_US + 3 * problem.max_m * problem.k / rates(device).dram_bytes_per_us


@dataclass(frozen=True)
class Cost:
    family: str
    device: Device
    tiling: Tiling
    geometry: Geometry
    store: Store
    trigger: str
    registers: int
    math_warps: int
    stages: int
    step_bytes: float
    """What a block receives in one step."""
    step_l2_bytes: float
    """What it reads from L2 for that, which multicast shares."""
    step_cycles: float
    """Of the multiply, or of the instructions that load its operands if they take longer."""
    hides_epilogue: bool = False
    extra_launches: int = 0
    step_request_cycles: float = 0
    """To request a step's rows, where that may take longer than receiving them."""

    @cached_property
    def _terms(self) -> dict[str, float]:
        tiling, geometry, problem = self.tiling, self.geometry, self.tiling.problem
        peak = rates(self.device)
        sms = usable_sms(self.device, geometry.cluster)
        tiles = tiling.cluster_tiles * tiling.cluster_size
        steps: float = ceil_div(tiling.steps, tiling.split_k)
        fits = occupancy(self.device, geometry.threads, geometry.shared_bytes, self.registers)
        waves = ceil_div(tiles, sms)
        if phases := problem.phases:
            steps = max(1, steps * phases.mean_taps(waves) / phases.most_taps)
        blocks = min(tiles, geometry.grid.blocks)
        together = min(fits, ceil_div(blocks, sms))
        rounds = ceil_div(waves, together)

        elements = min(tiling.tile_rows, problem.usual_m) * min(tiling.tile_columns, problem.n)
        per_element = 2 + sum(STEPS[step].cost for step in problem.steps)
        last = problem.further or problem.column_groups or problem.rotary
        per_element += STEPS[problem.workload.steps[-1]].cost if last else 0
        per_element -= STEPS["residual"].cost * self.store.stages_residual
        narrow = 16 / self.store.vector_bytes if self.store.kind == "direct" else 1
        store_cycles = elements * problem.output.item_bytes / 52 * narrow**0.35
        epilogue = max(elements * per_element / min(128, 32 * self.math_warps), store_cycles) / peak.clock_mhz
        epilogue /= min(tiling.split_k, self.math_warps)
        splits, received = tiling.split_k, 0.0
        if splits > 1 and geometry.cluster > 1:
            received = tiling.tile_m * tiling.tile_n * 4 * (splits - 1) / min(splits, self.math_warps)
        # A block that does not persist starts with an empty pipeline.
        restarts = ceil_div(blocks, sms * together) - 1
        load_cycles = max(self.step_bytes / _SM_BYTES_PER_CYCLE, self.step_request_cycles)
        return {
            "tensor_us": waves * steps * self.step_cycles / peak.clock_mhz,
            "sm_load_us": waves * steps * load_cycles / peak.clock_mhz,
            "l2_us": tiles * steps * self.step_l2_bytes / _L2_BYTES_PER_SM_CYCLE / sms / peak.clock_mhz,
            "dram_us": self._dram_bytes(sms * together) / peak.dram_bytes_per_us,
            "latency_us": rounds * max(0, steps - self.stages) * LATENCY_US / max(1, self.stages - 1),
            "epilogue_us": epilogue * (1 if self.hides_epilogue or together > 1 else waves),
            "reduction_us": waves * received / _CLUSTER_BYTES_PER_CYCLE / peak.clock_mhz,
            "restart_us": restarts * LATENCY_US,
            "extra_us": self.extra_launches * 1.5 * LAUNCH_US
            + 2 * problem.copy_bytes / peak.dram_bytes_per_us,
            "waves": tiles / sms,
            "wave_fill": tiles / (waves * self.device.cores),
            "occupancy": fits,
            "together": together,
            "steps": steps,
        }

    def _dram_bytes(self, resident: int) -> float:
        """Every tensor once, or more where operands outgrow L2 and each wave reads its own again."""
        tiling, problem = self.tiling, self.tiling.problem
        a_bytes: float
        a_bytes, b_bytes = problem.max_m * problem.k_bytes, problem.n * problem.k_bytes * problem.b_share
        clusters_m, clusters_n = tiling.row_clusters, tiling.column_clusters
        if tiling.swap:
            a_bytes, b_bytes, clusters_m, clusters_n = b_bytes, a_bytes, clusters_n, clusters_m
        wave = max(1, resident // tiling.cluster_size)
        if clusters_m * clusters_n <= wave or isinstance(problem.a, Image) or problem.groups:
            return problem.tensor_bytes
        tall = min(clusters_m, max(tiling.group, wave / clusters_n))
        kept = self.device.l2_bytes / 3
        again = b_bytes * (clusters_m / tall - 1) if b_bytes > kept else 0
        again += a_bytes * max(0, clusters_n * tall / wave - 1) if a_bytes * tall / clusters_m > kept else 0
        return problem.tensor_bytes + problem.batch * again

    @cached_property
    def estimate_us(self) -> float:
        terms = self._terms
        # Limits overlap imperfectly, so a soft maximum ranks better than the largest alone.
        limits = (terms[name] for name in ("tensor_us", "sm_load_us", "l2_us", "dram_us", "latency_us"))
        main = math.sqrt(math.sqrt(sum(limit**4 for limit in limits)))
        clustered = 0.1 * (self.geometry.cluster > 1)
        serial = sum(terms[name] for name in ("epilogue_us", "reduction_us", "restart_us", "extra_us"))
        return LAUNCH_US + clustered + main + serial

    @cached_property
    def shape_factor(self) -> float:
        """The mean time over images of the timed one's size, as a multiple of its time.

        Patches that just fill a wave on one image hang over another's edges, and spill into a second wave.
        """
        tiling, rows = self.tiling, self.tiling.rows.base
        if not isinstance(rows, Formula):
            return 1.0
        sms, abreast = (
            usable_sms(self.device, self.geometry.cluster),
            tiling.cluster_tiles // tiling.row_clusters,
        )
        tiles = np.ceil(tiling.problem.sizes.among_peers(rows) / tiling.cluster_rows) * abreast
        waves = np.ceil(tiles * tiling.cluster_size / sms) / ceil_div(
            tiling.cluster_tiles * tiling.cluster_size, sms
        )
        fixed_share = LAUNCH_US / self.estimate_us
        return float(np.exp(np.log(fixed_share + (1 - fixed_share) * waves).mean()))

    def features(self) -> dict[str, float]:
        tiling, geometry, problem, total = self.tiling, self.geometry, self.tiling.problem, self.estimate_us
        covered = tiling.row_clusters * tiling.cluster_rows * tiling.column_clusters * tiling.cluster_columns
        kind = self.store.kind
        shares = {
            name.replace("_us", "_share"): value / total if name.endswith("_us") else value
            for name, value in self._terms.items()
        }
        return shares | {
            "family": FAMILIES.index(self.family),
            **floor_features(problem, self.device, total),
            "m": problem.usual_m,
            "n": problem.n,
            "k_bytes": problem.k_bytes,
            "bits": dtypes.BITS[problem.dtype],
            "fp8": dtypes.is_fp8(problem.dtype),
            "out_bytes": problem.output.item_bytes,
            "taps": problem.b.taps,
            "load_vector_bytes": min(problem.a.vector_bytes, problem.b.vector_bytes),
            "swap": tiling.swap,
            "tile_p": tiling.tile_m,
            "tile_q": tiling.tile_n,
            "tile_fill": problem.max_m * problem.n / covered,
            "split_k": tiling.split_k,
            "cluster": geometry.cluster,
            "cluster_p": tiling.cluster_m,
            "cluster_q": tiling.cluster_n,
            "group": tiling.group,
            "patch_width": tiling.patch_width,
            "threads": geometry.threads,
            "math_warps": self.math_warps,
            "registers": self.registers,
            "shared_bytes": geometry.shared_bytes,
            "blocks_to_sms": geometry.grid.blocks / self.device.cores,
            "spare_occupancy": self._terms["occupancy"] / self._terms["together"],
            "stages": self.stages,
            "stages_to_steps": self.stages / self._terms["steps"],
            "step_bytes": self.step_bytes,
            "step_cycles": self.step_cycles,
            "bytes_in_flight": self.stages * self.step_bytes * self._terms["together"],
            "hides_epilogue": self.hides_epilogue,
            "store": STORES.index(kind),
            "store_vector_bytes": self.store.vector_bytes,
            "store_line_bytes": self.store.line_bytes,
            "store_buffers": self.store.buffers,
            "trigger": TRIGGERS.index(self.trigger),
            "extra_launches": self.extra_launches,
        }


@dataclass(frozen=True)
class Costed:
    """The start of a plan whose estimate is its cost's."""

    cost: Cost

    @property
    def favour(self) -> float:
        return self.cost.shape_factor

    @property
    def estimate_us(self) -> float:
        # The quantiser stays out of the features, so that trials of products of ready codes carry over.
        return self.cost.estimate_us + _row_quantiser_us(self.cost.tiling.problem, self.cost.device)
