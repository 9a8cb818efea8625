"""`wgmma`: a warpgroup multiplies one stage of the pipeline."""

from collections.abc import Callable, Sequence
from itertools import product

from warptune_schemas import dtypes
from warptune_schemas.weights import BLOCK_K
from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.load.dequantise import PackedBlock, WeightRows
from warptune_tuner.kernels.cuda.load.scales import Factors, read_factors
from warptune_tuner.kernels.cuda.load.stage import Loader
from warptune_tuner.kernels.cuda.load.tma import PackedLoader
from warptune_tuner.kernels.cuda.load.weight_stage import BLOCK_BYTES, looks_ahead
from warptune_tuner.kernels.cuda.load.weights import BulkWeightLoader
from warptune_tuner.kernels.cuda.mma.multiplies import DequantisingMultiply, Multiply, PromotingMultiply

SHAPES = {
    "float16": "k16.f32.f16.f16",
    "bfloat16": "k16.f32.bf16.bf16",
    "tfloat32": "k8.f32.tf32.tf32",
    "float8_e4m3fn": "k32.f32.e4m3.e4m3",
    "float8_e5m2": "k32.f32.e5m2.e5m2",
    "int8": "k32.s32.s8.s8",
    "uint8": "k32.s32.u8.u8",
    "int4": "k32.s32.s8.s8",
    "uint4": "k32.s32.u8.u8",
    "int1": "k256.s32.b1.b1.and.popc",
}


def wgmma(
    shape: str, accumulator: Sequence[Expr], a: Sequence[Expr], b: Expr, add: Expr, *modes: int
) -> None:
    """accumulator = a @ b.T, plus its old value if `add`. Both are descriptors, or `a` is four words."""
    instruction = f"wgmma.mma_async.sync.aligned.{shape}"
    add = ir.cast("bool", add)
    count = len(accumulator)
    if ".s32." not in shape or count <= 112:
        isa.ptx(instruction, *accumulator, *a, b, add, *modes)
        return
    # TIRx's table of integer shapes stops at a width of 224.
    name = f"wgmma_{shape.replace('.', '_')}_{len(a)}"
    kind, constraint = ("uint64_t", "l") if len(a) == 1 else ("uint32_t", "r")
    a_declared = ", ".join(f"{kind} p{i}" for i in range(len(a)))
    a_slots = ", ".join(f"%{count + 2 + i}" for i in range(len(a)))
    a_slots = a_slots if len(a) == 1 else f"{{{a_slots}}}"
    a_bound = ", ".join(f'"{constraint}"(p{i})' for i in range(len(a)))
    declared = ", ".join(f"uint32_t& d{i}" for i in range(count))
    slots = ", ".join(f"%{i}" for i in range(count))
    bound = ", ".join(f'"+r"(d{i})' for i in range(count))
    source = (
        f"__forceinline__ __device__ void {name}({declared}, {a_declared}, uint64_t q, uint32_t add) {{\n"
        f'  asm volatile("{{ .reg .pred ps0; setp.ne.b32 ps0, %{count + 1}, 0; '
        f'{instruction} {{{slots}}}, {a_slots}, %{count}, ps0; }}" '
        f': {bound} : "l"(q), "r"(add), {a_bound} : "memory");\n}}\n'
    )
    T.evaluate(T.cuda.func_call(name, *accumulator, *a, b, add, source_code=source))


class SharedMultiplier:
    """Both operands are read from shared memory. Holds `blocks` of 64 rows, from the tile's `first_row`."""

    in_flight = True
    unrolls = True

    def __init__(self, loaders: Sequence[Loader], blocks: int, first_row: Expr) -> None:
        (self._a, self._b), self._first_row = loaders, first_row
        self._context = self._a.context
        self._dtype, tile_n = self._context.tiling.problem.dtype, self._context.tiling.tile_n
        self._shape = f"m64n{tile_n}{SHAPES[self._dtype]}"
        self.accumulator = [self._sums(tile_n // 2) for _ in range(blocks)]

    def _sums(self, count: int) -> list[Expr]:
        return ir.registers(count, "uint32" if dtypes.is_integer(self._dtype) else "float32")

    def step_and_release(self, number: Expr, started: Expr, release: Callable[[], None]) -> None:
        """`step`, with a call to `release` as soon as the multiplies of the step before have ended."""
        self.step(number, started)
        release()

    def step(self, number: Expr, started: Expr) -> None:
        """Multiply the `number`th stage. Unless the tile has `started`, the sums are overwritten."""
        stage = self._stage(number)
        isa.ptx("wgmma.fence.sync.aligned")
        for k_block in range(self._context.k_blocks.count):
            self._issue(self.accumulator, stage, self._first_row, k_block, k_block > 0 or started)
        isa.ptx("wgmma.commit_group.sync.aligned")
        isa.ptx("wgmma.wait_group.sync.aligned", 1)

    def wait(self) -> None:
        isa.ptx("wgmma.wait_group.sync.aligned", 0)
        for block in self.accumulator:
            isa.pin(block)

    def _stage(self, number: Expr) -> Expr:
        """Its address as a descriptor holds it, in units of 16 bytes."""
        context = self._context
        return ir.let(((context.kernel.shared & 0x3FFFF) >> 4) + number * (context.stage_bytes // 16))

    def _issue(
        self, blocks: Sequence[Sequence[Expr]], stage: Expr, first_row: Expr, k_block: int, add: Expr
    ) -> None:
        a, b = self._a, self._b
        modes: Sequence[int] = () if dtypes.is_integer(self._dtype) else (1, 1)
        if dtypes.BITS[self._dtype] == 16:
            modes = (*modes, int(a.layout.transposed), int(b.layout.transposed))
        for k_bytes in range(0, self._context.k_blocks.line_bytes, 32):
            of_b = b.descriptor(stage + a.layout.stage_bytes // 16, 0, k_block, k_bytes)
            for block, registers in enumerate(blocks):
                of_a = a.descriptor(stage, first_row + 64 * block, k_block, k_bytes)
                wgmma(self._shape, registers, [of_a], of_b, k_bytes > 0 or add, *modes)


class PromotingMultiplier(SharedMultiplier):
    """Tensor cores sum fp8 products in about 14 bits, so each k block's sum is added in float32."""

    in_flight = False

    def __init__(self, loaders: Sequence[Loader], blocks: int, first_row: Expr, shares_partial: bool) -> None:
        super().__init__(loaders, blocks, first_row)
        self._partial = self._sums(len(self.accumulator[0])) if shares_partial else None

    def _sums(self, count: int) -> list[Expr]:
        return ir.zeros(count, "float32")

    def step(self, number: Expr, started: Expr) -> None:
        stage = self._stage(number)
        for k_block in range(self._context.k_blocks.count):
            factors = self._factors(number, k_block)
            for block, sums in enumerate(self.accumulator):
                # ptxas 13.0 drops the first of two multiplies into the same registers if it knows that the
                # second overwrites them. So they are fresh, or else it is told so only at run time.
                partial = self._partial or ir.registers(len(sums), "float32")
                adds = self._partial is not None and number < 0
                isa.ptx("wgmma.fence.sync.aligned")
                self._issue([partial], stage, self._first_row + 64 * block, k_block, adds)
                isa.ptx("wgmma.commit_group.sync.aligned")
                isa.ptx("wgmma.wait_group.sync.aligned", 0)
                isa.pin(partial)
                for at, (total, part) in enumerate(zip(sums, partial, strict=True)):
                    ir.assign(total, total + (part * factors(block, at) if factors else part))
                isa.pin(sums)

    def _factors(self, number: Expr, k_block: int) -> Factors | None:
        context, kernel = self._context, self._context.kernel
        if not context.scales:
            return None
        first_row, fragments = self._first_row + 16 * ir.mod(kernel.warp, 4), context.tiling.tile_n // 8
        span = WarpTile(first_row, 0, len(self.accumulator), fragments, block_stride=64)
        address = kernel.shared + number * context.stage_bytes + context.scales_at
        return read_factors(context.scales, address, k_block, span, kernel.lane)


class RegisterMultiplier(SharedMultiplier):
    """A's loader unpacks it into registers, one block while the others multiply."""

    def step(self, number: Expr, started: Expr) -> None:
        a, kernel, stage = self._a, self._context.kernel, self._stage(number)
        assert isinstance(a, PackedLoader)
        address = kernel.shared + number * self._context.stage_bytes
        row = self._first_row + 16 * ir.mod(kernel.warp, 4)
        for block, sums in enumerate(self.accumulator):
            # The multiply reads its registers late, so this block's last one must have ended.
            isa.ptx("wgmma.wait_group.sync.aligned", len(self.accumulator) - 1)
            fragments = a.fragments(address, row + 64 * block)
            isa.pin([word for words in fragments for word in words])
            isa.ptx("wgmma.fence.sync.aligned")
            for index, words in enumerate(fragments):
                of_b = self._b.descriptor(stage + a.layout.stage_bytes // 16, 0, 0, 32 * index)
                wgmma(self._shape, sums, words, of_b, index > 0 or started)
            isa.ptx("wgmma.commit_group.sync.aligned")


class DequantisingMultiplier(SharedMultiplier):
    """A is quantised weights. One group of multiplies runs while the next group's A is dequantised."""

    # A step that dequantises is long already.
    unrolls = False

    def __init__(self, loaders: Sequence[Loader], blocks: int, first_row: Expr, k_steps: int) -> None:
        super().__init__(loaders, blocks, first_row)
        assert isinstance(self._a, BulkWeightLoader)
        kernel, self._weights, self._k_steps = self._context.kernel, self._a.stage, k_steps
        self._rows = WeightRows(self._weights, kernel.lane, first_row + 16 * ir.mod(kernel.warp, 4))

    def step_and_release(self, number: Expr, started: Expr, release: Callable[[], None]) -> None:
        context, of_b = self._context, ir.let(self._stage(number) + self._a.layout.stage_bytes // 16)
        address = ir.let(context.kernel.shared + number * context.stage_bytes)
        turns = list(product(range(self._weights.k_blocks), range(len(self.accumulator))))
        ahead, loaded = int(looks_ahead(context.tiling)), list[PackedBlock]()
        for turn, (k_block, block) in enumerate(turns):
            loaded += [self._rows.load(address, k, 64 * b) for k, b in turns[len(loaded) : turn + 1 + ahead]]
            for first in range(0, BLOCK_K // 16, self._k_steps):
                steps = range(first, first + self._k_steps)
                fragments = [loaded[turn].fragment(step) for step in steps]
                isa.pin([word for words in fragments for word in words])
                isa.ptx("wgmma.fence.sync.aligned")
                for step, words in zip(steps, fragments, strict=True):
                    line, k_bytes = divmod(k_block * BLOCK_BYTES + 32 * step, context.k_blocks.line_bytes)
                    b, add = self._b.descriptor(of_b, 0, line, k_bytes), k_block > 0 or step > 0 or started
                    wgmma(self._shape, self.accumulator[block], words, b, add, 1, 1, 0)
                isa.ptx("wgmma.commit_group.sync.aligned")
                # The multiply reads its registers late, so those of two groups are held.
                isa.ptx("wgmma.wait_group.sync.aligned", 1)
                if turn == first == 0:
                    release()


def warpgroup_multiplier(
    multiply: Multiply, loaders: Sequence[Loader], blocks: int, first_row: Expr
) -> SharedMultiplier:
    if isinstance(multiply, DequantisingMultiply):
        return DequantisingMultiplier(loaders, blocks, first_row, multiply.k_steps)
    if isinstance(multiply, PromotingMultiply):
        return PromotingMultiplier(loaders, blocks, first_row, multiply.shares_partial)
    return (RegisterMultiplier if multiply.packs_a else SharedMultiplier)(loaders, blocks, first_row)
