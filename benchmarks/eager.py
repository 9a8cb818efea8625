"""Models before and after `warptune.torch.optimize`, with no compiler: `benchmarks.models --only PART`."""

import argparse
import copy
from functools import partial

import torch
from benchmarks import networks
from benchmarks.host_time import host_time
from benchmarks.timing import DEVICE, race, replayer
from torch import nn
from torch.fx.experimental.optimization import fuse

import warptune.torch
from warptune_runtime.torch.dispatch.report import difference


def compare(
    title: str, exact: nn.Module, x: torch.Tensor, dtype: torch.dtype, options: argparse.Namespace
) -> None:
    expected = exact(x)
    before, x = copy.deepcopy(exact).to(dtype), x.to(dtype)
    models = {"PyTorch": before}
    if x.dim() == 4:
        # warptune folds the normalisations too.
        models["folded"] = fuse(exact).to(dtype, memory_format=torch.channels_last)
    models["warptune"] = warptune.torch.optimize(
        before, x, trials=options.trials, min_speedup=options.min_speedup
    )
    calls = {name: replayer(partial(model, x)) for name, model in models.items()}
    race(title, calls, repeats=1 if DEVICE == "cpu" else 20)
    differences = (f"{name} {difference(call(), expected):.2g}" for name, call in calls.items())
    print("  difference from float32:", "; ".join(differences), flush=True)


def resnet(options: argparse.Namespace) -> None:
    model, side = (networks.resnet((1,), 8), 16) if options.toy else (networks.resnet(), 224)
    model, batch = model.to(DEVICE, memory_format=torch.channels_last), options.batch or 32
    x = torch.randn(batch, 3, side, side, device=DEVICE).to(memory_format=torch.channels_last)
    # One pass in training mode gives the normalisations their statistics.
    model.train()(x)
    compare(f"ResNet, batch {batch}, float16", model.eval(), x, torch.float16, options)


def llama(options: argparse.Namespace) -> None:
    for tokens in map(int, (options.tokens or "16").split(",")):
        with torch.device(DEVICE):
            model = networks.LlamaBlock(tokens, *((64, 96, 8) if options.toy else ()))
            x = torch.randn(1, tokens, model.out.in_features)
        compare(f"Llama block, {tokens} tokens, bfloat16", model.eval(), x, torch.bfloat16, options)


PARTS = {"host": host_time, "llama": llama, "resnet": resnet}


@torch.no_grad()
def run(parts: list[str], options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    for part in parts:
        PARTS[part](options)
