"""Adding up a split k. Every sum is taken in a fixed order, so results repeat bit for bit."""

from collections.abc import Callable, Sequence

from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr
from warptune_tuner.kernels.cuda.epilogue.fragments import Accumulator


def _vectors(accumulator: Accumulator) -> list[tuple[int, Sequence[Expr]]]:
    """Each four registers, with their offset in a buffer where a warp's lanes lie side by side."""
    flat = [register for block in accumulator for register in block]
    return [(128 * start, flat[start : start + 4]) for start in range(0, len(flat), 4)]


def size_of(accumulator: Accumulator) -> int:
    """A warp's, in bytes."""
    return 512 * len(_vectors(accumulator))


def save(accumulator: Accumulator, address: Expr, store: Callable[[Expr, list[Expr], int], None]) -> None:
    for offset, registers in _vectors(accumulator):
        store(address + offset, [isa.as_word(register) for register in registers], 16)


def add(accumulator: Accumulator, address: Expr, load: Callable[[Expr, int], list[Expr]]) -> None:
    for offset, registers in _vectors(accumulator):
        for register, word in zip(registers, load(address + offset, 16), strict=True):
            ir.assign(register, register + isa.from_word(word, register.ty.dtype))


class ClusterReduction:
    """Each warp's sums belong to one block of the cluster. The others push theirs into its shared memory."""

    def __init__(self, warp: Expr, lane: Expr, splits: int, rank: Expr, buffer: Expr, barriers: Expr) -> None:
        self._lane, self._splits, self._rank, self._buffer = lane, splits, rank, buffer
        self.owner, self._slot = ir.digits(warp, splits)
        self._barrier = barriers + 8 * self._slot

    def _address(self, accumulator: Accumulator, sender: Expr) -> Expr:
        return (
            self._buffer + (self._slot * (self._splits - 1) + sender) * size_of(accumulator) + 16 * self._lane
        )

    def send(self, accumulator: Accumulator, peer: Expr) -> None:
        sender = ir.select(self._rank > self.owner, self._rank - 1, self._rank)
        barrier = isa.in_peer(self._barrier, peer)

        def push(address: Expr, words: list[Expr], _: int) -> None:
            isa.push_to_peer(address, words, barrier)

        save(accumulator, isa.in_peer(self._address(accumulator, sender), peer), push)

    def receive(self, accumulator: Accumulator) -> None:
        isa.barrier_expect(self._barrier, (self._splits - 1) * size_of(accumulator), ir.equal(self._lane, 0))
        isa.barrier_wait(self._barrier, 0)
        for sender in range(self._splits - 1):
            add(accumulator, self._address(accumulator, sender), isa.load_shared)
