"""Compares `from_pretrained` with the makers' own dequantisation, on folders that make.py has written.

python tests/torch/fixtures/checkpoints/make.py ct-int4 MODEL written
python -m benchmarks.models.checkpoints written/*
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

import warptune.torch


def perplexity(logits: Any, ids: Any) -> float:
    return float(functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:]).exp())


@torch.no_grad()
def compare(folder: Path, widen_activations: bool) -> str:
    expected = load_file(folder / "expected.st")
    ids, theirs = expected["ids"], expected["logits"]
    count = ids.numel()
    model = warptune.torch.from_pretrained(
        folder, trials=0, sizes=[count], max_rows=count, min_speedup=0, quiet=True,
        widen_activations=widen_activations,
    )  # fmt: skip
    ours = model(ids.to(model.device)).logits.float().cpu()
    divergence = functional.kl_div(
        ours.log_softmax(-1), theirs.log_softmax(-1), reduction="sum", log_target=True
    )
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    coverage = model.warptune_report.coverage()
    cells = (
        folder.name,
        str(model.dtype).removeprefix("torch."),
        f"{held / 1e6:.0f}",
        f"{perplexity(ours, ids):.2f}",
        f"{perplexity(theirs, ids):.2f}",
        f"{divergence / count:.1e}",
        f"{(ours.argmax(-1) == theirs.argmax(-1)).sum()} of {count}",
        f"{coverage['served']} of {coverage['served'] + sum(coverage['missed'].values())}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--widen-activations", action="store_true")
    arguments = parser.parse_args()
    print("| Checkpoint | dtype | MB held | Perplexity | The maker's | KL | Same best token | Calls served |")
    for folder in arguments.folders:
        print(compare(folder, arguments.widen_activations), flush=True)


if __name__ == "__main__":
    main()
