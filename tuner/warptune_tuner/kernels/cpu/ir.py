"""A thin way to write TIR statements from plain Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import tirx

Expr = Any


def index(value: Expr) -> Expr:
    """Indices are 64-bit, as tensors may pass 2^31 elements."""
    return tirx.const(value, "int64") if isinstance(value, int) else value


class Body:
    """Collects statements; `loop` and `when` nest them."""

    def __init__(self) -> None:
        self._blocks: list[list[Any]] = [[]]

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def close(self) -> Any:
        return tirx.stmt_seq(*self._blocks.pop())

    @contextmanager
    def loop(self, name: str, extent: Expr) -> Iterator[Expr]:
        variable = tirx.Var(name, "int64")
        self._blocks.append([])
        yield variable
        inner = self.close()
        self.emit(tirx.For(variable, index(0), index(extent), tirx.ForKind.SERIAL, inner))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        inner = self.close()
        self.emit(tirx.IfThenElse(condition, inner, None))

    def let(self, value: Expr, name: str = "value") -> Expr:
        value = index(value)
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def store(self, buffer: Any, at: Expr, value: Expr) -> None:
        self.emit(tirx.BufferStore(buffer, value, [at]))

    def view(self, pointer: Expr, name: str, dtype: str, length: Expr) -> Any:
        """A flat buffer that assumes no alignment beyond its element's."""
        buffer = tirx.decl_buffer((index(length),), dtype, name, pointer, data_alignment=1, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def registers(self, name: str, dtype: str, count: int) -> Any:
        buffer = tirx.decl_buffer((count,), dtype, name, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def variable(self, name: str, first: Expr) -> Any:
        """A buffer of one element."""
        buffer = self.registers(name, str(first.ty), 1)
        self.store(buffer, 0, first)
        return buffer

    def mean(self, count: int, term: Callable[[Expr], Expr]) -> Expr:
        """Of float32 terms, which are added in order and in float64."""
        total = self.variable("total", tirx.const(0, "float64"))
        with self.loop("term", count) as at:
            self.store(total, 0, total[0] + term(at).astype("float64"))
        return self.let((total[0] / tirx.const(count, "float64")).astype("float32"), "mean")
