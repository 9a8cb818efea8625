"""A `matmul_chain` as its layers."""

import math
from functools import partial

from warptune_schemas.workload import MatmulChain
from warptune_tuner.kernels.gemm import Gemm
from warptune_tuner.kernels.lowering import Layers, Lowering, dense_matrix, gemm_with_steps, row_major
from warptune_tuner.kernels.views import Linear


def _last_layer(workload: MatmulChain) -> Gemm:
    """With the first layer's input as `a`."""
    n, k = workload.layers[-1]
    a = dense_matrix(0, workload.dtype, Linear(workload.m), workload.k)
    b = dense_matrix(len(workload.widths), workload.dtype, Linear(n), k)
    return gemm_with_steps(workload, 1, a, b, partial(row_major, workload), {})


def _features(chain: MatmulChain) -> dict[str, float]:
    return {"chain": 8.0, "log_widest": math.log2(chain.widest), "layers": len(chain.widths) / 2}


def _scratch_words(chain: MatmulChain) -> dict[str, int]:
    """Hidden layers write to two panels in turn."""
    return dict.fromkeys(("even", "odd"), max(chain.widths[:-1]))


LOWERING = Lowering(_last_layer, _features, layers=Layers(lambda chain: chain.layers, _scratch_words))
