"""The CPU template's space and plan.

A thread takes an output block, and for each slice of k converts both operands into packed float32 panels,
which a register tile of `rows` by `vectors` multiplies.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cpu.blocking import Blocking, layers
from warptune_tuner.kernels.lowering import lower
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import GATE_RUN, ceil_div, round_up

_CYCLES_PER_US = 1500
_THREAD_START_US = 40


def _register_file(device: Device) -> tuple[int, int]:
    """(vector registers, float32 lanes in each)."""
    return {"x86-64-v4": (32, 16), "x86-64-v3": (16, 8), "generic": (32, 4)}.get(device.isa, (16, 4))


@dataclass(frozen=True)
class CpuPlan(Blocking):
    def _cycles(self) -> tuple[float, float, float]:
        """Of multiplying, packing and storing, over all threads."""
        gemm = lower(self.workload)
        batch, m = gemm.usual_batch, gemm.max_m * gemm.products // gemm.usual_batch
        issue = max(self.rows * self.vectors / 2, (self.rows + self.vectors) / 2, 4)
        per_element = 2 + sum(STEPS[step].cost for step in self.workload.steps)
        multiply = packing = storing = 0.0
        for n, k in layers(self.workload):
            register_tiles = ceil_div(m, self.rows) * ceil_div(n, self.columns)
            multiply += register_tiles * (k * issue + ceil_div(k, self.tile_k) * 4 * issue)
            packing += k * (m * ceil_div(n, self.tile_n) / 2 + 2 * n * ceil_div(m, self.tile_m))
            storing += m * n * per_element / 2
        return batch * multiply, batch * packing, batch * storing

    @property
    def estimate_us(self) -> float:
        share = ceil_div(self.blocks, self.threads) / self.blocks
        spill = 1.3 if self.scratch_bytes > self.device.l2_bytes else 1.0
        return (
            1 + (self.threads - 1) * _THREAD_START_US + sum(self._cycles()) * share * spill / _CYCLES_PER_US
        )

    def features(self) -> Mapping[str, float]:
        _, m, n, _ = self.workload.extents
        multiply, packing, storing = self._cycles()
        return {
            "tile_m": self.tile_m,
            "tile_n": self.tile_n,
            "tile_k": self.tile_k,
            "waves": self.blocks / self.threads,
            "tile_waste": 1 - m * n / (round_up(m, self.rows) * round_up(n, self.columns)),
            "accumulators": self.rows * self.vectors,
            "loads_per_multiply": (self.rows + self.vectors) / (self.rows * self.vectors),
            "packing_share": packing / (multiply + packing + storing),
            "panel_bytes": 4 * self.tile_k * self.columns,
            "scratch_to_l2": self.scratch_bytes / max(self.device.l2_bytes, 1),
            "log_cycles_per_thread": math.log2((multiply + packing + storing) / self.threads),
        }

    def program(self, name: str) -> Any:
        """The TVM function `name(inputs..., out, scratch, m, thread)`."""
        from warptune_tuner.kernels.cpu.program import program

        return program(self, name)


def _covering(sizes: tuple[int, ...], extent: int) -> tuple[int, ...]:
    """Sizes up to the first that covers `extent`: larger ones would give the same kernel."""
    return sizes[: 1 + sum(size < extent for size in sizes)]


class CpuTemplate:
    name = "cpu"
    version = 1

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if device.is_gpu:
            return Rejected("the cpu template runs on no GPU")
        m = workload.extents[1]
        n, k = (max(sizes) for sizes in zip(*layers(workload), strict=True))
        widest = _register_file(device)[1]
        depths = _covering((32, 64, 128, 256, 512), k)
        return {
            "block_m": _covering((16, 32, 64, 128, 256, 512), m),
            "block_n": _covering((32, 64, 128, 256, 512), n),
            # Each slice of k is summed by itself, so its length sets the order.
            "block_k": depths[:4][-1:] if lower(workload).fixed_order else depths,
            "rows": _covering((1, 2, 3, 4, 6, 8, 12), m),
            "vectors": _covering((1, 2, 3, 4), ceil_div(n, 4)),
            "lanes": tuple(lanes for lanes in (4, 8, 16) if lanes <= widest),
            "threads": sorted({min(2**power, device.cores) for power in range(7)}),
        }

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        knobs = self.knobs(workload, device)
        if isinstance(knobs, Rejected):
            return
        # Every other value, from the largest down, and always the smallest kernel, which is always legal.
        grid = {name: values[::-2] for name, values in knobs.items()}
        grid |= {"vectors": knobs["vectors"], "threads": list(dict.fromkeys([1, *knobs["threads"][-2:]]))}
        yield {"template": self.name} | {name: values[0] for name, values in knobs.items()}
        for values in itertools.product(*grid.values()):
            yield {"template": self.name, **dict(zip(grid, values, strict=True))}

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> CpuPlan | Rejected:
        rows, vectors, lanes = (int(schedule[name]) for name in ("rows", "vectors", "lanes"))
        m = workload.extents[1]
        n, k = (max(sizes) for sizes in zip(*layers(workload), strict=True))
        needed, available = rows * vectors + vectors + 1, _register_file(device)[0]
        if needed > available:
            return Rejected(f"needs {needed} vector registers, has {available}")
        if (vectors - 1) * lanes >= n:
            return Rejected("a whole vector lies beyond n")
        plan = CpuPlan(
            workload=workload,
            device=device,
            rows=rows,
            vectors=vectors,
            lanes=lanes,
            tile_m=round_up(min(int(schedule["block_m"]), m), rows),
            tile_n=round_up(
                min(int(schedule["block_n"]), n),
                math.lcm(vectors * lanes, 2 * GATE_RUN if lower(workload).sums_per_output > 1 else 1),
            ),
            tile_k=min(int(schedule["block_k"]), k),
            threads=int(schedule["threads"]),
        )
        largest = max(abs(end) for end in dtypes.INTEGER_RANGE.get(workload.dtype, (0, 0)))
        if plan.tile_k * largest**2 > 2**24:
            return Rejected("a slice of k is summed in float32, which holds integers up to 2^24")
        if plan.threads > plan.blocks:
            return Rejected(f"{plan.threads} threads for {plan.blocks} blocks")
        return plan


TEMPLATES = (CpuTemplate(),)
