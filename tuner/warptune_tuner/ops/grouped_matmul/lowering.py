"""A `grouped_matmul` as a `Gemm` with groups."""

import math
from abc import abstractmethod
from dataclasses import replace

from warptune_schemas.experts import GroupedMatmul
from warptune_tuner.kernels.gemm import Gemm, Groups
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
from warptune_tuner.kernels.views import Address, Linear, Output


class InnerProduct(GroupedMatmul):
    """A grouped product within a larger op, whose tensors it uses in place of its own arguments."""

    @abstractmethod
    def placed(self, gemm: Gemm) -> Gemm:
        """Return `gemm` with the larger op's addresses."""


def _own_gemm(workload: GroupedMatmul) -> Gemm:
    def layout(tensor: int, columns: int) -> Output:
        return replace(row_major(workload, tensor, columns), ragged=True)

    rows, n, k = call_size(workload) * workload.rows_per_size, workload.n, workload.k
    a = dense_matrix(0, workload.quantise_from or workload.dtype, rows, k)
    b = dense_matrix(1, workload.dtype, Linear(n), k, workload.groups)
    b = prepared_weights(workload.weights, workload.groups) if workload.weights else b
    groups = Groups(workload.groups, Address([each.name for each in workload.inputs].index("offsets")))
    return with_block_or_row_scales(
        replace(gemm_with_steps(workload, 1, a, b, layout, {}), groups=groups), workload
    )


def _gemm_of(workload: GroupedMatmul) -> Gemm:
    gemm = _own_gemm(workload)
    return workload.placed(gemm) if isinstance(workload, InnerProduct) else gemm


def group_features(gemm: Gemm) -> dict[str, float]:
    """The batch and m are those of the dense products that the groups are most like."""
    sizes = {"log_batch": math.log2(gemm.usual_batch), "log_m": math.log2(gemm.usual_m)}
    return {"groups": 4.0, "moe": 0.0} | sizes | scale_features(gemm)


LOWERING = Lowering(_gemm_of, lambda workload: group_features(lower(workload)))
