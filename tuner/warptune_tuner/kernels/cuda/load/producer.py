"""What a producer needs when its threads load, and not one thread that drives TMA."""

from dataclasses import dataclass

from warptune_tuner.kernels.cuda.load.layout import is_widened, window_stage
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling


@dataclass(frozen=True)
class ThreadedProducer:
    """A whole warpgroup."""

    register_split: tuple[int, int]
    """Its share of registers and a consumer's, beside two consumers in an SM's only block."""
    registers: int = 0
    """What it holds, where that depends on the tile."""
    consumer_registers: int = 0
    """What its order of rows adds to a consumer's."""


def threaded_producer(tiling: Tiling, packs_a: bool, by_cp_async: bool) -> ThreadedProducer | None:
    problem = tiling.problem
    if packs_a:
        return ThreadedProducer((88, 208) if tiling.tile_n <= 160 else (120, 192))
    if is_widened(problem.dtype):
        return ThreadedProducer((136, 184))
    if windows := window_stage(tiling):
        # Stores across a patch's planes hold many addresses.
        addresses = 32 * (bool(problem.output.plane_rows) and not tiling.swap)
        return ThreadedProducer(
            (88, 208) if windows.registers <= 88 else (104, 200), windows.registers, addresses
        )
    if by_cp_async or problem.a.gathered:
        return ThreadedProducer((56, 224))
    return ThreadedProducer((40, 232)) if problem.scales else None
