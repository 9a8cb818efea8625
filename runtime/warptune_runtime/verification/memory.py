"""The memory of a GPU or of the processor, by raw addresses, as the runtime may have no framework."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from warptune_runtime.dlpack import DLTensor
from warptune_runtime.driver import call, query
from warptune_runtime.library import ffi
from warptune_runtime.reference.draws import Array

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_ON_HOST, _ON_DEVICE = 1, 2


class Memory(Protocol):
    """Every call takes effect after the calls and the launches before it."""

    dlpack_device: tuple[int, int]

    def allocated(self, size: int) -> AbstractContextManager[int]:
        """An address that is aligned for any kernel."""

    def fill(self, address: int, size: int, byte: int) -> None: ...

    def write(self, address: int, array: Array) -> None:
        """`array` is contiguous."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def read(self, address: int, size: int, count: int = 1, pitch: int = 0) -> Array:
        """`count` runs of `size` bytes, which start `pitch` bytes apart."""


class HostMemory:
    dlpack_device = _DLPACK_CPU, 0

    @contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        block = np.empty(size + 64, np.uint8)
        yield block.ctypes.data + -block.ctypes.data % 64

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def write(self, address: int, array: Array) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def read(self, address: int, size: int, count: int = 1, pitch: int = 0) -> Array:
        whole = (ctypes.c_char * ((count - 1) * pitch + size)).from_address(address)
        return np.ndarray((count, size), np.uint8, memoryview(whole), strides=(pitch, 1)).copy()


_COPY_END = "x", "y", "kind", "host", "device", "array", "pitch"


class _Copy2d(ctypes.Structure):
    """The driver's `CUDA_MEMCPY2D`. Its two enums are padded to 64 bits."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (*(f"{end}_{part}" for end in ("from", "to") for part in _COPY_END), "width", "height")
    )


class GpuMemory:
    """It works on the default stream, as a library does that is called from no framework."""

    def __init__(self, ordinal: int) -> None:
        self.dlpack_device = _DLPACK_CUDA, ordinal
        call("cuInit", 0)
        call("cuCtxSetCurrent", query("cuDevicePrimaryCtxRetain", query("cuDeviceGet", ordinal)))

    @contextmanager
    def allocated(self, size: int) -> Iterator[int]:
        address = query("cuMemAlloc_v2", size)
        try:
            yield address
        finally:
            call("cuMemFree_v2", address)

    def fill(self, address: int, size: int, byte: int) -> None:
        call("cuMemsetD8_v2", address, byte, size)

    def write(self, address: int, array: Array) -> None:
        call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoD_v2", target, source, size)

    def read(self, address: int, size: int, count: int = 1, pitch: int = 0) -> Array:
        runs = np.empty((count, size), np.uint8)
        call("cuCtxSynchronize")
        if count == 1:
            call("cuMemcpyDtoH_v2", runs.ctypes.data, address, size)
            return runs
        source = {"from_kind": _ON_DEVICE, "from_device": address, "from_pitch": pitch}
        target = {"to_kind": _ON_HOST, "to_host": runs.ctypes.data, "to_pitch": size}
        call("cuMemcpy2D_v2", ctypes.byref(_Copy2d(**source, **target, width=size, height=count)))
        return runs


class _ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (("tensor", DLTensor), ("owner", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_described: list[_ManagedTensor] = []
"""TVM-FFI reads a description until its tensor is collected, and this process is short-lived."""


def tensor_at(memory: Memory, address: int, dtype: str, shape: Sequence[int]) -> Any:
    kind, extents = ffi().dtype(dtype), (ctypes.c_int64 * len(shape))(*shape)
    tensor = DLTensor(address, memory.dlpack_device, len(shape), kind.type_code, kind.bits, 1, extents)
    _described.append(_ManagedTensor(tensor))
    return ffi().from_dlpack(_new_capsule(ctypes.addressof(_described[-1]), b"dltensor", None))
