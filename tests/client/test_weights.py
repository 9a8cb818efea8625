"""Quantised weights as a user gives them, on `cpu`."""

import pickle
import zlib

import ml_dtypes
import numpy as np
import pytest

import warptune
from warptune_runtime.reference.weights import dequantise, draw_weights
from warptune_schemas.bundle import BundleError
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.preparing import prepare
from warptune_schemas.weights import FORMATS, WeightLayout
from warptune_schemas.workload import parse_workload

SHAPE = {"n": 10, "k": 40, "dtype": "float16"}
CODES, ZEROS = np.ones((10, 40), np.uint8), np.zeros((10, 2), np.uint8)
SCALES = np.ones((10, 2), np.float16)


@pytest.fixture(scope="module")
def kernel(kernel_for):
    return kernel_for(m={"min": 1, "max": 4}, **SHAPE, weight_dtype="uint4", group_size=32)


def changed(array, value):
    copy = array.copy()
    copy[3, 1] = value
    return copy


def test_a_weight_is_its_code_less_its_zero_times_its_scale(kernel):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (10, 40), np.uint8), rng.integers(0, 16, (10, 2), np.uint8)
    scales, a = rng.choice([0.5, -1, 2], (10, 2)).astype(np.float16), rng.integers(-1, 2, (3, 40))
    weights = (codes.astype(int) - zeros.repeat(32, 1)[:, :40]) * scales.repeat(32, 1)[:, :40]
    out = pickle.loads(pickle.dumps(kernel))(a.astype(np.float16), *kernel.prepare(codes, scales, zeros))
    assert np.array_equal(out, a @ weights.T)
    assert kernel.manifest.weight_layout == 1


@pytest.mark.parametrize(
    ("weight_dtype", "codes", "scale", "weights"),
    [
        ("int4", np.int8([-8, 7]), np.float16(0.5), [-4, 3.5]),
        ("int8", np.int8([-128, 127]), np.float16(-2), [256, -254]),
        ("float8_e4m3fn", np.array([-448, 2**-9], ml_dtypes.float8_e4m3fn), np.float16(2), [-896, 2**-8]),
        ("mxfp4", np.uint8([1, 7, 13]), np.uint8(129), [2, 24, -12]),
        ("nvfp4", np.uint8([3, 15]), np.array(-0.75, ml_dtypes.float8_e4m3fn), [-1.125, 4.5]),
    ],
)
def test_the_reference_follows_each_formats_definition(weight_dtype, codes, scale, weights):
    layout = WeightLayout(weight_dtype, "float16", 1, len(codes), None)
    assert dequantise(layout, codes[None], scale.reshape(1, 1)).tolist() == [weights]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((CODES.T, SCALES, ZEROS), r"codes must have shape \[10, 40\], not \[40, 10\]"),
        ((CODES.astype(np.int32), SCALES, ZEROS), "codes must have dtype uint8, not int32"),
        ((CODES.tolist(), SCALES, ZEROS), "codes must be a NumPy array or a PyTorch tensor, not list"),
        ((changed(CODES, 16), SCALES, ZEROS), r"codes\[3, 1\] is out of range: uint4 runs from 0 to 15"),
        ((CODES, SCALES[:, :1], ZEROS), r"scales must have shape \[10, 2\]"),
        ((CODES, SCALES.astype(np.float32), ZEROS), "scales must have dtype float16"),
        ((CODES, changed(SCALES, np.inf), ZEROS), r"scales\[3, 1\] .* not finite"),
        ((CODES, SCALES), "uint4 needs zeros"),
        ((CODES, SCALES, changed(ZEROS, 16)), r"zeros\[3, 1\] is out of range"),
    ],
)
def test_prepare_names_what_is_wrong(kernel, arguments, words):
    with pytest.raises(warptune.ArgumentError, match=words):
        kernel.prepare(*arguments)


@pytest.mark.parametrize(
    ("weight_dtype", "part", "value", "words"),
    [
        ("int4", 0, 8, "int4 runs from -8 to 7"),
        ("int4", 0, -9, "int4 runs from -8 to 7"),
        ("float8_e4m3fn", 0, np.nan, "codes.* it is NaN"),
        ("mxfp4", 1, 255, "255 is NaN"),
        ("mxfp4", 1, 143, "use bfloat16"),
        ("nvfp4", 1, np.nan, "scales.* not finite"),
    ],
)
def test_each_format_refuses_what_it_cannot_hold(weight_dtype, part, value, words):
    layout = WeightLayout(weight_dtype, "float16", 10, 40, None)
    parts = list(draw_weights(layout, np.random.default_rng(0)))
    parts[part] = changed(parts[part], value)
    with pytest.raises(ValueError, match=words):
        prepare(layout, *parts)


def test_a_kernel_of_plain_weights_or_another_layout_prepares_nothing(kernel, kernel_for):
    with pytest.raises(warptune.ArgumentError, match="has no weight_dtype"):
        kernel_for(m=5, n=6, k=7, dtype="int8").prepare(CODES, SCALES)
    later = pickle.loads(pickle.dumps(kernel))
    later.manifest = later.manifest.model_copy(update={"weight_layout": 2})
    with pytest.raises(BundleError, match="takes weight layout 2"):
        later.prepare(CODES, SCALES, ZEROS)


def counting(like, limit):
    if like is None:
        return None
    bits = np.arange(like.size).reshape(like.shape) * 7 % 113 % limit
    return bits.astype(f"u{like.itemsize}").view(like.dtype)


def test_the_layout_changes_only_with_its_version():
    """Stored kernels read it, so a change must keep `prepare` writing version 1 for them."""
    digest = 0
    for weight_dtype in FORMATS:
        for dtype in ("float16", "bfloat16"):
            layout = WeightLayout(weight_dtype, dtype, 9, 200, 48)
            drawn = draw_weights(layout, np.random.default_rng(0))
            parts = map(counting, drawn, (2 ** (layout.format.bits - 1), 113, 16))
            digest = zlib.crc32(prepare(layout, *parts).tobytes(), digest)
    assert digest == 2120263622


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"group_size": 32}, "group_size needs a weight_dtype"),
        ({"weight_dtype": "int4", "dtype": "int8"}, "needs dtype float16 or bfloat16"),
        ({"weight_dtype": "int4", "group_size": 24}, "multiple of 16"),
        ({"weight_dtype": "mxfp4", "group_size": 16}, "mxfp4 has groups of 32"),
        ({"weight_dtype": "int4", "b_layout": "kn"}, "b_layout nk"),
        ({"weight_dtype": "int3"}, "weight_dtype"),
    ],
)
def test_a_workload_outside_the_contract_is_refused(fields, words):
    with pytest.raises(InvalidWorkloadError, match=words):
        parse_workload({"op": "matmul", "m": 1} | SHAPE | fields)


def test_a_formats_own_group_size_is_a_default():
    fields = {"op": "matmul", "m": 1, "weight_dtype": "NVFP4"} | SHAPE
    assert parse_workload(fields).key == parse_workload(fields | {"group_size": 16}).key
