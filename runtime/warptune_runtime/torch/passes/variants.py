"""Decides whether a layer runs a variant of its kernel that does more work, and keeps the reasons."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import Choice, Request, family_of
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.ops.base import LayerKey

OVERLAP_US = 0.5
"""Vendor times have no dependent launch, which hides about this much of a small kernel in a model."""

Pair = tuple[Choice | None, Choice | None]
"""A layer's kernel without a fusion, and its kernel with it."""


class Variant(NamedTuple):
    """A layer of a fixed size, with further steps."""

    layer: str
    key: LayerKey
    size: int
    plain: Route
    """Of the layer without those steps."""


class Times(NamedTuple):
    """Of a kernel, and of the vendor's in the same contest."""

    own_us: float
    vendor_us: float


def times_of(choice: Choice | None, size: int | None = None) -> Times | None:
    """Of a kernel that was tuned for one size. With `size`, also of a range's bucket that holds it."""
    if choice is None or not (choice.is_exact or size):
        return None
    own_us, vendor = choice.kernel.record.part_at(size).latency_us, choice.kernel.record.vendor_at(size)
    return Times(own_us, vendor.latency_us) if own_us and vendor else None


def compared(
    pairs: Iterable[Pair], size: int | None = None, overlap_us: float = OVERLAP_US
) -> tuple[float, float] | None:
    """The time of the layers with a small kernel between them, and that of the fused layers.

    For a fused layer the vendor's time includes that kernel, compiled, so it takes what that adds.
    """
    apart_us, fused_us = -overlap_us, 0.0
    for first, second in pairs:
        if not first or not (apart := times_of(first, size)) or not (fused := times_of(second, size)):
            return None
        layer_us = apart.own_us if first.wins(size or first.limit) else apart.vendor_us
        apart_us, fused_us = apart_us + layer_us + fused.vendor_us - apart.vendor_us, fused_us + fused.own_us
    return apart_us, fused_us


class Variants:
    """Those of one graph. Every fusion pass decides on its kernels, and reports them, through this."""

    def __init__(self, table: KernelTable, min_speedup: float) -> None:
        self.table, self._min_speedup = table, min_speedup
        self.takes_all = min_speedup <= 0 or not table.can_tune
        """A pack has kernels only for the fusions that paid, so with one, nothing is compared."""
        self._kept: dict[str, list[tuple[Variant, str]]] = defaultdict(list)
        self._remarks: dict[str, dict[str, None]] = defaultdict(dict)

    def is_comparable(self, variant: Variant) -> bool:
        """Whether tuning it can lead to a decision, which needs the plain layer's times."""
        return self.takes_all or bool(times_of(variant.plain.choice_at(variant.size)))

    def fetch(self, variants: Iterable[Variant]) -> None:
        with self.table.surveying() as survey:
            for layer, key, size, plain in variants:
                request = Request(key, plain.device, is_exact=True, is_variant=True)
                request = survey.requests.setdefault((key, plain.device), request)
                request.sizes.add(size)
                request.callers[layer] = 1
        self.table.fetch(survey)

    def route(self, variant: Variant) -> Route:
        return self.table.route(variant.key, variant.plain.device)

    def pair(self, variant: Variant) -> Pair:
        return variant.plain.choice_at(variant.size), self.route(variant).choice_at(variant.size)

    def pays(self, layer: str, what: str, times: tuple[float, float] | None) -> bool:
        """From the times without the fusion and with it, which the layer's report then shows."""
        if times:
            remark = f"{times[1]:.1f} us with its {what} fused, and {times[0]:.1f} us without"
            self._remarks[layer][remark] = None
        return self.takes_all or (times is not None and times[0] > self._min_speedup * times[1])

    def keep(self, variant: Variant, what: str) -> None:
        self._kept[variant.layer].append((variant, what))

    @property
    def choices(self) -> list[Choice]:
        """The kernels for a pack. It needs the plain ones too, by which its user finds the same layers."""
        pairs = (self.pair(variant) for kept in self._kept.values() for variant, _ in kept)
        return [choice for pair in pairs for choice in pair if choice]

    def amend(self, decisions: Sequence[Decision]) -> list[Decision]:
        """The decisions on the plain layers, as the fusions have changed them."""
        return list(map(self._amended, decisions))

    def _amended(self, decision: Decision) -> Decision:
        fused: list[str] = []
        for variant, what in self._kept.get(decision.name, ()):
            # One name may stand for calls of several shapes, and a later variant builds on an earlier one.
            is_its = decision.workload and family_of(decision.workload) == variant.plain.key.workload
            if is_its and (choice := self.pair(variant)[1]):
                fused.append(what)
                reason = "fused with " + " and ".join(fused)
                decision = Decision(decision.name, choice.kernel.workload, True, reason, choice.speedup)
        return replace(decision, reason="; ".join([decision.reason, *self._remarks.get(decision.name, ())]))
