"""Moves the small kernels between products into their epilogues, where measurements say that it pays.

A finder lists the `Fusion`s that are possible, `FusedLayers.choose` gets their kernels and compares times,
and `Rewriter` changes the graph.
"""

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx

from warptune_runtime.torch.dispatch.custom_op import FusedRunner, published_name
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import hardware_of
from warptune_runtime.torch.ops.base import Call, NoPlanError, static_size
from warptune_runtime.torch.ops.fused import FusedKey, fused_key
from warptune_runtime.torch.passes.graph import value_of
from warptune_runtime.torch.passes.layouts import restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver
from warptune_runtime.torch.passes.variants import Pair, Variant, Variants, compared
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped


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
    def variant(self) -> Variant:
        return Variant(self.match.name, self.key, self.size, self.apart)

    @property
    def is_on_hopper_or_cpu(self) -> bool:
        # On the meta device, only the plain kernel says which card is meant.
        built_for = (choice.kernel.record.hardware for choice in self.apart.choices)
        hardware = hardware_of(self.apart.device) or next(built_for, None)
        return hardware is not None and (not hardware.is_gpu or hardware.capability == 90)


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

    def compared(self, pairs: Sequence[Pair]) -> tuple[float, float] | None:
        """The time without the fusion and with it, from each member's two kernels."""
        return compared(pairs)


class FusedLayers:
    """The fusions of one graph of fixed sizes. A later one builds on those that its layers already have."""

    def __init__(self, resolver: Resolver, variants: Variants) -> None:
        self._resolver, self.variants = resolver, variants
        self.roles: dict[int, list[tuple[Fusion, Member]]] = defaultdict(list)
        """By the `id` of a match."""
        self.chosen: list[Fusion] = []

    def member(self, match: Match, make: Callable[..., FusedKey] = fused_key, **steps: Any) -> Member:
        """The layer with further steps, which `make` adds to its key. Raises `NoPlanError`."""
        call, plan, route = self._resolver.resolve(match)
        results = match.columns or match.nodes[-1:]
        if not static_size(plan) or any(value_of(each).requires_grad for each in results):
            raise NoPlanError("it is empty, or needs gradients")
        with value_of(match.nodes[0]).fake_mode:
            number = [each.key for each in call.plans()].index(plan.key)
        if earlier := self.roles.get(id(match)):
            route = self.variants.route(earlier[-1][1].variant)
        return Member(match, number, int(plan.size), route, make(route.key, **steps))

    def choose(self, fusions: Sequence[Fusion]) -> None:
        variants = self.variants
        fusions = [each for each in fusions if all(variants.is_comparable(m.variant) for m in each.members)]
        variants.fetch(member.variant for each in fusions for member in each.members)
        for fusion in fusions:
            pairs = [variants.pair(each.variant) for each in fusion.members]
            pays = variants.pays(fusion.members[0].match.name, fusion.name, fusion.compared(pairs))
            if pays and all(fused for _, fused in pairs):
                self.chosen.append(fusion)
                for member in fusion.members:
                    self.roles[id(member.match)].append((fusion, member))
                    variants.keep(member.variant, fusion.name)

    def takes(self, match: Match) -> bool:
        return id(match) in self.roles


class Rewriter:
    """Writes the fused layers' calls as `replace` asks for them, and then removes what they took over."""

    def __init__(self, graph: fx.Graph, layers: FusedLayers) -> None:
        self._graph, self._layers = graph, layers
        self._further: dict[Fusion, list[fx.Node]] = {}

    def emit(self, match: Match, call: fx.Node) -> fx.Node:
        roles, variants = self._layers.roles[id(match)], self._layers.variants
        added = [fusion.operands(member, self._further.get(fusion, ())) for fusion, member in roles]
        operands = Operands(
            *(tuple(node for own in each for node in own) for each in zip(*added, strict=True))
        )
        member = roles[-1][1]
        name = published_name(variants.route(member.variant), variants.table.name)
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
