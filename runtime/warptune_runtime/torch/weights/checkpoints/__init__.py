"""Loads a transformers checkpoint, quantised or not."""

import os
from typing import Any

import torch

from warptune_runtime.errors import CheckpointError, MissingExtraError


def load_checkpoint(
    folder_or_name: str | os.PathLike[str],
    *,
    device: Any = None,
    dtype: Any = None,
    widen_activations: bool = False,
    **options: Any,
) -> Any:
    """The causal language model that `from_pretrained` would optimise, for `load_pack` to give kernels."""
    try:
        from warptune_runtime.torch.weights.checkpoints.loading import load
    except ModuleNotFoundError as missing:
        raise MissingExtraError("Loading a checkpoint", "transformers") from missing

    for name in options.keys() & {"device_map", "torch_dtype", "quantization_config"}:
        raise TypeError(f"the loader takes no {name}; it takes one device and a dtype")
    device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {device}")
    try:
        return load(os.fspath(folder_or_name), dtype, device, widen_activations, options)
    except CheckpointError as error:
        raise CheckpointError(f"{folder_or_name}: {error}") from None
