"""Writes the calls of the layers that need gradients, with the work of their neighbours where that pays."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from torch import Tensor, fx

from warptune_runtime.torch.dispatch.autograd import STATS, Kernel, Trainable, run_trained
from warptune_runtime.torch.dispatch.custom_op import published_name
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import Choice, family_of
from warptune_runtime.torch.ops.base import LayerKey, NoPlanError
from warptune_runtime.torch.ops.batch_norm import apply_batch_stats
from warptune_runtime.torch.ops.fused import fused_key
from warptune_runtime.torch.passes.effects import arguments_of
from warptune_runtime.torch.passes.fusions import compared, fetch_variants, takes_every_fusion, times_of
from warptune_runtime.torch.passes.gradients import Planned, products_of
from warptune_runtime.torch.passes.graph import name_of_call, swap_in
from warptune_runtime.torch.passes.layouts import restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver
from warptune_runtime.torch.passes.neighbours import Neighbours, neighbours_of

Place = tuple[int, int]
"""The id of a match, and which of its products: 0 is its own, then the input's gradient and the weight's."""


class _Form(NamedTuple):
    """A product with further steps."""

    name: str
    steps: tuple[str, ...]
    key: LayerKey
    size: int
    plain: Route


def _forms(name: str, product: Planned, lists: Sequence[tuple[str, ...]]) -> Iterator[_Form]:
    for steps in lists:
        try:
            key = reduce(lambda key, step: fused_key(key, last=step), steps, product.plan.key)
        except NoPlanError:
            continue
        yield _Form(name, steps, key, int(product.plan.size), product.route)


class TrainedLayers:
    def __init__(self, graph: fx.Graph, resolver: Resolver, min_speedup: float) -> None:
        self._graph, self._resolver, self._table = graph, resolver, resolver.table
        self._min_speedup, self._takes_all = min_speedup, takes_every_fusion(resolver.table, min_speedup)
        self._around: dict[int, Neighbours] = {}
        self._chosen: dict[Place, _Form] = {}
        self._remarks: dict[str, str] = {}
        self._unbiased: set[int] = set()
        """The ids of the layers whose bias gets its gradient from the next layer."""
        self._further: list[tuple[fx.Node, fx.Node]] = []

    def choose(self, matches: Sequence[Match]) -> None:
        """Get the fused kernels of a graph of fixed sizes, and keep each product's that saves the most."""
        self._around = neighbours_of(matches, self._resolver)
        possible = {place: forms for match in matches for place, forms in self._possible(match) if forms}
        if possible and self._table.can_tune:
            wanted = (form for forms in possible.values() for form in forms[: 1 if self._takes_all else None])
            fetch_variants(self._table, [(each.name, each.key, each.size, each.plain) for each in wanted])
        for place, forms in possible.items():
            if best := self._best([each for each in forms if self._choices(each)[1]]):
                self._chosen[place] = best
                if place[1] == 1 and STATS in best.steps:
                    self._unbiased.add(id(self._around[place[0]].biased))

    def _possible(self, match: Match) -> Iterator[tuple[Place, list[_Form]]]:
        lists = self._around[id(match)].steps()
        if not any(lists) or len(products := products_of(match, self._resolver)) == 1:
            return
        for at, (name, found) in enumerate(products.items()):
            if isinstance(found, Planned) and (
                self._takes_all or times_of(found.route.choice_at(found.plan.size))
            ):
                yield (id(match), at), list(_forms(name, found, lists[at]))

    def _best(self, forms: Sequence[_Form]) -> _Form | None:
        if self._takes_all:
            return next(iter(forms), None)
        timed = [(times, form) for form in forms if (times := compared([self._choices(form)]))]
        if not timed:
            return None
        (apart_us, fused_us), best = max(timed, key=lambda each: each[0][0] - each[0][1])
        self._remarks[best.name] = (
            f"{fused_us:.1f} us with {'+'.join(best.steps)}, and {apart_us:.1f} us apart"
        )
        return best if apart_us > self._min_speedup * fused_us else None

    def _route(self, form: _Form) -> Route:
        return self._table.route(form.key, form.plain.device)

    def _choices(self, form: _Form) -> tuple[Choice | None, Choice | None]:
        """The plain kernel, and the fused one."""
        return form.plain.choice_at(form.size), self._route(form).choice_at(form.size)

    @property
    def choices(self) -> list[Choice]:
        """The plain kernels too, by which a pack's user finds the same layers."""
        return [choice for form in self._chosen.values() for choice in self._choices(form) if choice]

    def amend(self, decisions: Sequence[Decision]) -> list[Decision]:
        """The decisions on the plain products, as the fusions have changed them."""
        forms, amended = (
            {(form.name, form.plain.key.workload.key): form for form in self._chosen.values()},
            [],
        )
        for decision in decisions:
            form = forms.get((decision.name, family_of(decision.workload).key)) if decision.workload else None
            if form and (choice := self._choices(form)[1]):
                decision = Decision(decision.name, choice.kernel.workload, True, "fused", choice.speedup)
            reasons = filter(None, [decision.reason, self._remarks.get(decision.name)])
            amended.append(replace(decision, reason="; ".join(reasons)))
        return amended

    def fused_name(self, match: Match, product: int) -> str | None:
        """The name by which the graph calls that product's route, if it is fused."""
        if (form := self._chosen.get((id(match), product))) is None:
            return None
        return published_name(self._route(form), self._table.name)

    def hands_over_bias(self, match: Match) -> bool:
        """Such a layer has to be replaced even if it has no kernel, or its bias would get two gradients."""
        return id(match) in self._unbiased

    def emit(self, match: Match, call: fx.Node, names: Sequence[str | None]) -> fx.Node:
        steps = [
            form.steps if (form := self._chosen.get((id(match), at))) else () for at in range(len(names))
        ]
        follower, source, biased, _ = self._around.get(id(match), Neighbours())
        sources = source.operands() if source and steps[1] else []
        if biased and STATS in steps[1]:
            sources.append(biased.call.biases[0])
        kernels = tuple(zip(names, steps, strict=True))
        arguments = call, kernels, sources, not self.hands_over_bias(match), match.order
        results = self._graph.call_function(train_layer, arguments)
        if follower and steps[0]:
            self._further.append((follower[1], self._graph.call_function(operator.getitem, (results, 1))))
        return self._graph.call_function(operator.getitem, (results, 0))

    def remove_followers(self) -> None:
        """Call this once every layer has been replaced."""
        for node, new in self._further:
            if name_of_call(node) == "batch_norm":
                arguments = [each for name, each in arguments_of(node).items() if name != "training"]
                with self._graph.inserting_before(node):
                    new = self._graph.call_function(apply_batch_stats, (new, *arguments))
            swap_in(new, node)
            self._graph.erase_node(node)


def train_layer(
    call: Trainable, kernels: Sequence[Kernel], sources: Sequence[Tensor], has_bias: bool, order: AxisOrder
) -> list[Tensor]:
    """What the graph calls in place of a match that needs gradients. Any further output comes second."""
    out, *further = run_trained(call, kernels, sources, has_bias)
    return [restrided(out, order), *further]


IN_TRAINED_GRAPHS: Sequence[Callable[..., object]] = (train_layer, apply_batch_stats)
