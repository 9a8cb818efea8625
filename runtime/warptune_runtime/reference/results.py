"""What a kernel must compute, in NumPy float64, with a bound on each element's error.

Nothing here is shared with the templates. Integer sums stay below 2^31, so float64 holds them exactly.
"""

from collections.abc import Sequence

import numpy as np

from warptune_runtime.reference.bounds import FLOAT32_ROUNDING, Arithmetic, stored
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.ops import reference_of
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Workload

FLOAT32 = Arithmetic(addition=FLOAT32_ROUNDING)
TENSOR_CORES = Arithmetic(addition=2.0**-22, tfloat32=2.0**-9, fp8=2.0**-10, activation=2.0**-17)


def expected(
    workload: Workload, inputs: Sequence[Array], arithmetic: Arithmetic = FLOAT32
) -> tuple[Array, Array]:
    """(values, bounds) in the output's shape. Values are int64 for an integer output, else float64.

    Quantised weights are given as the 16-bit matrix that they stand for. Rows of no group are NaN.
    """
    if (whole := workload.joined()) != workload:
        joined = [np.concatenate([inputs[at] for at in places]) for places in workload.input_places]
        return expected(whole, joined, arithmetic)
    values, errors = reference_of(workload).values(workload, inputs, arithmetic)
    return stored(values, errors, workload.result_dtype)


def compare(actual: Array, values: Array, bounds: Array, indices: Sequence[Array] = ()) -> float:
    """The largest error as a fraction of its bound. Raises `WrongResultError` if any is beyond it.

    For a sample of an output, `indices` gives each element's place along every axis.
    """
    got = actual.astype(values.dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        ratios = np.where(got == values, 0.0, np.abs(got - values) / bounds)
    ratios[np.isinf(bounds) & ~np.isnan(got)] = 0.0
    wrong = ~(ratios <= 1)
    if wrong.any():
        at = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
        place = [int(axis[at]) for axis in indices] or list(at)
        raise WrongResultError(
            f"{int(wrong.sum())} of {wrong.size} elements are wrong; out{place} is {got[at]}, "
            f"not {values[at]} within {bounds[at]:.3g}"
        )
    return float(ratios.max())
