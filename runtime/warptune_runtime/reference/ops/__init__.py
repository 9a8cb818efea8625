"""Each op's test inputs and reference, in a module named for the op that defines `REFERENCE`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, TypeVar

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic
from warptune_runtime.reference.draws import Array, Case
from warptune_runtime.reference.routing import Routing
from warptune_schemas.workload import Workload

W = TypeVar("W")


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Array]
    """In calling order. Each is repeated along every axis, or cut short, to fit its argument."""
    sources: Sequence[Array]
    """For each axis of the output, the place in the miniature's output that each index repeats."""
    expected: tuple[Array, Array] | None = None
    """Values and bounds in place of the miniature's, where they depend on the call's size."""


@dataclass(frozen=True)
class Miniature:
    values: Array
    bounds: Array
    call_at: Callable[[int], Call]
    """Takes the call's size."""


@dataclass(frozen=True)
class Reference(Generic[W]):
    case: Callable[[W, int, np.random.Generator, bool, dict[str, Array]], Case]
    """Draws inputs, given the call's size, whether they are small integers, and those that route."""
    values: Callable[[W, Sequence[Array], Arithmetic], tuple[Array, Array]]
    """Returns the output and its errors in float64, before it is rounded to its type."""
    miniature: Callable[[W, bool, Arithmetic], Miniature]
    """Returns the small case on which a kernel is checked when it is first loaded."""
    routing: Callable[[W, int, Routing, bool], dict[str, Array]] | None = None
    """Draws the inputs that route rows to experts."""


def reference_of(workload: Workload) -> Reference[Any]:
    reference: Reference[Any] = import_module(f"{__name__}.{workload.op}").REFERENCE
    return reference
