"""Each op as a `Gemm`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial, singledispatch

from warptune_schemas import dtypes
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks
from warptune_schemas.steps import GATES, STEP_ARGUMENTS, Reach
from warptune_schemas.weights import BLOCK_K, WeightLayout
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain, Workload
from warptune_tuner.kernels.experts import ExpertProduct, expert_product, placed_in_layer
from warptune_tuner.kernels.gemm import BlockScales, Gemm, Groups, RowQuantisation, StepOperand
from warptune_tuner.kernels.views import (
    GATE_RUN,
    Address,
    Image,
    Linear,
    Matrix,
    Operand,
    Output,
    Quantised,
    Window,
    round_up,
)

_Layout = Callable[[int, int], Output]
"""A tensor like the output, from its place among the arguments and its columns."""


@lru_cache(maxsize=1024)
def lower(workload: Workload) -> Gemm:
    return _lower(workload)


@singledispatch
def _lower(workload: object) -> Gemm:
    raise NotImplementedError(f"{type(workload).__name__} has no lowering")


def dense_matrix(
    tensor: int, dtype: str, rows: Linear, k: int, batch: int = 1, k_major: bool = True
) -> Matrix:
    item, depth = dtypes.item_bytes(dtype), dtypes.storage_length(dtype, k)
    batch_stride = rows * (depth * item * (batch > 1))
    if k_major or depth == 1 or rows == Linear(1):
        return Matrix(Address(tensor), dtype, rows, depth, batch_stride, depth * item, Linear(item))
    return Matrix(Address(tensor), dtype, rows, depth, batch_stride, item, rows * item)


def _quantised(layout: WeightLayout, batch: int) -> Quantised:
    depth = layout.k_blocks * BLOCK_K
    strides = Linear(2 * depth * layout.n * (batch > 1)), 2 * depth, Linear(2)
    return Quantised(Address(1), layout.dtype, Linear(layout.n), depth, *strides, layout=layout)


def call_size(workload: Workload) -> Linear:
    return Linear(0, 1) if workload.span else Linear(workload.max_size)


def _row_major(workload: Workload, tensor: int, columns: int) -> Output:
    row = columns * (item := dtypes.item_bytes(workload.result_dtype))
    strides = call_size(workload) * (row * (workload.extents[0] > 1)), row, item
    return Output(Address(tensor), workload.result_dtype, columns, *strides, strided=bool(workload.strided))


def _step_operands(workload: Workload, layout: _Layout, apart: Mapping[Reach, int]) -> Iterator[StepOperand]:
    """`apart` has the reaches whose operands differ from batch to batch."""
    listed, halves, places = workload.joined().step_arguments, 1 + workload.gated, workload.input_places
    arguments = zip(places[len(places) - len(listed) :], listed, strict=True)
    columns = workload.extents[2] // halves
    for step in workload.steps:
        own = [next(arguments) for _ in STEP_ARGUMENTS.get(step, ())]
        for first in range(0, halves * columns, columns):
            for tensors, (argument, reach) in own:
                tensor = tensors[0]
                if len(tensors) > 1:
                    assert isinstance(workload, Matmul)
                    parts = () if workload.gated else workload.parts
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
                yield StepOperand(address, argument.dtype, reach, batch_items, view)
        halves = 1 if step in GATES else halves


def _gemm(
    workload: Workload, batch: int, a: Operand, b: Matrix, layout: _Layout, apart: Mapping[Reach, int]
) -> Gemm:
    columns = workload.extents[2] // (1 + workload.gated)
    if workload.gated:
        b = replace(b, rows=Linear(2 * round_up(columns, GATE_RUN)), gate_rows=columns)
    output = layout(len(workload.inputs), columns)
    return Gemm(workload, batch, a, b, output, tuple(_step_operands(workload, layout, apart)))


def _with_scales(gemm: Gemm, workload: Matmul | GroupedMatmul) -> Gemm:
    if workload.quantises_rows:
        names = [each.name for each in workload.inputs]
        fixed = Address(names.index("input_scale")) if workload.fixed_scale else None
        return replace(gemm, row_quantisation=RowQuantisation(fixed))
    if not workload.block_scale:
        return gemm
    blocks, given = scale_blocks(gemm.k), not workload.quantise_from
    of_b = dense_matrix(2 + given, "float32", Linear(scale_blocks(workload.n)), blocks, gemm.batches(gemm.b))
    of_b = replace(of_b, rows=gemm.b.rows, gate_rows=gemm.b.gate_rows, repeat=SCALE_BLOCK)
    of_a = dense_matrix(2, "float32", gemm.a.rows, blocks) if given else None
    return replace(gemm, scales=BlockScales(of_a, of_b))


@_lower.register
def _matmul(workload: Matmul) -> Gemm:
    batch, _, n, k = workload.extents
    a = dense_matrix(
        0, workload.quantise_from or workload.dtype, call_size(workload), k, batch, workload.a_layout == "mk"
    )
    a = replace(a, strided="a" in workload.strided)
    b = dense_matrix(1, workload.dtype, Linear(n), k, batch, workload.b_layout == "nk")
    b = replace(_quantised(workload.weights, batch) if workload.weights else b, parts=workload.parts)
    return replace(
        _with_scales(_gemm(workload, batch, a, b, partial(_row_major, workload), {}), workload),
        bit_op=workload.bit_op if workload.dtype == "int1" else None,
        batch_invariant=workload.batch_invariant,
    )


@_lower.register
def _grouped(workload: GroupedMatmul) -> Gemm:
    def layout(tensor: int, columns: int) -> Output:
        return replace(_row_major(workload, tensor, columns), ragged=True)

    rows, n, k = call_size(workload) * workload.rows_per_size, workload.n, workload.k
    a = dense_matrix(0, workload.quantise_from or workload.dtype, rows, k)
    b = dense_matrix(1, workload.dtype, Linear(n), k, workload.groups)
    b = _quantised(workload.weights, workload.groups) if workload.weights else b
    groups = Groups(workload.groups, Address([each.name for each in workload.inputs].index("offsets")))
    return _with_scales(replace(_gemm(workload, 1, a, b, layout, {}), groups=groups), workload)


@_lower.register
def _first_product(layer: Moe) -> Gemm:
    return lower(expert_product(layer, 0, by_pair=False))


@_lower.register
def _expert_product(product: ExpertProduct) -> Gemm:
    return placed_in_layer(_grouped(product), product)


@_lower.register
def _last_layer(workload: MatmulChain) -> Gemm:
    """With the first layer's input as `a`."""
    n, k = workload.layers[-1]
    a = dense_matrix(0, workload.dtype, Linear(workload.m), workload.k)
    b = dense_matrix(len(workload.widths), workload.dtype, Linear(n), k)
    return _gemm(workload, 1, a, b, partial(_row_major, workload), {})


def _is_pointwise(conv: Conv2d) -> bool:
    return (conv.kernel, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


def _conv_input(conv: Conv2d) -> Operand:
    item, depth, grouped = dtypes.item_bytes(conv.dtype), conv.in_channels // conv.groups, conv.groups > 1
    nhwc, plane = conv.layout == "nhwc", conv.height * conv.width
    pixel = conv.in_channels * item if nhwc else item
    channel = item if nhwc else plane * item
    group = Linear(depth * channel * grouped)
    if nhwc and _is_pointwise(conv):
        return Matrix(Address(0), conv.dtype, call_size(conv) * plane, depth, group, pixel, Linear(item))
    y, x = (
        Window(
            size, step, conv.out_size[i], conv.kernel[i], conv.stride[i], conv.padding[i], conv.dilation[i]
        )
        for i, (size, step) in enumerate(((conv.height, conv.width * pixel), (conv.width, pixel)))
    )
    strides = group, plane * conv.in_channels * item, Linear(channel)
    return Image(Address(0), conv.dtype, conv.max_size, y, x, depth, *strides, dynamic=bool(conv.span))


def _conv_output(conv: Conv2d, tensor: int, columns: int) -> Output:
    item, grouped = dtypes.item_bytes(conv.result_dtype), conv.groups > 1
    start, channels = (Address(tensor), conv.result_dtype, columns), columns * conv.groups
    if conv.layout == "nhwc":
        return Output(*start, Linear(columns * item * grouped), channels * item, item)
    pixels = conv.out_size[0] * conv.out_size[1]
    plane = pixels * item
    image = channels * plane * (conv.max_size > 1)
    return Output(*start, Linear(columns * plane * grouped), item, plane, pixels, image)


def _by_plane(conv: Conv2d) -> Gemm | None:
    """A 1x1 filter on planes is a matmul for each image."""
    if conv.layout != "nchw" or conv.groups > 1 or conv.span or not _is_pointwise(conv):
        return None
    pixels, images, k = conv.height * conv.width, conv.max_size, conv.in_channels

    def layout(tensor: int, columns: int) -> Output:
        planes = _conv_output(conv, tensor, columns)
        return replace(planes, batch_stride=Linear(planes.plane_stride), plane_stride=0)

    a = dense_matrix(0, conv.dtype, Linear(pixels), k, images, k_major=False)
    b = dense_matrix(1, conv.dtype, Linear(conv.out_channels), k)
    return _gemm(conv, images, a, b, layout, {"row": pixels})


@_lower.register
def _conv(conv: Conv2d) -> Gemm:
    """A row for each output pixel, and a batch for each group."""
    groups, _, n, k = conv.extents
    a = _conv_input(conv)
    item = a.item_bytes
    tap_stride, k_stride = (a.depth * item, item) if conv.layout == "nhwc" else (item, a.taps * item)
    strides = Linear(n * k * item * (groups > 1)), k * item, Linear(k_stride)
    b = Matrix(Address(1), conv.dtype, Linear(n), a.depth, *strides, a.taps, tap_stride * (a.taps > 1))
    gemm = _gemm(conv, groups, a, b, partial(_conv_output, conv), {"column": n} if groups > 1 else {})
    return replace(gemm, by_plane=_by_plane(conv))
