"""One GPU: its memory, a stream, graphs, and the kernels of `support.cu`."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from warptune_runtime import driver
from warptune_runtime.driver import call, query
from warptune_schemas.errors import HostFaultError
from warptune_tuner.kernels.cuda import toolchain

THREADS = 256
SUPPORT = Path(__file__).with_name("support.cu")
_NON_BLOCKING, _RELAXED_CAPTURE = 1, 2


def _release(library: str, function: str, handle: int) -> None:
    # After a kernel has crashed every call fails, and the process is about to be replaced.
    getattr(ctypes.CDLL(library), function)(ctypes.c_int64(handle))


def _by_value(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else value


class Memory:
    """Device memory, freed with this object."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 16)
        self.address = query("cuMemAlloc_v2", self.size)
        weakref.finalize(self, _release, driver.LIBRARY, "cuMemFree_v2", self.address).atexit = False


class Graph:
    def __init__(self, stream: int, record: Callable[[], None]) -> None:
        graph, self._stream = ctypes.c_uint64(), stream
        call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            record()
        finally:
            call("cuStreamEndCapture", stream, ctypes.byref(graph))
        self._executable = query("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)
        weakref.finalize(
            self, _release, driver.LIBRARY, "cuGraphExecDestroy", self._executable
        ).atexit = False

    def __call__(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        try:
            call("cuInit", 0)
            call("cuCtxSetCurrent", query("cuDevicePrimaryCtxRetain", query("cuDeviceGet", ordinal)))
            self.device = driver.describe(ordinal)
            self.stream = query("cuStreamCreate", _NON_BLOCKING)
            self._support = self.load(SUPPORT.read_text())
            self.report = Memory(64)
        except (OSError, driver.CudaError) as error:
            raise HostFaultError(f"GPU {ordinal} is unusable: {error}") from None
        self._events: list[int] = []

    def load(self, source: str) -> int:
        return query("cuModuleLoadData", toolchain.compile_cubin(source, self.device.arch)[0])

    def blocks_for(self, items: int) -> int:
        return max(1, min(-(-items // THREADS), 8 * self.device.cores))

    def launch(self, name: str, blocks: int, *arguments: Any, module: int = 0) -> None:
        """Ints are passed as 64 bits, and floats as doubles."""
        values = [_by_value(value) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function = query("cuModuleGetFunction", module or self._support, name.encode())
        call("cuLaunchKernel", function, blocks, 1, 1, THREADS, 1, 1, 0, self.stream, pointers, None)

    def fill(self, address: int, size: int, byte: int) -> None:
        call("cuMemsetD8Async", address, byte, size, self.stream)

    def fill_rows(self, address: int, pitch: int, size: int, rows: int, byte: int) -> None:
        if rows <= 4:
            for row in range(rows):
                self.fill(address + row * pitch, size, byte)
        else:
            call("cuMemsetD2D8Async", address, pitch, byte, size, rows, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync_v2", target, source, size, self.stream)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def read(self, address: int, size: int) -> bytes:
        self.synchronize()
        buffer = ctypes.create_string_buffer(size)
        call("cuMemcpyDtoH_v2", buffer, address, size)
        return buffer.raw

    def write(self, address: int, data: bytes) -> None:
        self.synchronize()
        call("cuMemcpyHtoD_v2", address, ctypes.c_char_p(data), len(data))
        # From pageable memory the call may return before the last bytes have landed.
        call("cuStreamSynchronize", 0)

    def ask(self, name: str, blocks: int, *arguments: Any) -> bytes:
        """Run a kernel whose last argument is a report that starts as zeros, and return that."""
        self.fill(self.report.address, self.report.size, 0)
        self.launch(name, blocks, *arguments, self.report.address)
        return self.read(self.report.address, self.report.size)

    def digest(self, address: int, size: int) -> bytes:
        return self.ask("digest", self.blocks_for(size // 4), address, size)[:8]

    def durations_us(self, work: Sequence[Callable[[], None]]) -> list[float]:
        """Run these back to back, so that the GPU never waits for the host between two."""
        self._events += [query("cuEventCreate", 0) for _ in range(len(work) + 1 - len(self._events))]
        call("cuEventRecord", self._events[0], self.stream)
        for run, event in zip(work, self._events[1:], strict=False):
            run()
            call("cuEventRecord", event, self.stream)
        self.synchronize()
        milliseconds, durations = ctypes.c_float(), []
        for index in range(len(work)):
            call("cuEventElapsedTime", ctypes.byref(milliseconds), *self._events[index : index + 2])
            durations.append(1000 * milliseconds.value)
        return durations
