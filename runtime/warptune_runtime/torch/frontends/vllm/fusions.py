"""Moves RMSNorm and FP8 quantising into the layers around them, in steps with few tokens.

vLLM compiles a graph for each range of tokens. If the pack has fused kernels, the plug-in adds a range for
them, and a pass that rewrites that range's graphs.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import CompilationMode
from vllm.logger import init_logger

from warptune_runtime.torch.dispatch.custom_op import route_named
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.frontends.vllm.kernels import Kernels, checksum
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.fused import (
    ENGINE_SIZES,
    after_rms_norm,
    before_rms_norm,
    reading_codes,
    writing_codes,
)
from warptune_runtime.torch.passes.graph import only_user, value_of, values_of
from warptune_runtime.torch.passes.variants import OVERLAP_US, compared

logger = init_logger("vllm.warptune")

_VIEWS = torch.ops.aten.reshape.default, torch.ops.aten.view.default
_RUN, _RUN_FUSED = torch.ops.warptune.run.default, torch.ops.warptune.run_fused.default


class _Variant(NamedTuple):
    plain: Route
    fused: Route
    op_name: str


class _Norm(NamedTuple):
    """An RMSNorm of `first + residual`."""

    place: fx.Node
    first: fx.Node
    residual: fx.Node
    weight: fx.Node | None
    epsilon: float
    sums: Sequence[fx.Node]
    """The nodes that hold that sum."""


_variants: dict[tuple[object, ...], _Variant] = {}
"""By the plain layer's op name, the function that makes the fused key, and its other arguments."""


def add_fusions(model: nn.Module, op_names: set[str], kernels: Kernels, compilation: Any) -> None:
    """`op_names` are those of the model's linear layers, and `compilation` is vLLM's config of that name."""
    epsilons = {each.variance_epsilon for each in model.modules() if hasattr(each, "variance_epsilon")}
    ways: list[tuple[Any, ...]] = [(before_rms_norm,), (writing_codes,), (reading_codes,)]
    ways += [(after_rms_norm, epsilon) for epsilon in epsilons]
    found: dict[tuple[object, ...], _Variant] = {}
    for name in op_names:
        plain = route_named(name, kernels.device)
        for make, *arguments in ways:
            with contextlib.suppress(NoPlanError):
                if kernels.has(key := make(plain.key, *arguments)):
                    fused = kernels.op_name(key, overlaps=True)
                    found[name, make, *arguments] = _Variant(plain, route_named(fused, kernels.device), fused)
    if not found:
        return
    if compilation.mode != CompilationMode.VLLM_COMPILE or compilation.backend != "inductor":
        logger.warning("warptune does not use the pack's fusions, as vLLM does not compile graphs for ranges")
    else:
        _add_pass()
        _variants.update(found)
        ends = compilation.compile_ranges_endpoints
        compilation.compile_ranges_endpoints = sorted({*ends, min(ENGINE_SIZES[-1], max(ends))})


@functools.cache
def _add_pass() -> None:
    """A pass in the config would come too late, as vLLM copies that when it builds the model."""
    configure = PostGradPassManager.configure

    def configure_with_fusions(manager: Any, config: Any) -> None:
        configure(manager, config)
        manager.add(FusionPass())

    PostGradPassManager.configure = configure_with_fusions


class FusionPass(InductorPass):
    """It sees a graph in which nothing is changed in place, so a call may move later."""

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        return bool(compile_range.end <= ENGINE_SIZES[-1])

    def uuid(self) -> str:
        return checksum()

    def __call__(self, graph: fx.Graph) -> None:
        outcomes = [outcome for node in list(graph.nodes) for outcome in _fuse_into(node)]
        for outcome in sorted(set(outcomes)):
            logger.info_once("warptune %s", outcome)


def _fuse_into(second: fx.Node) -> Iterator[str]:
    """Fuse what lies between this call of a kernel and the one before. Yields what it did, for the log."""
    if second.target is not _RUN:
        return
    x = _inputs(second)[0]
    if x.target is _RUN and len(x.users) == 1:
        yield from _pass_codes(x, second)
    elif norm := _joined_norm(x) or _separate_norm(x):
        yield from _split_norm(norm, second)


def _joined_norm(x: fx.Node) -> _Norm | None:
    """As vLLM's own models have it: one op that returns the normalised rows and the sum."""
    if x.target is not operator.getitem or x.args[1] != 0 or not only_user(x):
        return None
    norm = x.all_input_nodes[0]
    sums = [user for user in norm.users if user is not x]
    if str(norm.target) != "vllm_ir.fused_add_rms_norm.default" or any(each.args[1] != 1 for each in sums):
        return None
    first, residual, weight, epsilon, *variance_size = _arguments(norm)
    return None if any(variance_size) else _Norm(norm, first, residual, weight, epsilon, sums)


def _separate_norm(x: fx.Node) -> _Norm | None:
    """As the models that vLLM takes from transformers have it: a sum, and then a norm."""
    norm = _before_views(x)
    if str(norm.target) != "vllm_ir.rms_norm.default" or not only_user(norm):
        return None
    total, weight, epsilon, *variance_size = _arguments(norm)
    if total.target is not torch.ops.aten.add.Tensor or total.kwargs or any(variance_size):
        return None
    terms = total.all_input_nodes
    if len(terms) != 2 or min(total.users) is not norm or len({str(value_of(t).shape) for t in terms}) > 1:
        return None
    residual, first = sorted(terms)
    return _Norm(norm, _before_views(first), residual, weight, epsilon, [total])


def _arguments(norm: fx.Node) -> list[Any]:
    return [*norm.args, *norm.kwargs.values()]


def _before_views(node: fx.Node) -> fx.Node:
    """The node with the same rows, which nothing else reads on the way."""
    while node.target in _VIEWS and only_user(node):
        source = node.all_input_nodes[0]
        if str(value_of(source).shape[-1:]) != str(value_of(node).shape[-1:]):
            break
        node = source
    return node


def _pass_codes(first: fx.Node, second: fx.Node) -> Iterator[str]:
    before, after = (
        _variants.get((first.args[0], writing_codes)),
        _variants.get((second.args[0], reading_codes)),
    )
    if not before or not after:
        return
    if not _pays(before, after, 0):
        yield "leaves FP8 quantising apart, as the fused kernels are not faster"
        return
    scale = _inputs(second)[after.fused.key.first_step_operand]
    _, codes = _run_before(second, before, [*_inputs(first), scale])
    second.args = after.op_name, [codes, *_inputs(second)[1:]]
    first.graph.erase_node(first)
    yield "fuses FP8 quantising into the layer before it"


def _split_norm(norm: _Norm, second: fx.Node) -> Iterator[str]:
    place, first, residual, weight, epsilon, sums = norm
    if first.target is not _RUN or len(first.users) > 1 or weight is None:
        return
    before = _variants.get((first.args[0], before_rms_norm))
    after = _variants.get((second.args[0], after_rms_norm, epsilon))
    rows, residuals, weights = map(value_of, (first, residual, weight))
    if not before or not after or {residuals.dtype, weights.dtype} != {rows.dtype}:
        return
    if not _pays(before, after, OVERLAP_US):
        yield "leaves an RMSNorm apart, as the fused kernels are not faster"
        return
    operands = [*_inputs(first), _reshaped(residual, rows, place), weight]
    summed, weighted, mean_squares = _run_before(place, before, operands)
    (_, *operands), at = _inputs(second), after.fused.key.first_step_operand - 1
    second.args = after.op_name, [weighted, *operands[:at], mean_squares, *operands[at:]]
    # vLLM then removes the norm and the plain call, which nothing reads.
    for total in sums:
        total.replace_all_uses_with(_reshaped(summed, value_of(total), place))
    yield "fuses an RMSNorm into the layers around it"


def _reshaped(node: fx.Node, like: torch.Tensor, place: fx.Node) -> fx.Node:
    """Only the number of tokens is symbolic."""
    shape = [size if isinstance(size, int) else -1 for size in like.shape]
    with node.graph.inserting_before(place), value_of(node).fake_mode:
        reshaped = node.graph.call_function(_VIEWS[0], (node, shape))
        reshaped.meta["val"] = value_of(node).reshape(shape)
    return reshaped


def _inputs(call: fx.Node) -> list[fx.Node]:
    inputs: Any = call.args[1]
    return list(inputs)


def _pays(before: _Variant, after: _Variant, overlap_us: float) -> bool:
    """Unless a measurement says otherwise, as these kernels are in a pack only on request."""
    for size in ENGINE_SIZES:
        pairs = [(each.plain.choice_at(size), each.fused.choice_at(size)) for each in (before, after)]
        if (times := compared(pairs, size, overlap_us)) and times[0] <= times[1]:
            return False
    return True


def _run_before(place: fx.Node, variant: _Variant, inputs: list[fx.Node]) -> list[fx.Node]:
    """Add a call of the fused kernel, and return its result and its further outputs."""
    graph, arguments = place.graph, (variant.op_name, inputs, None)
    with graph.inserting_before(place), value_of(inputs[0]).fake_mode:
        call = graph.call_function(_RUN_FUSED, arguments)
        call.meta["val"] = values = _RUN_FUSED(*values_of(arguments))
        results = [graph.call_function(operator.getitem, (call, at)) for at in range(len(values))]
    for node, value in zip(results, values, strict=True):
        node.meta["val"] = value
    return results
