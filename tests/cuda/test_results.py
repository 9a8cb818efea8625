"""Kernels against the NumPy reference, on the emulator and on a card."""

import math
from typing import get_args

import numpy as np
import pytest
from tests.cuda.cases import CASES, DIRECTED, case, conv, dgrad, matmul, stem, wgrad
from tests.cuda.harness import BY_NAME, run, run_and_compare

from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import TENSOR_CORES, expected
from warptune_schemas.dtypes import DType, OutDType
from warptune_schemas.steps import Step
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.cuda.cost import TRIGGERS
from warptune_tuner.kernels.cuda.epilogue.layout import STORES
from warptune_tuner.kernels.cuda.load.loaders import LOADERS
from warptune_tuner.kernels.cuda.pipeline import warp_specialized as wgmma


@pytest.mark.parametrize("name", CASES)
def test_every_element_is_within_its_bound(gpu, built_for, name):
    built = built_for(CASES[name], name)
    for m in CASES[name].sizes:
        assert run_and_compare(gpu, CASES[name].workload, built, m) <= 1


def test_the_directed_cases_take_every_path():
    candidates = [candidate for each in DIRECTED.values() for candidate in each.candidates]
    plans = [
        part
        for each in DIRECTED.values()
        for plan in each.plans
        for part in getattr(plan, "products", [plan])
    ]

    def used(knob):
        return {each.schedule[knob] for each in candidates if knob in each.schedule}

    assert (used("template"), used("store"), used("trigger")) == (set(BY_NAME), set(STORES), set(TRIGGERS))
    assert all(True in used(knob) for knob in ("swap", "pingpong", "fold", "repack", "streaming"))
    assert {type(each) for plan in plans for each in getattr(plan, "layouts", ())} == set(LOADERS)
    splits = {each.schedule["template"] for each in candidates if each.schedule.get("split_k", 1) > 1}
    assert splits == {"wgmma", "mma", "mma_direct", "wgrad_wgmma"}
    assert {each.workload.dtype for each in candidates} == set(get_args(DType))
    assert {each.workload.result_dtype for each in candidates} == set(get_args(OutDType))
    assert {step for each in candidates for step in each.workload.steps} == set(get_args(Step))


# Each has a k that ends inside a stage, with the input to spoil and the outputs that depend on it.
SPOILED = {
    "next-row": (case(matmul(20, 24, 72), "wgmma"), np.s_[7], np.s_[7]),
    "next-row-cp-async": (case(matmul(20, 24, 72), "wgmma", cp_async="both"), np.s_[7], np.s_[7]),
    "next-row-narrow": (case(matmul(20, 24, 37), "mma"), np.s_[7], np.s_[7]),
    "next-row-turing": (
        case(matmul(20, 48, 72, steps="relu clamped_swiglu"), "mma", "sm_75"),
        np.s_[7],
        np.s_[7],
    ),
    "next-group": (
        case(conv((1, 5, 5), (160, 16), 1, stride=2, groups=2), "wgmma"),
        np.s_[..., 80:],
        np.s_[..., 8:],
    ),
    "next-group-stencil": (
        case(conv((1, 5, 5), (8, 8), 3, padding=1, groups=4), "stencil", thread_channels=4, thread_width=2),
        np.s_[..., 2],
        np.s_[..., 2:4],
    ),
    "next-image-planes": (
        case(conv((3, 6, 6), (72, 16), 1, layout="nchw"), "wgmma", cp_async="p"),
        np.s_[1],
        np.s_[1],
    ),
    "next-pixel-folded": (
        case(conv((1, 4, 12), (3, 8), 3), "wgmma", fold=True, tile_k_bytes=32),
        np.s_[:, :, 6],
        np.s_[:, :, 4:7],
    ),
    "next-pixel-stem": (
        stem(conv((1, 9, 31), (3, 8), 7, stride=2), 64, stages=1),
        np.s_[:, :, 11],
        np.s_[:, :, 3:6],
    ),
    "other-phases": (
        case(dgrad((1, 9, 9), (8, 8), 3, stride=2, padding=1), "wgmma", tile_q=8),
        np.s_[:, 2, 2],
        np.s_[:, 3:6, 3:6],
    ),
    "next-channel-wgrad": (
        case(wgrad((2, 9, 9), (8, 24), 3), "wgrad_wgmma", waves=0),
        np.s_[..., 5],
        np.s_[5],
    ),
    "band-of-strips": (
        case(conv((2, 4, 12), (8, 8), (4, 3), groups=8), "strips"),
        np.s_[1, :, 6, 2],
        np.s_[1, :, 4:7, 2],
    ),
    "next-unit-stem": (stem(conv((1, 4, 12), (8, 8), 3), 64, stages=1), np.s_[:, :, 6], np.s_[:, :, 4:7]),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_nan_reaches_only_the_outputs_that_depend_on_it(gpu, built_for, name):
    chosen, source, reached = SPOILED[name]
    workload, (m,) = chosen.workload, chosen.sizes
    inputs = make_inputs(workload, m, np.random.default_rng(0))
    inputs[0][source] = np.nan
    wanted = np.zeros(workload.output.shape, bool)
    wanted[reached] = True
    np.testing.assert_array_equal(np.isnan(run(gpu, workload, built_for(chosen), m, inputs)), wanted)


@pytest.mark.parametrize("template", ["strips_wgrad", "stencil_wgrad"])
def test_an_infinity_in_a_corner_reaches_only_the_weight_whose_window_holds_it(gpu, built_for, template):
    chosen = case(wgrad((2, 7, 11), (8, 8), (4, 3), groups=8), template)
    dy, x = (np.ones(each.shape, np.float16) for each in chosen.workload.inputs)
    x[1, -1, -1, 5] = np.inf
    wanted = np.full(chosen.workload.output.shape, 2 * 4 * 9, np.float16)
    wanted[5, -1, -1] = np.inf
    np.testing.assert_array_equal(run(gpu, chosen.workload, built_for(chosen), 2, [dy, x]), wanted)


def test_strips_give_an_infinity_where_the_banded_product_has_a_nan(gpu, built_for):
    chosen = case(dgrad((2, 6, 11), (8, 8), (3, 5), padding=(1, 2), groups=8), "strips")
    dy, weights = (np.ones(each.shape, np.float16) for each in chosen.workload.inputs)
    weights[:] = np.arange(1, 16).reshape(3, 5, 1)
    wanted = expected(chosen.workload, [dy, weights], TENSOR_CORES)[0].reshape(dy.shape)
    dy[1, 2, 7, 5], wanted[1, 1:4, 5:10, 5] = np.inf, np.inf
    np.testing.assert_array_equal(run(gpu, chosen.workload, built_for(chosen), 2, [dy, weights]), wanted)


def test_gelu_is_right_to_float32_at_every_magnitude(gpu, built_for):
    chosen = case(matmul(64, 128, 72, out="float32", steps="residual gelu"), "mma")
    sizes = np.concatenate([np.linspace(0, 8, 3839), np.geomspace(1e-30, 3e38, 256), [np.inf]])
    x = np.concatenate([sizes, -sizes[:-1], [np.nan]]).astype(np.float32)
    zeros = [np.zeros(each.shape, np.float16) for each in chosen.workload.inputs[:2]]
    out = run(gpu, chosen.workload, built_for(chosen), 64, [*zeros, x]).ravel()
    finite = x[np.isfinite(x)].astype(np.float64)
    wanted = finite * [math.erfc(-each / math.sqrt(2)) / 2 for each in finite]
    assert (abs(out[np.isfinite(x)] - wanted) <= 6e-7 * np.minimum(abs(finite), 8) + 1e-7 * abs(wanted)).all()
    assert out[np.isinf(x)] == np.inf and np.isnan(out[-1])


def test_the_emulator_catches_a_block_that_exits_before_its_peers_release(emulated, monkeypatch, tmp_path):
    monkeypatch.setattr(wgmma._Pipeline, "_outlive_releases", lambda *_: None)
    chosen = DIRECTED["wgmma-multicast-one-step"]
    built = build(chosen.workload, chosen.plans, chosen.device, tmp_path)
    with pytest.raises(RuntimeError, match="a block that has exited"):
        run_and_compare(emulated, chosen.workload, built, *chosen.sizes)
