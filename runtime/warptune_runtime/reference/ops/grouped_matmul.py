"""The test inputs and the reference of `grouped_matmul`."""

from collections.abc import Sequence

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic
from warptune_runtime.reference.draws import Array, product_case
from warptune_runtime.reference.inputs import draw_routing
from warptune_runtime.reference.miniature import MATRICES, ROUTED_ROWS, Axis, column_axis, draw_small
from warptune_runtime.reference.ops import Call, Miniature, Reference
from warptune_runtime.reference.products import by_name, scaled_product
from warptune_runtime.reference.results import expected
from warptune_runtime.reference.routing import Routing, group_rows, popularity
from warptune_schemas.experts import GroupedMatmul


def _routing(workload: GroupedMatmul, m: int, routing: Routing, _: bool) -> dict[str, Array]:
    rng = np.random.default_rng(m)
    shares = popularity(workload.groups, routing, rng)
    return {"offsets": rng.multinomial(m, shares / shares.sum()).cumsum().astype(np.int32)}


def group_share(
    product: GroupedMatmul, named: dict[str, Array], group: int, rows: Array | slice
) -> dict[str, Array]:
    """What one group reads of each input."""
    reaches = {"a": "row", "a_scales": "row", "b": "column", "b_scales": "column", "input_scale": "column"}
    reaches |= {argument.name: reach for argument, reach in product.step_arguments}
    parts = {"row": rows, "element": rows, "column": group, "tensor": slice(None)}
    return {name: array[parts[reaches[name]]] for name, array in named.items() if name in reaches}


def _values(workload: GroupedMatmul, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    named = by_name(workload, inputs)
    shape = workload.output.shape_at(len(named["a"]))
    values, errors = np.full(shape, np.nan), np.zeros(shape)
    for group, rows in enumerate(group_rows(named["offsets"], shape[0])):
        if rows.stop > rows.start:
            values[rows], errors[rows] = scaled_product(
                workload, group_share(workload, named, group, rows), arithmetic
            )
    return values, errors


def _miniature(workload: GroupedMatmul, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    """The small case takes every row of the period through every group of the period."""
    groups, period = min(workload.groups, MATRICES), min(workload.max_size, ROUTED_ROWS)
    columns, at = column_axis(workload), [each.name for each in workload.inputs].index("offsets")
    rows = Axis({"m": groups * period}, {"m": groups * period + 1}, lambda _: period, np.arange(0))
    small, periods, plain = draw_small(workload, {"groups": groups}, [rows, columns], small_integers)
    plain[at] = period * np.arange(1, groups + 1)

    def call_at(size: int) -> Call:
        offsets = draw_routing(workload, size, "skewed" if small_integers else "uniform")["offsets"]
        places = np.arange(size)
        sources = np.searchsorted(offsets, places, side="right") % groups * period + places % period
        return Call([*periods[:at], offsets, *periods[at + 1 :]], [sources, columns.sources])

    return Miniature(*expected(small, plain, arithmetic), call_at)


REFERENCE = Reference(product_case, _values, _miniature, _routing)
