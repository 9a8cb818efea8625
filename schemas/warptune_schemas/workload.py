"""Workloads: what a kernel computes, in one canonical spelling."""

import itertools
from collections.abc import Mapping, Sequence, Sized
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.fields import (
    MAX_EXTENT,
    AnyCase,
    MarginPair,
    Size,
    SizePair,
    at_most,
)
from warptune_schemas.operation import Extent, Operation, lower_names
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.quantisable import Quantisable
from warptune_schemas.steps import GATES, STEP_ARGUMENTS, Activation, Epilogue, Reach, Step
from warptune_schemas.weights import UNIT_ROWS, WeightLayout

MAX_CHAIN_WIDTH = 256
MAX_PARTS = 4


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

    dynamic_field: ClassVar[str] = "m"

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
        return tuple(listed)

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
        return (*factors, *(argument for argument, _ in self.step_arguments))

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
            f"batch={self.batch}" if self.batch > 1 else "",
            layouts if layouts != "mk,nk" else "",
            self.bit_op if self.dtype == "int1" else "",
            "batch_invariant" * self.batch_invariant,
        )


class Conv2d(Operation):
    """Cross-correlation, as `torch.nn.functional.conv2d` computes it, then the epilogue."""

    op: Annotated[Literal["conv2d"], AnyCase] = "conv2d"
    batch: Extent
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    kernel: SizePair
    stride: SizePair = (1, 1)
    padding: MarginPair = (0, 0)
    dilation: SizePair = (1, 1)
    groups: Size = 1
    layout: Annotated[Literal["nhwc", "nchw"], AnyCase] = "nhwc"
    epilogue: Epilogue = ()

    dynamic_field: ClassVar[str] = "batch"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; conv2d takes 8 bits or more")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ValueError(f"groups ({self.groups}) does not divide {name} ({channels})")
        if self.gated and (self.groups > 1 or self.out_channels % 2):
            raise ValueError("a gate halves the channels, so it needs one group and even out_channels")
        for axis, name in enumerate(("height", "width")):
            padded, span = self._padded(axis), self._reach(axis)
            if span > padded:
                raise ValueError(f"kernel spans {span} pixels, more than the padded {name} of {padded}")
        if max(*self.extents, self._padded(0), self._padded(1)) > MAX_EXTENT:
            raise ValueError(f"output pixels, filter size and padded sides are each limited to {MAX_EXTENT}")
        return self

    def _padded(self, axis: int) -> int:
        return (self.height, self.width)[axis] + 2 * self.padding[axis]

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    @property
    def out_size(self) -> tuple[int, int]:
        """Height and width of the output."""
        height, width = ((self._padded(axis) - self._reach(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return height, width

    @property
    def extents(self) -> tuple[int, int, int, int]:
        height, width = self.out_size
        depth = self.kernel[0] * self.kernel[1] * self.in_channels // self.groups
        return self.groups, self.max_size * height * width, self.out_channels // self.groups, depth

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    def _shape(self, leading: int, size: tuple[int, int], channels: int) -> tuple[int, ...]:
        return (leading, *size, channels) if self.layout == "nhwc" else (leading, channels, *size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._shape(self._size, (self.height, self.width), self.in_channels)
        weights = self._shape(self.out_channels, self.kernel, self.in_channels // self.groups)
        return (
            self._operand("x", *x),
            self._operand("filter", *weights),
            *(argument for argument, _ in self.step_arguments),
        )

    @property
    def _columns(self) -> int:
        return self.out_channels

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._shape(self._size, self.out_size, columns)

    def __str__(self) -> str:
        fields = self.model_dump(include={"kernel", "stride", "padding", "dilation", "groups", "layout"})
        details = [f"{name}={value}".replace(" ", "") for name, value in fields.items()]
        return self._label(
            f"{self.batch}x{self.height}x{self.width} {self.in_channels}->{self.out_channels}", *details
        )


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


def _op(value: Any) -> str | None:
    op = value.get("op") if isinstance(value, Mapping) else getattr(value, "op", None)
    return op if isinstance(op, str) else None


Workload = Annotated[
    Annotated[Matmul, Tag("matmul")]
    | Annotated[Conv2d, Tag("conv2d")]
    | Annotated[MatmulChain, Tag("matmul_chain")]
    | Annotated[GroupedMatmul, Tag("grouped_matmul")]
    | Annotated[Moe, Tag("moe")],
    Discriminator(
        _op,
        custom_error_type="unknown_op",
        custom_error_message="a workload is an object whose op is "
        "matmul, conv2d, matmul_chain, grouped_matmul or moe",
    ),
    BeforeValidator(lower_names),
]

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(Workload)
_UNION_TAGS = {"matmul", "conv2d", "matmul_chain", "grouped_matmul", "moe", "number", "range"}
_KINDS = {
    "tuple_type": "a list", "list_type": "a list", "model_": "an object", "dict_type": "an object",
    "int_": "a whole number", "float_": "a number", "bool_": "true or false", "string_type": "text",
}  # fmt: skip
"""What was wanted, by how the type of Pydantic's error begins."""


def describe_error(error: Mapping[str, Any]) -> tuple[str, str]:
    """The field and the cause of one Pydantic error, without Pydantic's own vocabulary."""
    path = [str(part) for part in error["loc"]]
    unknown = error["type"] == "extra_forbidden"
    named = [part for part in path[: -1 if unknown else None] if part not in _UNION_TAGS]
    if unknown:
        return ".".join([*named, path[-1][:60]]), "unknown field"
    if error["type"] == "unknown_op":
        named.append("op")
    kind, value, limits = error["type"], error.get("input"), error.get("ctx", {})
    if isinstance(ours := limits.get("error"), InvalidRequestError):
        field, cause = ours.problems[0]
        return ".".join([*named, field]), cause
    cause = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    if kind in ("too_short", "too_long") and isinstance(value, Sized):
        bound = f"least {limits['min_length']}" if kind == "too_short" else f"most {limits['max_length']}"
        cause = f"must have at {bound} item{'s' * (not bound.endswith(' 1'))}, not {len(value)}"
    elif wanted := next((text for start, text in _KINDS.items() if kind.startswith(start)), None):
        cause = f"must be {wanted}, not {value!r:.40}"
    elif kind in ("literal_error", "greater_than", "greater_than_equal", "less_than_equal"):
        cause += f", not {value!r:.40}"
    elif kind == "missing":
        cause = "is required"
    return ".".join(named), cause.replace("String should", "must")


def describe_errors(errors: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Pydantic also calls a list too short when it has only refused an item. That is left out."""
    parents = {tuple(error["loc"][:-1]) for error in errors}
    real = (each for each in errors if each["type"] != "too_short" or tuple(each["loc"]) not in parents)
    return list(dict.fromkeys(map(describe_error, real)))


def parse_workload(value: object) -> Workload:
    """Read any spelling of a workload, or raise `InvalidWorkloadError`."""
    try:
        return _ADAPTER.validate_python(value)
    except ValidationError as error:
        raise InvalidWorkloadError(describe_errors(error.errors())) from None
