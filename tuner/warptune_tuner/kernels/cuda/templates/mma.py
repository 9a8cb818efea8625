"""The `mma.sync` templates, for every card.

`mma` pipelines tiles through shared memory with copies and `ldmatrix`. `mma_direct` loads fragments
straight from global memory, which is the shortest path for a small product or a thin one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import ceil
from typing import Any, cast

from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import (
    copies_async,
    multiply_cycles,
    multiply_pace,
    register_limit,
    unsupported_types,
)
from warptune_tuner.kernels.cuda.cost import Cost, triggers
from warptune_tuner.kernels.cuda.epilogue.layout import (
    STORES,
    epilogue_registers,
    plan_store,
    rotary_registers,
    with_column_partials,
)
from warptune_tuner.kernels.cuda.load.layout import is_transposed, splits_sectors
from warptune_tuner.kernels.cuda.load.scale_stage import scale_stage
from warptune_tuner.kernels.cuda.load.weight_stage import (
    BLOCK_BYTES,
    WeightStage,
    dequantising_cycles,
    held_registers,
)
from warptune_tuner.kernels.cuda.pipeline.config import (
    DIRECT_BLOCK_BYTES,
    Multistage,
    Warps,
    a_stage_bytes,
    with_scales,
)
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.cuda.program import Geometry, Program
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.cuda.templates.weight_seeds import MMA_WEIGHT_KNOBS
from warptune_tuner.kernels.lowering import suits_general_templates
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import Address, Matrix, Operand, Quantised, ceil_div, round_up

_MAX_LOADS = 72
_WORKING_REGISTERS = 24
_SPLITS = (1, 2, 4, 8, 16, 32)


class MmaPlan(Multistage):
    def features(self) -> Mapping[str, float]:
        return self.cost.features() | {
            "warps_k": self.warps.k,
            "warp_blocks": self.warps.blocks,
            "warp_fragments": self.warps.fragments,
            "line_bytes": self.tile_k_bytes,
        }

    def program(self) -> Program:
        from warptune_tuner.kernels.cuda.pipeline.multistage import mma_program

        return mma_program(self)


def _loads_whole_sectors(operand: Operand) -> bool:
    """Whether a direct load leaves nothing in L1 that the warp's later loads would want."""
    return isinstance(operand, Matrix) and operand.vector_bytes == 16 and not splits_sectors(operand)


@lru_cache(maxsize=512)
def _problem(workload: Workload, repack: bool) -> Problem:
    problem = problem_of(workload)
    return problem.repacked(problem.a.vector_bytes < 16, problem.b.vector_bytes < 16) if repack else problem


def _with_partials(tiling: Tiling, warps: Warps) -> tuple[Tiling, Address | None]:
    """A split k takes room in the workspace for every block's sums."""
    if tiling.split_k == 1:
        return tiling, None
    blocks = tiling.most_cluster_tiles * tiling.split_k
    problem, partials = tiling.problem.reserve(blocks * warps.m * warps.n * warps.accumulator_bytes)
    return replace(tiling, problem=problem), partials


class MmaTemplate:
    version = 3
    comparable_from = 1

    def __init__(self, staged: bool) -> None:
        self._staged = staged
        self.name = "mma" if staged else "mma_direct"

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not suits_general_templates(workload):
            return Rejected(f"{workload.op} has templates of its own")
        problem, staged = problem_of(workload), self._staged
        if problem.needs_whole_rows:
            return Rejected(f"{workload.steps[-1]} needs a cluster of blocks, which only wgmma has")
        if problem.fixed_order and (device.capability == 90 or not staged):
            return Rejected("a fixed order of summation takes one template: wgmma on sm_90, and else mma")
        if (workload.weights or problem.scales or problem.groups) and not staged:
            return Rejected("quantised weights, block scales and groups go through shared memory")
        narrow = min(problem.a.vector_bytes, problem.b.vector_bytes) < 16
        knobs: dict[str, Any] = {
            "swap": (False, True),
            "tile_p": (16, 32, 64, 128, 256) if staged else (16, 32, 64, 128),
            "tile_q": (8, 16, 32, 48, 64, 96, 128, 192, 256) if staged else (8, 16, 32, 64),
            "tile_k_bytes": (32, 64, 128) if staged else (64, 128, 256, 512),
            "warps_p": (1, 2, 4),
            "warps_q": (1, 2, 4),
            "split_k": (1,) if problem.fixed_order or problem.groups else _SPLITS,
            "group": (1, 4, 8, 16),
            "repack": (False, True) if narrow else (False,),
            "store": STORES if device.capability >= 90 else STORES[:-1],
            "trigger": triggers(device),
        }
        stages = (2, 3, 4, 5, 6, 9) if copies_async(device) else (2,)
        knobs |= {"stages": stages} if staged else {"warps_k": (1, 2, 4, 8, 16)}
        if workload.weights:
            knobs |= MMA_WEIGHT_KNOBS
        if not staged and all(map(_loads_whole_sectors, (problem.a, problem.b))):
            knobs["streaming"] = (False, True)
        return unsupported_types(workload, device) or knobs

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        problem = problem_of(workload)
        shapes = _WEIGHT_SHAPES if workload.weights else _STAGED_SHAPES if self._staged else _DIRECT_SHAPES
        for swap, (tile_m, tile_n, warps_m, warps_n), repack in product(
            knobs["swap"], shapes, knobs["repack"]
        ):
            m, n = (problem.n, problem.usual_m) if swap else (problem.usual_m, problem.n)
            tiles = problem.usual_batch * ceil_div(m, tile_m) * ceil_div(n, tile_n)
            smallest = (tile_m, tile_n) == shapes[0][:2]
            needless = swap and n > min(m, 512) and not (workload.weights or problem.column_groups)
            if needless or (not smallest and (tile_m >= 2 * m + 16 or tile_n >= 2 * n + 8)):
                continue
            filling = max(
                split for split in knobs["split_k"] if split == 1 or tiles * split <= 2 * device.cores
            )
            splits = {1, filling} if problem.k_bytes >= 512 * filling else {1}
            streaming: Schedule = {"streaming": warps_m * warps_n == 1} if "streaming" in knobs else {}
            for split_k in sorted(splits):
                for loads in self._seed_loads(problem, split_k, warps_m * warps_n, knobs):
                    yield {
                        **loads,
                        **streaming,
                        "template": self.name,
                        "swap": swap,
                        "tile_p": tile_m,
                        "tile_q": tile_n,
                        "warps_p": warps_m,
                        "warps_q": warps_n,
                        "split_k": split_k,
                        "group": 8 if min(m // tile_m, n // tile_n) > 16 else 1,
                        "repack": repack,
                        "store": "staged" if problem.output.plane_rows else "direct",
                        "trigger": "ready",
                    }

    def _seed_loads(self, problem: Problem, split_k: int, warps: int, knobs: Any) -> Iterator[Schedule]:
        k_bytes = ceil_div(problem.k_bytes, split_k)
        if self._staged:
            lines = (32,) if k_bytes <= 32 else (64,) if k_bytes <= 64 else (64, 128)
            lines, depths = ((BLOCK_BYTES,), (2, 3, 5)) if problem.workload.weights else (lines, (3, 5))
            for line in lines:
                most = min(knobs["stages"][-1], ceil_div(k_bytes, line) + 1)
                for stages in sorted({min(count, most) for count in depths}):
                    yield {"tile_k_bytes": line, "stages": stages}
            return
        for line in (64, 128, 256):
            covering = [k for k in (1, 2, 4, 8, 16) if k * warps <= 16 and (k == 1 or k * line < 2 * k_bytes)]
            yield {"tile_k_bytes": line, "warps_k": covering[-1]}

    def _loads(self, tiling: Tiling, warps: Warps, line_bytes: int, widest: int = 16) -> float:
        """The load instructions of a thread in one step, or with a `widest` of 4 the registers they fill."""
        total = 0.0
        for side, operand in enumerate(tiling.operands):
            tile = (tiling.tile_m, tiling.tile_n)[side]
            width = 16 if self._staged and is_transposed(operand, tile) else operand.vector_bytes
            sharing = warps.threads if self._staged else 32 * (warps.m, warps.n)[side]
            share = tiling.problem.b_share if operand is tiling.problem.b else 1
            total += max(1, tile * share * line_bytes / min(width, widest) / sharing)
        return total

    def _tiling(
        self, workload: Workload, knobs: Mapping[str, Any], device: Device
    ) -> tuple[Tiling, Warps] | Rejected:
        problem, tile_m, tile_n = _problem(workload, knobs["repack"]), knobs["tile_p"], knobs["tile_q"]
        blocks, spare_m = divmod(tile_m, 16 * knobs["warps_p"])
        fragments, spare_n = divmod(tile_n, 8 * knobs["warps_q"])
        warps = Warps(knobs["warps_p"], knobs["warps_q"], knobs.get("warps_k", 1), blocks, fragments)
        if spare_m or spare_n or warps.threads > 512:
            return Rejected("the warps cannot share this tile")
        step_k_bytes = knobs["tile_k_bytes"] * warps.k
        if step_k_bytes >= 2 * max(problem.k_bytes, 32 if self._staged else DIRECT_BLOCK_BYTES):
            return Rejected("a step is far longer than k")
        steps = ceil_div(problem.k_bytes, step_k_bytes)
        tiling = Tiling(problem, knobs["swap"], tile_m, tile_n, steps, knobs["split_k"], group=knobs["group"])
        if objection := tiling.objection(device):
            return Rejected(objection)
        if knobs.get("stages", 1) > ceil_div(steps, tiling.split_k) + 1:
            return Rejected("more stages than steps")
        if tiling.split_k > 1 and tiling.cluster_tiles > 8 * device.cores:
            return Rejected("enough tiles without a split")
        if isinstance(for_rotary := rotary_registers(tiling, blocks, 16, fragments), Rejected):
            return for_rotary
        summed = with_column_partials(tiling, 8 * fragments)
        return summed if isinstance(summed, Rejected) else (summed, warps)

    def _registers(self, tiling: Tiling, warps: Warps, line_bytes: int, loads: int) -> int:
        eights = 2 * warps.blocks + warps.fragments
        if self._staged:
            weights = tiling.problem.workload.weights
            operands = 4 * eights + (loads + warps.blocks * held_registers(weights) if weights else 2 * loads)
        else:
            operands = max(loads, eights * line_bytes // 16) + 2 * eights
        if scales := scale_stage(tiling, 1):
            operands += scales.registers(warps.blocks, warps.fragments)
        epilogue = epilogue_registers(tiling, warps.blocks, warps.fragments)
        epilogue += cast(int, rotary_registers(tiling, warps.blocks, 16, warps.fragments))
        return 4 * warps.blocks * warps.fragments + operands + epilogue + _WORKING_REGISTERS

    def _step_cycles(
        self, tiling: Tiling, warps: Warps, step_k_bytes: int, loads: float, device: Device
    ) -> float:
        multiplies = tiling.tile_m * tiling.tile_n / 128 * step_k_bytes / 32
        if tiling.problem.bit_op == "and" and device.capability < 80:
            multiplies *= 3
        tensor = multiplies * multiply_cycles(tiling.problem.dtype, device) * max(1, 128 / warps.threads)
        # Stalls were measured on an H100. Slower tensor cores hide them.
        cycles = tensor * multiply_pace(tiling.problem.dtype, device)
        # Every warp pulls its own fragments through shared memory or L1, at 128 bytes a cycle at best.
        pulled_bytes = (
            tiling.tile_m * tiling.problem.b_share * warps.n + tiling.tile_n * warps.m
        ) * step_k_bytes
        if weights := tiling.problem.workload.weights:
            fragments = tiling.tile_m // 16 * warps.n * step_k_bytes // 32
            cycles += fragments * dequantising_cycles(weights) / min(4, warps.threads // 32)
        pulls = pulled_bytes / (128 if self._staged else 48)
        stalled = (max(cycles, pulls, loads * warps.threads / 8) + 40) * (1.4 if self._staged else 1)
        return max(stalled, tensor + 40)

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> MmaPlan | Rejected:
        knobs: Mapping[str, Any] = schedule
        if isinstance(tiled := self._tiling(workload, knobs, device), Rejected):
            return tiled
        tiling, warps = tiled
        line_bytes, stages = knobs["tile_k_bytes"], knobs.get("stages", 1)
        loads = self._loads(tiling, warps, line_bytes)
        if loads > _MAX_LOADS:
            return Rejected(f"{loads:.0f} loads for a thread in one step")
        registers = self._registers(tiling, warps, line_bytes, int(loads))
        if self._staged and not copies_async(device):
            registers += ceil(self._loads(tiling, warps, line_bytes, widest=4))
        if registers > register_limit(warps.threads, 1):
            return Rejected(f"needs {registers} registers")
        store = plan_store(knobs["store"], tiling, warps.fragments, device.capability)
        if isinstance(store, Rejected):
            return store

        owners, step_k_bytes = warps.m * warps.n, line_bytes * warps.k
        b = tiling.problem.b
        weights = (
            WeightStage(b, tiling.tile_m, line_bytes // BLOCK_BYTES) if isinstance(b, Quantised) else None
        )
        scales, of_a = scale_stage(tiling, 1), a_stage_bytes(tiling, step_k_bytes, weights)
        stage_bytes = with_scales(of_a + tiling.tile_n * step_k_bytes, scales, 128)
        pipeline = stages * stage_bytes if self._staged else (warps.k - 1) * owners * warps.accumulator_bytes
        staging_at = round_up(pipeline, 1024)
        shared_bytes = staging_at + owners * store.warp_bytes + 8 * tiling.table_entries
        if shared_bytes > device.shared_bytes:
            return Rejected(f"needs {shared_bytes} B of shared memory, has {device.shared_bytes}")

        tiling, partials = _with_partials(tiling, warps)
        problem = tiling.problem
        rows = min(tiling.tile_rows, problem.usual_m) + min(tiling.tile_columns, problem.n) * problem.b_share
        cost = Cost(
            self.name,
            device,
            tiling,
            Geometry(tiling.grid(tiling.most_cluster_tiles), warps.threads, shared_bytes),
            store,
            knobs["trigger"],
            registers,
            math_warps=owners,
            stages=stages,
            step_bytes=rows * step_k_bytes,
            step_l2_bytes=rows * step_k_bytes,
            step_cycles=self._step_cycles(tiling, warps, step_k_bytes, loads, device),
            extra_launches=bool(problem.repacks or problem.quantise or problem.column_groups)
            + (partials is not None),
        )
        return MmaPlan(
            cost,
            warps,
            self._staged,
            line_bytes,
            staging_at,
            partials,
            knobs.get("streaming", False),
            weights,
            scales,
        )


# tile_p, tile_q, warps_p, warps_q
_STAGED_SHAPES = (
    (16, 8, 1, 1), (32, 16, 2, 2), (32, 32, 2, 2), (64, 8, 4, 1), (64, 16, 4, 1), (64, 32, 2, 2),
    (64, 64, 2, 2), (128, 32, 4, 1), (128, 64, 2, 2), (64, 128, 2, 2), (128, 128, 2, 2), (128, 128, 2, 4),
    (256, 128, 4, 2),
)  # fmt: skip
_WEIGHT_SHAPES = (
    (16, 8, 1, 1), (64, 8, 4, 1), (128, 8, 4, 1), (64, 16, 4, 1), (128, 16, 4, 1), (256, 16, 8, 1),
    (64, 32, 4, 1), (128, 32, 4, 1), (256, 32, 8, 1), (128, 64, 4, 1), (256, 64, 8, 1), (128, 128, 4, 2),
    (256, 96, 8, 1),
)  # fmt: skip
_DIRECT_SHAPES = (
    (16, 8, 1, 1), (16, 16, 1, 1), (16, 32, 1, 2), (32, 8, 1, 1), (32, 16, 1, 1), (32, 16, 2, 2),
    (32, 32, 1, 1), (32, 32, 2, 2), (64, 32, 2, 2), (64, 64, 2, 2),
)  # fmt: skip
