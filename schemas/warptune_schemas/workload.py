"""Workloads: what a kernel computes, in one canonical spelling."""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    TypeAdapter,
    ValidationError,
    model_serializer,
    model_validator,
)

from warptune_schemas import dtypes
from warptune_schemas.arguments import DYNAMIC, Argument
from warptune_schemas.dtypes import DType, OutDType
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.fields import MAX_EXTENT, AnyCase, InSpelling, MarginPair, OutSpelling, Size, SizePair

Step = Literal[
    "scale", "row_scale", "tensor_scale", "bias", "residual", "scaled_residual",
    "relu", "gelu", "gelu_tanh", "silu", "sigmoid",
]  # fmt: skip
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
Epilogue = Annotated[tuple[Annotated[Step, AnyCase], ...], Field(max_length=16)]

MAX_CHAIN_WIDTH = 256


def _lower_names(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    fields: dict[str, Any] = {}
    for name, item in value.items():
        lowered = str(name).strip().lower()
        if lowered in fields:
            raise ValueError(f"field {lowered:.40} is given twice")
        fields[lowered] = item
    if isinstance(fields.get("op"), str):
        fields["op"] = fields["op"].strip().lower()
    return fields


class Range(BaseModel):
    """Every m from `min` to `max`, both included."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min: Size
    max: Size

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


class _Workload(BaseModel):
    """What all operations share. Each is `batch` products of [m, k] by [k, n]: see `extents`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: str
    dtype: Annotated[DType, InSpelling]
    out_dtype: Annotated[OutDType | None, OutSpelling] = None

    @property
    @abstractmethod
    def extents(self) -> tuple[int, int, int, int]:
        """(batch, m, n, k) of the equivalent matmul, with a dynamic m at its largest."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[Argument, ...]:
        """The input tensors, in calling order."""

    @property
    @abstractmethod
    def output(self) -> Argument: ...

    @property
    def steps(self) -> tuple[Step, ...]:
        """What is applied to the final accumulator."""
        return ()

    @property
    def result_dtype(self) -> str:
        """`out_dtype`, or its default."""
        return self.out_dtype or self._default_result()

    @property
    def flops(self) -> int:
        batch, m, n, k = self.extents
        return 2 * batch * m * n * k

    @property
    def tensor_bytes(self) -> int:
        """The size of all inputs and the output."""
        return sum(argument.bytes_at(self.extents[1]) for argument in (*self.inputs, self.output))

    @property
    def key(self) -> str:
        """The same 64 hex digits for every spelling of this workload."""
        text = json.dumps(self.model_dump(mode="json"), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    def _default_result(self) -> str:
        if dtypes.is_integer(self.dtype):
            return "int32"
        return "bfloat16" if dtypes.is_fp8(self.dtype) else dtypes.storage_dtype(self.dtype)

    def _label(self, sizes: str, *details: str) -> str:
        types = self.dtype + (f"->{self.out_dtype}" if self.out_dtype else "")
        return " ".join(filter(None, (self.op, sizes, types, *details, "+".join(self.steps))))

    def _step_operands(self, rows: int) -> tuple[Argument, ...]:
        batch, _, n, _ = self.extents
        columns = (n * batch if self.op == "conv2d" else n,)
        bias = self.dtype if self.dtype in ("float16", "bfloat16") else "float32"
        residual = ("residual", self.output.dtype, self.output.shape)
        operands: dict[str, list[tuple[str, str, tuple[int, ...]]]] = {
            "scale": [("scale", "float32", columns)],
            "row_scale": [("row_scale", "float32", (rows,))],
            "tensor_scale": [("tensor_scale", "float32", (1,))],
            "bias": [("bias", bias, columns)],
            "residual": [residual],
            "scaled_residual": [residual, ("residual_scale", "float32", (1,))],
        }
        arguments, seen = [], []
        for step in self.steps:
            for name, dtype, shape in operands.get(step, []):
                seen.append(name)
                suffix = f"_{seen.count(name)}" if seen.count(name) > 1 else ""
                arguments.append(Argument(name=name + suffix, dtype=dtype, shape=shape))
        return tuple(arguments)

    def _operand(self, name: str, *shape: int) -> Argument:
        packed = (*shape[:-1], dtypes.storage_length(self.dtype, shape[-1]))
        return Argument(name=name, dtype=dtypes.storage_dtype(self.dtype), shape=packed)

    @model_validator(mode="after")
    def _consistent_types(self) -> Self:
        if dtypes.is_integer(self.dtype):
            if self.steps and self.out_dtype is None:
                raise ValueError(f"out_dtype must be named when {self.dtype} inputs have an epilogue")
            longest = (2**31 - 1) // max(abs(end) for end in dtypes.INTEGER_RANGE[self.dtype]) ** 2
            if self.extents[3] > longest:
                raise ValueError(
                    f"k = {self.extents[3]} could overflow the int32 accumulator; "
                    f"{self.dtype} allows {longest}"
                )
        elif self.out_dtype == "int32":
            raise ValueError(f"out_dtype int32 needs integer inputs, not {self.dtype}")
        must_name = dtypes.is_integer(self.dtype) and self.steps
        if self.out_dtype == self._default_result() and not must_name:
            object.__setattr__(self, "out_dtype", None)
        return self

    @model_serializer(mode="wrap")
    def _canonical(self, handler: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # A return annotation would replace the model's JSON schema.
        fields = type(self).model_fields
        kept = {
            name: value
            for name, value in handler(self).items()
            if name == "op" or getattr(self, name) != fields[name].default
        }
        for name in kept.keys() & {"kernel", "stride", "padding", "dilation"}:
            if kept[name][0] == kept[name][1]:
                kept[name] = kept[name][0]
        return kept


class Matmul(_Workload):
    """out[m, n] = a[m, k] @ b[k, n], then the epilogue."""

    op: Annotated[Literal["matmul"], AnyCase] = "matmul"
    m: Annotated[
        Annotated[Size, Tag("number")] | Annotated[Range, BeforeValidator(_lower_names), Tag("range")],
        Discriminator(lambda value: "range" if isinstance(value, Mapping | Range) else "number"),
    ]
    n: Size
    k: Size
    batch: Size = 1
    a_layout: Annotated[Literal["mk", "km"], AnyCase] = "mk"
    b_layout: Annotated[Literal["nk", "kn"], AnyCase] = "nk"
    bit_op: Annotated[Literal["xor", "and"], AnyCase] = "xor"
    epilogue: Epilogue = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype) and (self.a_layout, self.b_layout) != ("mk", "nk"):
            raise ValueError(f"{self.dtype} is packed along k, so a_layout must be mk and b_layout nk")
        if self.bit_op != "xor" and self.dtype != "int1":
            raise ValueError(f"bit_op applies to int1 only, not {self.dtype}")
        return self

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return self.batch, self.m.max if isinstance(self.m, Range) else self.m, self.n, self.k

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def _rows(self) -> int:
        return DYNAMIC if isinstance(self.m, Range) else self.m

    @property
    def _leading(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    @property
    def inputs(self) -> tuple[Argument, ...]:
        sizes = {"m": self._rows, "n": self.n, "k": self.k}
        a = self._operand("a", *self._leading, *(sizes[axis] for axis in self.a_layout))
        b = self._operand("b", *self._leading, *(sizes[axis] for axis in self.b_layout))
        return (a, b, *self._step_operands(self._rows))

    @property
    def output(self) -> Argument:
        return Argument(name="out", dtype=self.result_dtype, shape=(*self._leading, self._rows, self.n))

    def __str__(self) -> str:
        m = f"[{self.m.min}..{self.m.max}]" if isinstance(self.m, Range) else self.m
        layouts = f"{self.a_layout},{self.b_layout}"
        return self._label(
            f"{m}x{self.n}x{self.k}",
            f"batch={self.batch}" if self.batch > 1 else "",
            layouts if layouts != "mk,nk" else "",
            self.bit_op if self.dtype == "int1" else "",
        )


class Conv2d(_Workload):
    """Cross-correlation, as `torch.nn.functional.conv2d` computes it, then the epilogue."""

    op: Annotated[Literal["conv2d"], AnyCase] = "conv2d"
    batch: Size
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; conv2d takes 8 bits or more")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels % self.groups:
                raise ValueError(f"groups ({self.groups}) does not divide {name} ({channels})")
        for axis, name in enumerate(("height", "width")):
            padded, span = self._padded(axis), self._span(axis)
            if span > padded:
                raise ValueError(f"kernel spans {span} pixels, more than the padded {name} of {padded}")
        if max(*self.extents, self._padded(0), self._padded(1)) > MAX_EXTENT:
            raise ValueError(f"output pixels, filter size and padded sides are each limited to {MAX_EXTENT}")
        return self

    def _padded(self, axis: int) -> int:
        return (self.height, self.width)[axis] + 2 * self.padding[axis]

    def _span(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    @property
    def out_size(self) -> tuple[int, int]:
        """Height and width of the output."""
        height, width = ((self._padded(axis) - self._span(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return height, width

    @property
    def extents(self) -> tuple[int, int, int, int]:
        height, width = self.out_size
        depth = self.kernel[0] * self.kernel[1] * self.in_channels // self.groups
        return self.groups, self.batch * height * width, self.out_channels // self.groups, depth

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    def _shape(self, leading: int, size: tuple[int, int], channels: int) -> tuple[int, ...]:
        return (leading, *size, channels) if self.layout == "nhwc" else (leading, channels, *size)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        x = self._shape(self.batch, (self.height, self.width), self.in_channels)
        weights = self._shape(self.out_channels, self.kernel, self.in_channels // self.groups)
        return (
            self._operand("x", *x),
            self._operand("filter", *weights),
            *self._step_operands(self.extents[1]),
        )

    @property
    def output(self) -> Argument:
        shape = self._shape(self.batch, self.out_size, self.out_channels)
        return Argument(name="out", dtype=self.result_dtype, shape=shape)

    def __str__(self) -> str:
        fields = self.model_dump(include={"kernel", "stride", "padding", "dilation", "groups", "layout"})
        details = [f"{name}={value}".replace(" ", "") for name, value in fields.items()]
        return self._label(
            f"{self.batch}x{self.height}x{self.width} {self.in_channels}->{self.out_channels}", *details
        )


class MatmulChain(_Workload):
    """Layers of `x @ w[i].T`, with a scale (integers only) and the activation between them."""

    op: Annotated[Literal["matmul_chain"], AnyCase] = "matmul_chain"
    m: Size
    k: Size
    widths: Annotated[tuple[Size, ...], Field(min_length=2, max_length=8)]
    activation: Annotated[Activation, AnyCase] = "none"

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

    @property
    def output(self) -> Argument:
        return Argument(name="out", dtype=self.result_dtype, shape=(self.m, self.widths[-1]))

    def __str__(self) -> str:
        sizes = "->".join(str(width) for width in (self.k, *self.widths))
        return self._label(f"{self.m}x{sizes}", self.activation if self.activation != "none" else "")


def _op(value: Any) -> str | None:
    op = value.get("op") if isinstance(value, Mapping) else getattr(value, "op", None)
    return op if isinstance(op, str) else None


Workload = Annotated[
    Annotated[Matmul, Tag("matmul")]
    | Annotated[Conv2d, Tag("conv2d")]
    | Annotated[MatmulChain, Tag("matmul_chain")],
    Discriminator(
        _op,
        custom_error_type="unknown_op",
        custom_error_message="a workload is an object whose op is matmul, conv2d or matmul_chain",
    ),
    BeforeValidator(_lower_names),
]

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(Workload)
_UNION_TAGS = {"matmul", "conv2d", "matmul_chain", "number", "range"}


def describe_error(error: Mapping[str, Any]) -> tuple[str, str]:
    """The field and the cause of one Pydantic error, without Pydantic's own vocabulary."""
    path = [str(part) for part in error["loc"]]
    unknown = error["type"] == "extra_forbidden"
    named = [part for part in path[: -1 if unknown else None] if part not in _UNION_TAGS]
    if unknown:
        return ".".join([*named, path[-1][:60]]), "unknown field"
    if error["type"] == "unknown_op":
        named.append("op")
    cause = str(error["msg"]).removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] in ("literal_error", "greater_than_equal", "less_than_equal"):
        cause += f", not {error['input']!r:.40}"
    return ".".join(named), cause


def parse_workload(value: object) -> Workload:
    """Read any spelling of a workload, or raise `InvalidWorkloadError`."""
    try:
        return _ADAPTER.validate_python(value)
    except ValidationError as error:
        raise InvalidWorkloadError([describe_error(item) for item in error.errors()]) from None
