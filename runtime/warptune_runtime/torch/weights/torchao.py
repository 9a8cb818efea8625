"""Runs torchao's weight-only layers on kernels. It reads their attributes, without importing torchao.

torchao's tensor stays the layer's weight. A copy in the kernels' layout is made again after any write to it.
"""

import json
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.weights.checkpoints.codes import check_group, integers
from warptune_runtime.torch.weights.linear import linear_operands
from warptune_runtime.torch.weights.matrix import QuantisedWeights
from warptune_runtime.torch.weights.torchao_dynamic import format_of, is_dynamic, on_codes, stays
from warptune_runtime.torch.weights.torchao_dynamic import is_torchao as is_torchao

IN_A_GRAPH = "torchao's weight-only layers stay in a graph, which would not notice a change to their weights"
_PLAIN_CODES = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
_FLOAT_OFFSETS = ("Int4Tensor", "Int4TilePackedTo4dTensor", "Int4OpaqueTensor")
_IN_4_BITS = ("torch.int1", "torch.int2", "torch.int3", "torch.int4")
_OFFSETS = "adds a floating-point offset to each group, and the kernels take only whole zero points"
_ON_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "act_pre_scale")


_stamps: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def _stamp(tensor: Tensor | None) -> object:
    """A value that stays equal for as long as the tensor's contents do. Its version would miss `.data`."""
    if tensor is None:
        return None
    storage = tensor.untyped_storage()
    if not private.is_unwritten(tensor) or storage not in _stamps:
        try:
            private.watch_for_writes(tensor)
        except RuntimeError:
            raise NoPlanError(
                "torchao's weights are in shared or mapped memory, where writes go unseen"
            ) from None
        _stamps[storage] = object()
    return _stamps[storage], tensor.storage_offset(), tensor.shape, tensor.stride()


class _Prepared(NamedTuple):
    state: object
    fields: dict[str, Any]
    weight: Tensor | str
    """Or the reason why the layer stays with torchao."""


class PreparedWeight:
    """One layer's weight in the kernels' layout."""

    def __init__(self) -> None:
        self._latest: _Prepared | None = None
        self._formats: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PreparedWeight, ()

    def call(self, x: Tensor, weight: Any, bias: Tensor | None) -> Linear:
        """Raises `NoPlanError` if the layer stays with torchao."""
        if is_dynamic(weight):
            return on_codes(Linear(x, (weight,), (bias,)))
        _check_kind(weight)
        if x.dtype != weight.dtype or x.device != weight.device or private.autocast_enabled():
            raise NoPlanError(
                "torchao's weights and their input differ in dtype or device, or autocast is on"
            )
        if private.dispatch_mode_count() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise NoPlanError(IN_A_GRAPH)
        if self._latest is None or self._latest.state != _state_of(weight, bias):
            self._latest = _prepare(weight, bias)
            self._formats = (json.dumps(self._latest.fields),)
        if isinstance(prepared := self._latest.weight, str):
            raise NoPlanError(prepared)
        return Linear(x, (prepared,), (bias,), formats=self._formats, originals=(weight,))


def _state_of(weight: Any, bias: Tensor | None) -> object:
    stamps = map(_stamp, (weight.qdata, weight.scale, weight.zero_point))
    return (
        *stamps,
        weight.dtype,
        tuple(weight.block_size),
        getattr(weight, "target_dtype", None),
        bias is None,
    )


def _prepare(weight: Any, bias: Tensor | None) -> _Prepared:
    try:
        with torch.no_grad():
            fields, operands = linear_operands(_read(weight), bias, weight.dtype)
    except ValueError as error:
        return _Prepared(_state_of(weight, bias), {}, stays(weight, error))
    assert operands["prepared"] is not None
    # Some ops ask for write access in order to read, so the stamps are taken afterwards.
    return _Prepared(_state_of(weight, bias), fields, operands["prepared"])


def fields_of(weight: Any, bias: Tensor | None) -> dict[str, Any] | None:
    """Those of the layer's workload but m, or None if it stays with torchao."""
    try:
        if is_dynamic(weight):
            return dict(json.loads(format_of(weight, bias)))
        _check_kind(weight)
        return _prepare(weight, bias).fields or None
    except NoPlanError:
        return None


def _check_kind(weight: Any) -> None:
    kind = type(weight).__name__
    if kind in _FLOAT_OFFSETS:
        cause = f"it {_OFFSETS}; IntxWeightOnlyConfig(torch.int4) has those"
    elif kind not in _PLAIN_CODES:
        cause = f"only {' and '.join(_PLAIN_CODES)} are taken over, and Float8Tensor with dynamic activations"
    elif any(getattr(weight, name, None) is not None for name in _ON_ACTIVATIONS):
        cause = "it quantises or scales its activations too"
    elif weight.dtype not in (torch.float16, torch.bfloat16):
        cause = f"its activations are {weight.dtype}, and the kernels take float16 or bfloat16"
    elif weight.device.type not in ("cpu", "cuda"):
        cause = f"it is on {weight.device.type}"
    else:
        return
    raise NoPlanError(stays(weight, cause))


def _read(weight: Any) -> QuantisedWeights:
    (n, k), (height, width) = weight.shape, weight.block_size
    bits = 4 if str(getattr(weight, "target_dtype", None)) in _IN_4_BITS else 8

    def by_row(values: Tensor) -> Tensor:
        return values.reshape(n // height, -1).repeat_interleave(height, dim=0)

    def unsigned(values: Tensor) -> Tensor:
        return values.to(torch.int8).view(torch.uint8) + (1 << bits - 1)

    zeros = weight.zero_point
    if zeros is not None and not torch.equal(zeros, zeros.to(torch.int8).to(zeros.dtype)):
        raise ValueError(f"it {_OFFSETS}")
    size, zeros = (
        None if width == k else check_group(width),
        None if zeros is None else unsigned(by_row(zeros)),
    )
    return integers(bits, size, unsigned(weight.qdata), by_row(weight.scale), zeros)
