"""The cpu target against the reference, over the whole workload contract."""

import json
import random
import typing
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.processor import can_run
from warptune_schemas import dtypes
from warptune_schemas.operation import Range
from warptune_schemas.steps import GATES, NORM_STEPS, Step
from warptune_schemas.weights import FORMATS
from warptune_schemas.workload import Matmul, parse_workload
from warptune_tuner.devices import device_for
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.cpu.build import build
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.bench import FixedSizes
from warptune_tuner.measure.cpu import CpuBench

# Three threads, whatever the host has, so that blocks are shared unevenly.
CPU = device_for("cpu").model_copy(update={"cores": 3})
HARD = json.loads((Path(__file__).parents[1] / "hard-cases.json").read_text())


def experts():
    fp8, given = {"dtype": "float8_e4m3fn", "block_scale": 128}, {"quantise_from": "bfloat16"}
    yield {"op": "matmul", "m": 21, "n": 150, "k": 300} | fp8
    yield {"op": "matmul", "m": 9, "n": 270, "k": 140, "epilogue": ["bias", "swiglu"]} | fp8 | given
    grouped = {"op": "grouped_matmul", "m": 45, "groups": 5, "n": 38, "k": 150, "dtype": "float16"}
    yield grouped | {"epilogue": ["bias", "row_scale", "clamped_swiglu", "scale", "residual"]}
    yield grouped | {"m": {"min": 1, "max": 40}, "dtype": "int8"}
    yield grouped | {"weight_dtype": "uint4", "group_size": 32}
    yield grouped | fp8
    layer = {"op": "moe", "m": 19, "experts": 6, "top_k": 3, "hidden": 140, "intermediate": 44}
    yield layer | {"dtype": "float16", "m": {"min": 1, "max": 34}}
    biased = {"gate_up_epilogue": ["bias", "clamped_swiglu"], "down_epilogue": ["bias"]}
    yield layer | biased | {"dtype": "bfloat16", "weight_dtype": "mxfp4"}
    yield layer | fp8
    yield layer | {"dtype": "float16", "gate_up_epilogue": ["bias", "relu2"]}
    yield layer | fp8 | given | {"intermediate": 132}


def quantised_rows():
    fp8 = {"dtype": "float8_e4m3fn", "quantise_from": "bfloat16"}
    int8 = {"dtype": "int8", "quantise_from": "float16", "out_dtype": "float16"}
    product = {"op": "matmul", "m": 21, "n": 80, "k": 150}
    yield product | int8 | {"out_dtype": "int32", "b_layout": "kn"}
    yield product | fp8 | {"m": {"min": 1, "max": 40}, "batch_invariant": True, "epilogue": ["scale", "bias"]}
    gated = {"parts": [40, 40], "epilogue": ["tensor_scale", "bias", "swiglu", "residual"]}
    layer = {"op": "moe", "m": 19, "experts": 6, "top_k": 3, "hidden": 140, "intermediate": 44}
    by_channel = {"gate_up_epilogue": ["scale", "swiglu"], "down_epilogue": ["scale"]}
    for each in (fp8, int8 | {"fixed_scale": True}):
        yield product | each | gated
        yield layer | each | by_channel
    yield product | fp8 | {"op": "grouped_matmul", "groups": 5, "fixed_scale": True, "epilogue": ["scale"]}
    yield layer | int8


def parts():
    three = {"op": "matmul", "m": 21, "n": 96, "k": 150, "dtype": "bfloat16", "parts": [56, 8, 32]}
    gated = three | {"n": 80, "parts": [40, 40], "epilogue": ["bias", "scale", "swiglu", "bias", "residual"]}
    yield three | {"epilogue": ["bias", "residual"], "m": {"min": 1, "max": 40}, "batch_invariant": True}
    yield three | {"epilogue": ["scale", "bias", "bias"], "dtype": "int8", "out_dtype": "float16"}
    yield gated
    for each in (three, gated):
        yield each | {"weight_dtype": "uint4", "group_size": 32}


def norm_steps():
    product = {"op": "matmul", "m": {"min": 1, "max": 21}, "n": 80, "k": 48, "dtype": "bfloat16"}
    yield product | {"epilogue": ["bias", "residual", "layer_norm"], "dtype": "float16", "parts": [8, 72]}
    yield product | {
        "epilogue": ["rms_norm"],
        "dtype": "int8",
        "quantise_from": "float16",
        "out_dtype": "float16",
    }
    yield product | {"epilogue": ["rms_scale", "residual", "rms_weight"], "weight_dtype": "int4"}
    yield product | {"epilogue": ["rms_scale", "bias", "swiglu"]}
    yield product | {"epilogue": ["also_gelu_tanh"]}
    yield product | {"epilogue": ["geglu_grad"], "dtype": "float16"}
    yield product | {"epilogue": ["silu_grad", "column_stats"], "m": 21, "n": 27}
    yield product | {"epilogue": ["bias", "swiglu", "to_fp8"]}
    rotary = product | {"n": 224, "epilogue": ["bias", "rotary"], "head_dim": 32, "kv_heads": 2}
    yield rotary
    yield rotary | {"head_norm": True, "cache_length": 3, "parts": [96, 64, 64], "dtype": "float16"}
    yield {
        "op": "conv2d", "batch": 3, "height": 7, "width": 5, "in_channels": 6, "out_channels": 42,
        "kernel": 3, "dtype": "float16", "epilogue": ["bias", "group_stats"], "norm_groups": 7,
    }  # fmt: skip


def contract():
    yield from norm_steps()
    rng = random.Random(0)
    steps = [step for step in typing.get_args(Step) if step not in GATES | NORM_STEPS]
    outputs = ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8"]
    for number, dtype in enumerate(typing.get_args(dtypes.DType)):
        sizes = {axis: rng.randint(1, 150) for axis in "mnk"}
        epilogue = [steps[number], steps[(number + 5) % len(steps)], rng.choice(steps)]
        types = {"dtype": dtype, "out_dtype": outputs[number % 5], "epilogue": epilogue}
        if dtypes.is_subbyte(dtype):
            yield {"op": "matmul", **sizes, **types, "batch": 2}
            continue
        layouts = {"a_layout": rng.choice(["mk", "km"]), "b_layout": rng.choice(["nk", "kn"])}
        yield {"op": "matmul", **sizes, **types, **layouts, "batch": rng.choice([1, 3])}
        yield {
            "op": "conv2d", "batch": 2, "height": 11, "width": 9, "in_channels": 18, "out_channels": 22,
            "kernel": [3, 2], "stride": [1, 2], "padding": [2, 3], "dilation": [2, 1],
            "groups": rng.choice([1, 2]), "layout": ["nchw", "nhwc"][number % 2],
            **types, "epilogue": ["row_scale", "bias", *epilogue],
        }  # fmt: skip
    for dtype, activation in (("float16", "gelu"), ("bfloat16", "none"), ("int8", "relu"), ("int4", "silu")):
        chain = {"op": "matmul_chain", "m": 70, "k": 75, "widths": [40, 256, 33]}
        yield chain | {"dtype": dtype, "activation": activation}
    dynamic = {"op": "matmul", "m": {"min": 1, "max": 40}, "n": 9, "k": 70, "batch": 2, "a_layout": "km"}
    yield dynamic | {"dtype": "int8", "out_dtype": "int32", "epilogue": ["row_scale", "residual"]}
    yield {"op": "matmul", "m": 3, "n": 5, "k": 33025, "dtype": "uint8"}
    gated = {"op": "matmul", "m": 21, "n": 74, "k": 50, "dtype": "bfloat16"}
    yield gated | {"epilogue": ["bias", "residual", "swiglu", "scale", "residual"], "batch": 2}
    yield gated | {"epilogue": ["geglu"], "b_layout": "kn", "m": dynamic["m"], "batch_invariant": True}
    for number, weight_dtype in enumerate(2 * list(FORMATS)):
        group = None if FORMATS[weight_dtype].group_size else (128, 48, None, 256, 16)[number % 5]
        fields = {"weight_dtype": weight_dtype, "group_size": group, "n": 22, "k": rng.randint(130, 300)}
        yield (
            gated
            | fields
            | {"dtype": ("float16", "bfloat16")[number % 2], "epilogue": ["swiglu"] * (number > 11)}
        )
    heads = {"op": "attention", "batch": 2, "heads": 6, "queries": 37, "keys": 90, "dtype": "float16"}
    yield heads | {"head_dim": 72, "kv_heads": 2, "causal": True}
    yield heads | {"head_dim": 8, "mask": "bool", "dtype": "bfloat16"}
    yield heads | {"head_dim": 40, "mask": "additive", "causal": True, "softmax_scale": 0.3}
    yield heads | {
        "head_dim": 8,
        "mask": "bool",
        "keys": {"min": 1, "max": 30},
        "batch": {"min": 1, "max": 3},
    }
    yield from experts()
    yield from quantised_rows()
    yield from parts()
    images = {"op": "conv2d", "batch": {"min": 1, "max": 6}, "height": 5, "width": 4, "kernel": 3}
    images |= {"in_channels": 6, "out_channels": 10, "dtype": "float16"}
    yield images | {"epilogue": ["batch_norm", "row_scale", "residual"], "groups": 2}
    yield images | {"epilogue": ["bias", "swiglu", "residual"], "layout": "nchw"}
    sides = {"height": {"min": 2, "max": 9}, "width": {"min": 1, "max": 7}, "padding": [1, 2], "batch": 2}
    yield images | sides | {"epilogue": ["row_scale", "residual"], "upsample": [2, 3], "dilation": [2, 1]}
    yield images | sides | {"op": "conv3d", "depth": 4, "padding": 1, "stride": [2, 1, 2], "layout": "ncdhw"}


def random_build(workload, folder, device=CPU):
    rng, plans = random.Random(workload.key), []
    for bucket in buckets(workload, device):
        space, plan = Space(bucket, device), Rejected("")
        while isinstance(plan, Rejected):
            knobs = {name: rng.choice(values) for name, values in space.knobs["cpu"].items()}
            plan = space.plan({"template": "cpu", **knobs})
        plans.append(plan)
    return build(workload, plans, device, folder)


SMALL_HARD = [each for group in HARD.values() for each in map(parse_workload, group) if each.flops < 2e8]


@pytest.mark.parametrize("workload", [*SMALL_HARD, *map(parse_workload, contract())], ids=str)
def test_a_random_schedule_is_right(workload, tmp_path):
    ranges = [part.span for part in buckets(workload, CPU) if part.span]
    sizes = [m for each in ranges for m in (each.min, each.max)]
    check = FixedSizes(CpuBench()).verify(workload, random_build(workload, tmp_path), sizes)
    assert check.error_to_bound <= 1
    if workload.result_dtype == "int32" and not workload.steps:
        assert check.error_to_bound == 0


@pytest.mark.skipif(not can_run("x86-64"), reason="needs x86-64")
def test_the_oldest_instruction_set_converts_float16(tmp_path):
    workload = Matmul(m=9, n=33, k=20, dtype="float16", epilogue=("bias",))
    built = random_build(workload, tmp_path, CPU.model_copy(update={"isa": "x86-64"}))
    assert 0 < CpuBench().verify(workload, built).error_to_bound <= 1


def loaded(workload, folder):
    built = random_build(workload, folder)
    return tvm_ffi.load_module(str(built.library))["run"], np.empty(built.workspace_bytes, np.uint8)


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_every_float16_is_rounded_to_nearest_even_and_saturated(out_dtype, tmp_path):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 1)
    run, workspace = loaded(Matmul(m=2**16, n=1, k=1, dtype="float16", out_dtype=out_dtype), tmp_path)
    out = np.empty(values.shape, numpy_dtype(out_dtype))
    run(
        values,
        np.ones((1, 1), np.float16),
        out if out_dtype == "int8" else out.view(f"u{out.itemsize}"),
        workspace,
    )
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
        limited = {"bfloat16": wide, "float8_e4m3fn": wide.clip(-448, 448)}.get(out_dtype)
        wanted = np.nan_to_num(np.rint(wide).clip(-128, 127)) if limited is None else limited
        np.testing.assert_array_equal(out.astype(np.float32), wanted.astype(out.dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_fp8_is_read(dtype, tmp_path):
    bits, out = np.arange(256, dtype=np.uint8).reshape(-1, 1), np.empty((256, 1), np.float32)
    run, workspace = loaded(Matmul(m=256, n=1, k=1, dtype=dtype, out_dtype="float32"), tmp_path)
    run(bits, np.ones((1, 1), numpy_dtype(dtype)).view(np.uint8), out, workspace)
    np.testing.assert_array_equal(out, bits.view(numpy_dtype(dtype)).astype(np.float32))


def test_the_library_names_a_bad_argument(tmp_path):
    run, workspace = loaded(Matmul(m=Range(min=2, max=4), n=5, k=6, dtype="int8"), tmp_path)
    a, b, out = np.ones((3, 6), np.int8), np.ones((5, 6), np.int8), np.zeros((3, 5), np.int32)
    for arguments, words in [
        ((a, b, out), "takes 4 arguments"),
        ((a, 7, out, workspace), "b must be a tensor"),
        ((a.view(np.uint8), b, out, workspace), "a must have dtype int8"),
        ((a, b[:4], out, workspace), r"b must have shape \[5, 6\]"),
        ((a, np.asfortranarray(b), out, workspace), "b must be contiguous"),
        ((a[:1], b, out[:1], workspace), "a has m = 1, outside 2 to 4"),
        ((a[:2], b, out, workspace), "out must have shape .* with m = 2"),
        ((a, b, out, workspace[1:]), "workspace has"),
    ]:
        with pytest.raises(ValueError, match=words):
            run(*arguments)
    assert not out.any()
    run(a, b, out, workspace)
    assert (out == 6).all()
