"""Calling a built library on raw device addresses, through the TVM-FFI C ABI."""

import _ctypes
import ctypes
import math
from collections.abc import Mapping, Sequence
from functools import cache
from types import TracebackType
from typing import Self

import tvm_ffi

from warptune_runtime.dlpack import DLTensor
from warptune_schemas.dtypes import BITS
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda import toolchain
from warptune_tuner.kernels.cuda.table import DLPACK_CODES
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.cuda.gpu import Gpu

_CUDA, _INTEGER, _TENSOR_POINTER = 2, 1, 7


class _Value(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int64), ("content", ctypes.c_uint64))


@cache
def _ffi() -> ctypes.CDLL:
    return ctypes.CDLL(str(toolchain.ffi_folder() / "lib" / "libtvm_ffi.so"), ctypes.RTLD_GLOBAL)


def _raise_if(status: int) -> None:
    if status:
        # tvm_ffi holds the message, and raises it when one of its own calls fails.
        tvm_ffi.Function.__from_extern_c__(ctypes.cast(_FAIL, ctypes.c_void_p).value)()  # type: ignore[arg-type]


_FAIL = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: -1)


class Library:
    """Unloaded on leaving its `with` block, as a process measures thousands."""

    def __init__(self, gpu: Gpu, built: Built, workload: Workload, m: int) -> None:
        self._gpu = gpu
        _ffi().TVMFFIEnvSetStream(_CUDA, gpu.ordinal, ctypes.c_void_p(gpu.stream), None)
        self._library = ctypes.CDLL(str(built.library))
        self._described = (*workload.inputs, workload.output)
        described = [(argument.dtype, argument.shape_at(m)) for argument in self._described]
        self._tensors = [
            DLTensor(
                0,
                (_CUDA, gpu.ordinal),
                len(shape),
                DLPACK_CODES[dtype],
                BITS[dtype],
                1,
                (ctypes.c_int64 * len(shape))(*shape),
            )
            for dtype, shape in (*described, ("uint8", (built.workspace_bytes,)))
        ]
        values = [_Value(_TENSOR_POINTER, ctypes.addressof(tensor)) for tensor in self._tensors]
        self._arguments, self._result = (_Value * len(values))(*values), ctypes.pointer(_Value())
        self._entries = self._library["__tvm_ffi_run"], self._library["__tvm_ffi_run_serial"]

    def __enter__(self) -> Self:
        device = ctypes.byref(_Value(_INTEGER, self._gpu.ordinal))
        _raise_if(self._library["__tvm_ffi_prepare"](None, device, 1, self._result))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self._gpu.synchronize()
            self._library.warptune_unload()
            _ctypes.dlclose(self._library._handle)

    @property
    def takes_row_strides(self) -> bool:
        self._library["__tvm_ffi_takes_row_strides"](None, None, 0, self._result)
        return bool(self._result.contents.content)

    def describe(self, m: int, pitches: Mapping[int, int] | None = None) -> None:
        """Change the size of later calls. `pitches` has the bytes between the rows of column slices."""
        self._strides = {}
        for index, (tensor, argument) in enumerate(zip(self._tensors, self._described, strict=False)):
            shape = argument.shape_at(m)
            tensor.shape, tensor.strides = (ctypes.c_int64 * len(shape))(*shape), None
            if pitches and index in pitches:
                row = pitches[index] * 8 // tensor.bits
                leading = (row * math.prod(shape[axis:-1]) for axis in range(1, len(shape)))
                self._strides[index] = (ctypes.c_int64 * 4)(*leading, 1)
                tensor.strides = ctypes.addressof(self._strides[index])

    def run(self, addresses: Sequence[int], serial: bool = False) -> None:
        """The inputs, the output and the workspace."""
        for tensor, address in zip(self._tensors, addresses, strict=True):
            tensor.data = address
        _raise_if(self._entries[serial](None, self._arguments, len(addresses), self._result))
