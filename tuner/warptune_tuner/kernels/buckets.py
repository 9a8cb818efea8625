"""Where a range of sizes is cut into the buckets that are searched apart."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import rates, reference_device
from warptune_tuner.kernels.cuda.cost import LAUNCH_US
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import is_one_product, lower, lowering_of

_CPU_EDGES = (4, 32, 256)
_FIRST_ROWS = 8
_FIRST_PIXELS = 256
"""Smaller images are rare, and share one bucket."""
_WIDEST_TILE = 192 * 208
_TILES = np.array([
    (rows, columns, split)
    for tall, fine, split in itertools.product((64, 128, 192, 256), range(8, 257, 8), (1, 2, 4))
    if tall * fine <= _WIDEST_TILE
    for rows, columns in ((tall, fine), (fine, tall))
]).T  # fmt: skip
_GROWTH = ((1.3, 1.12), (24, 1.4), (np.inf, 2.0))
"""Up to so many waves of the widest tile, the factor by which a bucket's time may grow.

Within one wave each size needs a tile of its own. Over several, one bucket's kernels serve others' sizes too.
"""


def grid(low: int, high: int, rows_per_size: int) -> Iterator[int]:
    """The sizes at which a tile could be full: about 3% apart, and never under eight rows."""
    size = low - 1
    while size < high:
        step = max(1, _FIRST_ROWS // rows_per_size, 2 ** (size.bit_length() - 6))
        size = min(high, int((size // step + 1) * step))
        yield size


def _rows_per_size(gemm: Gemm) -> float:
    """With several sizes, as in the largest call. A strided convolution has less than one."""
    return gemm.a.rows.per_m or gemm.max_m / gemm.max_size


def _least_us(gemm: Gemm, device: Device, size: int) -> float:
    """A rough time of the best tile, which rises in steps as waves fill."""
    peak, (rows, columns, split), m = rates(device), _TILES, size * _rows_per_size(gemm)
    lines = gemm.k * dtypes.BITS[gemm.dtype] / 8 / 128
    waves = np.ceil(gemm.products * np.ceil(m / rows) * np.ceil(gemm.n / columns) * split / device.cores)
    multiply = rows * columns * 64 / peak.macs_per_cycle
    step = np.maximum(multiply, (np.minimum(m, rows) + columns) * 2.4) + (rows + columns) / 2 + 20
    cycles = waves * (np.ceil(lines / split) * step + rows * columns * (0.36 - 0.3 / split))
    memory_us = gemm.workload.at(size).tensor_bytes / peak.dram_bytes_per_us
    return LAUNCH_US + float(((cycles.min() / peak.clock_mhz) ** 4 + memory_us**4) ** 0.25)


def _gpu_edges(gemm: Gemm, device: Device) -> Iterator[int]:
    """Each is the size that does the most rows in the least time, of those about as far on as is allowed."""
    per_size, first_rows = _rows_per_size(gemm), _FIRST_PIXELS if gemm.workload.has_formulas else _FIRST_ROWS
    edge = max(1, int(first_rows // per_size))
    while True:
        yield edge
        waves = gemm.products * edge * per_size * gemm.n / (_WIDEST_TILE * device.cores)
        growth = next(factor for most, factor in _GROWTH if waves <= most)
        furthest = 2 * edge if edge * per_size < 64 or growth >= 2 else max(edge + 1, edge * 3 // 2)
        times = {
            size: _least_us(gemm, device, size) for size in grid(edge + 1, furthest, math.ceil(per_size))
        }
        first_us = next(iter(times.values()))
        allowed = [size for size, us in times.items() if us <= first_us * growth]
        edge = max(allowed[len(allowed) // 2 :], key=lambda size: size / times[size])


def _doubling_edges() -> Iterator[int]:
    """For groups of random sizes, or several products, whose times have no steps to follow."""
    return itertools.chain((1, 4), (2**power for power in itertools.count(4)))


@lru_cache(maxsize=256)
def _buckets(workload: Workload, device: Device) -> tuple[Workload, ...]:
    assert workload.span
    low, high = workload.span.min, workload.span.max
    if not device.is_gpu:
        edges: Iterator[int] = iter(_CPU_EDGES)
    elif own_edges := lowering_of(workload).edges:
        edges = own_edges(workload)
    elif is_one_product(workload) and workload.repeats_with_size:
        edges = _gpu_edges(lower(workload), device)
    else:
        edges = _doubling_edges()
    tops = [*(edge for edge in itertools.takewhile(lambda edge: edge < high, edges) if edge >= low), high]
    return tuple(map(workload.with_span, [low, *(top + 1 for top in tops)], tops))


def buckets(workload: Workload, device: Device | None = None) -> list[Workload]:
    """In rising order. The edges do not depend on the range's ends, so ranges share their trials."""
    return list(_buckets(workload, device or reference_device("sm_90"))) if workload.span else [workload]
