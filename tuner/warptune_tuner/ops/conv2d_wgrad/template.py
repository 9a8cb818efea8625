"""The tensor-core templates of a `conv2d_wgrad`: a general template's schedule, over slices of the pixels.

A filter has too few tiles to fill a card, so each tile is summed in as many slices as do fill it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import rates, shared_limit, usable_sms
from warptune_tuner.kernels.cuda.cost import LAUNCH_US
from warptune_tuner.kernels.cuda.load.pixel_stage import PixelStage
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.templates.mma import MmaTemplate
from warptune_tuner.kernels.cuda.templates.wgmma import WgmmaTemplate
from warptune_tuner.kernels.pixels import BLOCK_PIXELS, PATCH_SIDE
from warptune_tuner.kernels.template import Knobs, Rejected, Template
from warptune_tuner.kernels.views import ceil_div, round_up
from warptune_tuner.ops.conv2d_wgrad.slices import Slices, for_tensor_cores, product_of

_LARGEST_TILE = 192 * 208
_CONSUMERS = {64: 1, 128: 2, 192: 3, 256: 2}
_SHARES = (0, 1), (0, 2), (0, 4), (0, 8), (1, 1), (1, 2), (2, 1)
"""Waves of slices, and the split of k within a cluster."""


@dataclass(frozen=True)
class WgradPlan:
    slices: Slices
    device: Device
    inner: Any

    @property
    def _around_us(self) -> float:
        slices, copies = self.slices, self.slices.operands.copies
        copy_us = 1.5 * LAUNCH_US + 2 * copies.workspace_bytes / rates(self.device).dram_bytes_per_us
        return copy_us * bool(copies.repacks) + slices.sum_us(self.device) * (not slices.writes_output)

    @property
    def estimate_us(self) -> float:
        return float(self.inner.estimate_us + self._around_us)

    @property
    def products(self) -> tuple[Any]:
        return (self.inner,)

    def features(self) -> Mapping[str, float]:
        share = self._around_us / self.estimate_us
        return {**self.inner.features(), "slices": self.slices.count, "extra_share": share}

    def program(self) -> Program:
        from warptune_tuner.ops.conv2d_wgrad.slice_sum import around

        return around(self.slices, self.device, self.inner.program().launches, self.slices.writes_output)


class _WgradTemplate:
    version = 1

    def __init__(self, inner: Template) -> None:
        self._inner, self.name = inner, f"wgrad_{inner.name}"

    def _own_knobs(self, conv: Conv2dWgrad) -> Knobs | Rejected:
        raise NotImplementedError

    def _unsliced(self, conv: Conv2dWgrad, knobs: Mapping[str, Any]) -> Slices:
        operands = for_tensor_cores(conv, knobs["fold"])
        assert operands
        in_vectors = operands.x.k_major and operands.x.item_bytes == 2 and operands.x.alignment == 16
        panel_rows = knobs.get("panel_rows", 8 if in_vectors else 1)
        return Slices(conv, operands, 1, panel_rows, knobs.get("patches", False))

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Conv2dWgrad):
            return Rejected("not the gradient of a filter")
        if workload.further_outputs:
            return Rejected("writes no bias's gradient")
        inner = self._inner.knobs(
            product_of(replace(self._unsliced(workload, {"fold": False}), count=2)), device
        )
        if isinstance(inner, Rejected):
            return inner
        if isinstance(own := self._own_knobs(workload), Rejected):
            return own
        folds = (False, True) if for_tensor_cores(workload, True) else (False,)
        return {**inner, "group": (1,), "fold": folds, **own}

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> WgradPlan | Rejected:
        assert isinstance(workload, Conv2dWgrad)
        knobs: Mapping[str, Any] = schedule
        slices = self._unsliced(workload, knobs)
        count, fewer = (
            _count(slices, knobs, waves, device) for waves in (knobs["waves"], knobs["waves"] - 1)
        )
        if knobs["waves"] and count == fewer:
            return Rejected("fewer waves give the same slices")
        slices = replace(slices, count=count)
        if 2 * slices.dy.depth * count > MAX_EXTENT - 2**16 * count:
            return Rejected("too many pixels for 32-bit indices")
        if 2 * (slices.partials.offset + slices.partial_bytes) + workload.tensor_bytes > device.memory_bytes:
            return Rejected("the workspace would take over half of the free memory")
        inner = self._inner.plan(product_of(slices), {**schedule, "fold": False}, device)
        return inner if isinstance(inner, Rejected) else WgradPlan(slices, device, inner)


def _count(slices: Slices, knobs: Mapping[str, Any], waves: int, device: Device) -> int:
    """As many slices as fit this many blocks on each SM, with a few steps of k for each block."""
    sides = (slices.dy, slices.x) if knobs["swap"] else (slices.x, slices.dy)
    cluster, tiles = knobs["split_k"], slices.conv.groups
    for side, mode in zip(sides, "pq", strict=True):
        abreast = knobs.get(f"cluster_{mode}", 1)
        cluster, tiles = cluster * abreast, tiles * ceil_div(side.rows.base, knobs[f"tile_{mode}"] * abreast)
    fitting = usable_sms(device, cluster) // cluster * waves // tiles
    return max(1, int(min(fitting, slices.dy.depth // (2 * BLOCK_PIXELS * knobs["split_k"]))))


class MmaWgradTemplate(_WgradTemplate):
    def __init__(self) -> None:
        super().__init__(MmaTemplate(staged=True))

    def _own_knobs(self, conv: Conv2dWgrad) -> Knobs:
        return {"waves": (0, 1, 2, 3, 4, 6, 8), "split_k": (1,), "repack": (False,)}

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        assert isinstance(workload, Conv2dWgrad)
        for fold in knobs["fold"]:
            for seed in self._inner.seeds(product_of(self._unsliced(workload, {"fold": fold})), device):
                for waves in (0, 1, 2, 4) if seed["split_k"] == 1 and not seed["repack"] else ():
                    own = {"template": self.name, "fold": fold, "waves": waves, "group": 1, "store": "direct"}
                    yield seed | own


class WgmmaWgradTemplate(_WgradTemplate):
    version = 3
    comparable_from = 1

    def __init__(self) -> None:
        super().__init__(WgmmaTemplate())

    def _own_knobs(self, conv: Conv2dWgrad) -> Knobs | Rejected:
        slices = self._unsliced(conv, {"fold": False})
        if not (slices.x.transposable and slices.dy.transposable):
            return Rejected("wgmma transposes only 16-bit channels, in whole vectors")
        # A patch that hung over the edge would multiply zeros of `dy` by pixels that no output has read.
        in_patches = conv.kernel[0] > 1 and all(side % PATCH_SIDE == 0 for side in conv.out_size)
        return {
            "waves": (0, 1, 2, 3, 4),
            "panel_rows": (16, 32, 64),
            "patches": (False, True) if in_patches else (False,),
            "tile_k_bytes": (128, 256),
        }

    def _layouts(self, conv: Conv2dWgrad, knobs: Any) -> Iterator[Schedule]:
        """The widest panels, and the widest that leave least padding."""
        for fold, patches in product(knobs["fold"], knobs["patches"]):
            depth = self._unsliced(conv, {"fold": fold}).operands.x.depth
            tightest = min(knobs["panel_rows"][::-1], key=lambda rows: round_up(depth, rows))
            for rows in sorted({tightest, 64 if depth > 32 else tightest}):
                yield {"fold": fold, "patches": patches, "panel_rows": rows}

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        assert isinstance(workload, Conv2dWgrad)
        fixed = {name: values[0] for name, values in knobs.items()}
        fixed |= {"template": self.name, "promotion_bytes": 256, "trigger": "ready"}
        for layout in self._layouts(workload, knobs):
            slices = self._unsliced(workload, layout)
            for tile in _tiles(slices):
                for pipeline in _pipelines(slices, fixed | tile, knobs["stages"], device):
                    yield fixed | layout | tile | pipeline


def _tiles(slices: Slices) -> Iterator[dict[str, Any]]:
    column = slices.operands.x.y.taps * slices.panel_rows
    for swap, tile_m in product((False, True), _CONSUMERS):
        m, n = (side.rows.base for side in ((slices.dy, slices.x) if swap else (slices.x, slices.dy)))
        unit = slices.panel_rows if swap else 8
        widths = {round_up(ceil_div(n, ceil_div(n, most)), unit) for most in (64, 128, 192, 256)}
        for tile_n in [column] if swap and slices.in_patches else sorted(widths):
            is_column = swap or not slices.in_patches or tile_m == column
            if is_column and tile_m < m + 64 and tile_n <= 256 and tile_m * tile_n <= _LARGEST_TILE:
                yield {"swap": swap, "tile_p": tile_m, "tile_q": tile_n, "consumers": _CONSUMERS[tile_m]}


def _pipelines(slices: Slices, knobs: Mapping[str, Any], depths: Any, device: Device) -> Iterator[Schedule]:
    """Each way to fill the card with a tile, with as many stages as fit."""
    tile_m, tile_n, consumers = knobs["tile_p"], knobs["tile_q"], knobs["consumers"]
    sides = (slices.dy, slices.x) if knobs["swap"] else (slices.x, slices.dy)
    stage_bytes = sum(PixelStage(*each).size for each in zip(sides, (tile_m, tile_n), strict=True))
    even = [
        ceil_div(side.rows.base, rows) % 2 == 0 for side, rows in zip(sides, (tile_m, tile_n), strict=True)
    ]
    clusters = [(1, 1)] + [each for each, fits in zip(((2, 1), (1, 2)), even, strict=True) if fits]
    for (waves, split_k), (cluster_m, cluster_n), store in product(_SHARES, clusters, ("tma", "direct")):
        if cluster_m * cluster_n > 1 and (slices.in_patches or split_k > 1):
            continue
        share = {"waves": waves, "split_k": split_k, "cluster_p": cluster_m, "cluster_q": cluster_n}
        count, per_sm = _count(slices, {**knobs, **share}, waves, device), max(1, waves)
        reduction = tile_m * tile_n * 4 * (split_k - 1) // min(split_k, 4 * consumers)
        room = shared_limit(device, per_sm) - 512 - reduction - 8192 * consumers * (store == "tma")
        most = min(room // stage_bytes, ceil_div(slices.dy.depth, count * split_k * BLOCK_PIXELS))
        if stages := max((each for each in depths if each <= most), default=0):
            yield share | {"blocks_per_sm": per_sm, "store": store, "stages": stages}
