import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import warptune

FIXTURES = Path(__file__).parent / "fixtures" / "inputs"
node = onnx.helper.make_node


@pytest.fixture
def save(tmp_path):
    def save(nodes, inputs, weights, outputs=("y",), dtype=np.float16, **options):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        arrays = {
            name: np.zeros(w, dtype) if isinstance(w, tuple) else w if hasattr(w, "dtype") else dtype(w)
            for name, w in weights.items()
        }
        graph = onnx.helper.make_graph(
            nodes,
            "model",
            [onnx.helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
            [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
        )
        opsets = [onnx.helper.make_opsetid(*opset) for opset in (("", 21), ("com.microsoft", 1), ("mine", 1))]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, tmp_path / "model.onnx", **options)
        return tmp_path / "model.onnx"

    return save


def described(listing):
    return [(entry.count, str(entry.workload)) for entry in listing]


def test_layers_are_counted_and_the_heaviest_comes_first(save):
    path = save(
        [
            node("Conv", ["x", "w", "b"], ["c1"], "first", pads=[1, 1, 1, 1]),
            node("Relu", ["c1"], ["r1"]),
            node("Conv", ["r1", "w"], ["c2"], "second", auto_pad="SAME_UPPER"),
            node("BatchNormalization", ["c2", "b", "b", "b", "b"], ["n2"]),
            node("Relu", ["n2"], ["r2"]),
            node("Conv", ["r2", "w"], ["c3"], "uneven", auto_pad="SAME_UPPER", strides=[2, 2]),
            node("ConvTranspose", ["c3", "w"], ["c4"], "up"),
            node("Flatten", ["c4"], ["flat"]),
            node("Gemm", ["flat", "head", "b"], ["y"], transB=1),
        ],
        {"x": [2, 4, 8, 8]},
        {"w": (4, 4, 3, 3), "b": (4,), "head": (4, 144)},
    )
    listing = warptune.workloads(path)
    assert described(listing) == [
        (2, "conv2d 2x8x8 4->4 float16 kernel=3 padding=1 layout=nchw bias+relu"),
        (1, "conv2d_dgrad 2x6x6 4->4 float16 kernel=3 layout=nchw"),
        (1, "matmul 2x4x144 float16 bias"),
    ]
    assert listing[0].names == ("first", "second")
    assert listing.skipped_lines() == ["skipped uneven: its padding differs between opposite sides"]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (
            {"pads": [1, 0, 1, 0], "output_padding": [1, 0]},
            "2x10x13 6->4 float16 kernel=3 stride=2 padding=(1,0)",
        ),
        ({"pads": [1, 1, 0, 0]}, "2x10x12 6->4 float16 kernel=3 stride=2 padding=1"),
        ({"auto_pad": "SAME_LOWER"}, "2x10x12 6->4 float16 kernel=3 stride=2 padding=1"),
        ({"output_shape": [9, 11]}, "2x9x11 6->4 float16 kernel=3 stride=2 padding=1"),
        ({"auto_pad": "SAME_UPPER"}, None),
    ],
)
def test_a_transposed_convolution_is_a_dgrad(save, settings, wanted):
    layer = node("ConvTranspose", ["x", "w", "b"], ["y"], strides=[2, 2], group=2, **settings)
    listing = warptune.workloads(save([layer], {"x": [2, 4, 5, 6]}, {"w": (4, 3, 3, 3), "b": (6,)}))
    assert described(listing) == [(1, f"conv2d_dgrad {wanted} groups=2 layout=nchw bias")] * bool(wanted)
    assert len(listing.skipped) == (not wanted)


def test_output_padding_that_no_dgrad_has_is_named(save):
    layer = node("ConvTranspose", ["x", "w"], ["y"], "up", dilations=[2, 2], output_padding=[1, 1])
    listing = warptune.workloads(save([layer], {"x": [2, 4, 5, 6]}, {"w": (4, 3, 3, 3)}))
    assert listing.skipped_lines() == ["skipped up: its output padding is not less than its stride"]


@pytest.mark.parametrize(
    ("after", "outputs", "steps"),
    [
        (
            [node("Add", ["b", "p"], ["q"]), node("Gelu", ["q"], ["y"], approximate="tanh")],
            "y",
            "bias gelu_tanh",
        ),
        ([node("Sigmoid", ["p"], ["q"]), node("Mul", ["p", "q"], ["y"])], "y", "silu"),
        (
            [node("Div", ["p", "root"], ["d"]), node("Erf", ["d"], ["e"]), node("Mul", ["p", "e"], ["y"])],
            "y",
            "gelu",
        ),
        ([node("Add", ["p", "column"], ["y"])], "y", ""),
        ([node("Relu", ["p"], ["y"])], "py", ""),
        ([node("Relu", ["p"], ["q"]), node("Add", ["p", "q"], ["y"])], "y", ""),
    ],
)
def test_only_what_can_be_fused_becomes_an_epilogue(save, after, outputs, steps):
    weights = {"w": (16, 8), "b": (8,), "column": (8, 1), "root": 2**0.5}
    path = save([node("MatMul", ["x", "w"], ["p"]), *after], {"x": [2, 8, 16]}, weights, outputs)
    [entry] = warptune.workloads(path)
    assert (entry.workload.extents, entry.workload.b_layout) == ((1, 16, 8, 16), "kn")
    assert list(entry.workload.steps) == steps.split()


def test_named_axes_need_sizes_and_float32_shows_as_tfloat32(save):
    inputs = {"a": ["batch", 3, 5, 7], "b": ["batch", 3, 7, 5]}
    path = save([node("MatMul", ["a", "b"], ["y"])], inputs, {}, dtype=np.float32)
    assert "give --dim batch=N" in warptune.workloads(path).skipped[0].reason
    assert described(warptune.workloads(path, dims={"batch": 2})) == [
        (1, "matmul 5x5x7 tfloat32 batch=6 mk,kn")
    ]
    assert warptune.workloads(path, dims={"batch": 2}, dtype="bf16")[0].workload.dtype == "bfloat16"
    with pytest.raises(warptune.InputFileError, match="no axis called size"):
        warptune.workloads(path, dims={"size": 2})


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x07\x3a\xff\xff"])
def test_a_damaged_model_is_refused(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(warptune.InputFileError, match="ONNX model"):
        warptune.workloads(tmp_path / "model.onnx")


def own(kind, inputs, **attributes):
    return node(kind, inputs.split(), ["y"], domain="com.microsoft", **attributes)


def reasons(listing):
    return " ".join(difference.reason for difference in listing.differences)


QUANTISED = {
    "w": (16, 24), "wq": np.ones((16, 24), np.int8), "one": 1.0, "scales": (24,), "b": (24,),
    "zero": np.int8(0), "offset": np.uint8(128), "packed": np.ones((24, 1, 8), np.uint8),
    "column": (8, 1), "matrix": (8, 24), "wt": (24, 16), "whole": np.ones(24, np.int32),
}  # fmt: skip
TO_UINT8 = node("QuantizeLinear", ["x", "one", "offset"], ["q"])
WEIGHTS = node("DequantizeLinear", ["wq", "scales"], ["d"], axis=1)


@pytest.mark.parametrize(
    ("nodes", "workload", "difference"),
    [
        ([node("Gemm", ["x", "w", "b"], ["y"], alpha=2.0)], "tfloat32 mk,kn tensor_scale+bias", ""),
        ([node("Gemm", ["x", "w", "b"], ["y"], beta=0.0)], "tfloat32 mk,kn", ""),
        ([node("Gemm", ["x", "w", "b"], ["y"], beta=0.5)], "tfloat32 mk,kn bias", "beta = 0.5"),
        ([node("Gemm", ["x", "w", "matrix"], ["y"])], "tfloat32 mk,kn residual", ""),
        ([node("Gemm", ["x", "w", "column"], ["y"])], "tfloat32 mk,kn residual", "a column"),
        ([own("FusedMatMul", "x wt", transB=1, alpha=0.5)], "tfloat32 tensor_scale", ""),
        ([own("FusedGemm", "x w b", activation="Relu")], "tfloat32 mk,kn bias+relu", ""),
        (
            [own("MatMulNBits", "x packed scales", K=16, N=24, block_size=16)],
            "tfloat32",
            "are int4 in groups of 16, where the workload's are tfloat32; --dtype float16",
        ),
        (
            [TO_UINT8, own("MatMulIntegerToFloat", "q wq one scales")],
            "int8->float32 mk,kn scale",
            "uint8 by int8",
        ),
        ([TO_UINT8, node("MatMulInteger", ["q", "wq", "offset"], ["y"])], "int8 mk,kn", "zero points"),
        (
            [
                TO_UINT8,
                node("QLinearMatMul", ["q", "one", "offset", "wq", "one", "zero", "one", "offset"], ["y"]),
            ],
            "int8->int8 mk,kn tensor_scale",
            "its output is uint8",
        ),
        (
            [
                TO_UINT8,
                node("MatMulInteger", ["q", "wq"], ["sums"]),
                node("Add", ["sums", "whole"], ["biased"]),
                node("Cast", ["biased"], ["real"], to=onnx.TensorProto.FLOAT),
                node("Mul", ["real", "one"], ["y"]),
            ],
            "int8->float32 mk,kn tensor_scale+bias",
            "uint8 by int8",
        ),
        ([WEIGHTS, node("MatMul", ["x", "d"], ["y"])], "tfloat32 mk,kn", "its weights are int8"),
        (
            [
                WEIGHTS,
                node("QuantizeLinear", ["x", "one", "zero"], ["q"]),
                node("DequantizeLinear", ["q", "one", "zero"], ["a"]),
                node("Gemm", ["a", "d", "b"], ["y"]),
            ],
            "int8->float32 mk,kn scale+bias",
            "",
        ),
    ],
)
def test_a_layer_is_its_nearest_workload_and_the_difference_is_said(save, nodes, workload, difference):
    listing = warptune.workloads(save(nodes, {"x": [8, 16]}, QUANTISED, dtype=np.float32))
    assert described(listing) == [(1, f"matmul 8x24x16 {workload}")]
    assert difference in reasons(listing) if difference else not listing.differences


def dequantised(inputs, **attributes):
    return [node("DequantizeLinear", inputs.split(), ["d"], **attributes), node("MatMul", ["x", "d"], ["y"])]


NBITS = {"K": 32, "N": 32, "block_size": 16}


@pytest.mark.parametrize(
    ("nodes", "workload", "difference"),
    [
        ([own("MatMulNBits", "x packed blocks", **NBITS)], "weights=int4 group=16", ""),
        ([own("MatMulNBits", "x packed blocks zeros", **NBITS)], "weights=uint4 group=16", ""),
        ([own("MatMulNBits", "x packed blocks blocks", **NBITS)], "weights=uint4 group=16", "floating-point"),
        (dequantised("codes scales", axis=1), "weights=int8", ""),
        (dequantised("codes scales offsets", axis=1), "weights=uint8", ""),
        (dequantised("codes blocks", axis=0, block_size=16), "weights=int8 group=16", ""),
        (dequantised("codes scales", axis=0), "mk,kn", "scales along the other axis"),
    ],
)
def test_weights_that_are_quantised_alone_keep_their_format(save, nodes, workload, difference):
    constants = {
        "packed": np.ones((32, 2, 8), np.uint8), "zeros": np.ones((32, 1), np.uint8), "blocks": (2, 32),
        "codes": np.ones((32, 32), np.int8), "offsets": np.ones(32, np.int8), "scales": (32,),
    }  # fmt: skip
    listing = warptune.workloads(save(nodes, {"x": [8, 32]}, constants))
    assert described(listing) == [(1, f"matmul 8x32x32 float16 {workload}")]
    assert difference in reasons(listing) if difference else not listing.differences


def test_an_integer_dtype_keeps_layers_with_a_bias(save):
    path = save([node("Gemm", ["x", "w", "b"], ["y"])], {"x": [8, 16]}, {"w": (16, 24), "b": (24,)})
    assert described(warptune.workloads(path, dtype="int8")) == [
        (1, "matmul 8x24x16 int8->float16 mk,kn bias")
    ]


@pytest.mark.parametrize(
    ("equation", "a", "b", "workload", "is_transposed"),
    [
        ("ij,jk", [8, 16], (16, 24), "8x24x16 float16 mk,kn", False),
        ("ji, kj -> ik", [16, 8], (24, 16), "8x24x16 float16 km,nk", False),
        ("...d,dhe->...he", [2, 4, 16], (16, 3, 8), "8x24x16 float16 mk,kn", False),
        ("...qd,...kd->...qk", [2, 3, 8, 16], (2, 3, 24, 16), "8x24x16 float16 batch=6", False),
        ("bqhd,bkhd->bhqk", [2, 8, 3, 16], (2, 24, 3, 16), "8x24x16 float16 batch=6", True),
    ],
)
def test_an_einsum_of_two_operands_is_a_matmul(save, equation, a, b, workload, is_transposed):
    nodes = [node("Einsum", ["x", "w"], ["y"], equation=equation)]
    listing = warptune.workloads(save(nodes, {"x": a}, {"w": b}))
    assert described(listing) == [(1, f"matmul {workload}")]
    assert ("transposed" in reasons(listing)) == is_transposed


def test_no_op_that_may_multiply_is_dropped(save):
    nodes = [
        node("Einsum", ["x", "w"], ["e"], equation="ij,jk->i"),
        node("Secret", ["e"], ["s"], domain="mine"),
        own("MultiHeadAttention", "s s s", num_heads=1),
    ]
    listing = warptune.workloads(save(nodes, {"x": [8, 16]}, {"w": (16, 24)}))
    assert [item.reason.split()[0] for item in listing.skipped] == [
        "Einsum",
        "mine.Secret",
        "MultiHeadAttention",
    ]


def test_axes_of_minus_one_are_given_by_their_place():
    path = FIXTURES / "negative-axes.onnx"
    listing = warptune.workloads(path)
    assert not listing
    assert listing.skipped[0].reason.endswith("axes 0 and 1 of the input x; give --dim x.0=N --dim x.1=N")
    assert warptune.workloads(path, dims={"x.0": 3, "x.1": 5})[0].workload.m == 15


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "size_threshold": 500}])
def test_sizes_that_depend_on_values_come_from_a_run(save, options):
    nodes = [
        node("Cast", ["times"], ["repeats"], to=onnx.TensorProto.INT64),
        node("Tile", ["x", "repeats"], ["tiled"]),
        node("MatMul", ["tiled", "w"], ["y"]),
    ]
    path = save(nodes, {"x": [8, 16], "times": [2]}, {"w": (16, 24)}, dtype=np.float32, **options)
    listing = warptune.workloads(path, values={"times": [3, 1]})
    assert described(listing) == [(1, "matmul 24x24x16 tfloat32 mk,kn")]
    assert "times=3,1" in listing.notices[0]
    assert "one run" in reasons(listing)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    with pytest.raises(warptune.InputFileError, match="takes 1 or 2 values, not 3"):
        warptune.workloads(path, values={"times": [1, 2, 3]})


def test_a_branch_is_listed_once_it_is_chosen(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        model (bool cached, float16[8, 16] x, float16[16, 24] w, float16[16, 40] v) => (float16[8, n] y) {
            y = If (cached) <
                then_branch = a () => (float16[8, 24] p) { p = MatMul (x, w) },
                else_branch = b () => (float16[8, 40] q) { q = MatMul (x, v) }
            >
        }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    assert ["--input cached=0 or 1" in item.reason for item in warptune.workloads(path).skipped] == [
        True,
        True,
    ]
    assert [warptune.workloads(path, values={"cached": value})[0].workload.n for value in (0, 1)] == [40, 24]
