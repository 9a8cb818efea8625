"""A causal language model from a checkpoint, on tuned kernels."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from warptune.jobs import checked
from warptune.torch.choosing import MAX_ROWS, Options
from warptune.torch.optimizing import optimize
from warptune.torch.quantised import equip, quantised_layers
from warptune_runtime.torch.coverage import Tally
from warptune_runtime.torch.weights.checkpoints import load_checkpoint
from warptune_schemas.job import JobOptions


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    trials: int | None = None,
    *,
    device: Any = None,
    dtype: Any = None,
    sizes: Sequence[int] = (1, 16),
    widen_activations: bool = False,
    **options: Any,
) -> Any:
    """A transformers model for inference, from a plain or a quantised checkpoint.

    It is on the GPU if there is one. `dtype` is by default the checkpoint's, if that has 16 bits.
    The numbers of tokens in `sizes` get the full search. Quantised layers serve any number.
    `widen_activations` keeps in 16 bits the activations that a checkpoint would have quantised.
    `options` are those of `optimize`, and any others go to transformers, such as `revision`.
    Raises `CheckpointError`, before anything is tuned, for a scheme that no kernel takes.
    """
    own = {name: options.pop(name) for name in Options.model_fields if name in options}
    chosen = checked(Options, trials=trials, **own)
    sizes = checked(JobOptions, sizes=sizes or [1]).sizes or ()
    limit = chosen.max_rows or max(MAX_ROWS, *sizes)
    chosen = chosen.model_copy(update={"max_rows": limit})
    model = load_checkpoint(
        folder_or_name, device=device, dtype=dtype, widen_activations=widen_activations, **options
    )
    sizes = sorted({min(size, limit) for size in sizes})
    equip(dict.fromkeys(quantised_layers(model).values(), sizes), chosen, Tally())
    examples = [{"input_ids": token_ids(size, model.device)} for size in sizes]
    return optimize(model, examples, **chosen.model_dump())


def token_ids(count: int, device: Any) -> Any:
    """Every model has a position for two tokens, whatever its longest sequence."""
    return torch.ones((count, 1) if count % 2 else (count // 2, 2), dtype=torch.long, device=device)
