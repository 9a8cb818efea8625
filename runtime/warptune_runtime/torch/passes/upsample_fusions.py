"""Lets a convolution read in place what nearest upsampling would copy, where that is measured to pay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.dispatch.table import KernelTable, decision_for
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.passes.effects import arguments_of, nothing_writes
from warptune_runtime.torch.passes.fusions import takes_every_fusion
from warptune_runtime.torch.passes.gradients import Planned
from warptune_runtime.torch.passes.graph import is_plain_inference, only_user, value_of
from warptune_runtime.torch.passes.match import Match, Resolver

_COPIES = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_LARGEST_FACTOR = 8
"""PyTorch multiplies an index by the rounded inverse, which for some larger factors picks another pixel."""


class _Candidate(NamedTuple):
    match: Match
    call: Conv
    """The match's call, on the input of the upsampling."""
    apart: Planned
    in_place: Planned


def read_upsampling_in_place(
    matches: Sequence[Match], resolver: Resolver, decisions: Sequence[Decision], min_speedup: float
) -> tuple[list[Decision], list[Choice]]:
    """Change the matches of a graph of fixed sizes. The compiler then drops the upsampling as dead code.

    Returns the decisions as they now stand, and the plain kernels, by which a pack finds the same layers.
    """
    table = resolver.table
    takes_all = takes_every_fusion(table, min_speedup)
    with table.surveying() as survey:
        found = [each for match in matches if (each := _candidate(match, resolver))]
        found = [each for each in found if takes_all or _time_us(_choice(table, each.apart))]
        for each in found:
            survey.request(each.in_place.call, each.in_place.plan, True, each.match.name)
    table.fetch(survey)
    amended, plain = list(decisions), []
    for each in found:
        apart, in_place = _choice(table, each.apart), _choice(table, each.in_place)
        if not in_place or not in_place.wins(each.in_place.plan.size):
            continue
        pays, remark = True, "reads its input upsampled"
        if not takes_all:
            x = each.apart.call.x
            # Whatever kernel upsamples has at least to write its result.
            apart_us = _time_us(apart) + table.sources[-1].write_us(x.numel() * x.element_size(), x.device)
            pays = 0 < min_speedup * (own_us := _time_us(in_place)) < apart_us
            remark = f"{own_us:.1f} us with its upsampling read in place, and {apart_us:.1f} us without"
        if pays:
            each.match.call = each.call
            plain += [apart] if apart else []
        for at, decision in enumerate(amended):
            if decision.name == each.match.name and decision.workload == (apart and apart.kernel.workload):
                own = decision_for(decision.name, in_place) if pays else decision
                amended[at] = replace(own, reason=f"{own.reason}; {remark}")
    return amended, plain


def _choice(table: KernelTable, layer: Planned) -> Choice | None:
    return table.route(layer.plan.key, layer.route.device).choice_at(layer.plan.size)


def _time_us(choice: Choice | None) -> float:
    """Of the kernel, or of PyTorch if that keeps the layer. 0 if it was not timed at this size."""
    if not choice or not choice.is_exact:
        return 0.0
    own_us = choice.kernel.record.latency_us or 0.0
    return own_us if choice.spans else own_us * (choice.speedup or 0.0)


def _candidate(match: Match, resolver: Resolver) -> _Candidate | None:
    takes_it = isinstance(match.call, Conv) and is_plain_inference(value_of(match.nodes[-1]))
    if not takes_it or (found := _upsampled(match.call.x, match.nodes[0])) is None:
        return None
    call = match.call._replace(x=found[0], upsample=found[1])
    try:
        apart, in_place = (Planned(*resolver.resolve(each)) for each in (match, replace(match, call=call)))
    except NoPlanError:
        return None
    return _Candidate(match, call, apart, in_place) if apart.plan.size else None


def _upsampled(x: fx.Node, conv: fx.Node) -> tuple[fx.Node, tuple[int, ...]] | None:
    """The tensor of which `x` only repeats the pixels, and the factors. Only `conv` may read the copies."""
    chain, factors = [conv], None
    while only_user(x) is chain[-1] and (_is_copy(x) or (not factors and (factors := _factors(x)))):
        chain.append(x)
        x = arguments_of(x)["input"] if x.target is functional.interpolate else x.all_input_nodes[0]
        # Some models upsample in float32, and autocast does so for them.
        if factors and value_of(x).dtype == value_of(conv).dtype:
            is_exact = all(value_of(each).dtype in (value_of(x).dtype, torch.float32) for each in chain)
            return (x, factors) if is_exact and nothing_writes(chain[-1], conv, ()) else None
    return None


def _is_copy(node: fx.Node) -> bool:
    if node.op != "call_method" or node.target not in _COPIES:
        return False
    result, source = value_of(node), value_of(node.args[0])
    return isinstance(result, Tensor) and result.device == source.device


def _factors(node: fx.Node) -> tuple[int, ...] | None:
    """For each side, if the node is a nearest upsampling by whole numbers."""
    if node.target is not functional.interpolate:
        return None
    given = arguments_of(node)
    sides = zip(value_of(node).shape[2:], value_of(given["input"]).shape[2:], strict=True)
    ratios = tuple(after / max(1, before) for after, before in sides)
    scale = given["scale_factor"] or ratios
    scales = tuple(scale) if isinstance(scale, Sequence) else (scale,) * len(ratios)
    is_whole = scales == ratios and all(each.is_integer() for each in ratios)
    if given["mode"] not in ("nearest", "nearest-exact") or not is_whole:
        return None
    return tuple(map(int, ratios)) if 1 < max(ratios) <= _LARGEST_FACTOR else None
