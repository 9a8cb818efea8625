"""The convolutions of a model of images, whose sizes only a run shows."""

from dataclasses import replace

import torch
from transformers import PreTrainedModel

from warptune.inputs.listing import Entry
from warptune.torch.listing import module_workloads
from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_schemas.workload import Conv2d

MAX_IMAGES = 32
_USUAL_SIDE = 224


def convolutions(model: PreTrainedModel, dtype: str, notices: list[str]) -> list[Entry]:
    """From a run on the meta device. Empty, if the model takes more than images or needs their values."""
    if model.main_input_name != "pixel_values":
        return []
    size = getattr(model.config, "image_size", None) or _USUAL_SIDE
    try:
        height, width = (size, size) if isinstance(size, int) else size
        image = torch.empty(1, getattr(model.config, "num_channels", 3), height, width, device="meta")
        ran = module_workloads(model.train(False), image, dtype)
    except Exception:  # Its convolutions are then named as skipped.
        return []
    found = [
        replace(entry, workload=entry.workload.with_span(1, MAX_IMAGES))
        for entry in ran
        if isinstance(entry.workload, Conv2d | Conv2dDgrad) and entry.workload.batch == 1
    ]
    if found:
        notices.append(f"its convolutions are those of {height}x{width} images")
    return found
