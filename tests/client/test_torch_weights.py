"""`prepare` on PyTorch's tensors."""

import numpy as np
import pytest
import torch

from warptune_runtime.reference.weights import draw_weights
from warptune_schemas.preparing import prepare
from warptune_schemas.weights import FORMATS, WeightLayout


def as_tensor(array):
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))


@pytest.mark.parametrize("weight_dtype", FORMATS)
def test_tensors_of_any_strides_give_the_same_bytes_as_arrays(weight_dtype):
    layout = WeightLayout(weight_dtype, "bfloat16", 13, 200, 48)
    arrays = [part for part in draw_weights(layout, np.random.default_rng(0)) if part is not None]
    tensors = [as_tensor(array).T.contiguous().T for array in arrays]
    assert np.array_equal(prepare(layout, *tensors).numpy(), prepare(layout, *arrays))
