"""`quantise_from` by rows: the contract, the reference, the `cpu` target and the search."""

import numpy as np
import pytest
from tests.tuner.test_cpu import random_build

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.results import expected
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.workload import Matmul, parse_workload
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.cpu import _output_bits
from warptune_tuner.ops.moe.oracle import layer_tolerance
from warptune_tuner.search import Prior, shipped_trials

E4M3 = "float8_e4m3fn"
PRODUCT = {"op": "matmul", "m": 4, "n": 16, "k": 32, "dtype": E4M3, "quantise_from": "bfloat16"}
LAYER = {"op": "moe", "m": 4, "experts": 3, "top_k": 2, "hidden": 32, "intermediate": 16}
LAYER |= {"dtype": "int8", "quantise_from": "float16", "out_dtype": "float16"}
FORMS = [
    (dtype, source, fixed)
    for dtype in (E4M3, "int8")
    for source in ("bfloat16", "float16")
    for fixed in (False, True)
]
SOUND_SCALES, UNSOUND_SCALES = (3 / 448, -1 / 12, 2.0**-80), (0.0, 2.0**-81, 2.0**81, np.inf, np.nan)


def copying(dtype, source, fixed):
    """A product that, with the identity as its weights, returns each code times its row's scale."""
    types = {"dtype": dtype, "quantise_from": source, "out_dtype": "float32"}
    return Matmul(m=40, n=64, k=64, fixed_scale=fixed, **types)


def hard_rows(source):
    """Rows full of ties, then zeros, the smallest and the largest values, a NaN and both infinities."""
    rng, dtype = np.random.default_rng(0), numpy_dtype(source)
    rows = rng.integers(-128, 129, (40, 64)) / 128 * rng.choice([3, 5, 7, 11, 127 / 64], (40, 1))
    rows = rows.astype(dtype)
    rows[:, 0] = np.abs(rows).max(1)
    rows[:, 1] = rows[:, 0] / dtype.type(2)
    rows[-6] = 0
    rows[-5] = np.arange(64, dtype=np.uint16).view(dtype)
    rows[-4, 9] = 65504 if source == "float16" else 3.38e38
    rows[-3, 63], rows[-2, 0], rows[-1, 33] = np.nan, np.inf, -np.inf
    return rows


def dequantised(rows, dtype, fixed_scale):
    """The definition, in float32."""
    rows, limit = rows.astype(np.float32), np.float32(127 if dtype == "int8" else 448)
    with np.errstate(all="ignore"):
        own = np.maximum(np.abs(rows).max(1, keepdims=True) / limit, np.float32(2.0**-80))
        scale = own if fixed_scale is None else np.float32(fixed_scale)
        quotients = np.clip(rows / scale, -limit - (dtype == "int8"), limit)
        codes = np.rint(quotients) if dtype == "int8" else quotients.astype(numpy_dtype(dtype))
        return np.where(np.isfinite(own), codes.astype(np.float32) * scale, np.nan)


def assert_hard_rows_are_quantised_exactly(workload, run):
    """`run` takes the inputs of a `copying` workload and returns its output."""
    rows = hard_rows(workload.quantise_from)
    inputs = [rows, np.eye(64).astype(numpy_dtype(workload.dtype))]
    if not workload.fixed_scale:
        np.testing.assert_array_equal(run(inputs), dequantised(rows, workload.dtype, None))
        return
    for scale in SOUND_SCALES:
        out = run([*inputs, np.float32([scale])])
        np.testing.assert_array_equal(out, dequantised(rows, workload.dtype, scale))
    for scale in UNSOUND_SCALES:
        assert np.isnan(run([*inputs, np.float32([scale])])).all(), scale


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_reference_rounds_hard_rows_by_the_definition(form):
    def run(inputs):
        with np.errstate(all="ignore"):
            return expected(copying(*form), inputs)[0].astype(np.float32)

    assert_hard_rows_are_quantised_exactly(copying(*form), run)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_cpu_rounds_hard_rows_by_the_definition(form, tmp_path):
    workload = copying(*form)
    built = random_build(workload, tmp_path)
    assert_hard_rows_are_quantised_exactly(
        workload,
        lambda inputs: np.frombuffer(_output_bits(workload, built, inputs, 40), np.float32).reshape(40, 64),
    )


@pytest.mark.parametrize(("dtype", "source", "fixed"), FORMS)
def test_pytorch_gives_the_same_codes(dtype, source, fixed):
    torch = pytest.importorskip("torch")
    from warptune_tuner.measure.cuda.vendor.quantiser import quantise_rows

    rows, scale = hard_rows(source)[:-5], torch.tensor([3 / 448]) if fixed else None
    a = torch.from_numpy(rows.astype(np.float32)).to(getattr(torch, source))
    codes, *found = quantise_rows(a, dtype, scale)
    wanted = dequantised(rows, dtype, 3 / 448 if fixed else None)
    np.testing.assert_array_equal(codes.float() * (scale if fixed else found[0]), wanted)


def test_multiplying_by_the_inverse_would_round_some_hard_rows_otherwise():
    rows = hard_rows("bfloat16")[:-6].astype(np.float32)
    scales = np.abs(rows).max(1, keepdims=True) / np.float32(127)
    assert (np.rint(rows * (1 / scales)) != np.rint(rows / scales)).any()


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        (PRODUCT | {"epilogue": ["scale"]}, "a bfloat16[4, 32], b float8_e4m3fn[16, 32], scale float32[16]"),
        (
            PRODUCT | {"fixed_scale": True, "parts": [8, 8], "epilogue": ["bias"]},
            "a bfloat16[4, 32], b0 float8_e4m3fn[8, 32], b1 float8_e4m3fn[8, 32], input_scale float32[1], "
            "bias0 float32[8], bias1 float32[8]",
        ),
        (
            PRODUCT | {"op": "grouped_matmul", "groups": 3, "fixed_scale": True},
            "a bfloat16[4, 32], b float8_e4m3fn[3, 16, 32], input_scale float32[3], offsets int32[3]",
        ),
        (
            LAYER
            | {"fixed_scale": True, "gate_up_epilogue": ["scale", "swiglu"], "down_epilogue": ["scale"]},
            "x float16[4, 32], gate_up int8[3, 32, 32], down int8[3, 32, 16], expert_ids int32[4, 2], "
            "expert_weights float32[4, 2], gate_up_input_scale float32[3], gate_up_scale float32[3, 32], "
            "down_input_scale float32[3], down_scale float32[3, 32]",
        ),
    ],
)
def test_arguments(fields, arguments):
    inputs = parse_workload(fields).inputs
    assert ", ".join(f"{each.name} {each.dtype}{each.shape_text()}" for each in inputs) == arguments


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (PRODUCT | {"dtype": "e5m2"}, "needs dtype float8_e4m3fn or int8"),
        (PRODUCT | {"dtype": "int8"}, "out_dtype must be named"),
        (PRODUCT | {"dtype": "int8", "out_dtype": "float16", "block_scale": 128}, "needs an fp8 dtype"),
        (PRODUCT | {"fixed_scale": True, "quantise_from": None}, "fixed_scale needs a quantise_from"),
        (PRODUCT | {"fixed_scale": True, "block_scale": 128}, "and no block_scale"),
        (PRODUCT | {"batch": 2}, "batch 1"),
        (PRODUCT | {"a_layout": "km"}, "a_layout must be mk"),
        (LAYER | {"intermediate": 2**17}, "could overflow"),
    ],
)
def test_a_workload_that_cannot_be_is_refused_with_the_cause(fields, words):
    with pytest.raises(InvalidWorkloadError, match=words):
        parse_workload(fields)


def test_shipped_trials_of_ready_codes_carry_over():
    """The model sees the same figures for both, and the search starts from the same winners."""
    trials = [
        each
        for each in shipped_trials("sm_90")
        if each.workload.steps == ("row_scale", "scale") and each.status == "ok"
    ]
    prior, device = Prior.fit(trials), reference_device("sm_90")
    for workload in {each.workload for each in trials}:
        best = min((each for each in trials if each.workload == workload), key=lambda each: each.latency_us)
        ours = parse_workload(workload.model_dump() | {"quantise_from": "bfloat16", "epilogue": ["scale"]})
        plan, twin = (Space(each, device).plan(best.schedule) for each in (ours, workload))
        assert not isinstance(plan, Rejected) and plan.features() == twin.features()
        assert plan.estimate_us > twin.estimate_us
        assert prior.nearby(ours, 1)[0][0] == best.schedule
        assert best.schedule["template"] != "wgmma" or Space(ours, device).adapt(best.schedule)["prefetch_mb"]
    assert len(trials) > 200


@pytest.mark.parametrize("dtype", [E4M3, "int8"])
def test_a_layers_tolerance_is_the_least_power_of_two_that_allows_a_hidden_rows_last_bit(dtype):
    gate, up = np.random.default_rng(0).standard_normal((2, 1000, 64))
    hidden = (gate / (1 + np.exp(-gate)) * up).astype(numpy_dtype("bfloat16"))
    nudged = hidden.copy()
    nudged.view(np.uint16)[np.arange(1000), np.abs(hidden.astype(np.float32)).argmax(1)] += 1

    def quantised(rows):
        scales = np.abs(rows).max(1, keepdims=True) / (127 if dtype == "int8" else 448)
        return scales * (
            np.rint(rows / scales) if dtype == "int8" else (rows / scales).astype(numpy_dtype(E4M3))
        )

    right, other = (quantised(each.astype(np.float32)) for each in (hidden, nudged))
    moved = (np.linalg.norm(other - right, axis=1) / np.linalg.norm(right, axis=1)).max()
    assert moved < layer_tolerance(parse_workload(LAYER | {"dtype": dtype})) < 2 * moved
    assert layer_tolerance(parse_workload(LAYER | {"dtype": dtype, "fixed_scale": True})) == 2**-5
