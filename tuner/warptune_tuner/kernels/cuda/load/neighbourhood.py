"""The elements of a tensor that lie at known distances from a thread's own place in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from warptune_schemas import dtypes
from warptune_schemas.formula import Length
from warptune_schemas.steps import Step
from warptune_tuner.kernels.cuda.dsl import convert, ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.cuda.scheduler.patches import vectors
from warptune_tuner.kernels.steps import apply_steps

Offset = tuple[int, int, int]
"""In channels, lines and columns."""
Element = tuple[Expr, int]
"""A word, and a place in it."""


@dataclass(frozen=True)
class Neighbourhood:
    kernel: Kernel
    address: Expr
    dtype: str
    strides: tuple[Length, Length, Length]
    """In items. Along an axis of stride 0, one element serves every offset."""
    along: int
    """The contiguous axis. No aligned vector of `vector_bytes` along it lies partly outside the tensor."""
    vector_bytes: int
    inside: Callable[[int, int], Expr]
    """Whether a line and a column exist."""

    @property
    def _item(self) -> int:
        return dtypes.item_bytes(self.dtype)

    def _moved(self, offset: Offset, position: int) -> Offset:
        moved = list(offset)
        moved[self.along] = position
        return moved[0], moved[1], moved[2]

    def _vectors(self, offsets: Iterable[Offset]) -> Iterator[tuple[list[Offset], Expr, Expr]]:
        """Each one's members, its address, and whether it exists."""
        runs: dict[Offset, list[int]] = {}
        for offset in offsets:
            runs.setdefault(self._moved(offset, 0), []).append(offset[self.along])
        for origin, positions in runs.items():
            for vector in vectors(positions, self.vector_bytes // self._item):
                members = [self._moved(origin, position) for position in vector]
                distance = sum(at * stride for at, stride in zip(members[0], self.strides, strict=True))
                yield (
                    members,
                    self.kernel.moved(self.address, distance * self._item),
                    self.inside(*members[0][1:]),
                )

    def load(self, offsets: Iterable[Offset]) -> dict[Offset, Element]:
        """Zeros outside the tensor."""
        by_channel, by_line, by_column = map(bool, self.strides)
        stored = {(c, y, x): (c * by_channel, y * by_line, x * by_column) for c, y, x in offsets}
        loaded = {}
        for members, address, valid in self._vectors(stored.values()):
            words = isa.load_global(address, len(members) * self._item, valid)
            for index, member in enumerate(members):
                word, place = divmod(index, 4 // self._item)
                loaded[member] = words[word], place
        return {offset: loaded[source] for offset, source in stored.items()}

    def store(self, values: Mapping[Offset, Expr]) -> None:
        """Whole vectors of float32 values, or of int32 ones for an int32 tensor."""
        for members, address, valid in self._vectors(values):
            words = convert.pack([values[member] for member in members], self.dtype)
            isa.store_global(address, words, len(members) * self._item, valid)


def finish(
    steps: Sequence[Step], sums: Mapping[Offset, Expr], operands: Sequence[Neighbourhood], out: Neighbourhood
) -> None:
    """Apply an epilogue to float32 sums, and store them."""
    loaded, values = [(each.dtype, each.load(sums)) for each in operands], {}
    for offset, total in sums.items():
        floats = [convert.to_float(each[offset][0], dtype, each[offset][1]) for dtype, each in loaded]
        values[offset] = apply_steps(steps, total, floats, convert.GpuFunctions(), ir.let)
    out.store(values)
