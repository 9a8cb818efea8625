"""Attention's two templates: `wgmma` for Hopper, and `mma.sync` for the other archs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.trial import Knob, Schedule
from warptune_schemas.workload import Attention, Workload
from warptune_tuner.kernels.cuda.arch import (
    multiply_cycles,
    rates,
    register_limit,
    shared_limit,
    thread_limit,
    unsupported_types,
    usable_sms,
)
from warptune_tuner.kernels.cuda.cost import triggers
from warptune_tuner.kernels.cuda.program import Geometry
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div, round_up
from warptune_tuner.ops.attention.cost import AttentionPlan
from warptune_tuner.ops.attention.layout import MmaLayout, Tiling, WgmmaLayout, usual_call

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LARGEST_CLUSTER = 8
_MOST_WORKSPACE_BYTES = 2**26
_PRODUCER_REGISTERS = 24


def _shared_knobs(attention: Attention, device: Device, widths: Sequence[int]) -> dict[str, Sequence[Knob]]:
    keys, group = usual_call(attention).visible_keys, attention.group
    return {
        "tile_n": widths[: 1 + sum(width < keys for width in widths)],
        "pack": [pack for pack in range(1, min(group, 64) + 1) if group % pack == 0],
        "splits": [splits for splits in _SPLITS if splits <= ceil_div(keys, widths[0])],
        "order": ("head", "longest") if attention.causal else ("head",),
        "queries": ("shared", "registers"),
        "rescale": ("lazy", "always"),
        "trigger": triggers(device),
    }


def _tiling(attention: Attention, tile_m: int, knobs: Mapping[str, Any], device: Device) -> Tiling | Rejected:
    in_cluster, longest_first = knobs.get("merge") == "cluster", knobs["order"] == "longest"
    tiling = Tiling(
        attention, tile_m, knobs["tile_n"], knobs["pack"], knobs["splits"], in_cluster, longest_first
    )
    if tiling.pack > tile_m:
        return Rejected("more heads than a tile has rows")
    if tiling.splits > tiling.usual.key_tiles:
        return Rejected("more splits than tiles of keys")
    if tiling.splits > 1 and (
        tiling.usual.row_tiles > 4 * device.cores or tiling.workspace_bytes > _MOST_WORKSPACE_BYTES
    ):
        return Rejected("there is enough work without splitting the keys")
    if in_cluster and not 1 < tiling.splits <= _LARGEST_CLUSTER:
        return Rejected(f"a cluster has 2 to {_LARGEST_CLUSTER} splits")
    if in_cluster and tiling.splits_vary:
        return Rejected("a cluster cannot shrink for a call that has more row tiles")
    if tiling.work >= 2**30:
        return Rejected("too many tiles to number")
    if tiling.summary_shared_bytes > device.shared_bytes:
        return Rejected("too many keys for a summary of their mask to fit in shared memory")
    return tiling


def _geometry(
    tiling: Tiling, threads: int, shared_bytes: int, per_sm: int, device: Device
) -> Geometry | Rejected:
    work, cluster = tiling.usual.work, tiling.splits if tiling.in_cluster else 1
    if shared_bytes > (limit := shared_limit(device, per_sm)):
        return Rejected(f"needs {shared_bytes} B of shared memory, has {limit}")
    if threads * per_sm > thread_limit(device) or work <= usable_sms(device, cluster) * (per_sm - 2):
        return Rejected("more blocks than there are tiles or room for")
    blocks = tiling.work if tiling.in_cluster else min(tiling.work, device.cores * per_sm)
    return Geometry(tiling.grid(blocks, tiling.call_splits), threads, shared_bytes, cluster, per_sm)


def _even_widths(attention: Attention, widths: Sequence[Knob], wanted: Sequence[int]) -> list[int]:
    """For each wanted width, the least that covers the keys in as many tiles."""
    keys = usual_call(attention).visible_keys
    least = (ceil_div(keys, ceil_div(keys, width)) for width in wanted)
    return sorted({min(int(each) for each in widths if int(each) >= size) for size in least})


def _likely_splits(attention: Attention, tile_m: int, pack: int, knobs: Knobs, device: Device) -> list[Knob]:
    """None, and those that bring the work nearest to one, two or three blocks on each SM."""
    batch, queries, _ = usual_call(attention).lengths
    tiles = batch * attention.heads // pack * ceil_div(queries, max(1, tile_m // pack))
    fitting = (
        max(each for each in knobs["splits"] if each == 1 or int(each) * tiles <= blocks * device.cores)
        for blocks in (0, 0.5, 1, 2, 3)
    )
    return list(dict.fromkeys(fitting))


class WgmmaAttention:
    name = "attention_wgmma"
    version = 1

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Attention):
            return Rejected("not attention")
        if device.capability != 90:
            return Rejected("wgmma needs sm_90")
        rows = usual_call(workload).lengths[1] * workload.group
        return _shared_knobs(workload, device, range(32, 257, 16)) | {
            "consumers": tuple(range(1, min(4, ceil_div(rows, 64)) + 1)),
            "blocks_per_sm": (1, 2, 3, 4),
            "stages": (1, 2, 3, 4, 6),
            "query_stages": (1, 2, 3),
            "merge": ("kernel", "cluster"),
            "overlap": ("none", "pingpong", "own", "both"),
            "prefetch": (0,) if workload.mask else (0, 1, 2, 4, 8),
        }

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs = self.knobs(workload, device)
        if isinstance(knobs, Rejected) or not isinstance(workload, Attention):
            return
        widths = _even_widths(workload, knobs["tile_n"], (32, 64, 96, 128, 256))
        packs = dict.fromkeys((1, int(knobs["pack"][-1])))
        for consumers, tile_n, pack, per_sm in product(knobs["consumers"], widths, packs, (1, 2, 3)):
            splits = _likely_splits(workload, 64 * int(consumers), pack, knobs, device)
            overlaps = ("none", "own") if consumers == 1 else ("none", "both")
            for split, overlap, stages, query_stages in product(splits, overlaps, (1, 2, 3, 4), (1, 2)):
                for merge in knobs["merge"][: 1 + (split != 1)]:
                    yield {
                        "template": self.name, "consumers": consumers, "tile_n": tile_n, "pack": pack,
                        "splits": split, "merge": merge, "order": knobs["order"][-1], "blocks_per_sm": per_sm,
                        "stages": stages, "query_stages": query_stages, "overlap": overlap,
                        "queries": "shared", "prefetch": knobs["prefetch"][:2][-1], "rescale": "lazy",
                        "trigger": "ready",
                    }  # fmt: skip

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> AttentionPlan | Rejected:
        assert isinstance(workload, Attention)
        knobs: Mapping[str, Any] = schedule
        consumers, per_sm, stages = knobs["consumers"], knobs["blocks_per_sm"], knobs["stages"]
        tiling = _tiling(workload, 64 * consumers, knobs, device)
        if isinstance(tiling, Rejected):
            return tiling
        usual = tiling.usual
        overlaps, pingpong = knobs["overlap"] in ("own", "both"), knobs["overlap"] in ("pingpong", "both")
        if (overlaps and usual.most_steps == 1) or (pingpong and consumers == 1):
            return Rejected("there is nothing to overlap")
        if usual.rows <= tiling.tile_m - 64:
            return Rejected("a consumer would have no rows")
        turns = 1 if tiling.in_cluster else ceil_div(usual.work, device.cores * per_sm)
        if stages > turns * usual.most_steps or knobs["query_stages"] > turns:
            return Rejected("more stages than there are tiles to fill them")

        in_registers = knobs["queries"] == "registers"
        if in_registers and not overlaps and tiling.most_steps > 1:
            # ptxas 13.0 may then give the weights the registers of the queries, which the next step needs.
            return Rejected("queries stay in registers only while both multiplies run at once")
        scores, weights, sums = tiling.tile_n // 2, tiling.tile_n // 4, workload.head_dim // 2
        held = max(scores, weights + sums) if tiling.most_steps == 1 else scores + sums + weights * overlaps
        registers = held + 4 * tiling.k_steps * in_registers + 32 + 16 * bool(workload.mask)
        threads, split = 128 * consumers + 32, None
        if registers > register_limit(threads, per_sm):
            # A whole warpgroup must give its registers up, although only one of its threads works.
            threads = 128 * (consumers + 1)
            shares = register_limit(threads, per_sm) * (consumers + 1)
            most = min(240, (shares - _PRODUCER_REGISTERS) // consumers // 8 * 8)
            split = shares - consumers * most, most
            # ptxas refuses a single multiply that needs more than the block starts with.
            if registers > most or max(scores, sums) + 32 > register_limit(threads, per_sm):
                return Rejected(f"needs {registers} registers")

        barriers = 16 * (knobs["query_stages"] + 2 * stages + 1)
        tiles = knobs["query_stages"] * tiling.query_bytes + 2 * stages * tiling.key_bytes
        geometry = _geometry(tiling, threads, tiles + tiling.cluster_bytes + barriers, per_sm, device)
        if isinstance(geometry, Rejected):
            return geometry
        shared = device, tiling, geometry, knobs["trigger"], stages, knobs["query_stages"], in_registers
        layout = WgmmaLayout(
            *shared, knobs["rescale"] == "lazy", overlaps, pingpong, knobs["prefetch"], split
        )
        macs = 64 * tiling.tile_n * (16 * tiling.k_steps + workload.head_dim)
        return AttentionPlan(layout, registers, macs / rates(device).macs_per_cycle, overlap=0.5 * overlaps)


class MmaAttention:
    name = "attention_mma"
    version = 1

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Attention):
            return Rejected("not attention")
        knobs = _shared_knobs(workload, device, (16, 32, 48, 64, 80, 96, 112, 128)) | {
            "warps": (1, 2, 4, 8),
            "warp_rows": (16, 32),
            "blocks_per_sm": (1, 2, 3, 4, 6),
            "stages": (1, 2, 3, 4),
        }
        return unsupported_types(workload, device) or knobs

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs = self.knobs(workload, device)
        if isinstance(knobs, Rejected) or not isinstance(workload, Attention):
            return
        widths = _even_widths(workload, knobs["tile_n"], (16, 32, 64, 128))
        packs = dict.fromkeys((1, int(knobs["pack"][-1])))
        for (warps, rows), tile_n, pack in product(((2, 16), (4, 16), (4, 32), (8, 16)), widths, packs):
            splits = _likely_splits(workload, warps * rows, pack, knobs, device)
            for split, per_sm, stages in product(splits, (1, 2, 3), (1, 2)):
                yield {
                    "template": self.name, "warps": warps, "warp_rows": rows, "tile_n": tile_n, "pack": pack,
                    "splits": split, "order": knobs["order"][-1], "blocks_per_sm": per_sm, "stages": stages,
                    "queries": "shared", "rescale": "lazy", "trigger": "ready",
                }  # fmt: skip

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> AttentionPlan | Rejected:
        assert isinstance(workload, Attention)
        knobs: Mapping[str, Any] = schedule
        threads, blocks, per_sm = 32 * knobs["warps"], knobs["warp_rows"] // 16, knobs["blocks_per_sm"]
        tiling = _tiling(workload, knobs["warps"] * knobs["warp_rows"], knobs, device)
        if isinstance(tiling, Rejected):
            return tiling
        if tiling.tile_n % (threads // 8):
            return Rejected("the threads cannot share the copies of a tile evenly")
        if knobs["stages"] > tiling.usual.most_steps or (
            blocks > 1 and tiling.usual.rows <= tiling.tile_m // 2
        ):
            return Rejected("more stages or rows than can be filled")
        in_registers = knobs["queries"] == "registers"
        held = (tiling.tile_n + workload.head_dim) // 2 + 4 * tiling.k_steps * in_registers + 8
        registers = blocks * held + 48 + 16 * bool(workload.mask)
        if registers > (limit := register_limit(threads, per_sm)):
            return Rejected(f"needs {registers} registers, has {limit}")
        shared_bytes = tiling.query_bytes + 2 * knobs["stages"] * tiling.key_bytes
        geometry = _geometry(tiling, threads, shared_bytes, per_sm, device)
        if isinstance(geometry, Rejected):
            return geometry
        layout = MmaLayout(
            device,
            tiling,
            geometry,
            knobs["trigger"],
            knobs["stages"],
            1,
            in_registers,
            knobs["rescale"] == "lazy",
            blocks,
        )
        multiplies = tiling.tile_n // 8 * (tiling.k_steps + round_up(workload.head_dim, 16) // 16)
        # Two multiplies for each block share a load of 512 bytes, which takes the whole SM four cycles.
        cycles = 4 * multiplies * max(multiply_cycles(workload.dtype, device), 2 / blocks)
        return AttentionPlan(layout, registers, cycles, overlap=0)
