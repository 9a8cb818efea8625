"""The stencil template, for groups too narrow to fill a tensor core, as in a depthwise convolution.

Each thread sums a few channels of a rectangle of output pixels, on the ordinary cores.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Conv2d, Workload
from warptune_tuner.kernels.cuda import cost as costs
from warptune_tuner.kernels.cuda.arch import rates, register_limit, unsupported_types
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.conv2d.stencil_layout import StencilLayout

_DEEPEST_GROUP = 8
_LARGEST_GROUP = 128
"""In input channels times output channels."""
MOST_PRODUCTS = 3200
"""A thread's are all unrolled, and so bound the time to compile."""
_MOST_STAGED = 32
_SEED_PATCHES = (
    (1, 1), (1, 2), (1, 4), (1, 7), (1, 8), (2, 2), (2, 4), (2, 7), (4, 2), (4, 4), (7, 1), (7, 2),
)  # fmt: skip


class StencilPlan(StencilLayout):
    @cached_property
    def _instructions(self) -> float:
        """Of one thread."""
        tiling, lines = self.tiling, len(self.tiling.reach(0))
        conversions = len(tiling.reach(1)) * tiling.inputs * (tiling.item_bytes < 4)
        per_line = 2 * len(tiling.line_loads) + tiling.line_words + conversions
        weights = tiling.k * ceil_div(tiling.channels, 4) * (1 if self.holds_weights else tiling.height)
        per_output = 1 + sum(STEPS[step].cost for step in tiling.conv.steps)
        products = tiling.products * (2 if dtypes.is_integer(tiling.conv.dtype) else 1)
        return tiling.outputs * (products + per_output) + lines * per_line + weights + 5 * tiling.staged + 80

    @cached_property
    def _terms(self) -> dict[str, float]:
        tiling, peak, fits = self.tiling, rates(self.device), self.geometry.blocks_per_sm
        waves, warps = ceil_div(tiling.blocks, self.device.cores), tiling.threads // 32
        # A warp's access takes a cycle of L1 for each cache line that it touches.
        stores = ceil_div(tiling.outputs * tiling.out_bytes, tiling.store_bytes)
        loads = len(tiling.reach(0)) * len(tiling.line_loads)
        touched = loads * tiling.cache_lines(output=False) + 2 * stores * tiling.cache_lines(output=True)
        issue = self._instructions * max(waves * warps / 4, 2) * 1.2
        trips = ceil_div(len(tiling.reach(0)), self.lines_ahead)
        sectors = max(1, 64 / tiling.run_bytes) ** 0.5
        return {
            "tensor_us": issue / peak.clock_mhz,
            "sm_load_us": waves * warps * touched / peak.clock_mhz,
            "dram_us": problem_of(tiling.conv).tensor_bytes * sectors / peak.dram_bytes_per_us,
            "latency_us": ceil_div(waves, fits) * (1 + trips / 4) * costs.LATENCY_US,
        }

    @cached_property
    def estimate_us(self) -> float:
        return costs.LAUNCH_US + math.sqrt(sum(limit**2 for limit in self._terms.values()))

    def features(self) -> Mapping[str, float]:
        tiling, geometry, cores = self.tiling, self.geometry, self.device.cores
        covered = tiling.blocks * tiling.threads * tiling.outputs
        shares = {name.replace("_us", "_share"): us / self.estimate_us for name, us in self._terms.items()}
        return shares | {
            **costs.floor_features(problem_of(tiling.conv), self.device, self.estimate_us),
            "family": costs.FAMILIES.index(StencilTemplate.name),
            "taps": math.prod(tiling.conv.kernel),
            "waves": tiling.blocks / cores,
            "wave_fill": tiling.blocks / (ceil_div(tiling.blocks, cores) * cores),
            "occupancy": geometry.blocks_per_sm,
            "tile_fill": tiling.conv.extents[1] * tiling.conv.out_channels / covered,
            "threads": tiling.threads,
            "registers": self.registers,
            "shared_bytes": geometry.shared_bytes,
            "load_vector_bytes": tiling.load_bytes,
            "store_vector_bytes": tiling.store_bytes,
            "trigger": costs.TRIGGERS.index(self.trigger),
            "run_bytes": tiling.run_bytes,
            "instructions_per_product": self._instructions / (tiling.outputs * tiling.k),
        }

    def program(self) -> Program:
        from warptune_tuner.ops.conv2d.stencil_kernel import stencil_program

        return stencil_program(self)


class StencilTemplate:
    name = "stencil"
    version = 2
    comparable_from = 1
    tiling_type, plan_type = StencilTiling, StencilPlan

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Conv2d):
            return Rejected("not a convolution")
        if workload.further_outputs:
            return Rejected("it writes no further outputs")
        if workload.upsamples:
            return Rejected("a patch reads no upsampled pixels")
        if workload.gated:
            return Rejected("a thread would need channels from both halves")
        depth, n = workload.in_channels // workload.groups, workload.extents[2]
        if depth > _DEEPEST_GROUP or depth * n > _LARGEST_GROUP:
            return Rejected("groups this wide suit the tensor cores")
        # A thread takes whole groups, or an even share of one.
        shares = [c for c in (1, 2, 3, 4, 6, 8) if workload.out_channels % c == 0 and not (c % n and n % c)]
        # Not the usual sides, so that every bucket of a range lists the same values.
        height, width = (side if isinstance(side, int) else MAX_EXTENT for side in workload.out_size)
        knobs: Knobs = {
            "thread_channels": shares,
            "thread_height": [size for size in (1, 2, 3, 4, 5, 7, 8) if size <= height],
            "thread_width": [size for size in (1, 2, 4, 7, 8) if size <= width],
            "channel_threads": (1, 2, 4, 8, 16, 32, 64),
            "warps": (1, 2, 4, 8, 16),
            "trigger": costs.triggers(device),
        }
        return unsupported_types(workload, device) or knobs

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        assert isinstance(workload, Conv2d)
        planar = workload.layout == "nchw"
        for channels, (height, width), across, warps in product(
            knobs["thread_channels"], _SEED_PATCHES, (1, 4) if planar else (1, 8, 16, 32), (4, 8)
        ):
            alone = across == 1 and not planar and workload.out_channels > 8 * channels
            if height in knobs["thread_height"] and width in knobs["thread_width"] and not alone:
                yield {
                    "template": self.name,
                    "thread_channels": channels,
                    "thread_height": height,
                    "thread_width": width,
                    "channel_threads": across,
                    "warps": warps,
                    "trigger": "ready",
                }

    def tiling(self, workload: Conv2d, knobs: Mapping[str, Any]) -> StencilTiling | Rejected:
        channels, most, threads = knobs["thread_channels"], knobs["channel_threads"], 32 * knobs["warps"]
        parts = workload.out_channels // channels
        if most > threads or most >= 2 * parts:
            return Rejected("more threads across the channels than there is room or need for")
        across = ceil_div(parts, ceil_div(parts, most))
        tiling = self.tiling_type(
            workload, channels, knobs["thread_height"], knobs["thread_width"], across, threads
        )
        margin = max(workload.stride) * max(tiling.height, tiling.width) + 2 * max(workload.padding)
        patches, *sides = map(tiling.sizes.most, (tiling.patches, *workload.in_size))
        if max(tiling.grid.blocks, patches + threads, max(sides) + margin) > MAX_EXTENT:
            return Rejected("too large for 32-bit indices")
        return tiling

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> StencilPlan | Rejected:
        assert isinstance(workload, Conv2d)
        if isinstance(tiling := self.tiling(workload, schedule), Rejected):
            return tiling
        if tiling.outputs * tiling.products > MOST_PRODUCTS or tiling.staged > _MOST_STAGED:
            return Rejected("too much work for one thread")
        plan = self.plan_type(tiling, device, str(schedule["trigger"]))
        if plan.registers > register_limit(tiling.threads, 1):
            return Rejected(f"needs {plan.registers} registers")
        if plan.geometry.shared_bytes > device.shared_bytes:
            return Rejected("the weights do not fit")
        return plan
