"""Quantised weights on the GPU. A few hundred rows are drawn and prepared on the host, and then repeated."""

from dataclasses import replace

from warptune_runtime.reference.weights import Array, drawn_weights
from warptune_schemas.weights import UNIT_ROWS, WeightLayout
from warptune_tuner.measure.cuda.gpu import Gpu, Memory

_PERIOD_ROWS = 61 * UNIT_ROWS
"""A prime number of units, so that rows read a whole number of tiles from their place still show."""


def first_row(expert: int) -> int:
    """Each expert's rows start at another place in the period."""
    return expert * UNIT_ROWS % _PERIOD_ROWS


def _all_experts(layout: WeightLayout, experts: int) -> WeightLayout:
    return replace(layout, n=layout.n + max(map(first_row, range(experts))))


def _period(layout: WeightLayout, small: bool, part: int) -> tuple[Array, Array]:
    return drawn_weights(replace(layout, n=min(layout.n, _PERIOD_ROWS)), small, part=part)


def _fill(gpu: Gpu, layout: WeightLayout, address: int, small: bool, part: int = 0) -> None:
    prepared, _ = _period(layout, small, part)
    memory, pitch, done = Memory(prepared.nbytes), layout.eights * layout.unit_bytes, prepared[0].nbytes
    gpu.write(memory.address, prepared.tobytes())
    gpu.launch("copy_rows", layout.k_blocks, address, pitch, memory.address, done, done, layout.k_blocks)
    while done < pitch:
        size = min(done, pitch - done)
        gpu.launch("copy_rows", layout.k_blocks, address + done, pitch, address, pitch, size, layout.k_blocks)
        done += size
    gpu.synchronize()


def draw_prepared(
    gpu: Gpu, layout: WeightLayout, address: int, small: bool, experts: int = 1, part: int = 0
) -> None:
    if experts == 1:
        return _fill(gpu, layout, address, small, part)
    tall, rows = _all_experts(layout, experts), layout.k_blocks
    pitch, tall_pitch = (each.eights * layout.unit_bytes for each in (layout, tall))
    memory, distinct = Memory(rows * tall_pitch), _PERIOD_ROWS // UNIT_ROWS
    _fill(gpu, tall, memory.address, small)
    for expert in range(experts):
        target, source = address + expert * rows * pitch, memory.address + expert * layout.unit_bytes
        if expert < distinct:
            gpu.launch("copy_rows", rows, target, pitch, source, tall_pitch, pitch, rows)
        else:
            gpu.copy(target, target - distinct * rows * pitch, rows * pitch)
    return gpu.synchronize()


def dequantised(gpu: Gpu, layout: WeightLayout, small: bool, experts: int = 1, part: int = 0) -> Memory:
    """What `draw_prepared`'s weights stand for, as a 16-bit matrix in which experts overlap."""
    layout = _all_experts(layout, experts)
    _, dense = _period(layout, small, part)
    memory, done = Memory(2 * layout.n * layout.k), dense.nbytes
    gpu.write(memory.address, dense.tobytes())
    while done < (total := 2 * layout.n * layout.k):
        gpu.copy(memory.address + done, memory.address, min(done, total - done))
        done *= 2
    return memory
