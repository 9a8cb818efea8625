"""Attention on inputs that the drawn ones leave out: views, masks of every shape, and extreme scores."""

import ctypes
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds
from tests.cuda.cases import Case, attention, case, small_card
from tests.cuda.harness import BY_NAME, run_and_compare, upload
from tests.random_cases import random_schedule

from warptune_runtime.driver import call
from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected
from warptune_schemas.formula import evaluate
from warptune_schemas.trial import Candidate
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.measure.cuda.gpu import Memory
from warptune_tuner.measure.cuda.library import Library
from warptune_tuner.measure.cuda.verification import verify

SCHEDULES = {
    "wgmma": {"template": "attention_wgmma", "pack": 2, "overlap": "own", "stages": 2, "tile_n": 32},
    "mma": {"template": "attention_mma", "pack": 2, "splits": 2, "tile_n": 32},
}


def grouped(schedule, dtype="float16", **fields):
    return case(attention(2, 4, 21, 75, 24, dtype, kv_heads=2, **fields), **SCHEDULES[schedule])


def run_on_views(gpu, workload, built, inputs, out=None):
    """Each array keeps its strides and its alignment on the device."""
    out = np.zeros(workload.output.shape, inputs[0].dtype) if out is None else out
    views, memory, addresses = [*inputs, out], [], []
    for low, high in map(byte_bounds, views):
        memory.append(upload(np.frombuffer(bytes(low % 16) + ctypes.string_at(low, high - low), np.uint8)))
        addresses.append(memory[-1].address + low % 16)
    call("cuStreamSynchronize", 0)
    workspace = Memory(built.workspace_bytes)
    with Library(gpu, built, workload, workload.max_size) as library:
        strides = [(ctypes.c_int64 * 4)(*(step // each.itemsize for step in each.strides)) for each in views]
        for tensor, view, steps in zip(library._tensors, views, strides, strict=False):
            tensor.shape, tensor.strides = (ctypes.c_int64 * 4)(*view.shape), ctypes.addressof(steps)
        library.run([*addresses, workspace.address])
    ctypes.memmove(low, gpu.read(addresses[-1], high - low), high - low)
    return out


def assert_right(gpu, workload, built, inputs, out=None):
    got = run_on_views(gpu, workload, built, inputs, out)
    assert compare(got, *expected(workload, inputs, TENSOR_CORES)) <= 1
    return got


def head_major(array):
    return np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_tensors_are_read_and_written_where_they_lie(gpu, built_for, schedule):
    chosen = grouped(schedule)
    workload, built = chosen.workload, built_for(chosen)
    q, k, v = make_inputs(workload, 2, np.random.default_rng(0))
    joined = np.concatenate([np.pad(q, [(0, 0), (0, 54), (0, 0), (0, 0)]), k, v], axis=2)
    dense = assert_right(gpu, workload, built, [q, k, v])
    for inputs, out in [
        ([joined[:, :21, :4], joined[:, :, 4:6], joined[:, :, 6:]], None),
        ([head_major(q), head_major(k), head_major(v)], head_major(np.zeros_like(q))),
    ]:
        np.testing.assert_array_equal(run_on_views(gpu, workload, built, inputs, out), dense)
    shared = [
        np.broadcast_to(each, like.shape) for each, like in [(q[:, :1], q), (k[:1], k), (v[:, :, :1], v)]
    ]
    assert_right(gpu, workload, built, shared)


def test_strides_that_a_kernel_cannot_take_are_refused(emulated, tmp_path):
    chosen = grouped("wgmma", mask="bool")
    workload, built = chosen.workload, build(chosen.workload, chosen.plans, chosen.device, tmp_path)
    q, k, v, mask = make_inputs(workload, 2, np.random.default_rng(0))
    wide = np.zeros((2, 21, 4, 48), q.dtype)
    for inputs, out, message in [
        ([wide[..., ::2], k, v, mask], None, "q: must be contiguous along its last axis"),
        ([np.zeros((2, 21, 4, 28), q.dtype)[..., :24], k, v, mask], None, "q: .* multiples of 16 bytes"),
        ([q, k[:, ::-1], v, mask], None, "k: must have no negative stride"),
        ([q, k, v, mask.repeat(2, axis=1)], None, "mask: shape must have 4 on axis 1, not 2"),
        ([q, k, v, mask], np.broadcast_to(q[:1], q.shape), "out: .* keep its elements apart"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_on_views(emulated, workload, built, inputs, out)


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_mask_may_be_broadcast_along_any_axes(gpu, built_for, schedule, kind):
    chosen, rng = grouped(schedule, mask=kind), np.random.default_rng(0)
    workload, built = chosen.workload, built_for(chosen)
    q, k, v, _ = make_inputs(workload, 2, rng)
    attends = rng.random((2, 4, 21, 76)) < 0.6
    mask = (
        attends
        if kind == "bool"
        else np.where(attends, rng.normal(size=attends.shape), -np.inf).astype(q.dtype)
    )
    for own in [
        mask[..., 1:],
        np.broadcast_to(mask[:, :1, :1, :75], (2, 4, 21, 75)),
        mask[:1, :, :1, :75],
        mask[:, :1, :, :1],
        np.asfortranarray(mask[:1, :1, :, :75]),
    ]:
        assert_right(gpu, workload, built, [q, k, v, own])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_scores_of_any_size_and_in_any_order_give_the_softmax(gpu, built_for, schedule):
    chosen = grouped(schedule)
    workload, built = chosen.workload, built_for(chosen)
    q, k, v = make_inputs(workload, 2, np.random.default_rng(0))
    q[...], k[...] = 0, 0
    # Each row's scores rise or fall along the keys at a rate of its own, from a crawl to 10^7 for each key.
    q[..., 0] = (np.geomspace(0.001, 60000, 21) * (-1) ** np.arange(21))[:, None]
    for slope in (0.25, 800):
        k[..., 0] = (slope * np.arange(-20, 55))[:, None]
        got = assert_right(gpu, workload, built, [q, k, v])
    np.testing.assert_array_equal(got[:, -1], v[:, -1].repeat(2, axis=1))
    np.testing.assert_array_equal(got[:, -2], v[:, 0].repeat(2, axis=1))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_rows_bits_do_not_depend_on_the_other_rows_of_its_tile(gpu, built_for, schedule):
    """A tile's spare rows hold whatever was in shared memory."""
    chosen = grouped(schedule)
    workload, built = chosen.workload, built_for(chosen)
    q, k, v = make_inputs(workload, 2, np.random.default_rng(0))
    before = run_on_views(gpu, workload, built, [q, k, v])
    q[:, 1::3] *= 3000
    np.testing.assert_array_equal(run_on_views(gpu, workload, built, [q, k, v])[:, ::3], before[:, ::3])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_lowest_finite_bias_hides_a_key_unless_all_have_it(gpu, built_for, schedule):
    """transformers pads with it, and PyTorch gives the mean of the values for a row that is all padding."""
    chosen = grouped(schedule, "bfloat16", mask="additive")
    q, k, v, mask = make_inputs(chosen.workload, 2, np.random.default_rng(0))
    mask[...] = ml_dtypes.finfo(mask.dtype).min
    mask[0, :, :, 40] = 0
    got = run_on_views(gpu, chosen.workload, built_for(chosen), [q, k, v, mask]).astype(float)
    wanted = np.stack([v[0, 40].astype(float), v[1].astype(float).mean(axis=0)]).repeat(2, axis=1)
    np.testing.assert_allclose(got, np.broadcast_to(wanted[:, None], got.shape), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_nan_reaches_the_rows_that_attend_to_it(gpu, built_for, schedule):
    chosen = grouped(schedule)
    q, k, v = make_inputs(chosen.workload, 2, np.random.default_rng(0))
    q[0, 3, 0, 5] = k[1, 70, 0, 2] = v[0, 9, 1, 7] = np.nan
    wanted = np.zeros(q.shape, bool)
    wanted[0, 3, 0] = wanted[1, :, :2] = wanted[0, :, 2:, 7] = True
    np.testing.assert_array_equal(
        np.isnan(run_on_views(gpu, chosen.workload, built_for(chosen), [q, k, v])), wanted
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_larger_batch_than_the_usual_one_has_fewer_splits_and_the_same_workspace(gpu, built_for, schedule):
    ranges = {"min": 1, "max": 9}, 2, 1, {"min": 1, "max": 400}
    workload = attention(*ranges, 8, kv_heads=1, size={"min": 1, "max": 400})
    chosen = case(workload, **SCHEDULES[schedule] | {"splits": 6})
    built, tiling = built_for(chosen), chosen.plans[0].layout.tiling
    assert built.workspace_bytes == tiling.usual.workspace_bytes
    for batch, splits in [(1, 6), (2, 3), (3, 2), (4, 1), (9, 1)]:
        sizes = {"batch": batch, "keys": 400 // batch}
        assert evaluate(tiling.call_splits, sizes) == splits
        assert run_and_compare(gpu, workload.with_sizes(sizes), built, batch) <= 1


def random_attention(rng, scale=1):
    kv_heads, head_dim = rng.randint(1, 2), rng.choice([8, 24, 64, 72, 128, 136, 256][: 3 + 2 * scale])
    return attention(
        rng.randint(1, 2), kv_heads * rng.choice([1, 3, 4]), rng.choice([1, 5, rng.randint(1, 40 * scale)]),
        rng.randint(1, 150 * scale), head_dim, rng.choice(["float16", "bfloat16"]),
        kv_heads=kv_heads, causal=rng.random() < 0.3, mask=rng.choice([None, None, "bool", "additive"]),
    )  # fmt: skip


def random_attention_case(seed, scale=1):
    rng, template = random.Random(seed), BY_NAME["attention_wgmma" if seed % 3 else "attention_mma"]
    while True:
        workload = random_attention(rng, scale)
        if schedule := random_schedule(rng, template, workload, small_card()):
            return Case(workload, (Candidate(workload=workload, schedule=schedule),))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_schedule_satisfies_both_references(gpu, built_for, seed):
    chosen = random_attention_case(seed)
    built = built_for(chosen)
    assert run_and_compare(gpu, chosen.workload, built, *chosen.sizes) <= 1
    assert verify(gpu, chosen.workload, built, chosen.sizes).error_to_bound <= 1
