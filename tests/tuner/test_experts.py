"""Grouped products, expert layers and block scales: their reference, and the cpu target at its edges."""

import ml_dtypes
import numpy as np
import pytest
import tvm_ffi
from tests.tuner.test_cpu import loaded

from warptune_runtime.kernel import prepare_inputs
from warptune_runtime.reference.inputs import draw_routing, make_case
from warptune_runtime.reference.results import compare, expected
from warptune_runtime.reference.weights import draw_weights
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Matmul, parse_workload

LAYER = {"op": "moe", "m": 5, "experts": 4, "top_k": 2, "hidden": 48, "intermediate": 32, "dtype": "float16"}


def hostile_offsets(m, groups):
    rng = np.random.default_rng(0)
    ends = [[0], [-5], [2**31 - 1], [m // 2], [m // 3, 1, -(2**31), m + 1], rng.integers(-m, m, groups)]
    return [np.resize(each, groups).astype(np.int32) for each in ends]


def assert_rows_of_no_group_are_kept(out, values, bounds):
    """`out` started with every bit set."""
    idle = np.isnan(values[:, 0])
    assert (out[idle].view(np.uint8) == 255).all()
    assert idle.all() or compare(out[~idle], values[~idle], bounds[~idle]) <= 1


def test_any_offsets_are_safe_on_the_cpu(tmp_path):
    workload = GroupedMatmul(m=30, groups=5, n=9, k=7, dtype="float16")
    (run, workspace), ((a, b, _), _) = (
        loaded(workload, tmp_path),
        make_case(workload, 30, np.random.default_rng(0)),
    )
    for offsets in hostile_offsets(30, 5):
        out = np.full((30, 18), 255, np.uint8).view(np.float16)
        run(a, b, offsets, out, workspace)
        assert_rows_of_no_group_are_kept(out, *expected(workload, [a, b, offsets]))


def test_the_reference_of_a_layer_is_its_formula():
    layer = parse_workload(LAYER)
    inputs, _ = make_case(layer, 5, np.random.default_rng(0))
    x, gate_up, down, ids, weights = (
        each.astype(float) if each.dtype != np.int32 else each for each in inputs
    )
    gate, up = np.split(np.einsum("mh,mtih->mti", x, gate_up[ids]), 2, -1)
    wanted = np.einsum("mti,mthi,mt->mh", gate / (1 + np.exp(-gate)) * up, down[ids], weights)
    values, bounds = expected(layer, inputs)
    np.testing.assert_allclose(values, wanted, atol=2e-3 * np.abs(wanted).max())
    assert bounds.max() < 2e-3 * np.abs(wanted).max()


def test_weights_as_gpt_oss_stores_them_mean_the_same():
    layer = parse_workload(LAYER | {"gate_up_epilogue": ["bias", "swiglu"]})
    (x, gate_up, down, *routes, bias), _ = make_case(layer, 5, np.random.default_rng(0))
    stored = layer.model_copy(update={"b_layout": "kn", "interleaved": True})
    alternate = np.arange(64).reshape(2, 32).T.ravel()
    given = [x, gate_up[:, alternate].swapaxes(1, 2), down.swapaxes(1, 2), *routes, bias[:, alternate]]
    assert [each.shape for each in given] == [each.shape for each in stored.inputs]
    np.testing.assert_allclose(expected(stored, given), expected(layer, [x, gate_up, down, *routes, bias]))


def test_block_scales_multiply():
    workload = Matmul(m=1, n=129, k=130, dtype="float8_e4m3fn", block_scale=128, out_dtype="float32")
    a, b = (np.ones(shape, ml_dtypes.float8_e4m3fn) for shape in ((1, 130), (129, 130)))
    values, _ = expected(workload, [a, b, np.float32([[2, 3]]), np.float32([[1, 5], [7, 11]])])
    assert values[0, [0, 127, 128]].tolist() == [256 + 30, 256 + 30, 7 * 256 + 66]


def test_quantised_activations_keep_three_bits_at_any_size_and_spread_a_nan(tmp_path):
    fields = {
        "dtype": "float8_e4m3fn",
        "block_scale": 128,
        "quantise_from": "float16",
        "out_dtype": "float32",
    }
    run, workspace = loaded(Matmul(m=5, n=2, k=2, **fields), tmp_path)
    a = np.float16([[57344, 1], [1.0625, 1.1875], [2**-24, 0], [0, 0], [np.inf, 1]])
    b, out = np.eye(2, dtype=ml_dtypes.float8_e4m3fn).view(np.uint8), np.empty((5, 2), np.float32)
    run(a, tvm_ffi.from_dlpack(b), np.ones((1, 1), np.float32), out, workspace)
    np.testing.assert_array_equal(out, [[57344, 1], [1, 1.25], [2**-24, 0], [0, 0], [np.nan, np.nan]])


def test_the_routings_differ_as_their_names_say():
    workload = GroupedMatmul(m=4000, groups=16, n=1, k=1, dtype="float16")
    uniform, skewed, single = (
        np.diff(draw_routing(workload, 4000, kind)["offsets"], prepend=0).max()
        for kind in ("uniform", "skewed", "all-to-one")
    )
    assert uniform < 320 < 1000 < skewed < 1400 < single == 4000


def test_prepare_tells_a_layers_weights_apart_and_names_a_bad_expert():
    layer = Moe(**LAYER, weight_dtype="uint4", group_size=16)
    for at, layout in layer.prepared.items():
        codes, scales, zeros = (
            np.stack([part] * 4) for part in draw_weights(layout, np.random.default_rng(0))
        )
        assert prepare_inputs(layer, codes, scales, zeros)[0].shape == layer.inputs[at].shape
    with pytest.raises(ValueError, match=r"codes must have shape \[4, 64, 48\] or \[4, 48, 32\], not \[3, "):
        prepare_inputs(layer, codes[:3], scales, zeros)
    with pytest.raises(ValueError, match=r"scales must have shape \[4, 48, 2\]"):
        prepare_inputs(layer, codes, scales[:3], zeros)
    codes[2, 1, 3] = 16
    with pytest.raises(ValueError, match=r"expert 2: codes\[1, 3\] is out of range"):
        prepare_inputs(layer, codes, scales, zeros)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"top_k": 5}, "above experts"),
        ({"dtype": "int8"}, "dtype of a moe"),
        ({"block_scale": 128}, "needs an fp8 dtype"),
        ({"dtype": "float8_e4m3fn", "block_scale": 64}, "must be 128"),
        ({"quantise_from": "bfloat16"}, "quantise_from needs dtype float8_e4m3fn or int8"),
        ({"gate_up_epilogue": ["bias"]}, "one gate"),
        ({"down_epilogue": ["relu"]}, "only scale and bias"),
        ({"interleaved": True, "gate_up_epilogue": ["relu2"]}, "needs a gate"),
        ({"b_layout": "kn", "weight_dtype": "int4"}, "16-bit weights only"),
        ({"experts": 2000}, "1024"),
    ],
)
def test_a_layer_that_cannot_be_is_refused_with_the_cause(fields, words):
    with pytest.raises(InvalidWorkloadError, match=words):
        parse_workload(LAYER | fields)
