"""What planning needs of an op, and the pieces from which ops describe their products."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, TypeVar

from warptune_schemas import dtypes
from warptune_schemas.heads import Heads
from warptune_schemas.quantisable import SCALE_BLOCK, Quantisable, scale_blocks
from warptune_schemas.steps import GATES, STEP_ARGUMENTS, Reach
from warptune_schemas.weights import BLOCK_K, WeightLayout
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.gemm import (
    BlockScales,
    ColumnGroups,
    Further,
    Gemm,
    Rotary,
    RowQuantisation,
    StepOperand,
)
from warptune_tuner.kernels.steps import STEPS, ForkStep, GroupStep, OutputStep
from warptune_tuner.kernels.views import (
    GATE_RUN,
    Address,
    Linear,
    Matrix,
    Operand,
    Output,
    Quantised,
    round_up,
)
from warptune_tuner.ops import op_part

OutputLayout = Callable[[int, int], Output]
"""A tensor like the output, from its place among the arguments and its columns."""


W = TypeVar("W")


@dataclass(frozen=True)
class Layers(Generic[W]):
    """The products of an op that feeds one to the next."""

    shapes: Callable[[W], tuple[tuple[int, int], ...]]
    """Returns (n, k) of each."""
    scratch_words: Callable[[W], dict[str, int]]
    """Returns what a `cpu` thread holds between them for each of its rows, by name."""


@dataclass(frozen=True)
class Lowering(Generic[W]):
    gemm: Callable[[W], Gemm]
    """Returns the op's product. Of several, it returns one that the op's own templates start from."""
    features: Callable[[W], dict[str, float]]
    """Returns what the cost model should know beyond extents and types, scaled as `traits` scales them."""
    line_values: Callable[[W], int] | None = None
    """Returns how many values of k lie together in memory, where that is not all of them."""
    layers: Layers[W] | None = None
    """Set for an op of several products, which brings its own templates and its own `cpu` module."""
    edges: Callable[[W], Iterator[int]] | None = None
    """Returns where a GPU's buckets end, for an op whose size says too little to cut them finer."""
    has_own_cpu: bool = False
    """Whether an op of one product brings a `cpu` module too."""
    has_own_templates: Callable[[W], bool] | None = None
    """Returns whether the general GPU templates must decline a workload of one product."""


def lowering_of(workload: Workload) -> Lowering[Any]:
    lowering: Lowering[Any] = op_part(workload.op, "lowering")
    return lowering


@lru_cache(maxsize=1024)
def lower(workload: Workload) -> Gemm:
    return lowering_of(workload).gemm(workload)


def is_one_product(workload: Workload) -> bool:
    """Whether `lower` returns the whole op."""
    return lowering_of(workload).layers is None


def suits_general_templates(workload: Workload) -> bool:
    declines = lowering_of(workload).has_own_templates
    return is_one_product(workload) and not (declines and declines(workload))


def dense_matrix(
    tensor: int, dtype: str, rows: Linear, k: int, batch: int = 1, k_major: bool = True
) -> Matrix:
    item, depth = dtypes.item_bytes(dtype), dtypes.storage_length(dtype, k)
    batch_stride = rows * (depth * item * (batch > 1))
    if k_major or depth == 1 or rows == Linear(1):
        return Matrix(Address(tensor), dtype, rows, depth, batch_stride, depth * item, Linear(item))
    return Matrix(Address(tensor), dtype, rows, depth, batch_stride, item, rows * item)


def prepared_weights(layout: WeightLayout, batch: int) -> Quantised:
    depth = layout.k_blocks * BLOCK_K
    strides = Linear(2 * depth * layout.n * (batch > 1)), 2 * depth, Linear(2)
    return Quantised(Address(1), layout.dtype, Linear(layout.n), depth, *strides, layout=layout)


def call_size(workload: Workload) -> Linear:
    return Linear(0, 1) if workload.span else Linear(workload.max_size)


def row_major(workload: Workload, tensor: int, columns: int) -> Output:
    row = columns * (item := dtypes.item_bytes(workload.result_dtype))
    strides = call_size(workload) * (row * (workload.extents[0] > 1)), row, item
    return Output(Address(tensor), workload.result_dtype, columns, *strides, strided=bool(workload.strided))


def _step_operands(
    workload: Workload, layout: OutputLayout, apart: Mapping[Reach, int]
) -> Iterator[StepOperand]:
    """`apart` has the reaches whose operands differ from batch to batch."""
    listed, halves, places = workload.joined().step_arguments, 1 + workload.gated, workload.input_places
    end = len(places) - len(workload.further_outputs)
    arguments = zip(places[end - len(listed) : end], listed, strict=True)
    columns = workload.extents[2] // halves
    for step in workload.steps:
        own = [next(arguments) for _ in STEP_ARGUMENTS.get(step, ())]
        for first in range(0, halves * columns, columns):
            for tensors, (argument, reach) in own:
                tensor = tensors[0]
                if len(tensors) > 1:
                    parts = () if workload.gated else tuple(workload.inputs[at].shape[0] for at in tensors)
                    yield StepOperand(Address(tensors[first // columns]), argument.dtype, reach, parts=parts)
                    continue
                view = layout(tensor, halves * columns) if reach == "element" else None
                stride = (
                    view.column_stride if view else dtypes.item_bytes(argument.dtype) * (reach == "column")
                )
                address = Address(tensor, first * stride)
                view = replace(view, address=address, columns=columns) if view else None
                batch_items = (
                    halves * columns if workload.routed and reach == "column" else apart.get(reach, 0)
                )
                terms = argument.shape[1] if reach == "row" and len(argument.shape) > 1 else 0
                yield StepOperand(address, argument.dtype, reach, batch_items, view, terms=terms)
        halves = 1 if step in GATES else halves


def _rotary(workload: Workload, heads: Heads) -> Rotary:
    named = {each.name: Address(at) for at, each in enumerate(workload.inputs)}
    weights = (named["q_weight"], named["k_weight"]) if heads.is_normed else ()
    targets = tuple(map(Address, workload.further_places))
    scalars = named.get("epsilon_of_heads"), named.get("cache_position")
    return Rotary(heads, named["cos"], named["sin"], targets, weights, *scalars)


def gemm_with_steps(
    workload: Workload, batch: int, a: Operand, b: Matrix, layout: OutputLayout, apart: Mapping[Reach, int]
) -> Gemm:
    columns = workload.extents[2] // (1 + workload.gated)
    if workload.gated:
        b = replace(b, rows=Linear(2 * round_up(columns, GATE_RUN)), gate_rows=columns)
    output = layout(len(workload.inputs), columns)
    operands = tuple(_step_operands(workload, layout, apart))
    if not (places := workload.further_places) or "bias_grad" in workload.steps:
        return Gemm(workload, batch, a, b, output, operands)
    if heads := workload.rotary_heads:
        return Gemm(workload, batch, a, b, output, operands, rotary=_rotary(workload, heads))
    step, first = STEPS[workload.steps[-1]], len(operands) - len(STEP_ARGUMENTS[workload.steps[-1]])
    if isinstance(step, GroupStep):
        count = getattr(workload, "norm_groups", None)
        sizes = (workload.output.shape[0], count) if count else (1, columns)
        groups = ColumnGroups(step, operands[first:], Address(places[0]), *sizes)
        return Gemm(workload, batch, a, b, output, operands[:first], column_groups=groups)
    item = dtypes.item_bytes(dtype := workload.further_outputs[0].dtype)
    elements = Output(Address(places[0]), dtype, columns, Linear(0), columns * item, item)
    if isinstance(step, ForkStep):
        return Gemm(workload, batch, a, b, output, operands, fork=elements)
    assert isinstance(step, OutputStep)
    further = Further(step, operands[first:], elements, Address(places[1]) if step.run_term else None)
    return Gemm(workload, batch, a, b, output, operands[:first], further)


def with_block_or_row_scales(gemm: Gemm, workload: Quantisable) -> Gemm:
    if workload.quantises_rows:
        names = [each.name for each in workload.inputs]
        fixed = Address(names.index("input_scale")) if workload.fixed_scale else None
        return replace(gemm, row_quantisation=RowQuantisation(fixed))
    if not workload.block_scale:
        return gemm
    blocks, given = scale_blocks(gemm.k), not workload.quantise_from
    of_b = dense_matrix(
        2 + given, "float32", Linear(scale_blocks(workload.extents[2])), blocks, gemm.batches(gemm.b)
    )
    of_b = replace(of_b, rows=gemm.b.rows, gate_rows=gemm.b.gate_rows, repeat=SCALE_BLOCK)
    of_a = dense_matrix(2, "float32", gemm.a.rows, blocks) if given else None
    return replace(gemm, scales=BlockScales(of_a, of_b))


def scale_features(gemm: Gemm) -> dict[str, float]:
    return {"block_scaled": 3.0} if gemm.scales else {}
