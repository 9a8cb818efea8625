"""Runs every kernel of a bundle at its real size, and compares its output with the reference."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.library import load_library
from warptune_runtime.reference.draws import Array
from warptune_runtime.reference.further import compare_further
from warptune_runtime.reference.miniature import miniature_of, repeated
from warptune_runtime.reference.ops import Call, Miniature
from warptune_runtime.reference.results import FLOAT32, TENSOR_CORES, compare
from warptune_runtime.verification.memory import Memory, tensor_at
from warptune_schemas.bundle import Bundle
from warptune_schemas.errors import WrongResultError
from warptune_schemas.record import KernelRecord
from warptune_schemas.workload import Workload

_POISON = 0xFF
"""NaN in every float format."""
_GUARD_BYTES = 4096
_SAMPLED_PER_BUNDLE, _LEAST_SAMPLED = 2**20, 2**14
"""Elements of the output. Reading all of every bucket's would take gigabytes."""
_WINDOW = 16
_LONG_ROW_BYTES = 2**18
"""A longer row is repeated on the device, and a shorter one on the host."""


def _sizes(record: KernelRecord) -> tuple[list[int], list[int]]:
    """A small and a large size for each bucket. Twice a bucket's first size shows as much as any beyond."""
    if not record.buckets:
        return [record.workload.max_size], [record.workload.max_size]
    return [each.min for each in record.buckets], [min(each.max, 2 * each.min + 7) for each in record.buckets]


def check(bundle: Bundle, memory: Memory) -> None:
    """Raises `WrongResultError`. Small whole numbers give sharp bounds, and random ones use every bit."""
    record, workload = bundle.manifest.record, bundle.manifest.record.workload
    smaller, larger = _sizes(record)
    sampled = max(_LEAST_SAMPLED, _SAMPLED_PER_BUNDLE // (len(smaller) + len(larger)))
    if not workload.has_formulas:
        _check_sizes(bundle, memory, workload, smaller, larger, sampled)
        return
    for bucket in zip(smaller, larger, strict=True):
        calls = workload.samples([bucket])
        for each in calls:
            sizes = [each.max_size] * (each is calls[0]), [each.max_size] * (each is calls[-1])
            _check_sizes(bundle, memory, each, *sizes, sampled)


def _check_sizes(
    bundle: Bundle, memory: Memory, workload: Workload, smaller: list[int], larger: list[int], sampled: int
) -> None:
    """`workload` is the bundle's own, or if that has several sizes, one of its calls."""
    record, ranges = bundle.manifest.record, bundle.manifest.record.workload.ranges
    with ExitStack() as stack:
        tensors = _Tensors(bundle, memory, workload, max(smaller + larger), stack)
        for small_integers, sizes in ((True, smaller), (False, larger)):
            if not sizes:
                continue
            arithmetic = TENSOR_CORES if record.hardware.is_gpu else FLOAT32
            miniature = miniature_of(workload, small_integers, arithmetic)
            for size in sizes:
                try:
                    tensors.run(call := miniature.call_at(size), size)
                    tensors.compare(miniature, call, size, sampled)
                except WrongResultError as error:
                    named = workload.sizes_at(size) or {name: getattr(workload, name) for name in ranges}
                    values = ", ".join(f"{name} = {value}" for name, value in named.items())
                    place = f"at {values}, " * bool(record.buckets)
                    raise WrongResultError(f"{place}{error}") from None


class _Tensors:
    """A bundle's arguments and workspace, with room for any size up to `most`."""

    def __init__(
        self, bundle: Bundle, memory: Memory, workload: Workload, most: int, stack: ExitStack
    ) -> None:
        self._memory, self._run = memory, load_library(bundle)["run"]
        self._arguments = (*workload.inputs, workload.output)
        self._workspace_bytes = bundle.manifest.workspace_bytes
        sizes = [*(argument.bytes_at(most) for argument in self._arguments), self._workspace_bytes]
        *self._inputs, self._out, self._workspace = (
            stack.enter_context(memory.allocated(size + _GUARD_BYTES)) for size in sizes
        )
        self._workload = bundle.manifest.record.workload
        self._first_output = self._workload.further_places.start
        self._held: dict[int, tuple[Array, Sequence[int]]] = {}
        """What each input was last filled with, as weights stay the same from size to size."""

    def run(self, call: Call, size: int) -> None:
        memory, shapes = self._memory, [argument.shape_at(size) for argument in self._arguments]
        for address, period, shape in zip(self._inputs, call.inputs, shapes, strict=False):
            held = self._held.get(address)
            if held is None or held[0] is not period or held[1] != shape:
                self._fill(address, period, shape)
                memory.fill(address + math.prod(shape) * period.itemsize, _GUARD_BYTES, _POISON)
                self._held[address] = period, shape
        written = {
            self._arguments[at].name: (address, self._arguments[at].bytes_at(size))
            for at, address in enumerate((*self._inputs, self._out))
            if at >= self._first_output
        } | {"workspace": (self._workspace, self._workspace_bytes)}
        for address, length in written.values():
            memory.fill(address, length + _GUARD_BYTES, _POISON)
        tensors = [
            tensor_at(memory, address, argument.dtype, shape)
            for address, argument, shape in zip(
                (*self._inputs, self._out), self._arguments, shapes, strict=True
            )
        ]
        self._run(*tensors, tensor_at(memory, self._workspace, "uint8", [max(1, self._workspace_bytes)]))
        for name, (address, length) in written.items():
            if (memory.read(address + length, _GUARD_BYTES) != _POISON).any():
                raise WrongResultError(f"the kernel wrote after {name}")

    def _fill(self, address: int, period: Array, shape: Sequence[int]) -> None:
        period, row_bytes = period[: shape[0]], math.prod(shape[1:]) * period.itemsize
        if row_bytes < _LONG_ROW_BYTES:
            self._memory.write(address, repeated(period, (len(period), *shape[1:])))
        else:
            for at, row in enumerate(period):
                self._fill(address + at * row_bytes, row, shape[1:])
        done, total = len(period) * row_bytes, shape[0] * row_bytes
        while done < total:
            self._memory.copy(address + done, address, min(done, total - done))
            done *= 2

    def compare(self, miniature: Miniature, call: Call, size: int, sampled: int) -> None:
        shape, dtype = self._arguments[-1].shape_at(size), numpy_dtype(self._arguments[-1].dtype)
        item, found, places = dtype.itemsize, [], []
        for first, width, count, pitch in _windows(math.prod(shape), shape[-1], sampled):
            runs = self._memory.read(self._out + first * item, width * item, count, pitch * item)
            found.append(runs.view(dtype).ravel())
            places.append((first + pitch * np.arange(count)[:, None] + np.arange(width)).ravel())
        indices = np.unravel_index(np.concatenate(places), shape)
        sources = tuple(source[index] for source, index in zip(call.sources, indices, strict=True))
        values, bounds = (each[sources] for each in call.expected or (miniature.values, miniature.bounds))
        got = np.concatenate(found)
        # Where a 16-bit value may have overflowed on the way, any result is right.
        if not (known := np.isfinite(values) & np.isfinite(bounds)).all():
            values, bounds, got = (np.where(known, each, 0) for each in (values, bounds, got))
        compare(got, values, bounds, indices)
        compare_further(self._workload, size, self._read, sampled)

    def _read(self, at: int, offset: int, size: int) -> bytes:
        return self._memory.read((*self._inputs, self._out)[at] + offset, size).tobytes()


def _windows(total: int, row: int, sampled: int) -> Iterator[tuple[int, int, int, int]]:
    """Which elements to read, as (first, width, count, pitch). They are spread over a large output."""
    if total <= sampled:
        yield 0, total, 1, total
        return
    # The last rows have the ragged tiles.
    yield total - sampled // 4, sampled // 4, 1, sampled // 4
    pitch = total * _WINDOW // (sampled * 3 // 4)
    if pitch > row:
        # A step of the golden ratio along the row keeps the windows out of each other's columns.
        pitch -= (pitch - int(0.618 * row)) % row
    yield 0, _WINDOW, total // pitch, pitch
