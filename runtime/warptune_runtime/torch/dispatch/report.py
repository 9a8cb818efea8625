"""What became of each layer of a model."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from warptune_runtime.torch.dispatch.coverage import Counts, Coverage
from warptune_runtime.torch.private import tree_leaves
from warptune_schemas.workload import Workload


@dataclass(frozen=True)
class Decision:
    """What became of one layer. It is swapped if a kernel serves it at any size."""

    name: str
    workload: Workload | None
    swapped: bool
    reason: str
    speedup: float | None = None
    """At the example's size."""


@dataclass(frozen=True)
class Report:
    decisions: tuple[Decision, ...]
    difference: float
    """From PyTorch's results on the examples, as a fraction of the largest value. NaN if unknown."""
    counter: Coverage = field(default_factory=Coverage, repr=False, compare=False)

    @property
    def swapped(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.swapped]

    def coverage(self) -> Counts:
        """The layer calls so far that kernels served, and by reason, those that PyTorch ran."""
        return self.counter.counts()

    def __str__(self) -> str:
        first: dict[tuple[bool, str, str], str] = {}
        counts: Counter[tuple[bool, str, str]] = Counter()
        for decision in sorted(self.decisions, key=lambda decision: not decision.swapped):
            row = decision.swapped, f" ({decision.workload})" if decision.workload else "", decision.reason
            first.setdefault(row, decision.name)
            counts[row] += 1
        # A layer has a decision for each of its kernels, such as one for each size that is fused.
        swapped, layers = ({each.name for each in group} for group in (self.swapped, self.decisions))
        lines = [f"warptune swapped {len(swapped)} of {len(layers)} layers"]
        if not self.decisions:
            lines[0] += ": nothing that ran multiplies by a weight"
        elif self.difference >= 0:
            lines[0] += f"; on the example, results differ by {self.difference:.2g} of the largest value"
        for row, name in first.items():
            more = f" and {counts[row] - 1} more" if counts[row] > 1 else ""
            lines.append(f"  {'swapped' if row[0] else 'kept   '} {name}{more}{row[1]}: {row[2]}")
        return "\n".join(lines)


def difference(actual: object, expected: object) -> float:
    """The largest difference between two results, as a fraction of the largest expected value."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if len(ours) != len(theirs):
        return float("inf")
    worst = 0.0
    for got, want in zip(ours, theirs, strict=True):
        if not torch.is_tensor(want) or not want.numel():
            continue
        if not torch.is_tensor(got) or got.shape != want.shape:
            return float("inf")
        got, want = got.double(), want.double()
        agree = (got == want) | (got.isnan() & want.isnan())
        error = (got - want).abs().masked_fill(agree, 0).nan_to_num(nan=float("inf")).max()
        worst = max(worst, float(error / want.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)))
    return worst
