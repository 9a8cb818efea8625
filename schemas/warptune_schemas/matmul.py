"""A matrix product with an epilogue."""

import itertools
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import AnyCase, Size, at_most
from warptune_schemas.heads import HEAD_DIMS, Heads, is_cache
from warptune_schemas.operation import Extent
from warptune_schemas.quantisable import Quantisable
from warptune_schemas.steps import (
    GATES,
    ROW_STEPS,
    STEP_ARGUMENTS,
    STEP_OUTPUTS,
    SUM_RUN,
    Epilogue,
    Reach,
    Step,
)
from warptune_schemas.weights import UNIT_ROWS, WeightLayout

MAX_PARTS = 4
_NO_HEADS = {"head_dim": None, "kv_heads": None, "head_norm": False, "cache_length": None}


class Matmul(Quantisable):
    """out[m, n] = a[m, k] @ b[k, n], then the epilogue."""

    op: Annotated[Literal["matmul"], AnyCase] = "matmul"
    m: Extent
    n: Size
    k: Size
    batch: Size = 1
    a_layout: Annotated[Literal["mk", "km"], AnyCase] = "mk"
    b_layout: Annotated[Literal["nk", "kn"], AnyCase] = "nk"
    bit_op: Annotated[Literal["xor", "and"], AnyCase] = "xor"
    epilogue: Epilogue = ()
    batch_invariant: bool = False
    """Whether a row's bits must depend neither on m nor on the other rows."""
    parts: Annotated[tuple[Size, ...], Field(max_length=MAX_PARTS), at_most(MAX_PARTS)] = ()
    """If set, `b` and any bias before a gate come as separate tensors, for this many columns each."""
    head_dim: Size | None = None
    kv_heads: Size | None = None
    """For `rotary`: a row is heads of `head_dim`, and ends with this many of keys and as many of values."""
    head_norm: bool = False
    cache_length: Size | None = None

    dynamic_field: ClassVar[str] = "m"
    norm_steps: ClassVar[frozenset[str]] = ROW_STEPS | {"column_stats"}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype) and (self.a_layout, self.b_layout) != ("mk", "nk"):
            raise ValueError(f"{self.dtype} is packed along k, so a_layout must be mk and b_layout nk")
        if self.gated and self.n % 2:
            raise ValueError(f"a gate halves the columns, so n must be even, not {self.n}")
        if self.bit_op != "xor" and self.dtype != "int1":
            raise ValueError(f"bit_op applies to int1 only, not {self.dtype}")
        for field in ("weight_dtype", "block_scale"):
            if getattr(self, field) and (self.a_layout, self.b_layout, self.batch) != ("mk", "nk", 1):
                raise ValueError(f"with {field}, a_layout must be mk, b_layout nk and batch 1")
        if self.quantise_from and (self.a_layout, self.batch) != ("mk", 1):
            raise ValueError("with quantise_from, a_layout must be mk and batch 1")
        return self

    @model_validator(mode="after")
    def _consistent_parts(self) -> Self:
        if not (parts := list(self.parts)):
            return self
        if len(parts) == 1 or any(size % UNIT_ROWS for size in parts):
            raise ValueError(f"parts must be 2 to {MAX_PARTS} multiples of {UNIT_ROWS}, not {parts}")
        if sum(parts) != self.n:
            raise ValueError(f"parts add up to {sum(parts)}, and n is {self.n}")
        if self.gated and parts != [self.n // 2] * 2:
            raise ValueError(f"with a gate, parts must be two equal ones, not {parts}")
        if (self.a_layout, self.b_layout, self.batch) != ("mk", "nk", 1):
            raise ValueError("with parts, a_layout must be mk, b_layout nk and batch 1")
        if self.block_scale or dtypes.is_subbyte(self.dtype):
            raise ValueError(
                f"parts cannot have {'a block_scale' if self.block_scale else f'dtype {self.dtype}'}"
            )
        return self

    @model_validator(mode="after")
    def _consistent_row_steps(self) -> Self:
        for step in (step for step in self.steps if step in self.norm_steps):
            writes = step in STEP_OUTPUTS
            field, length = ("n", self.n) if writes else ("k", self.k)
            if step == "column_stats" and self.span:
                raise ValueError("column_stats needs a fixed m")
            if step in ROW_STEPS and length % SUM_RUN:
                raise ValueError(f"with {step}, {field} must be a multiple of {SUM_RUN}, not {length}")
            if self.batch > 1 or self.batch_invariant:
                raise ValueError(f"with {step}, batch must be 1 and batch_invariant false")
            if writes and self.result_dtype not in ("float16", "bfloat16"):
                raise ValueError(f"{step} needs an output in float16 or bfloat16")
            if writes and self.gated and step != "to_fp8":
                raise ValueError(f"{step} cannot follow a gate")
            if step == "rms_weight" and self.result_dtype != "bfloat16":
                raise ValueError("rms_weight needs bfloat16, as unnormalised rows would overflow float16")
        return self

    @model_validator(mode="after")
    def _consistent_heads(self) -> Self:
        if "rotary" not in self.steps:
            if given := [name for name in _NO_HEADS if getattr(self, name)]:
                raise ValueError(f"{given[0]} applies only to an epilogue that ends with rotary")
            return self
        if not self.head_dim or not self.kv_heads:
            raise ValueError("rotary needs head_dim and kv_heads")
        if self.head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim must be a multiple of 32 up to 256, not {self.head_dim}")
        if self.n % self.head_dim or self.n // self.head_dim <= 2 * self.kv_heads:
            raise ValueError(f"n must be more than {2 * self.kv_heads} whole heads, not {self.n} columns")
        return self

    @property
    def rotary_heads(self) -> Heads | None:
        if not self.head_dim or not self.kv_heads:
            return None
        query_heads = self.n // self.head_dim - 2 * self.kv_heads
        return Heads(self.head_dim, query_heads, self.kv_heads, self.head_norm, self.cache_length)

    @property
    def _head_operands(self) -> tuple[Argument, ...]:
        return heads.operands(self._size, self.result_dtype) if (heads := self.rotary_heads) else ()

    @property
    def further_outputs(self) -> tuple[Argument, ...]:
        heads = self.rotary_heads
        return heads.outputs(self._size, self.result_dtype) if heads else super().further_outputs

    @property
    def moved_bytes(self) -> int:
        if not (length := self.cache_length):
            return self.tensor_bytes
        caches = sum(each.bytes_at(self.max_size) for each in filter(is_cache, self.further_outputs))
        return self.tensor_bytes - caches + caches // length

    def without_rotary(self) -> Self:
        return (
            self.model_copy(update={"epilogue": self.steps[:-1], **_NO_HEADS}) if self.rotary_heads else self
        )

    def without_norms(self) -> Self:
        return self.without_rotary().without_norms() if self.rotary_heads else super().without_norms()

    @property
    def is_batch_invariant(self) -> bool:
        return self.batch_invariant

    def joined(self) -> Self:
        return self.model_copy(update={"parts": ()}) if self.parts else self

    @property
    def _in_parts(self) -> list[bool]:
        """For each argument of the joined epilogue."""
        gate = next((at for at, step in enumerate(self.steps) if step in GATES), len(self.steps))
        return [
            bool(self.parts) and step == "bias" and at < gate
            for at, step in enumerate(self.steps)
            for _ in STEP_ARGUMENTS.get(step, ())
        ]

    @property
    def input_places(self) -> tuple[range, ...]:
        if not self.parts:
            return super().input_places
        splits = (False, True, *[False] * self.fixed_scale, *self._in_parts)
        splits += (False,) * (len(self._head_operands) + len(self.further_outputs))
        counts = (len(self.parts) if split else 1 for split in splits)
        return tuple(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))

    @property
    def step_arguments(self) -> tuple[tuple[Argument, Reach], ...]:
        listed: list[tuple[Argument, Reach]] = []
        for (whole, reach), split in zip(super().step_arguments, self._in_parts, strict=True):
            stem = whole.name + "_" * whole.name[-1].isdigit()
            own = (
                Argument(name=f"{stem}{at}", dtype=whole.dtype, shape=(n,)) for at, n in enumerate(self.parts)
            )
            listed += [(each, reach) for each in (own if split else [whole])]
        return *listed, *((each, "tensor") for each in self._head_operands)

    @property
    def weights(self) -> WeightLayout | None:
        return self._layout(self.n, self.k)

    @property
    def prepared(self) -> dict[int, WeightLayout]:
        layouts = (self._layout(n, self.k) for n in self.parts or (self.n,))
        return {at: layout for at, layout in enumerate(layouts, start=1) if layout}

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.batch, self.max_size, self.n, self.k

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def _leading(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    @property
    def inputs(self) -> tuple[Argument, ...]:
        sizes = {"m": self._size, "n": self.n, "k": self.k}
        a, b = ((*self._leading, *(sizes[axis] for axis in axes)) for axes in (self.a_layout, self.b_layout))
        factors = self._factors(a, b)
        if self.parts:
            weights = (self._factors(a, (n, self.k))[1] for n in self.parts)
            factors = (
                factors[0],
                *(each.model_copy(update={"name": f"b{at}"}) for at, each in enumerate(weights)),
                *factors[2:],
            )
        return (*factors, *(argument for argument, _ in self.step_arguments), *self.further_outputs)

    @property
    def strided(self) -> tuple[str, ...]:
        # A km matrix of one row or column is read as the vector that it is.
        vector = self.a_layout == "km" and 1 in (self.m, self.k)
        residuals = (argument.name for argument, reach in self.step_arguments if reach == "element")
        return (*["a"] * (not vector), *residuals, "out")

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return (*self._leading, self._size, columns)

    def __str__(self) -> str:
        layouts = f"{self.a_layout},{self.b_layout}"
        return self._label(
            f"{self.m}x{self.n}x{self.k}",
            *self._format_details,
            f"parts={'+'.join(map(str, self.parts))}" if self.parts else "",
            *(f"{name}={value}" for name, value in self.model_dump(include=set(_NO_HEADS)).items()),
            f"batch={self.batch}" if self.batch > 1 else "",
            layouts if layouts != "mk,nk" else "",
            self.bit_op if self.dtype == "int1" else "",
            "batch_invariant" * self.batch_invariant,
        )
