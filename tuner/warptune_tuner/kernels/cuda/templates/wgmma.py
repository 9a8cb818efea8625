"""The Hopper template: TMA loads by a producer, `wgmma` by consumer warpgroups, persistent blocks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import (
    rates,
    register_limit,
    shared_limit,
    unsupported_types,
    usable_sms,
)
from warptune_tuner.kernels.cuda.cost import TRIGGERS, Cost
from warptune_tuner.kernels.cuda.epilogue.layout import (
    STORES,
    Store,
    can_stage_residual,
    epilogue_registers,
    moment_bytes,
    plan_store,
    residual_registers,
    rotary_registers,
    with_column_partials,
    with_residual,
)
from warptune_tuner.kernels.cuda.load.layout import (
    KBlocks,
    RowLayout,
    in_halves,
    plan_operand,
    staged_row_bytes,
    suits_cp_async,
    tma_problem,
)
from warptune_tuner.kernels.cuda.load.prefetch import (
    FAVOUR,
    can_prefetch,
    can_prefetch_rows,
    gains_by_prefetch,
    plan_prefetch,
    prefetch_sizes,
)
from warptune_tuner.kernels.cuda.load.producer import threaded_producer
from warptune_tuner.kernels.cuda.load.scale_stage import scale_stage
from warptune_tuner.kernels.cuda.load.window_stage import window_line_bytes
from warptune_tuner.kernels.cuda.mma.multiplies import Multiply, multiply_for
from warptune_tuner.kernels.cuda.pipeline.config import (
    BARRIER_BYTES,
    Roles,
    SharedLayout,
    WarpSpecialized,
    with_scales,
)
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Geometry, Program
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.cuda.templates.weight_seeds import wgmma_weight_seeds
from warptune_tuner.kernels.cuda.templates.wgmma_seeds import wgmma_refits, wgmma_seeds
from warptune_tuner.kernels.cuda.templates.whole_rows import whole_row_knobs, whole_row_seeds
from warptune_tuner.kernels.lowering import suits_general_templates
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import Image, ceil_div, round_up

_WORKING_REGISTERS = 30
_MAX_CLUSTER = 8
_REGISTER_SPLITS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


@dataclass(frozen=True, kw_only=True)
class WgmmaPlan(WarpSpecialized):
    multiply: Multiply

    @property
    def favour(self) -> float:
        gains = self.plain_prefetch and gains_by_prefetch(self.cost.tiling.problem, self.cost.device)
        return super().favour * (FAVOUR if gains else 1.0)

    def features(self) -> Mapping[str, float]:
        return self.cost.features() | {
            "pingpong": self.roles.pingpong,
            "consumer_blocks": self.roles.blocks,
            "line_bytes": self.k_blocks.line_bytes,
            "slabs": self.k_blocks.count,  # Stored priors know it by this name.
            "taps_first": self.k_blocks.taps_first,
            "promotion_bytes": self.promotion_bytes,
            "stages_residual": self.cost.store.stages_residual,
            "transposed": sum(layout.transposed for layout in self.layouts),
        }

    def program(self) -> Program:
        from warptune_tuner.kernels.cuda.mma.wgmma import warpgroup_multiplier
        from warptune_tuner.kernels.cuda.pipeline.warp_specialized import warp_specialized_program

        return warp_specialized_program(self, partial(warpgroup_multiplier, self.multiply))


def _by_cp_async(knobs: Mapping[str, Any]) -> tuple[bool, bool]:
    """For the instruction's A, then for its B."""
    sides = knobs.get("cp_async")
    return sides in ("p", "both"), sides in ("q", "both")


def _tiling(
    workload: Workload, knobs: Mapping[str, Any], device: Device
) -> tuple[Tiling, KBlocks] | Rejected:
    line_bytes, width = min(128, knobs["tile_k_bytes"]), knobs.get("patch_width", 0)
    of_a, of_b = _by_cp_async(knobs)
    by_cp_async = (of_b, of_a) if knobs["swap"] else (of_a, of_b)
    problem = tma_problem(workload, line_bytes, knobs.get("fold", False), by_cp_async)
    if problem is None:
        return Rejected("these filter rows cannot be folded")
    taps, count = problem.taps, knobs["tile_k_bytes"] // line_bytes
    depth_bytes = staged_row_bytes(problem)
    per_tap = ceil_div(depth_bytes, line_bytes)
    if line_bytes < 128 and (depth_bytes % 128 == 0 or depth_bytes > 512):
        return Rejected("whole 128-byte lines load faster")
    if width:
        rows = knobs["tile_q" if knobs["swap"] else "tile_p"]
        if not isinstance(problem.a, Image) or count > 1 or rows % width:
            return Rejected("a patch takes a k block per filter row, and whole lines of pixels")
        count = problem.a.y.taps
    # Only past the end of a plain k does TMA read zeros. Elsewhere lies another tap, or another group.
    plain = taps == 1 and not (isinstance(problem.a, Image) and problem.batch > 1)
    if count > taps * per_tap or (not plain and taps * per_tap % count):
        return Rejected("the k blocks of a stage do not divide k")
    taps_first = knobs.get("order") == "taps"
    if taps_first and (per_tap == 1 or taps == 1):
        return Rejected("both orders of k are the same")
    shape = knobs["swap"], knobs["tile_p"], knobs["tile_q"], ceil_div(taps * per_tap, count)
    # The tiles that make up a row form one cluster.
    across = problem.n // knobs["tile_q"] if problem.needs_whole_rows else knobs["cluster_q"]
    cluster = knobs["split_k"], knobs["cluster_p"], across
    tiling = Tiling(problem, *shape, *cluster, knobs["group"], width, knobs.get("multicast", True))
    if tiling.cluster_size > _MAX_CLUSTER:
        return Rejected(f"a cluster has at most {_MAX_CLUSTER} blocks")
    if objection := tiling.objection(device):
        return Rejected(objection)
    if isinstance(summed := with_column_partials(tiling, tiling.tile_n), Rejected):
        return summed
    return summed, KBlocks(line_bytes, count, per_tap, taps_first)


def _roles(tiling: Tiling, multiply: Multiply, knobs: Mapping[str, Any]) -> Roles | Rejected:
    consumers, pingpong, per_sm = knobs["consumers"], knobs["pingpong"], knobs["blocks_per_sm"]
    blocks, spare = divmod(tiling.tile_m, 64 * (1 if pingpong else consumers))
    if spare or (pingpong and (consumers == 1 or tiling.split_k > 1)):
        return Rejected("the consumers cannot share this tile")
    problem = tiling.problem
    if tiling.swap and in_halves(problem.b) and blocks != 2:
        return Rejected("a consumer needs one block of each half of the gate")
    if pingpong and problem.groups and problem.groups.by_row:
        return Rejected("consumers cannot take turns where tiles may be passed over")
    if isinstance(needed := multiply.registers(blocks), Rejected):
        return needed
    if isinstance(for_rotary := rotary_registers(tiling, blocks, 64, tiling.tile_n // 8), Rejected):
        return for_rotary
    needed += _WORKING_REGISTERS + for_rotary + epilogue_registers(tiling, blocks, tiling.tile_n // 8)
    if knobs.get("stage_residual"):
        needed -= residual_registers(tiling, blocks, tiling.tile_n // 8)
    if producer := threaded_producer(tiling, multiply.packs_a, any(_by_cp_async(knobs))):
        needed += producer.consumer_registers
        producer_warps, split = 4, producer.register_split if (consumers, per_sm) == (2, 1) else None
        if producer.registers > (split[0] if split else register_limit(128 * consumers + 128, per_sm)):
            return Rejected("the producer cannot hold this patch")
    elif per_sm == 1 and consumers > 1 and needed + 24 > register_limit(128 * consumers + 32, 1):
        producer_warps, split = 4, _REGISTER_SPLITS[consumers]
    else:
        producer_warps, split = 1, None
    even_share = register_limit(128 * consumers + 32 * producer_warps, per_sm)
    available = split[1] if split else even_share
    # Whatever `setmaxnreg` grants later, ptxas wants each instruction to fit the share at launch.
    if needed > available or tiling.tile_n // 2 + _WORKING_REGISTERS > even_share:
        return Rejected(f"needs {needed} registers, has {available}")
    used = even_share if split else min(even_share, needed + 12)
    return Roles(consumers, pingpong, blocks, producer_warps, used, split)


def _peak_cycles(tiling: Tiling, k_blocks: KBlocks, device: Device) -> float:
    """Of a step at the card's peak, which on an H20 is a quarter of an H100's."""
    halves = k_blocks.count * k_blocks.line_bytes // 2
    return tiling.tile_m * tiling.tile_n * halves / rates(device).macs_per_cycle


def _resident_clusters(
    tiling: Tiling, roles: Roles, knobs: Mapping[str, Any], device: Device
) -> int | Rejected:
    """How many clusters the grid holds. Each takes further tiles in turn."""
    per_sm, stages = knobs["blocks_per_sm"], knobs["stages"]
    at_once = usable_sms(device, tiling.cluster_size) // tiling.cluster_size
    # A cluster's reduction buffer is used once, so its blocks do not persist.
    most, reduces = tiling.most_cluster_tiles, tiling.split_k > 1 or tiling.problem.needs_whole_rows
    resident: int = most if reduces else min(most, at_once * per_sm)
    rounds = ceil_div(tiling.cluster_tiles, resident)
    total_steps = rounds * ceil_div(tiling.steps, tiling.split_k)
    if tiling.cluster_tiles <= at_once * (per_sm - 1) or (roles.pingpong and rounds == 1):
        return Rejected("too few tiles to need that")
    # The multiply holds on to a stage while it takes the next, and `cp.async` fills two at a time.
    longest = ceil_div(most, resident) * ceil_div(tiling.steps, tiling.split_k)
    least = min(longest, 2 + any(_by_cp_async(knobs)))
    if not least <= stages <= max(least, total_steps):
        return Rejected(f"{stages} stages do not suit {total_steps} steps")
    return resident


def _shared_layout(
    tiling: Tiling, roles: Roles, stage_bytes: int, knobs: Mapping[str, Any], device: Device
) -> tuple[SharedLayout, Store] | Rejected:
    """With the store, whose staging buffers take what room is left."""
    fragments, warps = tiling.tile_n // 8, roles.math_warps
    if isinstance(store := plan_store(knobs["store"], tiling, fragments, 90), Rejected):
        return store
    chunks = roles.blocks * tiling.output_fragments(fragments) // store.chunk_fragments
    if knobs.get("stage_residual") and isinstance(store := with_residual(store, chunks), Rejected):
        return store
    staging_at = round_up(knobs["stages"] * stage_bytes, 1024)
    slots = ceil_div(warps, tiling.split_k) * (tiling.split_k - 1)
    reduction_bytes = slots * roles.blocks * 16 * tiling.tile_n * 4 + warps * moment_bytes(
        tiling, roles.blocks
    )
    table_bytes = 8 * tiling.table_entries
    fixed = staging_at + reduction_bytes + BARRIER_BYTES + table_bytes
    least, limit = fixed + warps * store.warp_bytes, shared_limit(device, knobs["blocks_per_sm"])
    if least > limit:
        return Rejected(f"needs {least} B of shared memory, has {limit}")
    # More staging buffers must not take the room in which the next kernel could start.
    room = shared_limit(device, min(4, (device.shared_bytes + 1024) // (least + 1024))) - fixed
    store = store.deepened(chunks, room // warps)
    reduction_at = staging_at + warps * store.warp_bytes
    return SharedLayout(staging_at, reduction_at, reduction_at + reduction_bytes, table_bytes), store


class WgmmaTemplate:
    name = "wgmma"
    version = 4
    comparable_from = 1
    refits = staticmethod(wgmma_refits)
    defaults: ClassVar[Schedule] = {
        "stage_residual": False, "prefetch_mb": 0, "prefetch_rows": False, "share_partial": False,
        "wide_scales": False,
    }  # fmt: skip

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if device.capability != 90:
            return Rejected(f"wgmma needs sm_90, not {device.arch}")
        if not suits_general_templates(workload):
            return Rejected(f"{workload.op} has templates of its own")
        problem = problem_of(workload)
        if problem.bit_op == "xor" and problem.sums_per_output > 1:
            return Rejected("rows' bit counts do not pass through a gate")
        knobs: dict[str, Any] = {
            "swap": (False, True),
            "tile_p": (64, 128, 192, 256),
            "tile_q": tuple(range(8, 257, 8)),
            "tile_k_bytes": (32, 64, 128, 256, 512),
            "stages": (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16),
            "consumers": (1, 2, 3),
            "pingpong": (False, True),
            "split_k": (1, 2, 3, 4, 6, 8),
            "cluster_p": (1, 2, 4),
            "cluster_q": (1, 2, 4),
            "group": (1, 2, 4, 8, 16, 32),
            "blocks_per_sm": (1, 2, 3),
            "promotion_bytes": (128, 256),
            "store": STORES,
            "trigger": TRIGGERS,
        }
        if problem.fixed_order:
            # fp8 sums are promoted after each k block, so those must be alike too.
            knobs |= {"split_k": (1,), "tile_k_bytes": (128, 256, 512)}
        knobs |= multiply_for(problem).own_knobs(problem)
        if can_prefetch(problem):
            knobs["prefetch_mb"] = prefetch_sizes(problem, device)
        if can_prefetch_rows(problem):
            knobs["prefetch_rows"] = (True, False)
        if can_stage_residual(problem):
            knobs["stage_residual"] = (False, True)
        if suits_cp_async(problem):
            knobs["cp_async"] = ("none", "p", "q", "both")
        if isinstance(problem.a, Image):
            knobs["patch_width"] = (0, 8, 16, 32, 64)
            knobs["order"] = ("channels", "taps")
            knobs["fold"] = (False, True) if problem.folded() else (False,)
            knobs["fold"] += ("shared",) * bool(window_line_bytes(problem))
        if problem.phases:
            knobs |= {"patch_width": (0,), "order": ("channels",)}
        listed = whole_row_knobs(problem, knobs) if problem.needs_whole_rows else knobs
        return unsupported_types(workload, device) or listed

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return iter(())
        if problem_of(workload).needs_whole_rows:
            return whole_row_seeds(workload, device, knobs)
        return (wgmma_weight_seeds if workload.weights else wgmma_seeds)(workload, device, knobs)

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> WgmmaPlan | Rejected:
        knobs: Mapping[str, Any] = schedule
        if isinstance(tiled := _tiling(workload, knobs, device), Rejected):
            return tiled
        tiling, k_blocks = tiled
        multiply = multiply_for(tiling.problem)(tiling, k_blocks, knobs)
        if objection := multiply.objection():
            return Rejected(objection)
        if isinstance(roles := _roles(tiling, multiply, knobs), Rejected):
            return roles
        async_a, async_b = _by_cp_async(knobs)
        if isinstance(a := plan_operand(tiling, 0, k_blocks, multiply.packs_a, async_a), Rejected):
            return a
        if isinstance(b := plan_operand(tiling, 1, k_blocks, by_cp_async=async_b), Rejected):
            return b
        if isinstance(resident := _resident_clusters(tiling, roles, knobs, device), Rejected):
            return resident
        scales = scale_stage(tiling, k_blocks.count, knobs.get("wide_scales", False))
        by_tma = isinstance(a, RowLayout) and isinstance(b, RowLayout)
        if scales and scales.is_wide and (k_blocks.count > 1 or not by_tma):
            return Rejected("wide scales need a stage of one k block, and operands that TMA loads")
        stage_bytes = with_scales(a.stage_bytes + b.stage_bytes, scales, 1024)
        laid_out = _shared_layout(tiling, roles, stage_bytes, knobs, device)
        if isinstance(laid_out, Rejected):
            return laid_out
        shared, store = laid_out

        grid, per_sm = tiling.grid(resident), knobs["blocks_per_sm"]
        geometry = Geometry(grid, roles.threads, shared.total_bytes, tiling.cluster_size, per_sm)
        is_alone = roles.pingpong or roles.consumers == 1
        cost = Cost(
            self.name,
            device,
            tiling,
            geometry,
            store,
            knobs["trigger"],
            roles.registers,
            math_warps=4 if roles.pingpong else roles.math_warps,
            stages=knobs["stages"],
            step_bytes=a.step_bytes + b.step_bytes,
            step_l2_bytes=a.step_l2_bytes + b.step_l2_bytes,
            step_cycles=max(multiply.step_cycles(is_alone), _peak_cycles(tiling, k_blocks, device)),
            hides_epilogue=roles.pingpong,
            extra_launches=tiling.problem.copy_bytes > 0,
            step_request_cycles=k_blocks.count * (a.request_cycles + b.request_cycles)
            + (a.wait_cycles(per_sm) + b.wait_cycles(per_sm)),
        )
        at_once = min(resident, ceil_div(device.cores * per_sm, tiling.cluster_size))
        prefetch = plan_prefetch(tiling, a if tiling.swap else b, at_once, knobs.get("prefetch_mb", 0))
        ahead = prefetch, knobs.get("prefetch_rows", False)
        return WgmmaPlan(
            cost,
            roles,
            k_blocks,
            (a, b),
            knobs["promotion_bytes"],
            shared,
            knobs.get("prefetch", 0),
            scales,
            *ahead,
            multiply=multiply,
        )
