import json
import pickle
import random

import numpy as np
import pytest
from tests.random_cases import KINDS, random_workload

from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.workload import parse_workload

MATMUL = {"op": "matmul", "m": 260, "n": 4096, "k": 4096, "dtype": "float16"}
DYNAMIC = MATMUL | {"m": {"min": 1, "max": 4096}}
CONV = {
    "op": "conv2d", "batch": 32, "height": 56, "width": 56, "in_channels": 64, "out_channels": 128,
    "kernel": 3, "padding": 1, "dtype": "float16", "epilogue": ["bias", "relu"],
}  # fmt: skip
CHAIN = {
    "op": "matmul_chain",
    "m": 100,
    "k": 64,
    "widths": [48, 32, 16],
    "dtype": "int8",
    "activation": "relu",
}


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        (MATMUL, "e2744173606f00ef21922926177ca931cd6f927b8641fe42175ae2fd219e67a1"),
        (DYNAMIC, "58ee77776c77667f1dbd00077212fa2c17dbd326b1a84dd5e8600ea771102bfd"),
        (CONV, "bb5be57cd6964add38c1e09895afc096f30bffee29031c1b4f3a837445f67dfe"),
        (CHAIN, "f2713d158a6370361ff34b1dffe9316646f7ea433400834027a1e5222304a8f6"),
    ],
)
def test_keys_never_change(fields, key):
    assert parse_workload(fields).key == key


@pytest.mark.parametrize(
    ("fields", "spelling"),
    [
        (MATMUL, dict(reversed(MATMUL.items()))),
        (MATMUL, {name.upper(): str(value).upper() for name, value in MATMUL.items()}),
        (
            MATMUL,
            MATMUL | {"batch": 1, "a_layout": "MK", "b_layout": "nk", "epilogue": [], "out_dtype": "fp16"},
        ),
        (MATMUL, MATMUL | {"m": np.int64(260), "n": 4096.0, "k": " 4096.0", "out_dtype": None}),
        *((MATMUL, MATMUL | {"dtype": x}) for x in ("fp16", "Half", "torch.float16", np.dtype("float16"))),
        (DYNAMIC, MATMUL | {"m": {"MAX": "4096", "Min": 1.0}}),
        (CONV, CONV | {"kernel": [3, 3], "padding": ("1", 1), "stride": 1, "dilation": [1, 1], "groups": 1}),
        (CONV, CONV | {"layout": "NHWC", "epilogue": ["Bias", "ReLU"]}),
        (CHAIN, CHAIN | {"widths": ("48", 32.0, 16), "out_dtype": "int32", "activation": "RELU"}),
    ],
)
def test_spellings_share_a_key(fields, spelling):
    assert parse_workload(spelling) == parse_workload(fields)
    assert parse_workload(spelling).key == parse_workload(fields).key


def test_different_workloads_have_different_keys():
    changes = [
        {}, {"kernel": [3, 1]}, {"kernel": [1, 3]}, {"stride": 2}, {"dilation": 2}, {"groups": 2},
        {"layout": "nchw"}, {"out_dtype": "float32"}, {"epilogue": ["relu", "bias"]}, {"dtype": "bfloat16"},
    ]  # fmt: skip
    assert len({parse_workload(CONV | change).key for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (MATMUL | {"m": 0}, "^m: .* 1, not 0"),
        (MATMUL | {"n": -4}, "^n: .*not -4"),
        (MATMUL | {"k": 2**31}, "^k: .*2147418112"),
        *(
            (MATMUL | {"k": bad}, "^k: must be a whole number")
            for bad in (1.5, True, "4k", None, float("nan"))
        ),
        (MATMUL | {"m": {"min": 9, "max": 8}}, r"^m: min \(9\) is above max \(8\)"),
        (MATMUL | {"m": {"min": 1}}, r"^m\.max: "),
        (MATMUL | {"tile": 1}, "^tile: unknown field"),
        (MATMUL | {"M": 1}, "field m is given twice"),
        (
            MATMUL | {"op": "gemv"},
            "^op: .*matmul, conv2d, .*grouped_matmul, moe or attention",
        ),
        ([MATMUL], "a workload is an object"),
        (MATMUL | {"dtype": "float32"}, "^dtype: .*tfloat32"),
        (MATMUL | {"dtype": "int3"}, "^dtype: .*not 'int3'"),
        (MATMUL | {"epilogue": ["bias", "swish"]}, r"^epilogue\.1: .*not 'swish'"),
        (MATMUL | {"epilogue": ["relu"] * 17}, "^epilogue: .*16"),
        (MATMUL | {"out_dtype": "int32"}, "out_dtype int32 needs integer inputs"),
        (MATMUL | {"dtype": "int8", "epilogue": ["relu"]}, "out_dtype must be named"),
        (MATMUL | {"dtype": "int4", "b_layout": "kn"}, "b_layout nk"),
        (MATMUL | {"bit_op": "and"}, "bit_op applies to int1"),
        (MATMUL | {"parts": [4096]}, r"parts must be 2 to 4 multiples of 8, not \[4096\]"),
        (MATMUL | {"parts": [4092, 4]}, "parts must be 2 to 4 multiples of 8"),
        (MATMUL | {"parts": [8] * 5}, "^parts: .*at most 4"),
        (MATMUL | {"parts": [8, 8]}, "parts add up to 16, and n is 4096"),
        (MATMUL | {"parts": [4088, 8], "epilogue": ["swiglu"]}, "parts must be two equal ones"),
        (MATMUL | {"parts": [4088, 8], "b_layout": "kn"}, "with parts, .*b_layout nk"),
        (MATMUL | {"parts": [4088, 8], "dtype": "int4"}, "parts cannot have dtype int4"),
        (MATMUL | {"parts": [4088, 8], "dtype": "e4m3", "block_scale": 128}, "cannot have a block_scale"),
        (CONV | {"groups": 3}, r"groups \(3\) does not divide in_channels \(64\)"),
        (CONV | {"kernel": [3, 30], "dilation": 2}, "kernel spans 59 pixels, .* padded width of 58"),
        (CONV | {"kernel": [1, 2, 3]}, r"^kernel: must be a number or \[h, w\]"),
        (CONV | {"upsample": 2, "stride": 2}, "upsample needs a stride of 1"),
        (CONV | {"height": {"min": 1, "max": 9}, "padding": 0}, "kernel spans 3 pixels, .* height of 1"),
        (CONV | {"size": {"min": 1, "max": 9}}, "size limits the product of several ranges"),
        (CONV | {"size": 9}, "^size: must be a range with a min and a max, not 9"),
        (CONV | {"op": "conv3d", "depth": 4, "upsample": 2}, "^upsample: unknown field"),
        (CONV | {"padding": -1}, "^padding"),
        (CONV | {"batch": 2**20}, "output pixels"),
        (CONV | {"dtype": "int4", "epilogue": []}, "dtype int4 is for matmul only"),
        (CHAIN | {"widths": [64]}, "^widths: .*2"),
        (CHAIN | {"widths": [64] * 9}, "^widths: .*8"),
        (CHAIN | {"widths": [257, 8]}, "widths are limited to 256.*split the chain"),
        (CHAIN | {"dtype": "uint8"}, "dtype of a chain"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(fields, words):
    with pytest.raises(InvalidWorkloadError, match=words):
        parse_workload(fields)


@pytest.mark.parametrize(
    ("dtype", "longest"), [("int8", 131071), ("uint8", 33025), ("int4", 33554431), ("uint4", 9544371)]
)
def test_k_stops_where_int32_could_overflow(dtype, longest):
    assert parse_workload(MATMUL | {"dtype": dtype, "k": longest}).k == longest
    with pytest.raises(InvalidWorkloadError, match=f"k = {longest + 1} could overflow"):
        parse_workload(MATMUL | {"dtype": dtype, "k": longest + 1})


SMALL = {"op": "matmul", "m": 5, "n": 7, "k": 33}


@pytest.mark.parametrize(
    ("fields", "signature"),
    [
        (SMALL | {"dtype": "tf32"}, "a float32 5x33, b float32 7x33, out float32 5x7"),
        (SMALL | {"dtype": "int4"}, "a int32 5x5, b int32 7x5, out int32 5x7"),
        (SMALL | {"dtype": "int1", "batch": 2}, "a int32 2x5x2, b int32 2x7x2, out int32 2x5x7"),
        (
            SMALL
            | {"dtype": "e5m2", "a_layout": "km", "b_layout": "kn", "epilogue": ["bias", "scale", "bias"]},
            "a float8_e5m2 33x5, b float8_e5m2 33x7, bias float32 7, scale float32 7, bias_2 float32 7, "
            "out bfloat16 5x7",
        ),
        (
            SMALL
            | {"m": DYNAMIC["m"], "dtype": "bf16", "epilogue": ["row_scale", "gelu", "scaled_residual"]},
            "a bfloat16 -1x33, b bfloat16 7x33, row_scale float32 -1, residual bfloat16 -1x7, "
            "residual_scale float32 1, out bfloat16 -1x7",
        ),
        (
            CONV | {"groups": 4, "stride": [2, 1]},
            "x float16 32x56x56x64, filter float16 128x3x3x16, bias float16 128, out float16 32x28x56x128",
        ),
        (
            CONV | {"layout": "nchw", "kernel": [1, 3], "dilation": 2, "epilogue": []},
            "x float16 32x64x56x56, filter float16 128x64x1x3, out float16 32x128x58x54",
        ),
        (
            SMALL | {"n": 8, "dtype": "bf16", "epilogue": ["bias", "swiglu", "residual"]},
            "a bfloat16 5x33, b bfloat16 8x33, bias bfloat16 8, residual bfloat16 5x4, out bfloat16 5x4",
        ),
        (
            CONV | {"batch": {"min": 1, "max": 4}, "epilogue": ["row_scale"]},
            "x float16 -1x56x56x64, filter float16 128x3x3x64, row_scale float32 -3136, "
            "out float16 -1x56x56x128",
        ),
        (
            SMALL | {"n": 16, "dtype": "fp16", "parts": [8, 8], "epilogue": ["bias", "swiglu", "bias"]},
            "a float16 5x33, b0 float16 8x33, b1 float16 8x33, bias0 float16 8, bias1 float16 8, "
            "bias_2 float16 8, out float16 5x8",
        ),
        (
            SMALL | {"n": 24, "dtype": "fp16", "parts": [16, 8], "weight_dtype": "int4"},
            "a float16 5x33, b0 uint8 1x2x528, b1 uint8 1x1x528, out float16 5x24",
        ),
        (
            CHAIN,
            "a int8 100x64, w0 int8 48x64, w1 int8 32x48, w2 int8 16x32, "
            "scale0 float32 48, scale1 float32 32, out int32 100x16",
        ),
    ],
)
def test_arguments_come_in_order_with_their_shapes(fields, signature):
    workload = parse_workload(fields)
    arguments = (*workload.inputs, workload.output)
    assert ", ".join(f"{x.name} {x.dtype} {'x'.join(map(str, x.shape))}" for x in arguments) == signature


@pytest.mark.parametrize("kind", KINDS)
def test_a_workload_survives_json_and_pickle(kind):
    rng = random.Random(kind)
    for workload in (random_workload(rng, kind, scale=3) for _ in range(100)):
        for copy in (
            parse_workload(json.loads(workload.model_dump_json())),
            pickle.loads(pickle.dumps(workload)),
        ):
            assert (copy, copy.key, copy.inputs) == (workload, workload.key, workload.inputs)
