"""Loads a transformers checkpoint, quantised or not."""

import os
from typing import TYPE_CHECKING, Any

import torch

from warptune_runtime.errors import CheckpointError, MissingExtraError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_checkpoint(
    folder_or_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    widen_activations: bool = False,
    **options: Any,
) -> "PreTrainedModel":
    """Returns the model that `from_pretrained` would optimise, for `load_pack` to give kernels."""
    try:
        from warptune_runtime.torch.weights.checkpoints.loader import load
    except ModuleNotFoundError as missing:
        raise MissingExtraError("Loading a checkpoint", "transformers") from missing

    for name in options.keys() & {"torch_dtype", "quantization_config"}:
        raise TypeError(
            f"the loader takes no {name}; it takes a dtype, and reads the checkpoint's own settings"
        )
    has_map = options.get("device_map") is not None
    if has_map and device is not None:
        raise TypeError("the loader takes a device or a device_map, not both")
    place = None if has_map else _checked(device)
    try:
        return load(os.fspath(folder_or_name), dtype, place, widen_activations, options)
    except CheckpointError as error:
        raise CheckpointError(f"{folder_or_name}: {error}") from error.__cause__


def _checked(device: torch.device | str | int | None) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.empty(0, device=default if device is None else device).device
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {found}")
    return found
