"""Which ONNX ops multiply, and the layer that each one is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from warptune.inputs.layers import SkipError, conv_fields
from warptune.inputs.listing import Finding, Skipped
from warptune.inputs.nearest import Layer, Weights, findings, matmul_layer
from warptune.inputs.onnx import quantised
from warptune.inputs.onnx.einsum import einsum_layer
from warptune.inputs.onnx.epilogues import fuse, fuse_attribute
from warptune.inputs.onnx.graph import Graph, Node, attributes, input_at, name_of, nested
from warptune.inputs.onnx.runtime import dtype_name
from warptune.inputs.onnx.shapes import Shapes


@dataclass(frozen=True)
class _Op:
    """Where an op's operands stand among its inputs. The first is always `a`."""

    b: int = 1
    bias: int | None = None
    c: int | None = None
    """Added to a matmul as a GEMM's C, and to a convolution as a residual."""
    b_scale: int | None = None
    zeros: tuple[int, ...] = ()
    out_like: int | None = None
    """An input that has the output's dtype."""


_QLINEAR: dict[str, Any] = {"b": 3, "b_scale": 4, "zeros": (2, 5, 7), "out_like": 7}
_OPS = {
    "MatMul": _Op(),
    "Gemm": _Op(c=2),
    "Conv": _Op(bias=2),
    "ConvTranspose": _Op(bias=2),
    "Einsum": _Op(),
    "MatMulInteger": _Op(zeros=(2, 3)),
    "ConvInteger": _Op(zeros=(2, 3)),
    "QLinearMatMul": _Op(**_QLINEAR),
    "QLinearConv": _Op(**_QLINEAR, bias=8),
    # ONNX Runtime's own.
    "FusedMatMul": _Op(),
    "FusedMatMulActivation": _Op(),
    "TransposeMatMul": _Op(),
    "FusedGemm": _Op(c=2),
    "GemmFastGelu": _Op(bias=2),
    "GemmFloat8": _Op(c=2, b_scale=4),
    "QGemm": _Op(b=3, c=6, b_scale=4, zeros=(2, 5, 8), out_like=8),
    "DynamicQuantizeMatMul": _Op(bias=4, b_scale=2, zeros=(3,), out_like=0),
    "MatMulIntegerToFloat": _Op(bias=6, b_scale=3, zeros=(4, 5), out_like=2),
    "MatMulNBits": _Op(bias=5),
    "MatMulBnb4": _Op(),
    "FusedConv": _Op(bias=2, c=3),
    "NhwcConv": _Op(bias=2),
    "NhwcFusedConv": _Op(bias=2, c=3),
}
_DOMAINS = {"", "ai.onnx", "com.microsoft"}
_MULTIPLIES = re.compile(
    r"MatMul|Gemm(?!a)|Conv|Einsum|Att(ention|n)|LSTM|GRU|RNN|MoE|Proj|DeltaNet|Mamba|LowRank|CDist"
    r"|Classifier|Regressor|Search|Sampling|EPContext|Snpe|GatedRelativePositionBias|AffineGrid"
)


def _op(node: Node) -> _Op | None:
    return _OPS.get(node.op_type) if node.domain in _DOMAINS else None


def may_multiply(node: Node) -> bool:
    """True also of any op from a library of the user's own."""
    return node.domain not in {*_DOMAINS, "ai.onnx.ml"} or bool(_MULTIPLIES.search(node.op_type))


def operands(graph: Graph) -> set[str]:
    """The tensors whose shapes and types the layers rest on."""
    names = set()
    for node in graph.nodes:
        if op := _op(node):
            a, b = input_at(node, 0), input_at(node, op.b)
            names |= {a, b, *(input_at(node, index) for index in (op.c, op.b_scale, op.out_like))}
            names.add(input_at(node, 3) if node.op_type == "MatMulNBits" else "")
            for source in (quantised.source(graph, a), quantised.source(graph, b)):
                names.update(source.input[:2] if source else ())
    return names - {""}


def layers(graph: Graph, shapes: Shapes, dtype: str | None) -> Iterator[Finding]:
    for node in graph.nodes:
        if op := _op(node):
            yield from findings(name_of(node), partial(_layer, graph, shapes, node, op), dtype)
        elif may_multiply(node):
            kind = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
            yield Skipped(name_of(node), f"{kind} has no workload")
        for inner in filter(may_multiply, nested(node)):
            reason = f"inside {node.op_type}, so how often it runs is unknown"
            if node.op_type == "If" and input_at(node, 0) in graph.inputs:
                reason += f"; choose a branch with --input {node.input[0]}=0 or 1"
            yield Skipped(name_of(inner), reason)


def _layer(graph: Graph, shapes: Shapes, node: Node, op: _Op) -> Layer:
    a, b = input_at(node, 0), input_at(node, op.b)
    if node.op_type == "Einsum" and len(node.input) != 2:
        raise SkipError("Einsum has a workload only if it has two operands")
    if not (a and b and node.output):
        raise SkipError(f"{node.op_type} lacks an operand")
    settings, is_conv = attributes(node), "Conv" in node.op_type
    describe = _conv_transpose if node.op_type == "ConvTranspose" else _conv if is_conv else _matmul
    layer = describe(node, settings, shapes[a].shape, shapes[b].shape, shapes[a].dtype)
    if not shapes.sampled.isdisjoint((a, b)):
        layer.differences.append("its size may depend on the values of the inputs, and is that of one run")
    if layer.weights is None:
        layer.b_dtype = shapes[b].dtype
    _quantise(layer, graph, shapes, node, op)
    if not layer.steps:
        layer.scale(settings.get("alpha", 1))
    if input_at(node, op.bias):
        layer.steps.append("bias")
    if (c := input_at(node, op.c)) and is_conv:
        layer.steps.append("residual")
    elif c:
        layer.add(shapes[c].shape, settings.get("beta", 0 if node.op_type == "GemmFloat8" else 1))
    channel_axis = 1 - len(shapes[a].shape) if layer.fields.get("layout") in ("nchw", "ncdhw") else -1
    if activation := settings.get("activation", b"FastGelu" * (node.op_type == "GemmFastGelu")):
        fuse_attribute(layer, activation.decode())
    elif layer.out_dtype not in ("int8", "uint8") and _ends_in_channels(layer, node, shapes[b].shape):
        fuse(layer, graph, shapes, node.output[0], channel_axis)
    return layer


def _ends_in_channels(layer: Layer, node: Node, b: Sequence[int]) -> bool:
    """Whether the output's axes are the workload's, so that what follows can be its epilogue."""
    return len(b) > 1 and not (node.op_type == "Einsum" and layer.differences)


def _quantise(layer: Layer, graph: Graph, shapes: Shapes, node: Node, op: _Op) -> None:
    """Give the layer the types and scales of a quantised op, or of the DequantizeLinear nodes before it."""
    if node.op_type == "DynamicQuantizeMatMul":
        layer.dtype = "uint8"
        layer.differences.append(
            "it first quantises its input, with a zero point, which the workload does not"
        )
    if node.op_type == "MatMulNBits":
        if (zeros := input_at(node, 3)) and "int" not in shapes[zeros].dtype:
            layer.differences.append("its zero points are floating-point, where the workload's are whole")
        if input_at(node, 4):
            layer.differences.append("with g_idx it first permutes its input, which the workload does not")
    if node.op_type == "GemmFloat8":
        layer.out_dtype = dtype_name(attributes(node).get("dtype", 1))
    if op.out_like is not None:
        layer.out_dtype = shapes[like].dtype if (like := input_at(node, op.out_like)) else "float32"
    if scale := input_at(node, op.b_scale):
        quantised.scale(layer, shapes[scale].shape)
    quantised.note_zeros(layer, graph, [input_at(node, index) for index in op.zeros])
    if layer.weights is None:
        quantised.undo_dequantisation(layer, graph, shapes, node.input[0], node.input[op.b])


def _matmul(node: Node, settings: dict[str, Any], a: Sequence[int], b: Sequence[int], dtype: str) -> Layer:
    if node.op_type == "Einsum":
        return einsum_layer(settings.get("equation", b"").decode(errors="replace"), a, b, dtype)
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        if not {"N", "K"} <= settings.keys():
            raise SkipError(f"{node.op_type} lacks its sizes")
        layer = matmul_layer(a, (settings["N"], settings["K"]), dtype, b_is_nk=True)
        codes = f"uint{settings.get('bits', 4)}"
        codes = codes if node.op_type == "MatMulNBits" else "nf4" if settings.get("quant_type") else "fp4"
        if codes.startswith("uint") and not input_at(node, 3):
            codes = codes.removeprefix("u")  # With no zero points, each is in the middle.
        layer.weights = Weights(codes, settings.get("block_size"))
        return layer
    # With transBatch, an operand's first axis is one of its matrices', and the batch comes after it.
    moved = [bool(settings.get(f"transBatch{name}")) for name in "AB"]
    a, b = (
        (*x[1:-1], x[0], x[-1]) if move and len(x) > 2 else x for x, move in zip((a, b), moved, strict=True)
    )
    a_is_km, b_is_nk = (bool(settings.get(name)) and len(x) > 1 for name, x in (("transA", a), ("transB", b)))
    layer = matmul_layer(a, b, dtype, a_is_km, b_is_nk)
    if any(moved):
        layer.differences.append("an operand's batch is not its outermost axis, as the workload's is")
    return layer


def _conv(node: Node, settings: dict[str, Any], x: Sequence[int], weight: Sequence[int], dtype: str) -> Layer:
    axes, is_nhwc = len(x) - 2, node.op_type.startswith("Nhwc") or settings.get("channels_last")
    if is_nhwc and axes > 0:
        x = (x[0], x[-1], *x[1:-1])
    if node.op_type == "NhwcConv" and len(weight) > 2:
        weight = (weight[0], weight[-1], *weight[1:-1])
    stride, dilation = (settings.get(name) or [1] * axes for name in ("strides", "dilations"))
    pads = settings.get("pads") or [0] * 2 * axes
    if settings.get("auto_pad", b"").startswith(b"SAME"):
        totals = [
            max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
            for size, taps, step, gap in zip(x[2:], weight[2:], stride, dilation, strict=False)
        ]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if pads[:axes] != pads[axes:]:
        raise SkipError("its padding differs between opposite sides")
    fields = conv_fields(x, weight, stride, pads[:axes], dilation, settings.get("group", 1))
    layer = Layer(fields | ({"layout": "ndhwc" if axes == 3 else "nhwc"} if is_nhwc else {}), dtype)
    if is_nhwc and node.op_type != "NhwcConv":
        layer.differences.append("its filter is channels-first, where the workload's is channels-last")
    return layer


def _conv_transpose(
    node: Node, settings: dict[str, Any], x: Sequence[int], weight: Sequence[int], dtype: str
) -> Layer:
    """It is the input's gradient of the convolution that leads from its result to `x`."""
    if (axes := len(x) - 2) not in (1, 2) or len(weight) != len(x):
        raise SkipError(f"a transposed convolution over {axes} axes has no workload")
    stride, dilation = (settings.get(name) or [1] * axes for name in ("strides", "dilations"))
    extra, pads = settings.get("output_padding") or [0] * axes, settings.get("pads") or [0] * 2 * axes
    if {len(stride), len(dilation), len(extra), len(pads) / 2} != {axes}:
        raise SkipError("its attributes do not match its axes")
    mode, groups, sides, padding = settings.get("auto_pad", b""), settings.get("group", 1), [], []
    wanted = settings.get("output_shape", [])[-axes:]
    if not wanted and mode.startswith(b"SAME"):
        wanted = [size * step for size, step in zip(x[2:], stride, strict=True)]
    for axis, size in enumerate(x[2:]):
        reached = (size - 1) * stride[axis] + (weight[2 + axis] - 1) * dilation[axis] + 1
        before, total = pads[axis], pads[axis] + pads[axes + axis]
        if wanted:
            total = reached + extra[axis] - wanted[axis]
            before = max(0, total + (mode != b"SAME_UPPER")) // 2
        if extra[axis] >= stride[axis] and 2 * before == total:
            raise SkipError("its output padding is not less than its stride")
        # Less padding at the end is the same as more output padding.
        if not 0 <= extra[axis] + 2 * before - total < stride[axis]:
            raise SkipError("its padding differs between opposite sides")
        sides.append(reached + extra[axis] - total)
        padding.append(before)
    fields = conv_fields((x[0], weight[1] * groups, *sides), weight, stride, padding, dilation, groups)
    return Layer(fields | {"op": "conv2d_dgrad"}, dtype)
