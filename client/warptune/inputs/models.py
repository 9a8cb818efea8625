"""The workloads of a model, or of a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from warptune.inputs.files import read_workloads
from warptune.inputs.listing import Listing
from warptune.inputs.serving import Serving


def workloads(
    model: Any,
    example_inputs: Any = (),
    *,
    dtype: str | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, float | Sequence[float]] | None = None,
    tensor_parallel: int = 1,
) -> Listing:
    """The distinct matmuls and convolutions of a model, heaviest first, and what was skipped.

    `model` is a PyTorch module, which is run once on `example_inputs`; or the path of a file; or a
    transformers model's folder or name, of which `tensor_parallel` lists one rank's shards. `dtype`
    replaces the model's own. `dims` sizes an ONNX model's axes, and `values` fills its inputs.
    """
    if isinstance(model, str | os.PathLike):
        serving = Serving(ranks=tensor_parallel)
        return read_workloads(Path(model), dtype=dtype, dims=dims, values=values, serving=serving)
    if tensor_parallel != 1 or values:
        raise ValueError("tensor_parallel and values go with a file; a module is listed as it runs")
    from warptune.torch.listing import module_workloads

    return module_workloads(model, example_inputs, dtype)
