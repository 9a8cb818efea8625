"""What the launchers of both targets need to know of a call's tensors."""

import re
from collections.abc import Iterator
from pathlib import Path

from warptune_schemas.arguments import Argument, size_places
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.lowering import lower

_DENSE, _SLICE, _ANY_ORDER, _BROADCAST = range(4)


def with_headers(source: str) -> str:
    """The source with the headers that both launchers share in place of the lines that include them."""
    folder = Path(__file__).parent
    return re.sub(r'#include "[./]+(\w+\.h)"\n', lambda line: (folder / line[1]).read_text(), source)


def c_expression(workload: Workload, formula: object) -> str:
    """A formula or its text, in terms of an array `sizes` in the order of the workload's ranges."""
    names = {name: f"sizes[{at}]" for at, name in enumerate(workload.ranges)}
    names |= {"min": "Minimum", "max": "Maximum"}
    return re.sub(r"[a-z_]\w*", lambda word: names[word[0]], str(formula)).replace("//", "/")


def size_sources(workload: Workload) -> Iterator[str]:
    """A `Source` of `sizes.h` for each size of a workload with formulas."""
    ranges = workload.ranges if workload.has_formulas else {}
    for name, (tensor, axis) in size_places(workload.inputs, ranges).items():
        fields = tensor, axis, int(name in workload.size_fields), ranges[name].min, ranges[name].max
        yield f'{{"{name}", {", ".join(map(str, fields))}}}'


def widest(workload: Workload, argument: Argument) -> Argument:
    """With the shape to which it is broadcast."""
    shape = workload.broadcast.get(argument.name)
    return Argument(name=argument.name, dtype=argument.dtype, shape=shape) if shape else argument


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
