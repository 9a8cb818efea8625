"""A `matmul` as a `Gemm`."""

from dataclasses import replace
from functools import partial

from warptune_schemas.workload import Matmul
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import (
    Lowering,
    call_size,
    dense_matrix,
    gemm_with_steps,
    lower,
    prepared_weights,
    row_major,
    scale_features,
    with_block_or_row_scales,
)
from warptune_tuner.kernels.views import Linear


def _matmul(workload: Matmul) -> Gemm:
    batch, _, n, k = workload.extents
    a = dense_matrix(
        0, workload.quantise_from or workload.dtype, call_size(workload), k, batch, workload.a_layout == "mk"
    )
    a = replace(a, strided="a" in workload.strided)
    b = dense_matrix(1, workload.dtype, Linear(n), k, batch, workload.b_layout == "nk")
    b = replace(prepared_weights(workload.weights, batch) if workload.weights else b, parts=workload.parts)
    return replace(
        with_block_or_row_scales(
            gemm_with_steps(workload, batch, a, b, partial(row_major, workload), {}), workload
        ),
        bit_op=workload.bit_op if workload.dtype == "int1" else None,
        batch_invariant=workload.batch_invariant,
        may_prefetch=True,
    )


def _features(workload: Matmul) -> dict[str, float]:
    layouts = {"a_km": 2.0 * (workload.a_layout == "km"), "b_kn": 2.0 * (workload.b_layout == "kn")}
    return layouts | scale_features(lower(workload))


LOWERING = Lowering(_matmul, _features)
