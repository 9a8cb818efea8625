"""Sub-byte values in int32 words: along the last axis, lowest bits first, spare bits zero."""

import operator
import sys
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from warptune.runtime.memory import is_torch
from warptune_schemas import dtypes

Array = TypeVar("Array")


def pack(values: Array, dtype: str) -> Array:
    """Pack whole numbers of shape [..., k] as `int4`, `uint4` or `int1` into int32 words.

    Takes a NumPy array or a PyTorch tensor and returns the same kind, on the same device.
    """
    dtype = _subbyte(dtype)
    bits = dtypes.BITS[dtype]
    array = _to_numpy(values, "values")
    _check_range(array, dtype)
    length = array.shape[-1]
    padded = np.zeros((*array.shape[:-1], dtypes.storage_length(dtype, length) * 32 // bits), np.uint8)
    padded[..., :length] = array.astype(np.int8).view(np.uint8) & (2**bits - 1)
    if bits == 1:
        octets = np.packbits(padded, axis=-1, bitorder="little")
    else:
        octets = padded[..., 0::2] | padded[..., 1::2] << np.uint8(4)
    return _like(values, octets.view("<i4"))


def unpack(words: Array, dtype: str, k: int | None = None) -> Array:
    """Undo `pack`, giving int8 values. `k` drops the spare bits of the last word."""
    dtype = _subbyte(dtype)
    array = _to_numpy(words, "words")
    if array.dtype not in (np.int32, np.uint32):
        raise ValueError(f"words must be int32, not {array.dtype}")
    count = array.shape[-1]
    if k is not None and (operator.index(k) < 0 or dtypes.storage_length(dtype, k) != count):
        raise ValueError(f"k = {k} does not fit rows of {count} words of {dtype}")
    octets = np.ascontiguousarray(array).view(np.uint8)
    if dtype == "int1":
        values = np.unpackbits(octets, axis=-1, bitorder="little").view(np.int8)
    else:
        nibbles = np.stack([octets & 15, octets >> 4], axis=-1)
        values = nibbles.reshape(*array.shape[:-1], count * 8).view(np.int8)
        if dtype == "int4":
            values = (values ^ 8) - 8
    return _like(words, np.ascontiguousarray(values[..., :k]))


def _subbyte(dtype: str) -> str:
    name = dtypes.canonical_dtype(str(dtype))
    if name not in dtypes.BITS or not dtypes.is_subbyte(name):
        raise ValueError(f"dtype must be int4, uint4 or int1, not {dtype!r:.40}")
    return name


def _check_range(array: NDArray[Any], dtype: str) -> None:
    if not np.can_cast(array.dtype, np.float64):
        raise ValueError(f"values must be whole numbers, not {array.dtype}")
    low, high = dtypes.INTEGER_RANGE[dtype]
    if array.dtype.kind in "biu":
        fits = (array >= low) & (array <= high)
    else:
        fits = np.isin(array.astype(np.float64), np.arange(low, high + 1))
    if not fits.all():
        index = [int(i) for i in np.unravel_index(fits.argmin(), fits.shape)]
        raise ValueError(
            f"values{index} is {array[tuple(index)]}, out of range: "
            f"{dtype} holds whole numbers from {low} to {high}"
        )


def _to_numpy(value: Any, name: str) -> NDArray[Any]:
    if is_torch(value):
        value = value.detach().cpu()
        # NumPy has no bfloat16 or fp8 of its own.
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    array = np.asarray(value)
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis")
    return array


def _like(model: Array, array: NDArray[Any]) -> Array:
    if is_torch(model):
        return cast(Array, sys.modules["torch"].from_numpy(array).to(cast(Any, model).device))
    return cast(Array, array)
