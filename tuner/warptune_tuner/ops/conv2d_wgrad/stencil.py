"""The stencil template for a `conv2d_wgrad` with narrow groups, as of a depthwise convolution.

A thread keeps the sums of a few channels' weights in registers, and adds one patch of pixels after another.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from warptune_schemas.conv2d_gradients import Conv2dWgrad
from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda import cost as costs
from warptune_tuner.kernels.cuda.arch import occupancy, rates, register_limit, unsupported_types
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Geometry, Grid, Program
from warptune_tuner.kernels.cuda.scheduler.patches import StencilTiling
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.conv2d.stencil import MOST_PRODUCTS, StencilTemplate
from warptune_tuner.ops.conv2d_wgrad.slices import Slices, in_place

SUMS_AT_ONCE = 32
"""Of each thread, that a block adds up through shared memory in one round."""
_WORKING_REGISTERS = 26
_WORDS_IN_FLIGHT = 48
_SEED_PATCHES = (1, 1), (1, 4), (1, 8), (2, 4), (2, 7), (4, 2), (4, 4), (4, 7), (7, 4), (7, 7), (8, 4), (7, 8)


@dataclass(frozen=True)
class WgradStencilPlan:
    conv: Conv2dWgrad
    tiling: StencilTiling
    """Of the forward pass, with only the filter rows that one block sums."""
    device: Device
    trigger: str

    @property
    def bands(self) -> int:
        """Of filter rows. A large filter's sums do not fit one thread."""
        return self.conv.kernel[0] // self.tiling.conv.kernel[0]

    @property
    def sums(self) -> int:
        return self.tiling.channels * self.tiling.k

    @property
    def dy_bytes(self) -> int:
        """The widest load."""
        tiling = self.tiling
        items = math.gcd(tiling.conv.out_size[1], tiling.width) if tiling.planar else tiling.channels
        return math.gcd(16, items * tiling.item_bytes)

    @cached_property
    def _line_words(self) -> int:
        tiling = self.tiling
        of_dy = tiling.width * tiling.channels * tiling.item_bytes // min(4, self.dy_bytes)
        return sum(max(1, size // 4) for size in tiling.line_loads) + of_dy

    @property
    def lines_ahead(self) -> int:
        return max(1, min(len(self.tiling.reach(0)), _WORDS_IN_FLIGHT // self._line_words))

    @cached_property
    def registers(self) -> int:
        tiling = self.tiling
        held = min(
            tiling.height, ceil_div(tiling.conv.kernel[0] * tiling.conv.dilation[0], tiling.conv.stride[0])
        )
        values = held * tiling.width * tiling.channels + len(tiling.reach(1)) * tiling.groups
        values += tiling.channels * len(self.conv.further_outputs)
        return self.sums + values + self.lines_ahead * self._line_words + _WORKING_REGISTERS

    @cached_property
    def _residence(self) -> tuple[int, int]:
        """Shared bytes, and blocks on each SM."""
        threads = self.tiling.threads
        shared_bytes = 4 * min(self.sums, SUMS_AT_ONCE) * (threads + 1)
        fits = occupancy(self.device, threads, shared_bytes, self.registers)
        while fits > 1 and self.registers > register_limit(threads, fits):
            fits -= 1
        return shared_bytes, fits

    @cached_property
    def _turns(self) -> int:
        """The patches of each thread, in one wave of blocks."""
        tiling = self.tiling
        room = max(1, self.device.cores * self._residence[1] // (tiling.channel_blocks * self.bands))
        return ceil_div(tiling.patches, room * tiling.block_patches)

    @cached_property
    def slices(self) -> Slices:
        count = ceil_div(self.tiling.patches, self._turns * self.tiling.block_patches)
        return Slices(self.conv, in_place(self.conv), count)

    @cached_property
    def geometry(self) -> Geometry:
        tiling, (shared_bytes, fits) = self.tiling, self._residence
        blocks = tiling.channel_blocks * self.bands * self.slices.count
        return Geometry(Grid(blocks), tiling.threads, shared_bytes, 1, fits)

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
        issue = (self._turns * self._instructions + 6 * self.sums) * max(ceil_div(warps, 4), 2) * 1.2
        sectors = max(1, 64 / tiling.run_bytes) ** 0.5
        return {
            "tensor_us": issue / peak.clock_mhz,
            "sm_load_us": self._turns * warps * loads * tiling.cache_lines(output=False) / peak.clock_mhz,
            "dram_us": self.conv.tensor_bytes * sectors / peak.dram_bytes_per_us,
            "latency_us": self._turns * (1 + ceil_div(lines, self.lines_ahead) / 4) * costs.LATENCY_US,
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
            "steps": self._turns,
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
