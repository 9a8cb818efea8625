"""Trains two small models under our backend and in plain PyTorch, from the same seeds, and compares them.

    python -m benchmarks.models.convergence [gpt2] [resnet] [--steps N] [--seeds N]

gpt2 learns the bytes of Python's own help texts, and resnet the digits of scikit-learn, which it needs.
Both have float32 parameters under bfloat16 autocast, and every product runs on a kernel, however slow.
It fails if a seed's two losses lie further apart than PyTorch's do between seeds.
"""

import argparse
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers
from benchmarks.models.timing import DEVICE
from benchmarks.models.train_step import Loss
from tests.torch import networks
from torch import nn

from warptune_runtime.torch import compiled_report

OPTIONS = {"trials": 0, "min_speedup": 0, "strict": True, "quiet": True}
_LAST_STEPS = 50

Task = tuple[nn.Module, Callable[[], tuple[torch.Tensor, torch.Tensor]]]
"""A new model, and what draws its next batch."""


def gpt2() -> Task:
    text = torch.tensor(list("".join(topics.values()).encode()))
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=2, use_cache=False, bos_token_id=0,
        eos_token_id=0, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
    )  # fmt: skip

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        runs = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
        return runs[:, :-1].contiguous(), runs[:, 1:].flatten()

    return transformers.GPT2LMHeadModel(config), batch


def resnet() -> Task:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    blocks = networks.Bottleneck(8, 4, 1), networks.Bottleneck(16, 8, 2)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), *blocks, nn.Flatten(), nn.Linear(512, 10))
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 0.1

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        chosen = torch.randint(len(images), (16,))
        return images[chosen], labels[chosen]

    return model, batch


def losses(task: Callable[[], Task], seed: int, steps: int, is_ours: bool) -> list[float]:
    torch.manual_seed(seed)
    model, batch = task()
    model, batches = Loss(model).to(DEVICE).train(), [batch() for _ in range(steps)]
    function = torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True) if is_ours else model
    optimiser, found = torch.optim.AdamW(model.parameters(), 2e-3), []
    for x, labels in batches:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = function(x.to(DEVICE), labels.to(DEVICE))
        loss.backward()
        # Without this, a spike sends two runs of one seed as far apart as two seeds, in PyTorch too.
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


def agrees(task: Callable[[], Task], seeds: int, steps: int) -> bool:
    # After another model, Dynamo would make the sizes symbolic, and nothing would be fused.
    torch.compiler.reset()
    means = []
    for seed in range(seeds):
        runs = [losses(task, seed, steps, is_ours) for is_ours in (False, True)]
        means.append([statistics.mean(run[-_LAST_STEPS:]) for run in runs])
        print(
            f"{task.__name__}, seed {seed}: from {runs[0][0]:.3f} to",
            "PyTorch {:.4f}, ours {:.4f}".format(*means[-1]),
            flush=True,
        )
    gap, theirs = max(abs(ours - theirs) for theirs, ours in means), [each[0] for each in means]
    spread, repeats = max(theirs) - min(theirs), losses(task, seeds - 1, steps, True) == runs[1]
    print(
        f"largest gap {gap:.4f}; spread between seeds {spread:.4f}; every loss repeats: {repeats}",
        flush=True,
    )
    return gap <= spread


def main() -> None:
    tasks = {task.__name__: task for task in (gpt2, resnet)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(tasks)}")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in tasks]:
        parser.error(f"there is no model {', '.join(unknown)}; there are {', '.join(tasks)}")
    failed = [
        name for name in options.names or tasks if not agrees(tasks[name], options.seeds, options.steps)
    ]
    print(compiled_report().coverage())
    if failed:
        raise SystemExit(f"the losses differ for {', '.join(failed)}")


if __name__ == "__main__":
    main()
