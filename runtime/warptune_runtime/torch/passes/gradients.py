"""Finds the products that a graph's backward pass will run, so that they are tuned with the forward ones."""

from typing import NamedTuple, cast

from torch import fx

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.autograd import (
    Trainable,
    gradient_products,
    is_trainable,
    weight_and_bias,
)
from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.obstacles import GRADIENT, obstacle
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for
from warptune_runtime.torch.ops.base import Call, NoPlanError, Plan, Product, static_size
from warptune_runtime.torch.passes.graph import name_of_call, value_of, values_of
from warptune_runtime.torch.passes.match import Match, Resolver

NO_BACKWARD = "a gradient is wanted, and no kernel computes the backward pass of this kind of layer"
DOUBLE_BACKWARD = "its gradient is differentiated again"
SELECTIVE = "a selective checkpoint chooses what to save by PyTorch's ops, so those run the forward pass"
_TITLES = ("input gradient", "weight gradient")


class Planned(NamedTuple):
    call: Product
    plan: Plan
    route: Route


class BackendResolver(Resolver):
    """It also plans the layers that need gradients."""

    def __init__(self, table: KernelTable, differentiates_twice: bool = False) -> None:
        super().__init__(table)
        self.trains = not differentiates_twice

    def obstacle(self, call: Call) -> str | None:
        if (reason := obstacle(call.tensors())) != GRADIENT:
            return reason
        return DOUBLE_BACKWARD if not self.trains else None if is_trainable(call) else NO_BACKWARD


def differentiates_twice(module: fx.GraphModule) -> bool:
    """Whether the graph calls autograd itself, and keeps the graph of the gradients."""
    return any(
        name_of_call(node) in ("grad", "backward") and node.kwargs.get("create_graph")
        for node in module.graph.nodes
    )


def products_of(match: Match, resolver: Resolver) -> dict[str, Planned | Miss | None]:
    """A match's products, by the names that a report gives them. Raises `NoPlanError` if it has no plan.

    If it needs gradients, those of its input and of its weight follow its own, or None if not needed.
    """
    forward = Planned(*resolver.resolve(match))
    given, result = values_of(match.call), value_of(match.nodes[-1])
    call = cast(Trainable, forward.call)
    is_trained = is_trainable(call) and result.requires_grad and private.any_requires_grad(*given.tensors())
    if not is_trained or static_size(forward.plan) == 0:
        return {match.name: forward}
    is_selective = private.is_selective_checkpoint(match.place.graph)
    found: dict[str, Planned | Miss | None] = {match.name: Miss(SELECTIVE) if is_selective else forward}
    weight = weight_and_bias(given)[0]
    products = gradient_products(call, result, weight.dtype)
    for title, operand, product in zip(_TITLES, (given.x, weight), products, strict=True):
        found[f"{match.name} ({title})"] = (
            _planned(product, resolver.table) if operand.requires_grad else None
        )
    return found


def _planned(product: Product, table: KernelTable) -> Planned | Miss:
    try:
        return Planned(product, *table.resolve(product))
    except NoPlanError as error:
        return miss_for(error)
