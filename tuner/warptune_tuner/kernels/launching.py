"""What the launchers of both targets need to know of a call's tensors."""

from pathlib import Path

from warptune_schemas.arguments import Argument
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.lowering import lower

_DENSE, _SLICE, _ANY_ORDER, _BROADCAST = range(4)


def footprint_source() -> str:
    return Path(__file__).with_name("footprint.h").read_text()


def widest(workload: Workload, argument: Argument) -> Argument:
    """With the shape to which it is broadcast."""
    return argument.model_copy(update={"shape": workload.broadcast.get(argument.name, argument.shape)})


def freedoms(workload: Workload, argument: Argument, strided: bool) -> tuple[int, bool]:
    """A tensor's `Spacing`, as in `footprint.h`, and whether its rows may lie along several axes."""
    by_rows = argument.name in workload.strided
    transposed = argument == workload.inputs[0] and not lower(workload).a.k_major
    spacing = (
        _BROADCAST
        if argument.name in workload.broadcast
        else _ANY_ORDER
        if len(argument.shape) > 3
        else _SLICE
    )
    return spacing if by_rows and strided else _DENSE, by_rows and len(argument.shape) == 2 and not transposed
