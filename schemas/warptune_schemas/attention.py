"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from warptune_schemas.arguments import Argument
from warptune_schemas.fields import AnyCase, Size
from warptune_schemas.formula import Length, evaluate, minimum
from warptune_schemas.operation import Extent, Range
from warptune_schemas.several_sizes import SeveralSizes

MAX_HEAD_DIM = 256
LONGEST = {"batch": 256, "queries": 16384, "keys": 16384}
"""Where the ranges end that are made for a model. A kernel's workspace must suit the most lopsided call."""
_CHECKED_BYTES = 2**28


class Attention(SeveralSizes):
    """`softmax(q k^T / sqrt(head_dim)) v`, for each head of each sequence."""

    op: Annotated[Literal["attention"], AnyCase] = "attention"
    batch: Extent = 1
    heads: Size
    kv_heads: Size | None = None
    queries: Extent
    keys: Extent
    head_dim: Size
    causal: bool = False
    mask: Annotated[Literal["bool", "additive"] | None, AnyCase] = None
    softmax_scale: Annotated[float, Field(ge=2**-40, le=2**40)] | None = None

    dynamic_field: ClassVar[str] = "batch"
    range_fields: ClassVar[tuple[str, ...]] = ("batch", "queries", "keys")
    fixed_extents: ClassVar[tuple[str, ...]] = ("k",)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dtype not in ("float16", "bfloat16"):
            raise ValueError(f"dtype of attention must be float16 or bfloat16, not {self.dtype}")
        if self.result_dtype != self.dtype:
            raise ValueError(f"out_dtype of attention must be its dtype, {self.dtype}, not {self.out_dtype}")
        if self.head_dim % 8 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"head_dim must be a multiple of 8 up to {MAX_HEAD_DIM}, not {self.head_dim}")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.kv_heads == self.heads:
            object.__setattr__(self, "kv_heads", None)
        # Models spell the default in ways that differ in the last bit.
        if abs(self.scale * self.head_dim**0.5 - 1) < 2**-40:
            object.__setattr__(self, "softmax_scale", None)
        return self

    @property
    def key_heads(self) -> int:
        """`kv_heads`, or its default."""
        return self.kv_heads or self.heads

    @property
    def group(self) -> int:
        """How many heads share one head of keys and values."""
        return self.heads // self.key_heads

    @property
    def scale(self) -> float:
        """`softmax_scale`, or its default."""
        return self.softmax_scale or self.head_dim**-0.5

    @property
    def lengths(self) -> tuple[Length, Length, Length]:
        """The sequences, the queries and the keys of a call."""
        return self.length("batch"), self.length("queries"), self.length("keys")

    @property
    def visible_keys(self) -> Length:
        """A causal query sees no key beyond its own position."""
        _, queries, keys = self.lengths
        return minimum(queries, keys) if self.causal else keys

    def up_to(self, size: int) -> Self:
        if self.ranges.keys() <= {"batch"}:
            return super().up_to(size)
        ends = {name: min(size, LONGEST[name]) for name in self.ranges}
        ranged = self.with_sizes({}).model_copy(
            update={name: Range(min=1, max=end) for name, end in ends.items()}
        )
        return ranged.with_span(1, min(size, math.prod(ends.values())))

    def for_any_size(self) -> Self:
        """Fixed lengths have the same family at any batch, as a matmul has at any m."""
        return self.with_sizes({"batch": 1}) if self.ranges.keys() == {"batch"} else super().for_any_size()

    def sizes_at(self, size: int) -> dict[str, int]:
        """A few long caches are the hardest to spread over a card, so with fixed queries they are usual."""
        if (ranges := self.ranges).keys() != {"batch", "keys"}:
            return super().sizes_at(size)
        batches, lengths = ranges.values()
        batch = max(batches.min, min(-(-size // lengths.max), batches.max, size // lengths.min))
        return {"batch": batch, "keys": max(lengths.min, min(size // batch, lengths.max))}

    def samples(self, buckets: Sequence[tuple[int, int]]) -> list[Self]:
        """Many sequences of one query can hold far more keys than the usual call, and are then left out."""
        most = max(_CHECKED_BYTES, 2 * self.tensor_bytes)
        return [call for call in super().samples(buckets) if call.tensor_bytes <= most]

    def _usual(self, value: Length) -> int:
        """In the call on which the workload is timed."""
        return int(evaluate(value, self.sizes_at(self.max_size) if self.has_formulas else {}))

    @property
    def extents(self) -> tuple[int, int, int, int]:
        batch, queries, keys = map(self._usual, self.lengths)
        return batch * self.heads, queries, keys, self.head_dim

    @property
    def flops(self) -> int:
        (heads, queries, _, depth), keys = self.extents, self._usual(self.visible_keys)
        return 4 * heads * depth * (queries * keys - self.causal * keys * (keys - 1) // 2)

    @property
    def moved_bytes(self) -> int:
        batch, _, keys = self.lengths
        unseen = self._usual(batch * (keys - self.visible_keys))
        return self.tensor_bytes - 4 * unseen * self.key_heads * self.head_dim

    @property
    def inputs(self) -> tuple[Argument, ...]:
        batch, queries, keys = self.lengths
        tensors = [self._operand("q", batch, queries, self.heads, self.head_dim)]
        tensors += [self._operand(name, batch, keys, self.key_heads, self.head_dim) for name in "kv"]
        if self.mask:
            dtype = "bool" if self.mask == "bool" else self.dtype
            tensors.append(Argument(name="mask", dtype=dtype, shape=(batch, 1, queries, keys)))
        return tuple(tensors)

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return *self.lengths[:2], self.heads, self.head_dim

    @property
    def strided(self) -> tuple[str, ...]:
        return (*(argument.name for argument in self.inputs), "out")

    @property
    def broadcast(self) -> dict[str, tuple[int, ...]]:
        batch, queries, keys = self.lengths
        return {"mask": (batch, self.heads, queries, keys)} if self.mask else {}

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        return self._label(
            f"{self.batch}x{self.queries}x{self.keys}",
            f"heads {heads}x{self.head_dim}",
            "causal" * self.causal,
            f"{self.mask} mask" if self.mask else "",
            f"scale {self.softmax_scale:g}" if self.softmax_scale else "",
            f"size={self.size}" if self.size else "",
        )
