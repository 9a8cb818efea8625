import numpy as np
import pytest

import warptune

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


@pytest.fixture
def save(tmp_path):
    def save(nodes, inputs, weights, outputs=("y",), dtype=np.float16):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        arrays = {
            name: np.zeros(w, dtype) if isinstance(w, tuple) else dtype(w) for name, w in weights.items()
        }
        graph = onnx.helper.make_graph(
            nodes,
            "model",
            [onnx.helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
            [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
        )
        onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx")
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
        (1, "matmul 2x4x144 float16 bias"),
    ]
    assert listing[0].names == ("first", "second")
    assert listing.skipped_lines() == [
        "skipped uneven: its padding differs between opposite sides",
        "skipped up: ConvTranspose has no workload",
    ]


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
