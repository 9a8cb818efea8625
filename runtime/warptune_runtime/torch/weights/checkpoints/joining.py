"""Makes one layer of experts that were quantised one projection at a time. No weight changes its value."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from warptune_runtime.torch.weights.experts import Projection
from warptune_runtime.torch.weights.matrix import QuantisedWeights
from warptune_schemas.quantisable import SCALE_BLOCK

_BY_ROW = ("codes", "scales", "zeros", "tensor_scale")


def alike(projections: Sequence[Projection]) -> list[Projection]:
    """In one format with one group size, and with any `tensor_scale` as a value for each row."""
    kinds = {each.weights.weight_dtype + " in blocks" * each.weights.in_blocks for each in projections}
    if len({kind.removeprefix("u") for kind in kinds}) > 1:
        raise ValueError(f"its experts mix {' and '.join(sorted(kinds))}, which is not supported")
    size = math.gcd(*(each.weights.group_size or 0 for each in projections)) or None
    return [Projection(_restated(weights, size, len(kinds) > 1), bias) for weights, bias in projections]


def _restated(weights: QuantisedWeights, size: int | None, has_zeros: bool) -> QuantisedWeights:
    (n, k), kind = weights.codes.shape, weights.weight_dtype
    if weights.tensor_scale is not None:
        weights = weights._replace(tensor_scale=weights.tensor_scale.reshape(1).expand(n))
    if has_zeros and weights.zeros is None:
        middle = 2 ** (int(kind[-1]) - 1)
        zeros = torch.full_like(weights.scales, middle, dtype=torch.uint8)
        weights = weights._replace(
            weight_dtype=f"u{kind}", codes=weights.codes.view(torch.uint8) + middle, zeros=zeros
        )
    if size and size != weights.group_size:
        groups = torch.arange(0, k, size, device=weights.codes.device) // (weights.group_size or k)
        zeros = None if weights.zeros is None else weights.zeros[:, groups]
        weights = weights._replace(group_size=size, scales=weights.scales[:, groups], zeros=zeros)
    return weights


def _by_rows(projections: Sequence[Projection], change: Callable[..., Any]) -> Projection:
    """Applies `change` to each kind of tensor that has a row for each output."""

    def changed(tensors: list[Any]) -> Any:
        if len({tensor is None for tensor in tensors}) > 1:
            raise ValueError("only some of its experts' projections have a bias")
        return None if tensors[0] is None else change(*tensors)

    own = {name: changed([getattr(each.weights, name) for each in projections]) for name in _BY_ROW}
    return Projection(projections[0].weights._replace(**own), changed([each.bias for each in projections]))


def halves(gate_up: Projection, is_interleaved: bool) -> tuple[Projection, Projection]:
    rows = len(gate_up.weights.codes) // 2
    if gate_up.weights.in_blocks and (is_interleaved or rows % SCALE_BLOCK):
        raise ValueError("a block has both gating and gated rows; widen_activations=True can run it")
    return (
        _by_rows([gate_up], lambda tensor: tensor[::2] if is_interleaved else tensor.chunk(2)[0]),
        _by_rows([gate_up], lambda tensor: tensor[1::2] if is_interleaved else tensor.chunk(2)[1]),
    )


def joined(gate: Projection, up: Projection, down: Projection) -> tuple[Projection, Projection]:
    """One expert's `gate_up` and `down`."""
    first, second = gate.weights.order, up.weights.order
    if (first is None) != (second is None) or (first is not None and not torch.equal(first, second)):
        raise ValueError("an expert's gating and gated projections have different g_idx")
    if (order := down.weights.order) is not None:
        gate, up = (_by_rows([each], lambda tensor: tensor[order.long()]) for each in (gate, up))
    if down.weights.in_blocks and (extra := -len(gate.weights.codes) % SCALE_BLOCK):
        # The gated rows must start a block. Features whose weights are all zero add nothing.
        gate, up = (_padded(each, (0, 0, 0, extra)) for each in (gate, up))
        down = _padded(down, (0, extra, 0, 0))
    return _by_rows([gate, up], lambda *tensors: torch.cat(tensors)), down


def _padded(projection: Projection, margins: tuple[int, int, int, int]) -> Projection:
    weights, bias = projection
    codes = functional.pad(weights.codes.view(torch.uint8), margins).view(weights.codes.dtype)
    return Projection(
        weights._replace(codes=codes), None if bias is None else functional.pad(bias, margins[2:])
    )
