"""Random inputs for any workload."""

import numpy as np

from warptune_runtime.reference.draws import Array, Case
from warptune_runtime.reference.ops import reference_of
from warptune_runtime.reference.routing import Routing
from warptune_schemas.workload import Workload


def make_inputs(
    workload: Workload, m: int, rng: np.random.Generator, small_integers: bool = False
) -> list[Array]:
    """The inputs in calling order, in their storage types. `m` matters only if it is dynamic.

    With `small_integers` every sum is exact in any order, so most bounds are zero.
    """
    return make_case(workload, m, rng, small_integers)[0]


def make_case(
    workload: Workload,
    m: int,
    rng: np.random.Generator,
    small_integers: bool = False,
    routing: Routing = "uniform",
) -> Case:
    """The kernel's inputs, and the reference's, which has quantised weights at 16 bits."""
    routes = draw_routing(workload, m, routing, small_integers)
    return reference_of(workload).case(workload, m, rng, small_integers, routes)


def draw_routing(workload: Workload, m: int, routing: Routing, small: bool = False) -> dict[str, Array]:
    """Return the inputs that route rows to experts, by name."""
    draw = reference_of(workload).routing
    return draw(workload, m, routing, small) if draw else {}
