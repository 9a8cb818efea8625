"""The reference against values worked out another way, and the bounds against subtle mistakes."""

import itertools
import math

import numpy as np
import pytest

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.draws import pack, unpack
from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain


def inputs_for(workload, small=False):
    return make_inputs(workload, workload.extents[1], np.random.default_rng(0), small)


def test_packing_puts_the_lowest_bits_first():
    assert pack(np.array([[1, -1, 7, 0, 0, 0, 0, 0, -8]]), "int4").tolist() == [[0x7F1, 8]]
    assert pack(np.array([[1, 0, 1]]), "int1").tolist() == [[5]]
    assert unpack(np.array([[0x7F1]], np.int32), "int4", 3).tolist() == [[1, -1, 7]]
    assert unpack(np.array([[0x7F1]], np.int32), "uint4", 3).tolist() == [[1, 15, 7]]


@pytest.mark.parametrize(("bit_op", "count"), [("xor", 2), ("and", 1)])
def test_int1_counts_bits(bit_op, count):
    operands = [np.array([[0b0011]], np.int32), np.array([[0b0101]], np.int32)]
    values, bounds = expected(Matmul(m=1, n=1, k=4, dtype="int1", bit_op=bit_op), operands)
    assert (values.tolist(), bounds.tolist()) == ([[count]], [[0]])


def test_conv2d_agrees_with_its_definition():
    conv = Conv2d(
        batch=2, height=6, width=5, in_channels=4, out_channels=6, kernel=(3, 2), stride=(2, 1),
        padding=(3, 1), dilation=(1, 3), groups=2, layout="nchw", dtype="int8",
    )  # fmt: skip
    x, weights = inputs_for(conv)
    padded = np.pad(x.astype(int), [(0, 0), (0, 0), (3, 3), (1, 1)])
    wanted = np.zeros(conv.output.shape, int)
    for image, channel, row, column in itertools.product(*map(range, wanted.shape)):
        first = channel // 3 * 2
        window = padded[image, first : first + 2, 2 * row : 2 * row + 3, column : column + 4 : 3]
        wanted[image, channel, row, column] = (window * weights[channel]).sum()
    np.testing.assert_array_equal(expected(conv, [x, weights])[0], wanted)


@pytest.mark.parametrize(
    ("step", "wanted"),
    [("gelu", -0.15865525), ("gelu_tanh", -0.15880801), ("silu", -1 / (1 + math.e)), ("sigmoid", 0.26894142)],
)
def test_activations_at_minus_one(step, wanted):
    workload = Matmul(m=1, n=1, k=1, dtype="tfloat32", epilogue=(step,))
    values, _ = expected(workload, [np.float32([[1]]), np.float32([[-1]])])
    assert values.item() == pytest.approx(wanted, abs=1e-8)


@pytest.mark.parametrize(("step", "gate"), [("swiglu", -1 / (1 + math.e)), ("geglu", -0.15880801)])
def test_the_first_half_of_the_columns_gates_the_second(step, gate):
    workload = Matmul(m=1, n=4, k=1, dtype="tfloat32", epilogue=(step, "bias"))
    values, _ = expected(workload, [np.float32([[1]]), np.float32([[-1], [0], [3], [5]]), np.float32([0, 7])])
    assert values[0].tolist() == pytest.approx([3 * gate, 7], abs=1e-7)


def test_batch_norm_takes_its_operands_in_order():
    workload = Matmul(m=1, n=1, k=1, dtype="tfloat32", epilogue=("batch_norm",))
    mean, variance, weight, bias, epsilon = np.float32([[4], [3], [5], [1], [1]])
    values, _ = expected(
        workload, [np.float32([[2]]), np.float32([[5]]), mean, variance, weight, bias, epsilon]
    )
    assert values.item() == (10 - 4) / 2 * 5 + 1


def test_an_unknown_step_is_an_error():
    workload = Matmul(m=1, n=1, k=1, dtype="tfloat32").model_copy(update={"epilogue": ("mish",)})
    with pytest.raises(ValueError, match="no epilogue step 'mish'"):
        expected(workload, [np.float32([[1]])] * 2)


def test_a_chain_rounds_to_even_and_saturates_between_layers():
    chain = MatmulChain(m=1, k=1, widths=(4, 1), dtype="int8", activation="relu")
    first, second = np.int8([[1], [3], [-5], [127]]), np.int8([[1, 10, 100, 1]])
    values, bounds = expected(chain, [np.int8([[5]]), first, second, np.float32([0.5] * 4)])
    assert (values.item(), bounds.item()) == (2 + 10 * 8 + 0 + 127, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "tfloat32", "float8_e4m3fn", "int8"])
def test_the_loosest_bounds_notice_one_dropped_term(dtype):
    workload = Matmul(m=32, n=32, k=4096, dtype=dtype)
    a, b = inputs_for(workload)
    values, bounds = expected(workload, [a, b], TENSOR_CORES)
    out_dtype = numpy_dtype(workload.result_dtype)
    assert compare(values.astype(out_dtype), values, bounds) <= 1
    a, b = inputs_for(workload, small=True)
    values, bounds = expected(workload, [a, b], TENSOR_CORES)
    assert not bounds.any()
    at = b.astype(bool).any(axis=0).argmax()
    a[:, at] = 0
    with pytest.raises(WrongResultError):
        compare(expected(workload, [a, b])[0].astype(out_dtype), values, bounds)


def test_the_bounds_notice_a_float16_accumulator():
    workload = Matmul(m=8, n=8, k=1024, dtype="float16")
    a, b = inputs_for(workload)
    sloppy = np.cumsum(a[:, None] * b[None], axis=-1, dtype=np.float16)[..., -1]
    with pytest.raises(WrongResultError):
        compare(sloppy, *expected(workload, [a, b], TENSOR_CORES))


def test_nan_never_passes():
    with pytest.raises(WrongResultError, match=r"out\[1\] is nan"):
        compare(np.float32([1, np.nan]), np.ones(2), np.full(2, np.inf))


@pytest.mark.parametrize(
    "workload",
    [
        Matmul(m=64, n=64, k=4096, dtype="int8", out_dtype="int8", epilogue=("scale", "bias")),
        Matmul(m=64, n=64, k=4096, dtype="uint8", out_dtype="float16"),
        MatmulChain(m=64, k=64, widths=(64,) * 8, dtype="int4", activation="relu"),
    ],
    ids=str,
)
def test_outputs_neither_vanish_nor_saturate(workload):
    values, _ = expected(workload, inputs_for(workload))
    assert np.isfinite(values).all()
    assert np.unique(values, return_counts=True)[1].max() < values.size / 10
