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

from warptune_runtime.torch.dispatch.custom_op import callee_named
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.frontends.vllm.kernels import Kernels, checksum
from warptune_runtime.torch.ops.base import LayerKey, NoPlanError
from warptune_runtime.torch.ops.fused import (
    ENGINE_SIZES,
    after_rms_norm,
    before_rms_norm,
    reading_codes,
    writing_codes,
)
from warptune_runtime.torch.passes.fusions import OVERLAP_US, compared
from warptune_runtime.torch.passes.graph import only_user, value_of, values_of

logger = init_logger("vllm.warptune")

_NORM = "vllm_ir.fused_add_rms_norm.default"
_RUN, _RUN_FUSED = torch.ops.warptune.run.default, torch.ops.warptune.run_fused.default


class _Variant(NamedTuple):
    plain: Route
    fused: Route
    op_name: str


_variants: dict[tuple[object, ...], _Variant] = {}
"""By the plain layer's op name, the function that makes the fused key, and its other arguments."""


def add_fusions(model: nn.Module, op_names: set[str], kernels: Kernels, compilation: Any) -> None:
    """`op_names` are those of the model's linear layers, and `compilation` is vLLM's config of that name."""
    epsilons = {each.variance_epsilon for each in model.modules() if hasattr(each, "variance_epsilon")}
    ways: list[tuple[Any, ...]] = [(before_rms_norm,), (writing_codes,), (reading_codes,)]
    ways += [(after_rms_norm, epsilon) for epsilon in epsilons]
    found: dict[tuple[object, ...], _Variant] = {}
    for name in op_names:
        plain = _route(name, kernels)
        for make, *arguments in ways:
            with contextlib.suppress(NoPlanError):
                if kernels.has(key := make(plain.key, *arguments)):
                    fused = kernels.op_name(key, overlaps=True)
                    found[name, make, *arguments] = _Variant(plain, _route(fused, kernels), fused)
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


def _route(op_name: str, kernels: Kernels) -> Route:
    route = callee_named(op_name, kernels.device)
    assert isinstance(route, Route)
    return route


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
    elif x.target is operator.getitem and x.args[1] == 0 and only_user(x):
        norm = x.all_input_nodes[0]
        is_only_reader = [user.args[1:] for user in norm.users].count((0,)) == 1
        if str(norm.target) == _NORM and not norm.kwargs and is_only_reader:
            yield from _split_norm(norm, second)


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
    scale = _inputs(second)[_first_step_operand(after.fused.key)]
    _, codes = _run_before(second, before, [*_inputs(first), scale])
    second.args = after.op_name, [codes, *_inputs(second)[1:]]
    first.graph.erase_node(first)
    yield "fuses FP8 quantising into the layer before it"


def _split_norm(norm: fx.Node, second: fx.Node) -> Iterator[str]:
    arguments: Sequence[Any] = norm.args
    first, residual, weight, epsilon, *variance_size = arguments
    if first.target is not _RUN or len(first.users) > 1 or weight is None or any(variance_size):
        return
    before = _variants.get((first.args[0], before_rms_norm))
    after = _variants.get((second.args[0], after_rms_norm, epsilon))
    rows, residuals, weights = values_of([first, residual, weight])
    if not before or not after or {residuals.dtype, weights.dtype} != {rows.dtype}:
        return
    if not _pays(before, after, OVERLAP_US):
        yield "leaves an RMSNorm apart, as the fused kernels are not faster"
        return
    summed, weighted, mean_squares = _run_before(norm, before, [*_inputs(first), residual, weight])
    (_, *operands), at = _inputs(second), _first_step_operand(after.fused.key) - 1
    second.args = after.op_name, [weighted, *operands[:at], mean_squares, *operands[at:]]
    for user in list(norm.users):
        user.replace_all_uses_with(summed)
        norm.graph.erase_node(user)
    for node in (norm, first):
        node.graph.erase_node(node)
    yield "fuses an RMSNorm into the layers around it"


def _inputs(call: fx.Node) -> list[fx.Node]:
    inputs: Any = call.args[1]
    return list(inputs)


def _first_step_operand(key: LayerKey) -> int:
    return len(key.workload.inputs) - len(key.workload.step_arguments)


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
