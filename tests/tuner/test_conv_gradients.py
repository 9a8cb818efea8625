"""A convolution's gradients: the reference against autograd, and the `cpu` kernels against the reference."""

import random

import ml_dtypes
import numpy as np
import pytest
from tests.random_cases import random_gradient

from warptune_runtime.reference.further import compare_further_arrays
from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.miniature import miniature_of, repeated
from warptune_runtime.reference.results import FLOAT32, compare, expected
from warptune_schemas.errors import InvalidWorkloadError, WrongResultError
from warptune_schemas.workload import parse_workload
from warptune_tuner.devices import cpu_device
from warptune_tuner.kernels.cpu.build import build
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.cpu import CpuBench

OPS = ("conv2d_dgrad", "conv2d_wgrad")
FIELDS = {"batch": 2, "height": 9, "width": 9, "in_channels": 4, "out_channels": 6, "kernel": 3}


def _legal_plan(conv, rng):
    space = Space(conv, cpu_device())
    plans = (space.plan(each) for each in rng.sample(space.seeds, len(space.seeds)))
    return next(each for each in plans if not isinstance(each, Rejected))


@pytest.mark.parametrize("op", OPS)
def test_the_reference_agrees_with_autograd(op):
    torch = pytest.importorskip("torch")
    for seed in range(40):
        conv = random_gradient(random.Random(seed), op, epilogue=[], dtype="tfloat32", out_dtype=None)
        conv = conv.at(conv.max_size)
        inputs = make_inputs(conv, conv.max_size, np.random.default_rng(seed))
        order = (0, 3, 1, 2) if conv.layout == "nhwc" else (0, 1, 2, 3)
        dy, other = (torch.from_numpy(each).double().permute(order) for each in inputs)
        leaf = torch.zeros(conv.output.shape, dtype=torch.float64, requires_grad=True)
        x, weight = (leaf.permute(order), other)[:: 1 if op == "conv2d_dgrad" else -1]
        torch.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups).backward(dy)
        np.testing.assert_allclose(expected(conv, inputs)[0], leaf.grad.numpy(), atol=1e-9)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seed", range(8))
def test_a_cpu_kernel_passes_the_full_check(op, seed, tmp_path):
    rng = random.Random(seed)
    conv = random_gradient(rng, op)
    built = build(conv, [_legal_plan(conv, rng)], cpu_device(), tmp_path)
    sizes = [1, conv.max_size] if conv.span else []
    assert CpuBench().verify(conv, built, sizes).error_to_bound <= 1


def test_the_reference_stores_no_padding():
    conv = parse_workload(
        FIELDS | {"op": "conv2d_wgrad", "dtype": "float16", "stride": 2**29, "padding": 2**29}
    )
    dy, x = (np.ones(each.shape, np.float16) for each in conv.inputs)
    # Only the middle output sees the image, once in each of the two images.
    assert (expected(conv, [dy, x])[0] == 2).all()


def test_a_cpu_kernel_writes_a_bias_gradient(tmp_path):
    depthwise = {"in_channels": 6, "groups": 6, "batch": {"min": 1, "max": 3}, "epilogue": ["bias_grad"]}
    conv = parse_workload(FIELDS | {"op": "conv2d_wgrad", "dtype": "bfloat16"} | depthwise)
    built = build(conv, [_legal_plan(conv, random.Random(0))], cpu_device(), tmp_path)
    assert CpuBench().verify(conv, built, [1, 3]).error_to_bound <= 1
    dy, x, bias, out = (np.ones(each.shape_at(3), ml_dtypes.bfloat16) for each in (*conv.inputs, conv.output))
    assert compare_further_arrays(conv, 3, [dy, x, bias * 147, out]) == 0
    with pytest.raises(WrongResultError, match="out_bias_grad"):
        compare_further_arrays(conv, 3, [dy, x, bias * 140, out])


def test_a_bias_gradient_is_checked_over_more_images_than_channels(tmp_path):
    depthwise = {"in_channels": 6, "groups": 6, "batch": {"min": 1, "max": 9}, "epilogue": ["bias_grad"]}
    conv = parse_workload(FIELDS | {"op": "conv2d_wgrad", "dtype": "float16"} | depthwise)
    built = build(conv, [_legal_plan(conv, random.Random(0))], cpu_device(), tmp_path)
    assert CpuBench().verify(conv, built, [1, 9]).error_to_bound <= 1


@pytest.mark.parametrize("seed", range(3))
def test_a_cpu_kernel_serves_every_size_of_dy(seed, tmp_path):
    sides = {"height": {"min": 14, "max": 23}, "width": {"min": 13, "max": 21}}
    conv = random_gradient(random.Random(seed), "conv2d_dgrad", **sides)
    built = build(conv, [_legal_plan(conv, random.Random(seed))], cpu_device(), tmp_path)
    for call in conv.samples([(conv.span.min, conv.span.max)]):
        assert CpuBench().verify(call, built).error_to_bound <= 1


def test_a_range_of_sides_holds_those_with_one_output_padding():
    fields = FIELDS | {"op": "conv2d_dgrad", "dtype": "float16", "stride": 2, "padding": 1}
    ranged = parse_workload(fields | {"height": {"min": 4, "max": 11}})
    held = [side for side in range(1, 14) if ranged.holds(parse_workload(fields | {"height": side}))]
    assert held == [4, 6, 8, 10]
    assert ranged.with_sizes({"dy_height": 3}).output.shape == (2, 6, 9, 4)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("seed", range(10))
def test_the_miniature_stands_for_the_whole_call(op, seed):
    sizes = {"batch": 5, "height": 61, "width": 47}
    conv = random_gradient(random.Random(seed), op, **sizes, in_channels=48, out_channels=48)
    miniature = miniature_of(conv, True, FLOAT32)
    call = miniature.call_at(5)
    inputs = [repeated(period, each.shape) for period, each in zip(call.inputs, conv.inputs, strict=True)]
    values = call.expected[0] if call.expected else miniature.values
    np.testing.assert_allclose(values[np.ix_(*call.sources)], expected(conv, inputs)[0], rtol=1e-2)


def test_the_miniature_allows_for_rounding_that_repeats_but_not_for_a_lost_image():
    pixel = {"batch": 4096, "height": 1, "width": 1, "kernel": 1, "in_channels": 16, "out_channels": 16}
    conv = parse_workload({"op": "conv2d_wgrad", "dtype": "bfloat16", "out_dtype": "float32", **pixel})

    def compare_sums(small_integers, images):
        call = miniature_of(conv, small_integers, FLOAT32).call_at(4096)
        dy, x = (repeated(each, (images, 1, 1, 16)).astype(np.float32) for each in call.inputs)
        compare(np.cumsum(dy.reshape(-1, 16, 1, 1, 1) * x[:, None], 0)[-1], *call.expected)

    compare_sums(False, 4096), compare_sums(True, 4096)
    with pytest.raises(WrongResultError):
        compare_sums(True, 4095)


def test_a_bias_gradient_may_round_alike_on_repeated_images():
    sizes = {"batch": 4096, "height": 2, "width": 2, "in_channels": 16, "out_channels": 16, "groups": 16}
    types = {"dtype": "float16", "out_dtype": "float32", "epilogue": ["bias_grad"]}
    conv = parse_workload({"op": "conv2d_wgrad", "kernel": 1, **sizes, **types})
    call = miniature_of(conv, False, FLOAT32).call_at(4096)
    dy, x = (repeated(each, (4096, 2, 2, 16)) for each in call.inputs[:2])
    sums = np.cumsum(dy.reshape(-1, 16), 0, np.float32)
    compare_further_arrays(conv, 4096, [dy, x, sums[-1], call.expected[0]])
    with pytest.raises(WrongResultError):
        compare_further_arrays(conv, 4096, [dy, x, sums[-1000], call.expected[0]])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"op": "conv2d_dgrad", "groups": 3}, r"groups \(3\) does not divide in_channels"),
        ({"op": "conv2d_wgrad", "kernel": 11}, "kernel spans 11 pixels"),
        ({"op": "conv2d_dgrad", "kernel": 5, "height": {"min": 1, "max": 9}}, "kernel spans 5 pixels"),
        ({"op": "conv2d_dgrad", "epilogue": ["swiglu"]}, "takes no gate"),
        ({"op": "conv2d_wgrad", "epilogue": ["bias"]}, "not bias"),
        ({"op": "conv2d_wgrad", "epilogue": ["bias_grad"]}, "a group for each"),
        ({"op": "conv2d_wgrad", "dtype": "int8"}, "not int8"),
        ({"op": "conv2d_wgrad", "height": {"min": 4, "max": 9}}, "height"),
        ({"op": "conv2d_dgrad", "stride": 2**30, "padding": 2**29}, "strides is limited"),
    ],
)
def test_a_bad_gradient_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidWorkloadError, match=cause):
        parse_workload(FIELDS | {"dtype": "float16"} | fields)
