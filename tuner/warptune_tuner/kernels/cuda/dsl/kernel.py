"""The frame of one kernel: its indices, shared memory and parameters."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

import tvm
from tvm.script.ir_builder import IRBuilder

from warptune_schemas.formula import Formula, Length
from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T
from warptune_tuner.kernels.cuda.program import Geometry, Launch, Parameter, RowCount, TensorMap
from warptune_tuner.kernels.views import Address, Linear, Stride


class Kernel:
    """What a kernel's body may ask for. Asking for a parameter adds it to the launch."""

    def __init__(self, geometry: Geometry, capability: int, block: Expr, thread: Expr) -> None:
        self.geometry = geometry
        self.capability = capability
        self.parameters: dict[Parameter, Expr] = {}
        self._held: list[Callable[[], None]] | None = None
        self.block = block
        self.thread = thread
        self.lane = ir.let(ir.mod(thread, 32))
        # Broadcasting tells the compiler that a warp agrees, so it can use uniform registers.
        self.warp = ir.let(ir.cast("int32", isa.shuffle(ir.div(thread, 32), 0)))
        self.shared: Expr = 0
        if geometry.shared_bytes:
            memory = T.alloc_buffer([0], "uint8", scope="shared.dyn", align=1024, layout=None)
            # Broadcast too, or every use would read the block's rank from a slow special register again.
            address = isa.shuffle(T.cuda.cvta_generic_to_shared(T.address_of(memory[0])), 0)
            self.shared = ir.let(ir.cast("int32", address))

    def _parameter(self, parameter: Parameter, name: str, kind: str) -> Expr:
        if parameter not in self.parameters:
            declared = T.TensorMap().ty if kind == "map" else kind
            self.parameters[parameter] = tvm.tirx.Var(f"{name}{len(self.parameters)}", declared)
        return self.parameters[parameter]

    def pointer(self, address: Address) -> Expr:
        if isinstance(address.offset, Formula):
            return self.pointer(Address(address.tensor)) + self.wide(address.offset)
        return self._parameter(address, "tensor", "int64")

    def tensor_map(self, tensor_map: TensorMap) -> Expr:
        return T.address_of(self._parameter(tensor_map, "map", "map"))

    def length(self, value: Length, dtype: str = "int32") -> Expr:
        """An int as it is, or a formula of the call's sizes, which the launcher works out."""
        return (
            ir.cast(dtype, self._parameter(value, "size", "int64")) if isinstance(value, Formula) else value
        )

    def wide(self, value: Length) -> Expr:
        return ir.wide(self.length(value, "int64"))

    def moved(self, address: Expr, offset: Length) -> Expr:
        """The offset's constant part is added last, so that it can become a load's immediate."""
        if isinstance(offset, Formula):
            address, offset = address + self.wide(offset - offset.constant), offset.constant
        return address + ir.wide(offset)

    def extent(self, size: Linear) -> Expr:
        return size.at(self._parameter(RowCount(), "m", "int32")) if size.per_m else self.length(size.base)

    def stride(self, size: Linear | Stride) -> Expr:
        if isinstance(size, Stride):
            return self._parameter(size, "stride", "int64")
        if not size.per_m:
            return self.wide(size.base)
        return ir.wide(self.extent(Linear(0, 1))) * ir.wide(size.per_m) + ir.wide(size.base)

    def copy(self, target: Expr, source: Expr, size: int, valid: Expr, mine: Expr = True) -> None:
        """Global to shared memory, or zeros if not `valid`. Turing goes through registers."""
        if not isa.on_turing():
            with ir.when(mine):
                isa.copy_async(target, source, size, valid)
            return
        self.store(target, isa.load_global(source, size, ir.all_of(valid, mine)), size, mine)

    def store(self, target: Expr, words: list[Expr], size: int, mine: Expr) -> None:
        """Words that were loaded for shared memory."""

        def write() -> None:
            with ir.when(mine):
                isa.store_shared(target, words, size)

        if self._held is None:
            write()
        else:
            self._held.append(write)

    @contextmanager
    def holding_stores(self) -> Iterator[list[Callable[[], None]]]:
        """A store waits for its load. So each `store` inside is left for the caller to write later."""
        self._held = []
        yield self._held
        self._held = None

    def wait_for_previous(self) -> None:
        """A thread must pass this before it touches any argument or the workspace."""
        if self.capability >= 90:
            isa.ptx("griddepcontrol.wait")

    def settle(self, *values: Expr) -> None:
        """Have these worked out now. The compiler would leave them on the critical path, after the wait.

        It must know them to decide on an early launch of the next kernel, which is harmless at any time.
        """
        if self.capability >= 90:
            mixed = reduce(operator.xor, map(ir.u32, values))
            isa.ptx("griddepcontrol.launch_dependents", only_if=ir.equal(mixed, ir.u32(1 << 30)))

    def launch_next(self, now: bool = True) -> None:
        if now and self.capability >= 90:
            isa.ptx("griddepcontrol.launch_dependents")


def define(name: str, geometry: Geometry, capability: int, body: Callable[[Kernel], None]) -> Launch:
    """Run `body` to write a kernel. It must call `wait_for_previous`."""
    isa.capability.set(capability)
    with (
        IRBuilder() as builder,
        T.prim_func(),
        T.launch_thread("blockIdx.x", max(2, geometry.grid.blocks)) as block,
        T.launch_thread("threadIdx.x", geometry.threads) as thread,
    ):
        kernel = Kernel(geometry, capability, block, thread)
        body(kernel)
    function = tvm.tirx.PrimFunc(list(kernel.parameters.values()), builder.get().body).with_attr(
        {
            "global_symbol": name,
            "calling_conv": 2,
            "tirx.is_global_func": True,
            "tirx.launch_bounds_min_blocks_per_sm": geometry.blocks_per_sm,
        }
    )
    return Launch(function, tuple(kernel.parameters), geometry, overlaps=capability >= 90)
