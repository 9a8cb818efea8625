"""Joins projections that were quantised one at a time into one expert. No weight changes its value."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from warptune_runtime.torch.weights.checkpoints.formats import Format
from warptune_runtime.torch.weights.experts import Projection
from warptune_runtime.torch.weights.matrix import QuantisedWeights
from warptune_schemas.quantisable import SCALE_BLOCK

_BY_ROW = ("codes", "scales", "zeros", "tensor_scale")


class Common(NamedTuple):
    """The one format in which a kernel takes all of a layer's projections."""

    group_size: int | None
    has_zeros: bool

    @classmethod
    def of(cls, formats: Collection[tuple[Format, int]]) -> "Common":
        """Takes each projection's format and its number of inputs."""
        kinds = {_kind(each) for each, _ in formats}
        if len({kind.removeprefix("u") for kind in kinds}) > 1:
            raise ValueError(f"its experts mix {' and '.join(sorted(kinds))}, which is not supported")
        is_fixed = any(each.in_blocks or each.weight_dtype.endswith("fp4") for each, _ in formats)
        size = math.gcd(*((each.group_size if is_fixed else each.group_in(k)) or 0 for each, k in formats))
        return cls(size or None, any(kind.startswith("u") for kind in kinds))

    def restate(self, weights: QuantisedWeights) -> QuantisedWeights:
        """Also gives any `tensor_scale` a value for each row."""
        (n, k), kind, size = weights.codes.shape, weights.weight_dtype, self.group_size
        if weights.tensor_scale is not None:
            weights = weights._replace(tensor_scale=weights.tensor_scale.reshape(1).expand(n))
        if self.has_zeros and weights.zeros is None:
            middle = 2 ** (int(kind[-1]) - 1)
            zeros = torch.full_like(weights.scales, middle, dtype=torch.uint8)
            weights = weights._replace(
                weight_dtype=f"u{kind}", codes=weights.codes.view(torch.uint8) + middle, zeros=zeros
            )
        if size and size != weights.group_size:
            groups = torch.arange(0, k, size, device=weights.codes.device) // (weights.group_size or k)
            own_zeros = None if weights.zeros is None else weights.zeros[:, groups]
            weights = weights._replace(group_size=size, scales=weights.scales[:, groups], zeros=own_zeros)
        return weights


def _kind(form: Format) -> str:
    if form.in_rows:
        return f"{form.weight_dtype} with {'fixed' if form.input_scale else 'dynamic'} input scales"
    return form.weight_dtype + " in blocks" * form.in_blocks


def _by_rows(projections: Sequence[Projection], change: Callable[..., torch.Tensor]) -> Projection:
    """Applies `change` to each kind of tensor that has a row for each output."""

    def changed(tensors: list[torch.Tensor | None]) -> torch.Tensor | None:
        if len({tensor is None for tensor in tensors}) > 1:
            raise ValueError("only some of its experts' projections have a bias")
        return None if tensors[0] is None else change(*tensors)

    own: dict[str, Any] = {
        name: changed([getattr(each.weights, name) for each in projections]) for name in _BY_ROW
    }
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
    """Returns one expert's `gate_up` and `down`."""
    first, second = gate.weights.order, up.weights.order
    if first is not second and (first is None or second is None or not torch.equal(first, second)):
        raise ValueError("an expert's gating and gated projections have different g_idx")
    gate, up = _in_order(gate, down), _in_order(up, down)
    if down.weights.in_blocks and (extra := -len(gate.weights.codes) % SCALE_BLOCK):
        # The gated rows must start a block. Features whose weights are all zero add nothing.
        gate, up = (_padded(each, (0, 0, 0, extra)) for each in (gate, up))
        down = _padded(down, (0, extra, 0, 0))
    weights, bias = _by_rows([gate, up], lambda *tensors: torch.cat(tensors))
    if weights.input_scale is not None and up.weights.input_scale is not None:
        # They share an input, so calibration gives them one scale. If not, the larger clips neither's range.
        weights = weights._replace(input_scale=weights.input_scale.maximum(up.weights.input_scale))
    return Projection(weights, bias), down


def _padded(projection: Projection, margins: tuple[int, int, int, int]) -> Projection:
    weights, bias = projection
    codes = functional.pad(weights.codes.view(torch.uint8), margins).view(weights.codes.dtype)
    return Projection(
        weights._replace(codes=codes), None if bias is None else functional.pad(bias, margins[2:])
    )


def ungated(up: Projection, down: Projection) -> tuple[Projection, Projection]:
    """Returns the two projections of an expert that has no gate."""
    return _in_order(up, down), down


def _in_order(projection: Projection, down: Projection) -> Projection:
    """With its outputs in the order in which `down` holds its inputs."""
    order = down.weights.order
    return projection if order is None else _by_rows([projection], lambda tensor: tensor[order.long()])
