"""Sub-byte values in int32 words: along the last axis, lowest bits first, spare bits zero."""

import operator
import sys
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from warptune_runtime.memory import is_torch
from warptune_runtime.reference import draws
from warptune_schemas import dtypes

Array = TypeVar("Array")


def pack(values: Array, dtype: str) -> Array:
    """Pack whole numbers of shape [..., k] as `int4`, `uint4` or `int1` into int32 words.

    Takes a NumPy array or a PyTorch tensor and returns the same kind, on the same device.
    """
    dtype = _subbyte(dtype)
    array = _to_numpy(values, "values")
    _check_range(array, dtype)
    return _like(values, draws.pack(array, dtype))


def unpack(words: Array, dtype: str, k: int | None = None) -> Array:
    """Undo `pack`, giving int8 values. `k` drops the spare bits of the last word."""
    dtype = _subbyte(dtype)
    array = _to_numpy(words, "words")
    if array.dtype not in (np.int32, np.uint32):
        raise ValueError(f"words must be int32, not {array.dtype}")
    count = array.shape[-1]
    if k is not None and (operator.index(k) < 0 or dtypes.storage_length(dtype, k) != count):
        raise ValueError(f"k = {k} does not fit rows of {count} words of {dtype}")
    values = draws.unpack(array, dtype, count * 32 // dtypes.BITS[dtype] if k is None else k)
    return _like(words, np.ascontiguousarray(values))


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
