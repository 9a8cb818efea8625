"""The PTX that the kernels use. Shared addresses are 32-bit integers, and global ones 64-bit."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache

from warptune_tuner.kernels.cuda.dsl import ir
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32

_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}

capability: ContextVar[int] = ContextVar("capability")
"""Of the kernel that is being written."""


def on_turing() -> bool:
    """It lacks `cp.async`, the larger multiplies, and a few conversions and comparisons."""
    return capability.get() < 80


@cache
def _intrinsic(instruction: str) -> Expr:
    """TIRx parses the text at every lookup, and a kernel repeats a few instructions hundreds of times."""
    # TIRx spells a two-word mnemonic with an underscore.
    if instruction.startswith(("shfl.sync", "vote.sync", "redux.sync", "cvt.pack", "st.async")):
        instruction = instruction.replace(".", "_", 1)
    return T.ptx[instruction]


def ptx(instruction: str, *operands: Expr, only_if: Expr = True) -> None:
    if only_if is True:
        T.evaluate(_intrinsic(instruction)(*operands))
    elif only_if is not False:
        T.evaluate(_intrinsic(instruction)(*operands, pred=only_if))


def result(instruction: str, *operands: Expr, dtype: str = "uint32") -> Expr:
    (register,) = ir.registers(1, dtype)
    ptx(instruction, register, *operands)
    return register


def _pointer(address: Expr) -> Expr:
    return ir.cast("uint64", address)


def as_float(word: Expr) -> Expr:
    return T.cuda.uint_as_float(word)


def as_word(value: Expr) -> Expr:
    return T.cuda.float_as_uint(value) if value.ty.dtype == "float32" else u32(value)


def from_word(word: Expr, dtype: str) -> Expr:
    return as_float(word) if dtype == "float32" else ir.cast(dtype, word)


def load_global(
    address: Expr, size: int, valid: Expr = True, streaming: bool = False, last_use: bool = False
) -> list[Expr]:
    """`size` bytes as words, or zeros if not `valid`. A `streaming` load takes no room in L1.

    After a `last_use` load, the caches evict its lines before any others.

    Never the read-only path: the compiler may hoist those loads above the wait for the previous kernel.
    """
    words = (ir.registers if valid is True else ir.zeros)(max(1, size // 4))
    caching = ".cs" if last_use else ".L1::no_allocate.L2::128B" * streaming
    with ir.when(valid):
        ptx(f"ld.global{caching}.{_ACCESS[size]}", *words, _pointer(address))
    return words


def store_global(address: Expr, words: Sequence[Expr], size: int, valid: Expr = True) -> None:
    ptx(f"st.global.{_ACCESS[size]}", _pointer(address), *words, only_if=valid)


def prefetch_l2(address: Expr, valid: Expr) -> None:
    ptx("prefetch.global.L2", _pointer(address), only_if=valid)


def load_shared(address: Expr, size: int) -> list[Expr]:
    words = ir.registers(max(1, size // 4))
    ptx(f"ld.shared.{_ACCESS[size]}", *words, u32(address))
    return words


def store_shared(address: Expr, words: Sequence[Expr], size: int) -> None:
    ptx(f"st.shared.{_ACCESS[size]}", u32(address), *words)


def copy_async(target: Expr, source: Expr, size: int, valid: Expr, through_l1: bool = False) -> None:
    """Global to shared memory. If not `valid`, writes zeros and reads nothing."""
    instruction = f"cp.async.{'ca' if through_l1 or size < 16 else 'cg'}.shared.global"
    read = () if valid is True else (u32(ir.select(valid, size, 0)),)
    ptx(instruction, u32(target), _pointer(source), size, *read)


def load_matrices(address: Expr, count: int, transposed: bool) -> list[Expr]:
    words = ir.registers(count)
    ptx(f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16", *words, u32(address))
    return words


def store_matrices(address: Expr, words: Sequence[Expr], transposed: bool) -> None:
    ptx(f"stmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transposed}.shared.b16", u32(address), *words)


def shuffle(word: Expr, lane: Expr, mode: str = "idx") -> Expr:
    return result(f"shfl.sync.{mode}.b32", u32(word), u32(lane), u32(31), u32(0xFFFFFFFF))


def ballot(condition: Expr) -> Expr:
    """A bit for each lane in which it holds."""
    return result("vote.sync.ballot.b32", condition, u32(0xFFFFFFFF))


def swizzle(offset: Expr, line_bytes: int) -> Expr:
    """The hardware's layout for lines of `line_bytes`: eight lines' 16-byte pieces meet in no bank."""
    return offset ^ ((offset >> 3) & (line_bytes - 16))


def sync_warp() -> None:
    T.evaluate(T.cuda.warp_sync())


def sync_block() -> None:
    T.evaluate(T.cuda.cta_sync())


def arrive_cluster() -> None:
    ptx("barrier.cluster.arrive.relaxed")


def wait_cluster() -> None:
    ptx("barrier.cluster.wait")


def in_peer(address: Expr, rank: Expr) -> Expr:
    """The same shared address in another block of the cluster."""
    return result("mapa.shared::cluster.u32", u32(address), u32(rank))


def push_to_peer(address: Expr, words: Sequence[Expr], barrier: Expr) -> None:
    """Write four words to a block of the cluster, and count their bytes on its barrier."""
    ptx("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32", address, *words, barrier)


def publish_to_async() -> None:
    """TMA and wgmma see ordinary writes to shared memory only across this fence."""
    ptx("fence.proxy.async.shared::cta")


def barrier_init(barrier: Expr, arrivals: Expr) -> None:
    ptx("mbarrier.init.shared.b64", u32(barrier), u32(arrivals))


def barrier_arrive(barrier: Expr, only_if: Expr) -> None:
    ptx("mbarrier.arrive.shared.b64", u32(barrier), only_if=only_if)


def barrier_arrive_after_copies(barrier: Expr) -> None:
    """Arrive once this thread's `copy_async`s so far have landed."""
    ptx("cp.async.mbarrier.arrive.noinc.shared.b64", u32(barrier))


def barrier_arrive_peer(barrier: Expr, rank: Expr, only_if: Expr) -> None:
    with ir.when(only_if):
        ptx("mbarrier.arrive.shared::cluster.b64", in_peer(barrier, rank))


def barrier_expect(barrier: Expr, size: Expr, only_if: Expr = True) -> None:
    """Arrive, and hold the phase open until `size` more bytes have landed."""
    ptx("mbarrier.arrive.expect_tx.shared.b64", u32(barrier), u32(size), only_if=only_if)


# TIRx's own wait takes a generic pointer, which costs a conversion at every step.
_BARRIER_WAIT = r"""
__forceinline__ __device__ void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" :  : "r"(barrier), "r"(parity) : "memory");
}
"""  # noqa: E501


def barrier_wait(barrier: Expr, parity: Expr) -> None:
    T.evaluate(T.cuda.func_call("barrier_wait", u32(barrier), u32(parity), source_code=_BARRIER_WAIT))


def pin(accumulator: Sequence[Expr]) -> None:
    """Keep the compiler from moving uses of registers across a wait for the multiply that writes them."""
    # TIRx has this too, but in 0.27 it fails on a register.
    kind, constraint = ("float", "f") if accumulator[0].ty.dtype == "float32" else ("uint32_t", "r")
    source = (
        f"__forceinline__ __device__ void pin_{kind}({kind}& x) {{\n"
        f'  asm volatile("" : "+{constraint}"(x) :  : "memory");\n}}\n'
    )
    for register in accumulator:
        T.evaluate(T.cuda.func_call(f"pin_{kind}", register, source_code=source))


def elect() -> Expr:
    """True in one lane of the warp. Unlike `lane == 0`, it lets the compiler use uniform registers."""
    leader, chosen = ir.registers(2)
    ptx("elect_sync", leader, chosen, u32(0xFFFFFFFF))
    return chosen > 0
