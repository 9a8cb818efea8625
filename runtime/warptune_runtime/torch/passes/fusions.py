"""Moves the small kernels between products into their epilogues, where measurements say that it pays.

A finder lists the `Fusion`s that are possible, `FusedLayers.choose` gets their kernels and compares times,
and `Rewriter` changes the graph.
"""

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, fx

from warptune_runtime.torch.dispatch.custom_op import FusedRunner, published_name
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import Choice, Request, hardware_of
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.ops.base import Call, LayerKey, NoPlanError, static_size
from warptune_runtime.torch.ops.fused import FusedKey, fused_key
from warptune_runtime.torch.passes.graph import value_of
from warptune_runtime.torch.passes.layouts import restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped

OVERLAP_US = 0.5
"""Vendor times have no dependent launch, which hides about this much of a small kernel in a model."""


@dataclass(frozen=True, eq=False)
class Member:
    """One layer of a fusion."""

    match: Match
    plan_number: int
    """Among its call's plans."""
    size: int
    apart: Route
    """Of the layer without this fusion."""
    key: FusedKey

    @property
    def is_on_hopper_or_cpu(self) -> bool:
        hardware = hardware_of(self.apart.device)
        return hardware is not None and (not hardware.is_gpu or hardware.capability == 90)

    def route(self, table: KernelTable) -> Route:
        return table.route(self.key, self.apart.device)

    def choices(self, table: KernelTable) -> tuple[Choice | None, Choice | None]:
        """The kernel without the fusion, and the one with it."""
        return self.apart.choice_at(self.size), self.route(table).choice_at(self.size)


class Operands(NamedTuple):
    """What a fusion adds to a layer's call."""

    before: Sequence[fx.Node] = ()
    """Those of a first step."""
    after: Sequence[fx.Node] = ()
    """Those of a last step."""
    caches: Sequence[fx.Node] = ()
    """The further outputs that the kernel changes in place."""
    rows: Sequence[fx.Node] = ()
    """If there is one, it replaces the layer's input."""


class Fusion(ABC):
    members: Sequence[Member]
    """The first writes the further outputs."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What it fuses, for a report."""

    @property
    @abstractmethod
    def nodes(self) -> Sequence[fx.Node]:
        """Those that the kernels take over."""

    @abstractmethod
    def operands(self, member: Member, further: Sequence[fx.Node]) -> Operands:
        """May add nodes, which go before the member's call. `further` is empty for the first member."""

    @abstractmethod
    def hand_over(self, further: Sequence[fx.Node]) -> None:
        """Give the further outputs to whatever else reads `nodes`."""

    def compared(self, pairs: Sequence[tuple[Choice | None, Choice | None]]) -> tuple[float, float] | None:
        """The time without the fusion and with it, from each member's `choices`."""
        return compared(pairs)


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
    pairs: Iterable[tuple[Choice | None, Choice | None]],
    size: int | None = None,
    overlap_us: float = OVERLAP_US,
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


def takes_every_fusion(table: KernelTable, min_speedup: float) -> bool:
    """A pack has kernels only for the fusions that paid, so with one, nothing is compared."""
    return min_speedup <= 0 or not table.can_tune


def fetch_variants(table: KernelTable, variants: Iterable[tuple[str, LayerKey, int, Route]]) -> None:
    """Get fused kernels, each by its layer's name, its key, its size and the route of the plain layer."""
    with table.surveying() as survey:
        for name, key, size, plain in variants:
            request = Request(key, plain.device, is_exact=True, is_variant=True)
            request = survey.requests.setdefault((key, plain.device), request)
            request.sizes.add(size)
            request.callers[name] = 1
    table.fetch(survey)


class FusedLayers:
    """The fusions of one graph of fixed sizes. A later one builds on those that its layers already have."""

    def __init__(self, resolver: Resolver, min_speedup: float) -> None:
        self._resolver, self._min_speedup, self.table = resolver, min_speedup, resolver.table
        self.roles: dict[int, list[tuple[Fusion, Member]]] = defaultdict(list)
        """By the `id` of a match."""
        self.chosen: list[Fusion] = []
        self._remarks: dict[str, list[str]] = defaultdict(list)

    def member(self, match: Match, make: Callable[..., FusedKey] = fused_key, **steps: Any) -> Member:
        """The layer with further steps, which `make` adds to its key. Raises `NoPlanError`."""
        call, plan, route = self._resolver.resolve(match)
        results = match.columns or match.nodes[-1:]
        if not static_size(plan) or any(value_of(each).requires_grad for each in results):
            raise NoPlanError("it is empty, or needs gradients")
        with value_of(match.nodes[0]).fake_mode:
            number = [each.key for each in call.plans()].index(plan.key)
        if earlier := self.roles.get(id(match)):
            route = earlier[-1][1].route(self.table)
        return Member(match, number, int(plan.size), route, make(route.key, **steps))

    def choose(self, fusions: Sequence[Fusion]) -> None:
        takes_all = takes_every_fusion(self.table, self._min_speedup)
        if not takes_all:
            fusions = [
                each for each in fusions if all(times_of(m.choices(self.table)[0]) for m in each.members)
            ]
        if self.table.can_tune:
            members = (member for each in fusions for member in each.members)
            fetch_variants(self.table, [(m.match.name, m.key, m.size, m.apart) for m in members])
        for fusion in fusions:
            pairs = [each.choices(self.table) for each in fusion.members]
            if times := fusion.compared(pairs):
                remark = f"{times[1]:.1f} us with its {fusion.name} fused, and {times[0]:.1f} us without"
                self._remarks[fusion.members[0].match.name].append(remark)
            pays = takes_all or (times is not None and times[0] > self._min_speedup * times[1])
            if pays and all(fused for _, fused in pairs):
                self.chosen.append(fusion)
                for member in fusion.members:
                    self.roles[id(member.match)].append((fusion, member))

    def takes(self, match: Match) -> bool:
        return id(match) in self.roles

    @property
    def choices(self) -> list[Choice]:
        """The plain kernels too, by which a pack's user finds the same layers."""
        members = (member for fusion in self.chosen for member in fusion.members)
        return [choice for member in members for choice in member.choices(self.table) if choice]

    def amend(self, decisions: Sequence[Decision]) -> list[Decision]:
        """The decisions on the plain layers, as the fusions have changed them."""
        by_name, amended = {roles[0][1].match.name: roles for roles in self.roles.values()}, []
        for decision in decisions:
            if (roles := by_name.get(decision.name)) and (choice := roles[-1][1].choices(self.table)[1]):
                reason = "fused with " + " and ".join(fusion.name for fusion, _ in roles)
                decision = Decision(decision.name, choice.kernel.workload, True, reason, choice.speedup)
            remarks = dict.fromkeys(self._remarks.get(decision.name, ()))
            amended.append(replace(decision, reason="; ".join([decision.reason, *remarks])))
        return amended


class Rewriter:
    """Writes the fused layers' calls as `replace` asks for them, and then removes what they took over."""

    def __init__(self, graph: fx.Graph, layers: FusedLayers) -> None:
        self._graph, self._layers = graph, layers
        self._further: dict[Fusion, list[fx.Node]] = {}

    def emit(self, match: Match, call: fx.Node) -> fx.Node:
        roles, table = self._layers.roles[id(match)], self._layers.table
        added = [fusion.operands(member, self._further.get(fusion, ())) for fusion, member in roles]
        operands = Operands(
            *(tuple(node for own in each for node in own) for each in zip(*added, strict=True))
        )
        member = roles[-1][1]
        name = published_name(member.route(table), table.name)
        arguments = call, member.plan_number, name, match.order, *operands
        results = self._graph.call_function(run_fused_layer, arguments)
        count = 1 + len(member.key.workload.further_outputs) - len(operands.caches)
        out, *further = (self._graph.call_function(operator.getitem, (results, at)) for at in range(count))
        self._further |= {fusion: further for fusion, own in roles if own is fusion.members[0]}
        return out

    def remove_nodes(self) -> None:
        for fusion, further in self._further.items():
            fusion.hand_over(further)
            for node in sorted(fusion.nodes, reverse=True):
                self._graph.erase_node(node)


def run_fused_layer(
    call: Call, plan_number: int, name: str, order: AxisOrder, *operands: Sequence[Tensor]
) -> list[Tensor]:
    """What the graph calls in place of a fused layer. It returns the result and any new further outputs."""
    call = unwrapped(call).autocast()
    plan = call.plans()[plan_number]
    runner = FusedRunner(plan.key, name, *operands)
    return [restrided(plan.run(call, runner), order), *runner.further]
