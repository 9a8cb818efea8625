"""From a layer's operand shapes to a workload, whichever framework the model came from."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from warptune.inputs.listing import Skipped
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.workload import Workload, parse_workload

Fields = dict[str, Any]
Node = TypeVar("Node")


class SkipError(Exception):
    """A layer is no workload. The message says why."""


def layer(name: str, describe: Callable[[Node], Fields], node: Node) -> tuple[str, Workload] | Skipped:
    try:
        return name, parse_workload(describe(node))
    except (SkipError, InvalidWorkloadError) as error:
        return Skipped(name, str(error))


def float_dtype(name: str) -> str:
    """A float32 model is listed as tfloat32, which its entries then show."""
    return "tfloat32" if name == "float32" else name


def matmul_fields(a: Sequence[int], b: Sequence[int], a_is_km: bool = False, b_is_nk: bool = False) -> Fields:
    """A product of tensors of these shapes, broadcast as `numpy.matmul` does."""
    if not a or not b:
        raise SkipError("an operand is a scalar")
    if len(b) == 1:
        b, b_is_nk = (1, b[0]), True
    *a_batch, m, k = (1, *a) if len(a) == 1 else a
    *b_batch, depth, n = b
    if a_is_km:
        m, k = k, m
    if b_is_nk:
        depth, n = n, depth
    if depth != k:
        raise SkipError(f"its operands disagree on k: {k} and {depth}")
    try:
        batch = math.prod(np.broadcast_shapes(tuple(a_batch), tuple(b_batch)))
    except ValueError:
        raise SkipError(f"its operands disagree on the batch: {a_batch} and {b_batch}") from None
    if math.prod(b_batch) == 1 and not a_is_km:
        batch, m = 1, batch * m
    layouts = {"a_layout": "km" if a_is_km else "mk", "b_layout": "nk" if b_is_nk else "kn"}
    return {"op": "matmul", "batch": batch, "m": m, "n": n, "k": k, **layouts}


def conv_fields(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Fields:
    """A convolution of channels-first shapes. A one-dimensional one has a height of 1."""
    if len(x) not in (3, 4, 5) or len(weight) != len(x):
        raise SkipError(f"a convolution over {len(x) - 2} axes has no workload")

    axes = len(x) - 2

    def per_axis(values: Sequence[int], fill: int) -> list[int]:
        return [fill] * (axes == 1) + list(values) * (axes if len(values) == 1 else 1)

    return {
        "op": "conv3d" if axes == 3 else "conv2d",
        "layout": "ncdhw" if axes == 3 else "nchw",
        "batch": x[0],
        **dict(zip(("width", "height", "depth"), reversed(per_axis(x[2:], 1)), strict=False)),
        "in_channels": x[1],
        "out_channels": weight[0],
        "kernel": per_axis(weight[2:], 1),
        "stride": per_axis(stride, 1),
        "padding": per_axis(padding, 0),
        "dilation": per_axis(dilation, 1),
        "groups": groups,
    }
