"""Lets a convolution read in place what nearest upsampling would copy, where that is measured to pay."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.passes.effects import arguments_of, nothing_writes
from warptune_runtime.torch.passes.gradients import Planned
from warptune_runtime.torch.passes.graph import is_plain_inference, only_user, value_of
from warptune_runtime.torch.passes.match import Match, Resolver
from warptune_runtime.torch.passes.variants import Variant, Variants

_NAME = "upsampling"
_COPIES = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_LARGEST_FACTOR = 8
"""PyTorch multiplies an index by the rounded inverse, which for some larger factors picks another pixel."""


class _Candidate(NamedTuple):
    match: Match
    call: Conv
    """The match's call, on the input of the upsampling."""
    apart: Planned
    in_place: Planned

    @property
    def variant(self) -> Variant:
        return Variant(self.match.name, self.in_place.plan.key, self.in_place.plan.size, self.apart.route)


def read_upsampling_in_place(matches: Sequence[Match], resolver: Resolver, variants: Variants) -> None:
    """Change the matches of a graph of fixed sizes. The compiler then drops the upsampling as dead code."""
    table = resolver.table
    with table.surveying() as survey:
        found = [each for match in matches if (each := _candidate(match, resolver))]
        found = [each for each in found if variants.takes_all or _time_us(variants.pair(each.variant)[0])]
        for each in found:
            survey.request(each.in_place.call, each.in_place.plan, True, each.match.name)
    table.fetch(survey)
    for each in found:
        apart, in_place = variants.pair(each.variant)
        if not in_place or not in_place.wins(each.variant.size):
            continue
        times = None
        if not variants.takes_all and (own_us := _time_us(in_place)):
            x = each.apart.call.x
            # Whatever kernel upsamples has at least to write its result.
            write_us = table.sources[-1].write_us(x.numel() * x.element_size(), x.device)
            times = _time_us(apart) + write_us, own_us
        if variants.pays(each.match.name, _NAME, times):
            each.match.call = each.call
            variants.keep(each.variant, _NAME)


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
