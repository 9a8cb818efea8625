"""The test inputs and the reference of `matmul_chain`."""

from collections.abc import Sequence

import numpy as np

from warptune_runtime.reference.bounds import Arithmetic, activate, in_float32, rounded_interval, sum_errors
from warptune_runtime.reference.draws import Array, Case, Draw
from warptune_runtime.reference.miniature import ROWS, dense_miniature
from warptune_runtime.reference.ops import Miniature, Reference
from warptune_runtime.reference.products import decode
from warptune_schemas import dtypes
from warptune_schemas.workload import MatmulChain


def _case(
    workload: MatmulChain, m: int, rng: np.random.Generator, small: bool, routes: dict[str, Array]
) -> Case:
    # A chain's sums feed further sums, so each has few terms.
    draw = Draw(workload, m, rng, small, terms=4)
    first, *rest = workload.inputs
    a = draw.factor(first, workload.k)
    arrays, scales = [draw.store(first, a)], []
    sample = a[:64].astype(np.float64)
    for index, (_, k) in enumerate(workload.layers):
        weights = draw.factor(rest[index], k, weights=True)
        arrays.append(draw.store(rest[index], weights))
        if dtypes.is_integer(workload.dtype) and index + 1 < len(workload.layers):
            # A few rows go through each layer, to find the scale that fills the type again.
            sums, (low, high) = sample @ weights.T, dtypes.INTEGER_RANGE[workload.dtype]
            typical = high / 2 / max(float(np.sqrt(np.mean(sums**2))), 1.0)
            scale = draw.scale(rest[len(workload.layers) + index], typical)
            scale *= rng.choice([-1, 1], scale.shape)
            sample = np.clip(np.rint(sums * scale), low if workload.activation == "none" else 0, high)
            scales.append(scale.astype(np.float32))
    return arrays + scales, arrays + scales


def _values(chain: MatmulChain, inputs: Sequence[Array], arithmetic: Arithmetic) -> tuple[Array, Array]:
    dtype, depth = chain.dtype, len(chain.layers)
    values = decode(inputs[0], dtype, chain.k)
    errors = np.zeros_like(values)
    for index, (_, k) in enumerate(chain.layers):
        weights = decode(inputs[1 + index], dtype, k).T
        carried = errors @ np.abs(weights)
        if not dtypes.is_integer(dtype):
            sizes = (np.abs(values) + errors) @ np.abs(weights)
            carried += sum_errors(values, weights, sizes, arithmetic.sum_error(dtype, k))
        values, errors = values @ weights, carried
        if index + 1 == depth:
            break
        if dtypes.is_integer(dtype):
            scale = inputs[1 + depth + index].astype(np.float64)
            values, errors = values * scale, in_float32(values, errors) * np.abs(scale)
        values, errors = activate(chain.activation, values, in_float32(values, errors), arithmetic)
        values, errors = rounded_interval(values, in_float32(values, errors), dtype)
    return values, errors


def _miniature(chain: MatmulChain, small_integers: bool, arithmetic: Arithmetic) -> Miniature:
    return dense_miniature(chain, {"m": min(chain.m, ROWS)}, [], small_integers, arithmetic)


REFERENCE = Reference(_case, _values, _miniature)
