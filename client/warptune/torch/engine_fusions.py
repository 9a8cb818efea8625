"""Tunes the kernels with which the vLLM plug-in fuses RMSNorm and FP8 quantising."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch

from warptune.inputs.listing import Entry, Listing
from warptune.torch.tuner import TunerSource
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Request, family_of
from warptune_runtime.torch.dispatch.table import decision_for
from warptune_runtime.torch.ops.base import LayerKey, NoPlanError
from warptune_runtime.torch.ops.fused import (
    ENGINE_SIZES,
    FusedKey,
    after_rms_norm,
    before_rms_norm,
    reading_codes,
    writing_codes,
)

MakeKey = Callable[[LayerKey], FusedKey]

_ANY_EPSILON = partial(after_rms_norm, epsilon=0.0)
_PAIRS: tuple[tuple[str, MakeKey, str, MakeKey], ...] = (
    ("o_proj", before_rms_norm, "gate", _ANY_EPSILON),
    ("down_proj", before_rms_norm, "q_proj", _ANY_EPSILON),
    ("down_proj", before_rms_norm, "qkv_proj", _ANY_EPSILON),
    ("gate", writing_codes, "down_proj", reading_codes),
)
"""A layer and the next, each with how it changes. `gate` stands for one with a gated activation."""


def tune_fusions(listing: Listing, tuner: TunerSource) -> list[Decision]:
    """The listing has one rank's layers, as vLLM runs them."""
    requests: dict[FusedKey, Request] = {}
    for entry, key in _fused_layers(listing):
        request = Request(key, torch.device("meta"), {*ENGINE_SIZES}, limit=ENGINE_SIZES[-1], is_variant=True)
        requests.setdefault(key, request).callers[entry.names[0]] = entry.count
    known = len(tuner.choices)
    tuner.fetch(list(requests.values()))
    names = {key.workload: next(iter(request.callers)) for key, request in requests.items()}
    return [
        decision_for(names[family_of(each.kernel.workload)], each, True) for each in tuner.choices[known:]
    ]


def _fused_layers(listing: Listing) -> Iterator[tuple[Entry, FusedKey]]:
    def named(name: str) -> list[Entry]:
        products = (each for each in listing if each.workload.op == "matmul")
        if name == "gate":
            return [each for each in products if each.workload.gated]
        return [each for each in products if any(own.endswith(f".{name}") for own in each.names)]

    for first, make_first, second, make_second in _PAIRS:
        for before in named(first):
            for after in named(second):
                with contextlib.suppress(NoPlanError):
                    pair = (before, make_first), (after, make_second)
                    yield from [(each, make(LayerKey(family_of(each.workload)))) for each, make in pair]
