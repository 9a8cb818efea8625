"""Writes the calls of the layers that need gradients, with the work of their neighbours where that pays."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from torch import Tensor, fx

from warptune_runtime.torch.dispatch.autograd import STATS, Kernel, Trainable, run_trained
from warptune_runtime.torch.dispatch.custom_op import published_name
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.batch_norm import Sequel, apply_batch_stats
from warptune_runtime.torch.ops.fused import fused_key
from warptune_runtime.torch.passes.effects import arguments_of, nothing_writes
from warptune_runtime.torch.passes.epilogues import SUMS, SUMS_IN_PLACE, activation
from warptune_runtime.torch.passes.gradients import Planned, products_of
from warptune_runtime.torch.passes.graph import name_of_call, only_user, swap_in
from warptune_runtime.torch.passes.layouts import restrided
from warptune_runtime.torch.passes.match import AxisOrder, Match, Resolver
from warptune_runtime.torch.passes.neighbours import Neighbours, neighbours_of
from warptune_runtime.torch.passes.variants import Variant, Variants, compared

Place = tuple[int, int]
"""The id of a match, and which of its products: 0 is its own, then the input's gradient and the weight's."""


class _Form(NamedTuple):
    """A product with further steps."""

    steps: tuple[str, ...]
    variant: Variant


def _forms(name: str, product: Planned, lists: Sequence[tuple[str, ...]]) -> Iterator[_Form]:
    for steps in lists:
        try:
            key = reduce(lambda key, step: fused_key(key, last=step), steps, product.plan.key)
        except NoPlanError:
            continue
        yield _Form(steps, Variant(name, key, int(product.plan.size), product.route))


class TrainedLayers:
    def __init__(self, graph: fx.Graph, resolver: Resolver, variants: Variants) -> None:
        self._graph, self._resolver, self._variants = graph, resolver, variants
        self._around: dict[int, Neighbours] = {}
        self._chosen: dict[Place, _Form] = {}
        self._unbiased: set[int] = set()
        """The ids of the layers whose bias gets its gradient from the next layer."""
        self._further: list[tuple[fx.Node, fx.Node]] = []

    def choose(self, matches: Sequence[Match]) -> None:
        """Get the fused kernels of a graph of fixed sizes, and keep each product's that saves the most."""
        self._around, variants = neighbours_of(matches, self._resolver), self._variants
        possible = {place: forms for match in matches for place, forms in self._possible(match)}
        count = 1 if variants.takes_all else None
        variants.fetch(form.variant for forms in possible.values() for form in forms[:count])
        for place, forms in possible.items():
            if best := self._best([each for each in forms if variants.pair(each.variant)[1]]):
                self._chosen[place] = best
                variants.keep(best.variant, "+".join(best.steps))
                if place[1] == 1 and STATS in best.steps:
                    self._unbiased.add(id(self._around[place[0]].biased))

    def _possible(self, match: Match) -> Iterator[tuple[Place, list[_Form]]]:
        lists = self._around[id(match)].steps()
        if not any(lists) or len(products := products_of(match, self._resolver)) == 1:
            return
        for at, (name, found) in enumerate(products.items()):
            forms = _forms(name, found, lists[at]) if isinstance(found, Planned) else ()
            yield (id(match), at), [each for each in forms if self._variants.is_comparable(each.variant)]

    def _best(self, forms: Sequence[_Form]) -> _Form | None:
        if self._variants.takes_all:
            return next(iter(forms), None)
        timed = [(times, form) for form in forms if (times := compared([self._variants.pair(form.variant)]))]
        if not timed:
            return None
        times, best = max(timed, key=lambda each: each[0][0] - each[0][1])
        return best if self._variants.pays(best.variant.layer, "+".join(best.steps), times) else None

    def fused_name(self, match: Match, product: int) -> str | None:
        """The name by which the graph calls that product's route, if it is fused."""
        if (form := self._chosen.get((id(match), product))) is None:
            return None
        return published_name(self._variants.route(form.variant), self._variants.table.name)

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
            replaced = [node]
            if name_of_call(node) == "batch_norm":
                arguments = [each for name, each in arguments_of(node).items() if name != "training"]
                if (sequel := _sequel(node)) == "relu":
                    replaced = [*node.users, node]
                with self._graph.inserting_before(node):
                    new = self._graph.call_function(apply_batch_stats, (new, *arguments, sequel))
            for old in replaced:
                swap_in(new, old)
                self._graph.erase_node(old)


def _sequel(node: fx.Node) -> Sequel:
    if (user := only_user(node)) is None:
        return None
    if activation(user, node) == {"activation": "relu"} and nothing_writes(node, user, ()):
        return "relu"
    return "sum" if user.target in (*SUMS, *SUMS_IN_PLACE) else None


def train_layer(
    call: Trainable, kernels: Sequence[Kernel], sources: Sequence[Tensor], has_bias: bool, order: AxisOrder
) -> list[Tensor]:
    """What the graph calls in place of a match that needs gradients. Any further output comes second."""
    out, *further = run_trained(call, kernels, sources, has_bias)
    return [restrided(out, order), *further]


IN_TRAINED_GRAPHS: Sequence[Callable[..., object]] = (train_layer, apply_batch_stats)
