"""The matmuls and convolutions of an ONNX model. Only shapes are read, never the weights' files."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from warptune.errors import InputFileError, MissingExtraError
from warptune.inputs.layers import Fields, SkipError, conv_fields, float_dtype, layer, matmul_fields
from warptune.inputs.listing import Listing, Skipped
from warptune_schemas.workload import Workload

try:
    import onnx
    import onnx.inliner
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
except ImportError as missing:
    raise MissingExtraError("Reading a model", "onnx") from missing

Node = onnx.NodeProto

_MATMULS = {"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul"}
_CONVS = {"Conv", "ConvInteger", "QLinearConv"}
_NO_WORKLOAD = {
    "ConvTranspose", "DeformConv", "Einsum", "LSTM", "GRU", "RNN", "Attention", "MultiHeadAttention",
    "GroupQueryAttention", "MatMulNBits", "FusedMatMul", "FusedGemm", "FusedConv", "QGemm",
}  # fmt: skip
_DTYPES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E5M2": "float8_e5m2",
}


def onnx_workloads(path: Path, *, dtype: str | None = None, dims: Mapping[str, int] | None = None) -> Listing:
    """`dtype` replaces the model's floating-point type, and `dims` gives sizes to its named axes."""
    try:
        model = onnx.load(path, load_external_data=False)
        if not model.graph.node:
            raise InputFileError(f"{path}: is not an ONNX model, or an empty one")
        _bind(model.graph, dims or {})
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except OSError as error:
        raise InputFileError(f"{path}: {error.strerror}") from None
    except (DecodeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputFileError(f"{path}: is not a valid ONNX model: {error}") from None
    return Listing.of_model(_Graph(model.graph, dtype).layers())


def _bind(graph: onnx.GraphProto, dims: Mapping[str, int]) -> None:
    axes = [
        axis
        for value in (*graph.input, *graph.value_info, *graph.output)
        for axis in value.type.tensor_type.shape.dim
    ]
    known = {axis.dim_param for axis in axes} - {""}
    if unknown := sorted(dims.keys() - known):
        raise InputFileError(f"the model has no axis called {unknown[0]}; it has {sorted(known) or 'none'}")
    for axis in axes:
        if axis.dim_param in dims:
            axis.dim_value = dims[axis.dim_param]
        elif not axis.dim_value and dims and axis.dim_param not in _input_axes(graph):
            # A name such as "2*batch" would otherwise hide the size that inference finds.
            axis.Clear()


def _input_axes(graph: onnx.GraphProto) -> set[str]:
    return {axis.dim_param for value in graph.input for axis in value.type.tensor_type.shape.dim}


def _attributes(node: Node) -> dict[str, Any]:
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def _nested(node: Node) -> Iterator[Node]:
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from _nested(inner)


def _name(node: Node) -> str:
    return str(node.name or (node.output[0] if node.output else node.op_type))


class _Graph:
    def __init__(self, graph: onnx.GraphProto, dtype: str | None) -> None:
        self.nodes = list(graph.node)
        self.dtype = dtype
        self.results = {value.name for value in graph.output}
        self.tensors: dict[str, tuple[int, list[int | str]]] = {}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            if tensor.HasField("shape"):
                sizes = [a.dim_value if a.HasField("dim_value") else a.dim_param for a in tensor.shape.dim]
                self.tensors[value.name] = tensor.elem_type, sizes
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.tensors |= {name: (item.data_type, list(item.dims)) for name, item in self.constants.items()}
        self.free_axes = sorted(_input_axes(graph) - {""})
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.users[name].append(node)
            if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t

    def layers(self) -> Iterator[tuple[str, Workload] | Skipped]:
        for node in self.nodes:
            if node.op_type in _MATMULS | _CONVS:
                yield layer(_name(node), self._fields, node)
            elif node.op_type in _NO_WORKLOAD:
                yield Skipped(_name(node), f"{node.op_type} has no workload")
            for inner in _nested(node):
                if inner.op_type in _MATMULS | _CONVS | _NO_WORKLOAD:
                    yield Skipped(_name(inner), f"inside {node.op_type}, so how often it runs is unknown")

    def _fields(self, node: Node) -> Fields:
        second = 3 if node.op_type.startswith("QLinear") else 1
        if len(node.input) <= second or not node.output:
            raise SkipError(f"{node.op_type} lacks an operand")
        x, weight = node.input[0], node.input[second]
        build = self._conv if node.op_type in _CONVS else self._matmul
        fields = build(node, self._shape(x), self._shape(weight))
        dtype, other = self._dtype(x), self._dtype(weight)
        if dtype != other:
            raise SkipError(f"operands differ in dtype: {dtype} and {other}")
        if "int" in dtype:
            return fields | {"dtype": dtype}
        return fields | {"dtype": self.dtype or float_dtype(dtype), "epilogue": self._epilogue(node)}

    def _shape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise SkipError("the shape of an operand cannot be inferred")
        sizes = self.tensors[name][1]
        if not all(isinstance(size, int) for size in sizes):
            flags = " ".join(f"--dim {axis}=N" for axis in self.free_axes)
            raise SkipError("its shape is not fixed" + (f"; give {flags}" if flags else ""))
        return [int(size) for size in sizes]

    def _dtype(self, name: str) -> str:
        spelling = onnx.TensorProto.DataType.Name(self.tensors[name][0])
        return _DTYPES.get(spelling, spelling.lower())

    def _matmul(self, node: Node, a: list[int], b: list[int]) -> Fields:
        attributes = _attributes(node)
        return matmul_fields(a, b, bool(attributes.get("transA")), bool(attributes.get("transB")))

    def _conv(self, node: Node, x: list[int], weight: list[int]) -> Fields:
        attributes, axes = _attributes(node), len(x) - 2
        stride, dilation = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
        pads = attributes.get("pads", [0] * 2 * axes)
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            totals = [
                max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0)
                for size, taps, step, gap in zip(x[2:], weight[2:], stride, dilation, strict=False)
            ]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        if pads[:axes] != pads[axes:]:
            raise SkipError("its padding differs between opposite sides")
        return conv_fields(x, weight, stride, pads[:axes], dilation, attributes.get("group", 1))

    def _epilogue(self, node: Node) -> list[str]:
        attributes, value = _attributes(node), node.output[0]
        axis = 1 - len(self._shape(node.input[0])) if node.op_type == "Conv" else -1
        steps = ["tensor_scale"] if attributes.get("alpha", 1.0) != 1.0 else []
        if len(node.input) > 2 and node.input[2]:
            is_bias = node.op_type == "Conv" or self._is_bias(node.input[2], value, axis)
            steps.append("bias" if is_bias else "residual")
        while (user := self._only_user(value)) is not None:
            others = [name for name in user.input if name != value]
            # Batch normalisation folds into the weights and the bias.
            folds = user.op_type == "BatchNormalization" and node.op_type != "MatMul"
            adds = user.op_type == "Add" and len(others) == 1 and self._is_bias(others[0], value, axis)
            if not (folds or adds):
                break
            steps += [] if "bias" in steps else ["bias"]
            value = user.output[0]
        return steps + self._activation(value)

    def _is_bias(self, name: str, value: str, axis: int) -> bool:
        if name not in self.tensors or not self.tensors.get(value, (0, []))[1]:
            return False
        sizes, channels = self.tensors[name][1], self.tensors[value][1][axis]
        return (
            len(sizes) >= -axis
            and sizes[axis] == channels
            and [s for s in sizes if s != 1] in ([channels], [])
        )

    def _only_user(self, value: str) -> Node | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.results else None

    def _activation(self, value: str) -> list[str]:
        if value in self.results:
            return []
        users = self.users[value]
        kinds = [user.op_type for user in users]
        if kinds in (["Relu"], ["Sigmoid"]):
            return [kinds[0].lower()]
        if kinds in (["Gelu"], ["FastGelu"]):
            is_tanh = kinds == ["FastGelu"] or _attributes(users[0]).get("approximate") == b"tanh"
            return ["gelu_tanh" if is_tanh else "gelu"]
        if kinds == ["Sigmoid", "Mul"] and self._only_user(users[0].output[0]) is users[1]:
            return ["silu"]
        return ["gelu"] if self._is_spelt_gelu(users) else []

    def _is_spelt_gelu(self, users: list[Node]) -> bool:
        """Before opset 20, exporters write x * 0.5 * (1 + erf(x / sqrt(2)))."""
        if sorted(user.op_type for user in users) not in (["Div", "Mul"], ["Mul", "Mul"]):
            return False
        for user in users:
            factor = self.constants.get(user.input[-1])
            erf = self._only_user(user.output[0])
            if (
                erf is not None
                and erf.op_type == "Erf"
                and factor is not None
                and math.prod(factor.dims) == 1
            ):
                expected = math.sqrt(2 if user.op_type == "Div" else 0.5)
                return math.isclose(float(onnx.numpy_helper.to_array(factor).item()), expected, rel_tol=0.01)
        return False
