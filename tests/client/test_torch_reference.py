import random

import numpy as np
import pytest
from tests.random_cases import random_workload
from tests.torch_reference import assert_agrees, random_inputs, to_torch

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference import results as reference
from warptune_runtime.reference.inputs import make_inputs
from warptune_schemas.errors import WrongResultError


@pytest.mark.parametrize("kind", ["matmul", "conv2d", "subbyte"])
@pytest.mark.parametrize("seed", range(12))
def test_slices_accept_numpys_result_and_miss_no_element(kind, seed):
    rng = random.Random(seed)
    workload = random_workload(rng, kind)
    arrays = make_inputs(workload, workload.max_size, np.random.default_rng(0))
    right = reference.expected(workload, arrays)[0].astype(numpy_dtype(workload.result_dtype))
    values, elements = random_inputs(workload, "cpu")[1], right.size // 3
    assert_agrees(workload, values, to_torch(right, workload.result_dtype, "cpu"), elements)
    for index in (0, rng.randrange(right.size), right.size - 1):
        wrong = right.copy()
        wrong.flat[index] = right.flat[index] ^ 64 if right.dtype.kind == "i" else np.nan
        with pytest.raises(WrongResultError, match=r"^1 of"):
            assert_agrees(workload, values, to_torch(wrong, workload.result_dtype, "cpu"), elements)
