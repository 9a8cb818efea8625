"""Workloads whose rows are routed to experts by a tensor that stays on the device."""

from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.fields import MAX_EXTENT, AnyCase, Size
from warptune_schemas.operation import Extent
from warptune_schemas.quantisable import Quantisable
from warptune_schemas.steps import GATES, Epilogue, Step
from warptune_schemas.weights import WeightLayout

MAX_GROUPS = 1024
MAX_TOP_K = 64
_EXPERT_STEPS = frozenset({"scale", "bias"})


def groups_in_use(groups: int, rows: int) -> float:
    """How many get a row, on average, when rows are routed at random."""
    return groups * (1 - (1 - 1 / groups) ** rows)


class GroupedMatmul(Quantisable):
    """Each group's run of the rows of `a`, by that group's own weights, then the epilogue."""

    op: Annotated[Literal["grouped_matmul"], AnyCase] = "grouped_matmul"
    m: Extent
    groups: Annotated[Size, Field(le=MAX_GROUPS)]
    n: Size
    k: Size
    epilogue: Epilogue = ()

    dynamic_field: ClassVar[str] = "m"
    routed: ClassVar[bool] = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if dtypes.is_subbyte(self.dtype):
            raise ValueError(f"dtype {self.dtype} is for matmul only; for 4-bit weights, name a weight_dtype")
        if self.gated and self.n % 2:
            raise ValueError(f"a gate halves the columns, so n must be even, not {self.n}")
        return self

    @property
    def rows_per_size(self) -> int:
        return 1

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return 1, self.max_size * self.rows_per_size, self.n, self.k

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.epilogue

    @property
    def weights(self) -> WeightLayout | None:
        return self._layout(self.n, self.k)

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return (
            *self._factors(self._result_shape(self.k), (self.groups, self.n, self.k)),
            Argument(name="offsets", dtype="int32", shape=(self.groups,)),
            *(argument for argument, _ in self.step_arguments),
        )

    @property
    def moved_bytes(self) -> int:
        unused = 1 - groups_in_use(self.groups, self.extents[1]) / self.groups
        return self.tensor_bytes - int(unused * self.inputs[1].bytes_at(0))

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._size * self.rows_per_size, columns

    def _column_shape(self, columns: int) -> tuple[int, ...]:
        return self.groups, columns

    def __str__(self) -> str:
        return self._label(f"{self.m}x{self.n}x{self.k}", f"groups={self.groups}", *self._format_details)


class Moe(Quantisable):
    """For each token, the weighted sum over its experts of `down(gate(gate_up(x)))`."""

    op: Annotated[Literal["moe"], AnyCase] = "moe"
    m: Extent
    experts: Annotated[Size, Field(le=MAX_GROUPS)]
    top_k: Annotated[Size, Field(le=MAX_TOP_K)]
    hidden: Size
    intermediate: Size
    gate_up_epilogue: Epilogue = ("swiglu",)
    down_epilogue: Epilogue = ()
    b_layout: Annotated[Literal["nk", "kn"], AnyCase] = "nk"
    """Of each expert's two matrices. With `kn`, a row holds the weights of one input."""
    interleaved: bool = False
    """Whether the gating and the gated columns of `gate_up` and of its steps' operands alternate."""
    batch_invariant: bool = False
    """Whether a token's bits must depend neither on m nor on the other tokens."""

    dynamic_field: ClassVar[str] = "m"
    routed: ClassVar[bool] = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        is_scaled = self.quantise_from or (self.block_scale and "e4m3" in self.dtype)
        if self.dtype not in ("float16", "bfloat16") and not is_scaled:
            raise ValueError(
                "dtype of a moe must be float16, bfloat16, float8_e4m3fn with a block_scale, "
                f"or float8_e4m3fn or int8 with a quantise_from, not {self.dtype}"
            )
        if self.dtype == "int8" and self.intermediate * 128**2 >= 2**31:
            raise ValueError(f"intermediate = {self.intermediate} could overflow the int32 accumulator")
        if self.result_dtype not in ("float16", "bfloat16", "float32"):
            raise ValueError(f"out_dtype of a moe must be float16, bfloat16 or float32, not {self.out_dtype}")
        if self.top_k > self.experts:
            raise ValueError(f"top_k ({self.top_k}) is above experts ({self.experts})")
        activations = [step for step in self.gate_up_epilogue if step not in _EXPERT_STEPS]
        if len(activations) != 1 or activations[0] not in {*GATES, "relu2"}:
            raise ValueError("gate_up_epilogue takes one gate or relu2, and otherwise only scale and bias")
        if set(self.down_epilogue) - _EXPERT_STEPS:
            raise ValueError("down_epilogue takes only scale and bias")
        if self.interleaved and self.up_columns == self.intermediate:
            raise ValueError("interleaved needs a gate in gate_up_epilogue")
        if (self.interleaved or self.b_layout == "kn") and (is_scaled or self.weight_dtype):
            raise ValueError("b_layout kn and interleaved are for 16-bit weights only")
        if max(self.extents) > MAX_EXTENT:
            raise ValueError(f"m * top_k and 2 * intermediate are each limited to {MAX_EXTENT}")
        return self

    @property
    def is_batch_invariant(self) -> bool:
        return self.batch_invariant

    def in_rows(self) -> Self:
        """The same with the default arrangement of weights, which is also that of its `products`."""
        return self.model_copy(update={"b_layout": "nk", "interleaved": False})

    @property
    def up_columns(self) -> int:
        """Of the first product, which a gate halves."""
        return self.intermediate * (1 if GATES.isdisjoint(self.gate_up_epilogue) else 2)

    @property
    def hidden_dtype(self) -> str:
        """To which each product is rounded."""
        return self.quantise_from or dtypes.default_result(self.dtype)

    def products(self, rows: int = 1) -> tuple[GroupedMatmul, GroupedMatmul]:
        """Each as a workload of its own, for `rows` pairs of a token and an expert."""
        return _products(self, rows)

    def places(self, product: int) -> dict[str, int]:
        """Where each argument of a product lies among the layer's, if it is one of them."""
        names = [argument.name for argument in self.inputs]
        return {own.name: names.index(name) for own, name in self._named(product)}

    def _named(self, product: int) -> list[tuple[Argument, str]]:
        weights = ("gate_up", "down")[product]
        names = {"a": "x", "a_scales": "x_scales", "b": weights, "b_scales": f"{weights}_scales"}
        own = self.products()[product].with_span(1, 1).inputs
        inner = ("offsets", "a")[: 1 + product]
        return [
            (each, names.get(each.name, f"{weights}_{each.name}")) for each in own if each.name not in inner
        ]

    @property
    def inputs(self) -> tuple[Argument, ...]:
        shared = {
            name: Argument(name=name, dtype=own.dtype, shape=own.shape_at(self._size))
            for product in (0, 1)
            for own, name in self._named(product)
        }
        for name in ("gate_up", "down") if self.b_layout == "kn" else ():
            experts, n, k = shared[name].shape
            shared[name] = Argument(name=name, dtype=self.dtype, shape=(experts, k, n))
        first = ("x", "gate_up", "down", "x_scales", "gate_up_scales", "down_scales")
        return (
            *[shared.pop(name) for name in first if name in shared],
            Argument(name="expert_ids", dtype="int32", shape=(self._size, self.top_k)),
            Argument(name="expert_weights", dtype="float32", shape=(self._size, self.top_k)),
            *shared.values(),
        )

    @property
    def extents(self) -> tuple[int, int, int, int]:
        return 1, self.max_size * self.top_k, self.up_columns, self.hidden

    @property
    def flops(self) -> int:
        return 2 * self.max_size * self.top_k * (self.up_columns + self.intermediate) * self.hidden

    @property
    def weights(self) -> WeightLayout | None:
        return self.products()[0].weights

    @property
    def prepared(self) -> dict[int, WeightLayout]:
        return {1 + at: each.weights for at, each in enumerate(self.products()) if each.weights}

    @property
    def moved_bytes(self) -> int:
        unused = (1 - self.top_k / self.experts) ** self.max_size
        return self.tensor_bytes - int(unused * sum(each.bytes_at(0) for each in self.inputs[1:3]))

    @property
    def _columns(self) -> int:
        return self.hidden

    def _result_shape(self, columns: int) -> tuple[int, ...]:
        return self._size, columns

    def __str__(self) -> str:
        steps = self.model_dump(include={"gate_up_epilogue", "down_epilogue"})
        return self._label(
            f"{self.m}x{self.hidden}x{self.intermediate}",
            f"experts={self.experts} top_k={self.top_k}",
            *self._format_details,
            *(f"{name.removesuffix('_epilogue')}={'+'.join(listed)}" for name, listed in steps.items()),
            "kn" * (self.b_layout == "kn"),
            "interleaved" * self.interleaved,
            "batch_invariant" * self.batch_invariant,
        )


@lru_cache(maxsize=256)
def _products(layer: Moe, rows: int) -> tuple[GroupedMatmul, GroupedMatmul]:
    shared = layer.model_dump(include=Quantisable.model_fields.keys() - {"op"})
    shared |= {"m": rows, "groups": layer.experts, "out_dtype": layer.hidden_dtype}
    first = {"n": layer.up_columns, "k": layer.hidden, "epilogue": layer.gate_up_epilogue}
    second = {"n": layer.hidden, "k": layer.intermediate, "epilogue": layer.down_epilogue}
    second |= {"quantise_from": layer.hidden_dtype} if layer.block_scale else {}
    return GroupedMatmul.model_validate(shared | first), GroupedMatmul.model_validate(shared | second)
