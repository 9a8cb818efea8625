"""Finds the nodes around a trained layer whose work, or whose gradients, its kernels can take on."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import fx
from torch.nn import functional

from warptune_runtime.torch.dispatch.autograd import STATS
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.passes.effects import arguments_of, nothing_writes, only_reads
from warptune_runtime.torch.passes.epilogues import PRODUCTS, activation
from warptune_runtime.torch.passes.graph import is_call, only_user, value_of
from warptune_runtime.torch.passes.match import Match, Resolver
from warptune_schemas.steps import ALSO_ACTIVATED, GATE_GRADIENTS, GRADIENT_STEPS

_GRADIENT_STEPS, _GATE_STEPS, _ALSO_STEPS = (
    {name: step for step, name in steps.items()} for steps in (GRADIENT_STEPS, GATE_GRADIENTS, ALSO_ACTIVATED)
)


class Source(NamedTuple):
    """The activation or the gate that makes a linear layer's input, and that nothing else reads."""

    step: str
    """The one that takes its gradient."""
    activation: fx.Node
    product: fx.Node | None = None
    """A gate's."""

    def operands(self) -> list[fx.Node]:
        """The step's, as the graph has them now."""
        factors = self.product.all_input_nodes if self.product else []
        return [*(each for each in factors if each is not self.activation), *self.activation.all_input_nodes]


class Neighbours(NamedTuple):
    follower: tuple[str, fx.Node] | None = None
    """A step for the forward kernel, and the node whose work it does."""
    source: Source | None = None
    biased: Match | None = None
    """The layer before `source`, if the sums of the columns of that gradient are its bias's gradient."""
    sums_bias: bool = False
    """Whether it is a convolution whose own bias needs a gradient."""

    def steps(self) -> list[list[tuple[str, ...]]]:
        """For each of the layer's three products, the lists of steps that it could have, longest first."""
        of_source: list[tuple[str, ...]] = [(self.source.step,)] if self.source else []
        return [
            [self.follower[:1]] if self.follower else [],
            [(*each, STATS) for each in of_source if self.biased] + of_source,
            [("bias_grad",)] if self.sums_bias else [],
        ]


def neighbours_of(matches: Sequence[Match], resolver: Resolver) -> dict[int, Neighbours]:
    """By the id of each match."""
    found = {
        id(match): Neighbours(_batch_norm(match), _source(match), None, _sums_bias(match))
        for match in matches
    }
    layers = {each.nodes[-1]: each for each in matches if isinstance(each.call, Linear) and not each.members}
    for match in matches:
        if (source := found[id(match)].source) is None or source.product:
            continue
        [preactivation] = source.operands()
        before = layers.get(preactivation)
        if before is None or before.call.epilogue.activation or not only_user(preactivation):
            continue
        step = _ALSO_STEPS[GRADIENT_STEPS[source.step]]
        found[id(before)] = found[id(before)]._replace(follower=(step, source.activation))
        if _has_trained_bias(before) and resolver.can_plan(before):
            found[id(match)] = found[id(match)]._replace(biased=before)
    return found


def _has_trained_bias(match: Match) -> bool:
    [bias] = match.call.biases
    return bias is not None and bias.op == "placeholder" and _is_trained(bias) and _is_trained(match.nodes[0])


def _sums_bias(match: Match) -> bool:
    bias = match.call.bias if isinstance(match.call, Conv) else None
    return isinstance(bias, fx.Node) and _is_trained(bias)


def _is_trained(node: fx.Node) -> bool:
    return bool(getattr(value_of(node), "requires_grad", False))


def _batch_norm(match: Match) -> tuple[str, fx.Node] | None:
    user = only_user(match.nodes[-1])
    if not isinstance(match.call, Conv) or user is None or user.target is not functional.batch_norm:
        return None
    given = arguments_of(user)
    return (STATS, user) if given["input"] is match.nodes[-1] and given["training"] is True else None


def _source(match: Match) -> Source | None:
    if not isinstance(match.call, Linear) or match.call.x in match.call.tensors()[1:]:
        return None
    node, user = cast(fx.Node, match.call.x), match.nodes[0]
    while only_user(node) is user and _drops_nothing(node):
        node, user = node.all_input_nodes[0], node
    if only_user(node) is not user or not is_call(node) or not _is_trained(node):
        return None
    if step := _GRADIENT_STEPS.get(_activation_name(node)):
        sources = [Source(step, node)]
    elif node.target in PRODUCTS and len(node.all_input_nodes) == 2 and not node.kwargs:
        steps = {each: _GATE_STEPS.get(_activation_name(each)) for each in node.all_input_nodes}
        sources = [Source(step, each, node) for each, step in steps.items() if step and only_user(each)]
    else:
        return None
    return next((each for each in sources if _suits(each, match)), None)


def _suits(source: Source, match: Match) -> bool:
    """Whether the layer's kernel can read its operands as they lie, and they last until the layer has run."""
    x, dtype = value_of(match.call.x), value_of(match.nodes[0]).dtype
    return nothing_writes(source.activation, match.place, match.nodes) and all(
        getattr(each, "dtype", None) == dtype and each.shape == x.shape and each.is_contiguous()
        for each in map(value_of, source.operands())
    )


def _activation_name(node: fx.Node) -> str:
    if not is_call(node) or len(node.all_input_nodes) != 1 or not only_reads(node):
        return ""
    return str((activation(node, node.all_input_nodes[0]) or {}).get("activation"))


def _drops_nothing(node: fx.Node) -> bool:
    given = arguments_of(node) if node.target is functional.dropout else None
    return given is not None and (given["training"] is False or given["p"] == 0)
