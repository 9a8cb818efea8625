"""The stencil template for a `conv2d_wgrad` with narrow groups, as of a depthwise convolution.

A thread keeps the sums of a few channels' weights in registers, and adds one patch of pixels after another.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda import cost as costs
from warptune_tuner.kernels.cuda.arch import rates, register_limit, unsupported_types
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.conv2d.stencil import MOST_PRODUCTS, StencilTemplate
from warptune_tuner.ops.conv2d_wgrad.stencil_layout import WgradStencilLayout

_SEED_PATCHES = (1, 1), (1, 4), (1, 8), (2, 4), (2, 7), (4, 2), (4, 4), (4, 7), (7, 4), (7, 7), (8, 4), (7, 8)


class WgradStencilPlan(WgradStencilLayout):
    @cached_property
    def _instructions(self) -> float:
        """Of one patch."""
        tiling = self.tiling
        per_line = 2 * len(tiling.line_loads) + len(tiling.reach(1)) * tiling.inputs
        return tiling.outputs * (tiling.k + 2) + len(tiling.reach(0)) * per_line + 60

    @cached_property
    def _terms(self) -> dict[str, float]:
        tiling, peak, lines = self.tiling, rates(self.device), len(self.tiling.reach(0))
        warps = ceil_div(self.geometry.grid.blocks, self.device.cores) * tiling.threads // 32
        loads = lines * len(tiling.line_loads) + tiling.outputs * tiling.item_bytes / self.dy_bytes
        issue = (self.turns * self._instructions + 6 * self.sums) * max(ceil_div(warps, 4), 2) * 1.2
        sectors = max(1, 64 / tiling.run_bytes) ** 0.5
        return {
            "tensor_us": issue / peak.clock_mhz,
            "sm_load_us": self.turns * warps * loads * tiling.cache_lines(output=False) / peak.clock_mhz,
            "dram_us": self.conv.tensor_bytes * sectors / peak.dram_bytes_per_us,
            "latency_us": self.turns * (1 + ceil_div(lines, self.lines_ahead) / 4) * costs.LATENCY_US,
        }

    @cached_property
    def estimate_us(self) -> float:
        return costs.LAUNCH_US + math.hypot(*self._terms.values()) + self.slices.sum_us(self.device)

    def features(self) -> Mapping[str, float]:
        tiling, geometry = self.tiling, self.geometry
        shares = {name.replace("_us", "_share"): us / self.estimate_us for name, us in self._terms.items()}
        return shares | {
            **costs.floor_features(problem_of(self.conv), self.device, self.estimate_us),
            "family": costs.FAMILIES.index(StencilTemplate.name),
            "taps": math.prod(self.conv.kernel),
            "waves": geometry.grid.blocks / self.device.cores,
            "occupancy": geometry.blocks_per_sm,
            "threads": tiling.threads,
            "registers": self.registers,
            "load_vector_bytes": tiling.load_bytes,
            "run_bytes": tiling.run_bytes,
            "trigger": costs.TRIGGERS.index(self.trigger),
            "steps": self.turns,
            "slices": self.slices.count,
            "instructions_per_product": self._instructions / (tiling.outputs * tiling.k),
        }

    def program(self) -> Program:
        from warptune_tuner.ops.conv2d_wgrad.stencil_kernel import wgrad_stencil_program

        return wgrad_stencil_program(self)


class WgradStencilTemplate:
    name = "stencil_wgrad"
    version = 1

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Conv2dWgrad):
            return Rejected("not the gradient of a filter")
        if isinstance(forward := StencilTemplate().knobs(workload.forward, device), Rejected):
            return forward
        rows = [
            count for count in range(1, min(16, workload.kernel[0]) + 1) if workload.kernel[0] % count == 0
        ]
        return unsupported_types(workload, device) or {**forward, "warps": (1, 2, 4, 8), "filter_rows": rows}

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        assert isinstance(workload, Conv2dWgrad)
        abreast = (1, 4) if workload.layout == "nchw" else (1, 8, 16, 32)
        for channels, (height, width), across, warps, rows in product(
            knobs["thread_channels"], _SEED_PATCHES, abreast, (4, 8), {1, knobs["filter_rows"][-1]}
        ):
            alone = across == 1 and workload.layout == "nhwc" and workload.out_channels > 8 * channels
            if height in knobs["thread_height"] and width in knobs["thread_width"] and not alone:
                sizes = {"thread_channels": channels, "thread_height": height, "thread_width": width}
                block = {"channel_threads": across, "warps": warps, "filter_rows": rows}
                yield {"template": self.name, **sizes, **block, "trigger": "ready"}

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> WgradStencilPlan | Rejected:
        assert isinstance(workload, Conv2dWgrad)
        knobs: Mapping[str, Any] = schedule
        # A shorter image keeps the outputs as they are under a band of the filter.
        cut = (workload.kernel[0] - knobs["filter_rows"]) * workload.dilation[0]
        band = {"kernel": (knobs["filter_rows"], workload.kernel[1]), "height": workload.height - cut}
        forward = workload.forward.model_copy(update=band | {"dtype": workload.dtype})
        if isinstance(tiling := StencilTemplate().tiling(forward, knobs), Rejected):
            return tiling
        plan = WgradStencilPlan(workload, tiling, device, knobs["trigger"])
        if tiling.outputs * tiling.products > MOST_PRODUCTS or plan.registers > register_limit(
            tiling.threads, 1
        ):
            return Rejected("too much work for one thread")
        if 2 * tiling.patches + tiling.threads > MAX_EXTENT:
            return Rejected("too large for 32-bit indices")
        return plan
