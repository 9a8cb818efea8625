"""Runs torchao's layers that quantise their input to fp8 or int8 at each call.

A kernel reads their codes and scales where they lie, so a graph can hold it and sees any later write to them.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    dtype_name,
    fixed,
    is_like,
    is_vector,
)
from warptune_runtime.torch.ops.linear import Linear

_CODES = {"Float8Tensor": torch.float8_e4m3fn, "Int8Tensor": torch.int8}
_OF_STATIC_INPUTS = ("act_quant_scale", "act_quant_zero_point", "act_pre_scale")


def is_torchao(weight: object) -> bool:
    return type(weight).__module__.startswith("torchao.")


def is_dynamic(weight: Any) -> bool:
    return type(weight).__name__ in _CODES and is_torchao(weight) and weight.act_quant_kwargs is not None


def stays(weight: Tensor, cause: object) -> str:
    return f"torchao's {type(weight).__name__} stays: {cause}"


def unwrapped(call: Call) -> Call:
    """Returns the call on the plain tensors inside its weights, or the same call if they are of another kind.

    Raises `NoPlanError` if the layer stays with torchao.
    """
    if isinstance(call, Linear) and not call.is_kn and all(map(is_dynamic, call.weights)):
        return on_codes(call)
    return call


def on_codes(call: Linear) -> Linear:
    """The same, for a call whose weights are all known to be dynamic."""
    weights: tuple[Any, ...] = call.weights
    formats = tuple(map(format_of, weights, call.biases))
    for weight, bias in zip(weights, call.biases, strict=True):
        if not is_like(weight, call.x):
            raise NoPlanError(stays(weight, "it and its input differ in dtype or device"))
        if bias is not None and not is_vector(bias, weight.qdata.shape[0], call.x):
            raise NoPlanError(MISMATCHED)
    return call._replace(
        weights=tuple(each.qdata for each in weights),
        scales=tuple(each.scale.float().flatten() for each in weights),
        formats=formats,
        originals=weights,
    )


def format_of(weight: Any, bias: Tensor | None) -> str:
    """Returns the fields of the layer's workload but m, as JSON. Raises `NoPlanError` if it stays."""
    if cause := _fault_of_weights(weight) or _fault_of_inputs(weight):
        raise NoPlanError(stays(weight, cause))
    scale = "tensor_scale" if weight.scale.numel() == 1 else "scale"
    return _format(fixed(weight.qdata.shape), weight.qdata.dtype, weight.dtype, scale, bias is not None)


@functools.cache
def _format(
    shape: tuple[int, ...], codes: torch.dtype, dtype: torch.dtype, scale: str, has_bias: bool
) -> str:
    (n, k), name = shape, dtype_name(dtype)
    types = {"dtype": dtype_name(codes), "quantise_from": name, "out_dtype": name}
    return json.dumps({"op": "matmul", "n": n, "k": k, **types, "epilogue": [scale] + ["bias"] * has_bias})


def _fault_of_weights(weight: Any) -> str | None:
    codes, wanted = weight.qdata, _CODES[type(weight).__name__]
    if weight.dtype not in (torch.float16, torch.bfloat16):
        return f"its activations are {weight.dtype}, and the kernels take float16 or bfloat16"
    if codes.dtype != wanted:
        return f"its codes are {codes.dtype}, and the kernels take {wanted}"
    if codes.dim() != 2 or not codes.is_contiguous():
        return "its codes are not a row-major matrix"
    if weight.scale.numel() != 1 and weight.scale.shape != (codes.shape[0], 1):
        return "its scales are for groups or blocks, and not for whole rows"
    return None


def _fault_of_inputs(weight: Any) -> str | None:
    how, is_fp8 = weight.act_quant_kwargs, weight.qdata.dtype != torch.int8
    extent = type(how.granularity).__name__
    if any(getattr(weight, name, None) is not None for name in _OF_STATIC_INPUTS):
        return "it has calibrated scales for its activations"
    # A float keeps its precision under a finer scale, so in fp8 a row's own scale can stand for the tensor's.
    if not (how.granularity.dim == -1 if extent == "PerRow" else is_fp8 and extent == "PerTensor"):
        return f"its activations are scaled by {how.granularity}, and the kernels scale each row"
    if is_fp8:
        if how.float8_dtype != weight.qdata.dtype:
            return f"its activations become {how.float8_dtype}, and the kernels take {weight.qdata.dtype}"
        if how.hp_value_lb is not None or how.hp_value_ub is not None:
            return "it bounds the scales of its activations"
    elif how.mapping_type.name != "SYMMETRIC":
        return f"its activations are {how.mapping_type.name}, and the kernels' are SYMMETRIC"
    elif getattr(how, "reduce_range", False):
        return "its activations have a reduced range"
    return None
