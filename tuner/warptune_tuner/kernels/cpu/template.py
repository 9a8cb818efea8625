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
from warptune_schemas.workload import MatmulChain, Workload
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.template import Knobs, Rejected

LINE_WORDS = 16
"""32-bit words in a cache line."""

_CYCLES_PER_US = 1500
_THREAD_START_US = 40


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _round_up(size: int, step: int) -> int:
    return _ceil_div(size, step) * step


def _register_file(device: Device) -> tuple[int, int]:
    """(vector registers, float32 lanes in each)."""
    return {"x86-64-v4": (32, 16), "x86-64-v3": (16, 8), "generic": (32, 4)}.get(device.isa, (16, 4))


def layers(workload: Workload) -> tuple[tuple[int, int], ...]:
    """(n, k) of each product. int1 is multiplied a word at a time, so its k counts words."""
    if isinstance(workload, MatmulChain):
        return workload.layers
    _, _, n, k = workload.extents
    return ((n, _ceil_div(k, 32) if workload.dtype == "int1" else k),)


@dataclass(frozen=True)
class CpuPlan:
    workload: Workload
    device: Device
    rows: int
    vectors: int
    lanes: int
    tile_m: int
    tile_n: int
    tile_k: int
    threads: int

    @property
    def columns(self) -> int:
        """The width of the register tile."""
        return self.vectors * self.lanes

    @property
    def a_stride(self) -> int:
        # One more line keeps the rows of a register tile out of the same cache set.
        return self.tile_k + LINE_WORDS

    @property
    def scratch_words(self) -> dict[str, int]:
        """Each thread's own panels. A chain alternates between two buffers of activations."""
        between = self.tile_m * max((n for n, _ in layers(self.workload)[:-1]), default=0)
        sizes = {
            "a": self.tile_m * self.a_stride,
            "b": self.tile_k * self.tile_n,
            "sums": self.tile_m * self.tile_n,
            "even": between,
            "odd": between,
        }
        return {name: _round_up(words, LINE_WORDS) for name, words in sizes.items()}

    @property
    def scratch_bytes(self) -> int:
        return 4 * sum(self.scratch_words.values())

    @property
    def blocks_n(self) -> int:
        """A chain's thread needs whole rows, so it shares no columns out."""
        chain = isinstance(self.workload, MatmulChain)
        return 1 if chain else _ceil_div(self.workload.extents[2], self.tile_n)

    @property
    def blocks(self) -> int:
        batch, m, _, _ = self.workload.extents
        return batch * _ceil_div(m, self.tile_m) * self.blocks_n

    def _cycles(self) -> tuple[float, float, float]:
        """Of multiplying, packing and storing, over all threads."""
        batch, m, _, _ = self.workload.extents
        issue = max(self.rows * self.vectors / 2, (self.rows + self.vectors) / 2, 4)
        per_element = 2 + sum(STEPS[step].cost for step in self.workload.steps)
        multiply = packing = storing = 0.0
        for n, k in layers(self.workload):
            register_tiles = _ceil_div(m, self.rows) * _ceil_div(n, self.columns)
            multiply += register_tiles * (k * issue + _ceil_div(k, self.tile_k) * 4 * issue)
            packing += k * (m * _ceil_div(n, self.tile_n) / 2 + 2 * n * _ceil_div(m, self.tile_m))
            storing += m * n * per_element / 2
        return batch * multiply, batch * packing, batch * storing

    @property
    def estimate_us(self) -> float:
        share = _ceil_div(self.blocks, self.threads) / self.blocks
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
            "tile_waste": 1 - m * n / (_round_up(m, self.rows) * _round_up(n, self.columns)),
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
        return {
            "block_m": _covering((16, 32, 64, 128, 256, 512), m),
            "block_n": _covering((32, 64, 128, 256, 512), n),
            "block_k": _covering((32, 64, 128, 256, 512), k),
            "rows": _covering((1, 2, 3, 4, 6, 8, 12), m),
            "vectors": _covering((1, 2, 3, 4), _ceil_div(n, 4)),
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
            tile_m=_round_up(min(int(schedule["block_m"]), m), rows),
            tile_n=_round_up(min(int(schedule["block_n"]), n), vectors * lanes),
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
