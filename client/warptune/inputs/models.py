"""The workloads of a model, from either framework."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warptune.inputs.files import read_workloads
from warptune.inputs.listing import Listing


def workloads(
    model: Any, example_inputs: Any = (), *, dtype: str | None = None, dims: Mapping[str, int] | None = None
) -> Listing:
    """The distinct matmuls and convolutions of a model, heaviest first, and what was skipped.

    `model` is a PyTorch module, which is run once on `example_inputs`, or the path of an ONNX model
    or a workload file. `dtype` replaces the model's own; `dims` sizes an ONNX model's named axes.
    """
    if isinstance(model, str | os.PathLike):
        return read_workloads(Path(model), dtype=dtype, dims=dims)
    from warptune.torch.listing import module_workloads

    return module_workloads(model, example_inputs, dtype)
