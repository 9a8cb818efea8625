"""What every kind of workload has in common."""

import hashlib
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from warptune_schemas import dtypes
from warptune_schemas.arguments import DYNAMIC, Argument
from warptune_schemas.dtypes import DType, OutDType
from warptune_schemas.fields import InSpelling, OutSpelling, Size
from warptune_schemas.formula import Length
from warptune_schemas.heads import Heads
from warptune_schemas.steps import GATES, NORM_STEPS, STEP_ARGUMENTS, STEP_OUTPUTS, SUM_RUN, Reach, Step
from warptune_schemas.weights import WeightLayout


def lower_names(value: Any) -> Any:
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
    """Every size from `min` to `max`, both included."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min: Size
    max: Size

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self

    def __str__(self) -> str:
        return f"[{self.min}..{self.max}]"


Extent = Annotated[
    Annotated[Size, Tag("number")] | Annotated[Range, BeforeValidator(lower_names), Tag("range")],
    Discriminator(lambda value: "range" if isinstance(value, Mapping | Range) else "number"),
]


class Operation(BaseModel):
    """Each is `batch` products of [m, k] by [k, n]: see `extents`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: str
    dtype: Annotated[DType, InSpelling]
    out_dtype: Annotated[OutDType | None, OutSpelling] = None

    dynamic_field: ClassVar[str]
    """The field that a range would make dynamic. Its value is a call's size."""
    fixed_extents: ClassVar[tuple[str, ...]] = ("n", "k")
    """Which of the equivalent matmul's n and k are the same at every size in a range."""
    routed: ClassVar[bool] = False
    """Whether an input chooses each row's weights."""
    norm_steps: ClassVar[frozenset[str]] = frozenset()
    """Those of `NORM_STEPS` that its epilogue may have."""

    @property
    @abstractmethod
    def extents(self) -> tuple[int, int, int, int]:
        """(batch, m, n, k) of the equivalent matmul, with a dynamic size at its largest."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[Argument, ...]:
        """The tensors before `out`, in calling order. Any `further_outputs` are the last of them."""

    @abstractmethod
    def _result_shape(self, columns: int) -> tuple[int, ...]: ...

    @property
    def output_lengths(self) -> tuple[Length, ...]:
        """The output's shape, with any formulas still in it."""
        return self._result_shape(self._columns // (1 + self.gated))

    @property
    def output(self) -> Argument:
        return Argument(name="out", dtype=self.result_dtype, shape=self.output_lengths)

    @property
    def further_outputs(self) -> tuple[Argument, ...]:
        """The tensors that the last step fills."""
        if STEP_OUTPUTS.keys().isdisjoint(self.steps):
            return ()
        shape = self.output.shape
        shapes = {
            "element": shape,
            "row": (*shape[:-1], shape[-1] // SUM_RUN),
            "column": (2, shape[-1]) if "column_stats" in self.steps else (shape[0], 2, shape[-1]),
        }
        return tuple(
            Argument(
                name=each.name,
                dtype=self.result_dtype if each.dtype == "result" else each.dtype,
                shape=shapes[each.reach],
            )
            for step in self.steps
            for each in STEP_OUTPUTS.get(step, ())
        )

    @property
    def rotary_heads(self) -> Heads | None:
        """What a row holds, if the last step is `rotary`."""
        return None

    @property
    def further_places(self) -> range:
        """Where the further outputs stand among `inputs`."""
        return range(len(self.inputs) - len(self.further_outputs), len(self.inputs))

    @property
    def strided(self) -> tuple[str, ...]:
        """The arguments that may be column slices of wider tensors. One of four axes may have any strides."""
        return ()

    @property
    def broadcast(self) -> dict[str, tuple[int, ...]]:
        """The inputs that are broadcast to a shape, by name. Each axis may have that extent, or 1."""
        return {}

    @property
    def weights(self) -> WeightLayout | None:
        """Of the second input, or of all its parts together, if it is quantised."""
        return None

    @property
    def prepared(self) -> dict[int, WeightLayout]:
        """The inputs that `prepare` gives, by their places. With experts, each has a leading axis."""
        return {1: self.weights} if self.weights else {}

    @property
    def quantises_rows(self) -> bool:
        """Whether the call rounds each row of 16-bit activations to `dtype`, and scales its sums back."""
        return False

    def dequantised(self) -> Self:
        """The same with plain weights."""
        return self

    def without_norms(self) -> Self:
        """The same without the steps that write further outputs, or read another kernel's."""
        kept = tuple(step for step in self.steps if step not in NORM_STEPS)
        return self if kept == self.steps else self.model_copy(update={"epilogue": kept})

    def joined(self) -> Self:
        """The same with its weights in one tensor."""
        return self

    @property
    def input_places(self) -> tuple[range, ...]:
        """For each input of `joined()`, the places of the inputs that make it up."""
        return tuple(range(at, at + 1) for at in range(len(self.inputs)))

    @property
    def span(self) -> Range | None:
        """The sizes that a call may have, if there is a range of them."""
        size = getattr(self, self.dynamic_field)
        return size if isinstance(size, Range) else None

    @property
    def max_size(self) -> int:
        size: int | Range = getattr(self, self.dynamic_field)
        return size.max if isinstance(size, Range) else size

    @classmethod
    def fields_with_ranges(cls) -> tuple[str, ...]:
        """The fields that may be written as ranges."""
        return (cls.dynamic_field,)

    @property
    def ranges(self) -> dict[str, Range]:
        """The sizes that a call gives, by their fields."""
        return {self.dynamic_field: span} if (span := self.span) else {}

    @property
    def size_fields(self) -> tuple[str, ...]:
        """The ranges whose product is a call's size."""
        return tuple(self.ranges)

    @property
    def size_name(self) -> str:
        return " * ".join(self.size_fields) or self.dynamic_field

    @property
    def has_formulas(self) -> bool:
        """Whether its shapes are formulas of its `ranges`, and not multiples of one size."""
        return False

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """The workload of one call, given a value for each of its `ranges`."""
        return self.model_copy(update=sizes)

    def sizes_at(self, size: int) -> dict[str, int]:
        """The value of each of its `ranges` in a call of this size."""
        return dict.fromkeys(self.ranges, size)

    def samples(self, buckets: Sequence[tuple[int, int]]) -> list[Self]:
        """The calls on which to check the buckets with these ends: a ragged one and the largest of each."""
        return [self.at(size) for bucket in buckets for size in sorted({*bucket})]

    def size_of(self, other: "Operation") -> int:
        """The size that the other's largest call has for this workload's kernel."""
        return other.max_size

    def holds(self, other: "Operation") -> bool:
        """Whether this has a range, and its kernel takes every call of the other's."""
        if (span := self.span) is None or other.has_formulas:
            return False
        least = other.span.min if other.span else other.max_size
        within = span.min <= least <= other.max_size <= span.max
        return within and other.with_span(span.min, span.max).key == self.key

    def with_span(self, low: int, high: int) -> Self:
        return self.model_copy(update={self.dynamic_field: Range(min=low, max=high)})

    def up_to(self, size: int) -> Self:
        """The workload that takes every call of at most this size."""
        return self.with_span(1, size)

    def at(self, size: int) -> Self:
        """A dynamic workload at one size. Any other is itself."""
        return self.model_copy(update={self.dynamic_field: size}) if self.span else self

    @property
    def gated(self) -> bool:
        return not GATES.isdisjoint(self.steps)

    @property
    def steps(self) -> tuple[Step, ...]:
        """What is applied to the final accumulator."""
        return ()

    @property
    def result_dtype(self) -> str:
        """`out_dtype`, or its default."""
        return self.out_dtype or dtypes.default_result(self.dtype)

    @property
    def rows_per_size(self) -> int:
        """How many rows of the product each unit of a call's size makes."""
        return max(1, self.extents[1] // self.max_size)

    @property
    def repeats_with_size(self) -> bool:
        """Whether inputs that repeat along the call's size give an output that repeats along it too."""
        return not self.routed

    @property
    def widest(self) -> int:
        """The most columns that a row has at any point of the computation."""
        return self.extents[2]

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's bits must depend neither on the call's size nor on the other rows."""
        return False

    @property
    def flops(self) -> int:
        batch, m, n, k = self.extents
        return 2 * batch * m * n * k

    @property
    def tensor_bytes(self) -> int:
        """The size of all inputs and the output."""
        if self.has_formulas:
            return self.at(self.max_size).tensor_bytes
        return sum(argument.bytes_at(self.max_size) for argument in (*self.inputs, self.output))

    @property
    def moved_bytes(self) -> int:
        """What a call reads and writes: with experts, under uniform routing."""
        return self.tensor_bytes

    @property
    def least_moved_bytes(self) -> int:
        """What no kernel can avoid reading and writing."""
        return self.moved_bytes

    @property
    def key(self) -> str:
        """The same 64 hex digits for every spelling of this workload."""
        text = json.dumps(self.model_dump(mode="json"), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    def _label(self, sizes: str, *details: str) -> str:
        types = self.dtype + (f"->{self.out_dtype}" if self.out_dtype else "")
        return " ".join(filter(None, (self.op, sizes, types, *details, "+".join(self.steps))))

    @property
    def _size(self) -> int:
        return DYNAMIC if self.span else self.max_size

    @property
    def _rows(self) -> Length:
        """Of the product, as a shape has them."""
        return self.rows_per_size * self._size

    @property
    def _columns(self) -> int:
        """Of the whole product, before any gate."""
        return self.extents[2]

    def _column_shape(self, columns: int) -> tuple[int, ...]:
        return (columns,)

    @property
    def step_arguments(self) -> tuple[tuple[Argument, Reach], ...]:
        """The inputs that the epilogue adds, in calling order."""
        parameter = self.dtype if self.dtype in ("float16", "bfloat16") else "float32"
        types = {"float32": "float32", "parameter": parameter, "result": self.result_dtype}
        columns, arguments, seen = self._columns, [], Counter[str]()
        for step in self.steps:
            for each in STEP_ARGUMENTS.get(step, ()):
                shapes = {
                    "column": self._column_shape(columns),
                    "row": (self._rows,),
                    "tensor": (1,),
                    "element": self._result_shape(columns),
                }
                seen[each.name] += 1
                name = each.name + f"_{seen[each.name]}" * (seen[each.name] > 1)
                runs = (self.extents[3] // SUM_RUN,) * each.by_run
                argument = Argument(name=name, dtype=types[each.dtype], shape=(*shapes[each.reach], *runs))
                arguments.append((argument, each.reach))
            columns //= 1 + (step in GATES)
        return tuple(arguments)

    def _operand(self, name: str, *shape: int) -> Argument:
        packed = (*shape[:-1], dtypes.storage_length(self.dtype, shape[-1]))
        return Argument(name=name, dtype=dtypes.storage_dtype(self.dtype), shape=packed)

    @model_validator(mode="after")
    def _consistent_types(self) -> Self:
        must_name = dtypes.is_integer(self.dtype) and (self.steps or self.quantises_rows)
        if must_name and self.out_dtype is None:
            cause = "an epilogue" if self.steps else "a quantise_from"
            raise ValueError(f"out_dtype must be named when {self.dtype} inputs have {cause}")
        if dtypes.is_integer(self.dtype):
            longest = (2**31 - 1) // max(abs(end) for end in dtypes.INTEGER_RANGE[self.dtype]) ** 2
            if self.extents[3] > longest:
                raise ValueError(
                    f"k = {self.extents[3]} could overflow the int32 accumulator; "
                    f"{self.dtype} allows {longest}"
                )
        elif self.out_dtype == "int32":
            raise ValueError(f"out_dtype int32 needs integer inputs, not {self.dtype}")
        if self.out_dtype == dtypes.default_result(self.dtype) and not must_name:
            object.__setattr__(self, "out_dtype", None)
        return self

    @model_validator(mode="after")
    def _possible_steps(self) -> Self:
        if steps := NORM_STEPS.intersection(self.steps) - self.norm_steps:
            raise ValueError(f"the epilogue of {self.op} cannot have {min(steps)}")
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
        for name in kept.keys() & {"kernel", "stride", "padding", "dilation", "upsample"}:
            if len(set(kept[name])) == 1:
                kept[name] = kept[name][0]
        return kept
