"""A training step's forward and backward pass: eager, under `torch.compile` and under our backend.

    python -m benchmarks.models.train_step [NAME ...] [--trials N] [--together] [--toy]

Each runs as one CUDA graph, with no optimiser. A name that ends in -bfloat16 has parameters of that type, and
any other has float32 ones under autocast. A difference is that of the first weight's gradient from eager's.
The options are those of benchmarks.models.compiled.
"""

from collections.abc import Callable
from functools import partial

import torch
import transformers
from benchmarks.models import compiled
from benchmarks.models.timing import DEVICE
from tests.torch import networks
from tests.torch.architectures import LLAMA_3_8B, TOY, Case, Scale, language_model
from torch import nn
from torch.nn import functional

BATCH, TOKENS, CLASSES = 64, 4096, 1000

Task = tuple[nn.Module, torch.Tensor, torch.Tensor]
"""A model, its input and the labels."""


class Loss(nn.Module):
    """The loss is part of the compiled graph, as it is in transformers' models."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        out = self.model(x)
        return functional.cross_entropy(getattr(out, "logits", out).flatten(0, -2).float(), labels)


def _classifier(model: nn.Module, scale: Scale, layout: torch.memory_format = torch.channels_last) -> Task:
    batch, side = (2, 32) if scale.toy else (BATCH, 224)
    images = torch.randn(batch, 3, side, side).to(memory_format=layout)
    return model.to(memory_format=layout), images, torch.randint(CLASSES, (batch,))


def resnet(scale: Scale) -> Task:
    model = networks.resnet((1,), 8) if scale.toy else networks.resnet()
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 0.1
    return _classifier(model, scale)


def convnext(scale: Scale) -> Task:
    toy = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]} if scale.toy else {}
    config = transformers.ConvNextConfig(num_labels=CLASSES, **toy)
    return _classifier(transformers.ConvNextForImageClassification(config), scale)


def vit(scale: Scale) -> Task:
    config = transformers.ViTConfig(num_labels=CLASSES, **TOY | {"image_size": 32} if scale.toy else {})
    return _classifier(transformers.ViTForImageClassification(config), scale, torch.contiguous_format)


def llama(scale: Scale) -> Task:
    model = language_model(LLAMA_3_8B | {"use_cache": False}, scale)
    ids = torch.randint(model.config.vocab_size, (1, 1 + (16 if scale.toy else TOKENS)))
    return model, ids[:, :-1].clone(), ids[0, 1:].clone()


def step(task: Callable[[Scale], Task], dtype: torch.dtype, scale: Scale) -> Case:
    model, x, labels = task(scale)
    model, x = Loss(model).to(dtype).train(), x.to(dtype) if x.is_floating_point() else x
    weights = sorted(model.parameters(), key=lambda weight: weight.dim() < 2)

    @torch.enable_grad()
    def run(function: Callable) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.float32):
            loss = function(x, labels)
        return torch.autograd.grad(loss, weights)[0]

    return Case(model, run)


CASES: dict[str, Callable[[Scale], Case]] = {
    task.__name__ + suffix: partial(step, task, dtype)
    for task in (resnet, convnext, vit, llama)
    for suffix, dtype in (("", torch.float32), ("-bfloat16", torch.bfloat16))
}

if __name__ == "__main__":
    compiled.main(cases=CASES, description=__doc__)
