"""The distributions from which `support.cu` draws a product's inputs."""

import math
from dataclasses import dataclass

from warptune_runtime.reference.draws import needs_small_rows
from warptune_schemas import dtypes
from warptune_schemas.quantisable import LARGEST_CODE
from warptune_schemas.workload import Workload


@dataclass(frozen=True)
class Draw:
    dtype: str
    mean: float = 0.0
    spread: float = 1.0
    density: float = 0.0
    row_values: int = 1


def typical_size(dtype: str) -> float:
    """The root mean square of a random value."""
    low, high = dtypes.INTEGER_RANGE.get(dtype, (-math.sqrt(3), math.sqrt(3)))
    return math.sqrt((low * low + low * high + high * high) / 3)


def weight_draw(dtype: str, k: int) -> tuple[Draw, float]:
    """Weights that keep a product near 1 if the dtype allows it, and the product's usual size."""
    if dtypes.BITS[dtype] >= 16:
        return Draw(dtype, spread=k**-0.5), 1.0
    unsigned = dtypes.INTEGER_RANGE.get(dtype, (-1, 1))[0] == 0
    return Draw(dtype, row_values=k), typical_size(dtype) ** 2 * (k if unsigned else math.sqrt(k))


def _first_dtype(workload: Workload) -> str:
    return getattr(workload, "quantise_from", None) or workload.dtype


def random_draws(workload: Workload) -> list[Draw]:
    """Scales bring sums into the range where neither an activation nor a narrow output saturates."""
    dtype, k = workload.dtype, workload.extents[3]
    weights, size = weight_draw(dtype, k)
    spread = 1.0
    if workload.quantises_rows:
        size /= typical_size(dtype)
    if needs_small_rows(workload):
        spread, size = 1 / size, 1.0
    draws, wanted = (
        [Draw(_first_dtype(workload), spread=spread, row_values=k), weights],
        {"int8": 40.0, "int32": 1000.0}.get(workload.result_dtype, 1.0),
    )
    for argument in workload.inputs[2:]:
        if "scale" not in argument.name:
            draws.append(Draw(argument.dtype, spread=min(size, wanted)))
        elif argument.name == "input_scale":
            # Some values saturate.
            typical = 2.5 * spread / LARGEST_CODE[dtype]
            draws.append(Draw("float32", typical, typical / 8))
        elif argument.name.startswith("residual"):
            draws.append(Draw("float32", 1.0, 0.25))
        else:
            draws.append(Draw("float32", wanted / size, wanted / size / 4))
            size = wanted
    return draws


def small_integer_draws(workload: Workload, terms: int = 1024) -> list[Draw]:
    """Ones and minus ones, sparse enough that every sum is exact in every accumulator."""
    dtype, k = workload.dtype, workload.extents[3]
    draws = [Draw(_first_dtype(workload), density=min(0.75, terms / k), row_values=k)]
    draws.append(Draw(dtype, density=0.75, row_values=k))
    return draws + [Draw(argument.dtype, density=1.0) for argument in workload.inputs[len(draws) :]]


def product_draws(workload: Workload, small_integers: bool) -> dict[int, Draw]:
    """For two factors and an epilogue, by the inputs' places."""
    joined = (small_integer_draws if small_integers else random_draws)(workload.joined())
    return {at: draw for draw, places in zip(joined, workload.input_places, strict=True) for at in places}
