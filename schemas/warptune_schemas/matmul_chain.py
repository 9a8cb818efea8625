"""A few narrow layers in one kernel."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import AnyCase, Size, at_most
from warptune_schemas.matmul import Matmul
from warptune_schemas.operation import Operation
from warptune_schemas.steps import Activation

MAX_CHAIN_WIDTH = 256


class MatmulChain(Operation):
    """Layers of `x @ w[i].T`, with a scale (integers only) and the activation between them."""

    op: Annotated[Literal["matmul_chain"], AnyCase] = "matmul_chain"
    m: Size
    k: Size
    widths: Annotated[tuple[Size, ...], Field(min_length=2, max_length=8), at_most(8)]
    activation: Annotated[Activation, AnyCase] = "none"

    dynamic_field: ClassVar[str] = "m"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dtype not in ("float16", "bfloat16", "int8", "int4"):
            raise ValueError(f"dtype of a chain must be float16, bfloat16, int8 or int4, not {self.dtype}")
        if max(self.widths) > MAX_CHAIN_WIDTH:
            raise ValueError(
                f"widths are limited to {MAX_CHAIN_WIDTH}, to stay in registers; "
                f"split the chain and run the layer of width {max(self.widths)} as a matmul"
            )
        return self

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        """(n, k) of each layer."""
        return tuple(zip(self.widths, (self.k, *self.widths), strict=False))

    def layer(self, index: int) -> Matmul:
        """One layer as a matmul of its own. No matmul writes int4, so such a layer writes int8."""
        n, k = self.layers[index]
        fields = {"m": self.m, "n": n, "k": k, "dtype": self.dtype, "out_dtype": self.out_dtype}
        if index + 1 == len(self.widths):
            return Matmul.model_validate(fields)
        integer = dtypes.is_integer(self.dtype)
        steps = ["scale"] * integer + [self.activation] * (self.activation != "none")
        return Matmul.model_validate(fields | {"out_dtype": "int8" if integer else None, "epilogue": steps})

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return 1, self.m, self.widths[-1], self.k

    @property
    def widest(self) -> int:
        return max(self.widths)

    @property
    def flops(self) -> int:
        return sum(2 * self.m * n * k for n, k in self.layers)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        weights = [self._operand(f"w{index}", n, k) for index, (n, k) in enumerate(self.layers)]
        scaled = self.widths[:-1] if dtypes.is_integer(self.dtype) else ()
        scales = [
            Argument(name=f"scale{index}", dtype="float32", shape=(n,)) for index, n in enumerate(scaled)
        ]
        return (self._operand("a", self.m, self.k), *weights, *scales)

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self.m, columns

    def __str__(self) -> str:
        sizes = "->".join(str(width) for width in (self.k, *self.widths))
        return self._label(f"{self.m}x{sizes}", self.activation if self.activation != "none" else "")
