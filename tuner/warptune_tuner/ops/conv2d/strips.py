"""The `strips` template: a depthwise convolution on the tensor cores.

A block walks down a strip of 8 columns of 16 images, one line at a time, and each warp takes 4 channels.
For one channel, a filter row is a banded matrix that takes a line of the strip's input to its output.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

from warptune_schemas.conv2d import Conv2d
from warptune_schemas.device import Device
from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.call_sizes import call_sizes
from warptune_tuner.kernels.cuda import cost as costs
from warptune_tuner.kernels.cuda.arch import (
    copies_async,
    multiply_cycles,
    rates,
    unsupported_types,
)
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import ceil_div
from warptune_tuner.ops.conv2d.strip_layout import WARP_CHANNELS, Depthwise, StripLayout

_FEWEST_TAPS, _LONGEST_SIDE = 10, 8
_STEP_CYCLES, _WARP_CYCLES = 380, 48
"""What a line waits for in turn, and what each warp adds to that in shared memory."""


class StripPlan(StripLayout):
    @cached_property
    def _work(self) -> tuple[int, int]:
        """The blocks of the call that is timed, and the lines that each loads."""
        usual = call_sizes(self.conv).usual
        return usual(self.blocks), usual(self.band_lines) + self.conv.kernel[0] - 1

    @cached_property
    def _terms(self) -> dict[str, float]:
        peak, (blocks, steps) = rates(self.device), self._work
        waves = ceil_div(blocks, self.device.cores)
        rounds, warp_steps = ceil_div(waves, self.geometry.blocks_per_sm), waves * self.warps * steps
        multiplies = WARP_CHANNELS * self.conv.kernel[0] * multiply_cycles(self.conv.dtype, self.device)
        step_us = max(_STEP_CYCLES / peak.clock_mhz, costs.LATENCY_US / (self.stages - 1))
        sectors = max(1, 32 / self.channels) ** 0.25
        return {
            "tensor_us": warp_steps * multiplies / peak.clock_mhz,
            "sm_load_us": warp_steps * _WARP_CYCLES / peak.clock_mhz,
            "dram_us": problem_of(self.conv).tensor_bytes * sectors / peak.dram_bytes_per_us,
            "latency_us": rounds * (steps * step_us + 2 * costs.LATENCY_US),
        }

    @cached_property
    def estimate_us(self) -> float:
        """A barrier at every line keeps the warps in step, so only the copies overlap with the rest."""
        dram_us = self._terms["dram_us"]
        return costs.LAUNCH_US + float(((sum(self._terms.values()) - dram_us) ** 4 + dram_us**4) ** 0.25)

    def features(self) -> Mapping[str, float]:
        (blocks, steps), cores = self._work, self.device.cores
        shares = {name.replace("_us", "_share"): us / self.estimate_us for name, us in self._terms.items()}
        return shares | {
            **costs.floor_features(problem_of(self.conv), self.device, self.estimate_us),
            "family": costs.FAMILIES.index("strips"),
            "taps": math.prod(self.conv.kernel),
            "waves": blocks / cores,
            "wave_fill": blocks / (ceil_div(blocks, cores) * cores),
            "occupancy": self.geometry.blocks_per_sm,
            "threads": self.threads,
            "registers": self.registers,
            "shared_bytes": self.shared_bytes,
            "run_bytes": 2 * self.channels,
            "stages": self.stages,
            "steps": steps,
            "trigger": costs.TRIGGERS.index(self.trigger),
        }

    def program(self) -> Program:
        from warptune_tuner.ops.conv2d.strip_kernel import strip_program

        return strip_program(self)


class StripTemplate:
    name = "strips"
    version = 2
    comparable_from = 1
    ops: ClassVar[tuple[str, ...]] = ("conv2d", "conv2d_dgrad")
    plan_type = StripPlan

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if workload.op not in self.ops:
            return Rejected(f"not {' or '.join(self.ops)}")
        assert isinstance(workload, Depthwise)
        if not workload.is_depthwise or workload.groups % 8:
            return Rejected("not depthwise, in whole vectors of channels")
        if workload.layout != "nhwc" or workload.dtype not in ("float16", "bfloat16"):
            return Rejected("takes only 16-bit channels-last images")
        if max(*workload.stride, *workload.dilation) > 1 or max(workload.kernel) > _LONGEST_SIDE:
            return Rejected(f"takes only dense windows with sides of up to {_LONGEST_SIDE}")
        if math.prod(workload.kernel) < _FEWEST_TAPS:
            return Rejected("the ordinary cores are faster with so few taps")
        if workload.upsamples:
            return Rejected("reads no upsampled pixels")
        if isinstance(workload, Conv2d) and workload.further_outputs:
            return Rejected("writes no statistics")
        if not copies_async(device):
            return Rejected("needs cp.async")
        knobs: Knobs = {
            "warps": (4, 8),
            "bands": (1, 2, 3, 4, 6, 8, 12, 16),
            "stages": (3, 4, 6, 8),
            "trigger": costs.triggers(device),
        }
        return unsupported_types(workload, device) or knobs

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs: Any = self.knobs(workload, device)
        if not isinstance(knobs, Rejected):
            for warps, bands, stages in product(knobs["warps"], knobs["bands"], knobs["stages"]):
                sizes = {"warps": warps, "bands": bands, "stages": stages}
                yield {"template": self.name, **sizes, "trigger": "ready"}

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> StripPlan | Rejected:
        assert isinstance(workload, Depthwise)
        knobs: Mapping[str, Any] = schedule
        plan = self.plan_type(
            workload, device, *(knobs[name] for name in ("warps", "bands", "stages", "trigger"))
        )
        most = call_sizes(workload).most
        if most(plan.band_lines) * (plan.bands - 1) >= most(plan.sizes[1][0]):
            return Rejected("the last band would have no lines")
        if max(plan.grid.blocks, 2 * max(map(most, plan.sizes[0] + plan.sizes[1]))) > MAX_EXTENT - 2**8:
            return Rejected("too large for 32-bit indices")
        if plan.shared_bytes > device.shared_bytes:
            return Rejected(f"needs {plan.shared_bytes} B of shared memory, has {device.shared_bytes}")
        return plan
