"""The GPU bench must catch every kind of bad kernel, and survive it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tests.cuda.cases import DIRECTED, Case, case, matmul
from tests.cuda.fixtures.sabotage import TEMPLATE, WORKLOAD
from tests.cuda.harness import upload
from tests.tuner.plugging import installed

from warptune_runtime.driver import CudaError
from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected
from warptune_schemas.errors import HostFaultError, WrongResultError
from warptune_schemas.trial import Candidate
from warptune_tuner.devices import Slot
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.cuda.dsl.kernel import Kernel
from warptune_tuner.kernels.views import Linear, Stride
from warptune_tuner.measure.cuda import bench as bench_module
from warptune_tuner.measure.cuda import tensors, timer, vendor, verification, weights
from warptune_tuner.measure.cuda.oracle import Oracle
from warptune_tuner.measure.runner import Runner

QUICK = timer.Pace(most_sets=3, replay_us=1, rounds=1)


@pytest.fixture
def bench(emulated, monkeypatch):
    monkeypatch.setattr(vendor, "import_torch", lambda: False)
    monkeypatch.setattr(bench_module, "BRIEF", QUICK)
    monkeypatch.setattr(bench_module, "contest_pace", lambda _: QUICK)
    return bench_module.CudaBench(0)


@pytest.fixture
def sabotaged(emulated, tmp_path):
    def built(fault):
        plan = TEMPLATE.plan(WORKLOAD, {"fault": fault}, emulated.device)
        return build(WORKLOAD, [plan], emulated.device, tmp_path)

    return built


def test_an_honest_kernel_is_timed_and_passes_every_check(bench, sabotaged):
    built = sabotaged("none")
    # The emulator's clock moves by a millisecond for each launch.
    assert 1000 <= bench.trial(WORKLOAD, built).latency_us < 2000
    assert bench.vendor_us(WORKLOAD) is None
    (timing,) = bench.contest(WORKLOAD, [built], vendor=True).timings
    assert timing.latency_us == timing.latency_serial_us
    check = bench.verify(WORKLOAD, built)
    assert (len(check.passed), check.error_to_bound) == (4, 0)


@pytest.mark.parametrize(
    "name",
    [
        "wgmma-fp8-quantised", "mma-conv-nchw", "direct-xor-complemented", "chain-int8", "gate-wgmma-swap",
        "gate-wgmma-nchw", "batch-norm", "dynamic-images", "scaled-wgmma-swap", "scaled-mma",
        "grouped-wgmma-swap", "grouped-wgmma-scaled", "moe-mma", "moe-mma-scaled", "parts-gate",
        "w8a8-wgmma", "w8a8-wgmma-parts-gate", "w8a8-wgmma-repacked", "w8a8-direct", "w8a8-grouped",
        "w8a8-moe-wgmma", "w8a8-moe-mma", "w8a8-moe-no-gate", "moe-mma-as-stored", "moe-mma-interleaved",
        "dgrad-stencil", "dgrad-empty-phases", "wgrad-im2col", "wgrad-mma-planes",
        "gelu-grad", "other-grads", "gate-gradient", "gate-gradient-mma", "conv3d-im2col", "upsampled",
    ],
)  # fmt: skip
def test_the_reference_on_the_device_agrees_with_numpy(gpu, name):
    workload = DIRECTED[name].workload
    inputs = make_inputs(workload, workload.max_size, np.random.default_rng(0))
    values, bounds = expected(workload, inputs, TENSOR_CORES)
    memory = [upload(array) for array in inputs]
    oracle = Oracle(gpu, workload, workload.max_size, [each.address for each in memory])
    right = values.astype(numpy_dtype(workload.result_dtype))
    held = upload(right)
    assert oracle.check(held.address) <= 1
    assert oracle.relative_error(held.address, workload.max_size) < 0.05

    wrong, at = (
        right.copy(),
        np.unravel_index(np.abs(np.where(np.isfinite(bounds + values), values, 0)).argmax(), values.shape),
    )
    wrong[at] = values[at] - np.sign(values[at]) * max(5 * bounds[at], abs(values[at]) / 4)
    held = upload(wrong)
    with pytest.raises(WrongResultError, match="1 of "):
        compare(wrong, values, bounds)
    with pytest.raises(WrongResultError, match=rf"1 of .* out\[{', '.join(map(str, at))}\]"):
        oracle.check(held.address)


def test_neither_reference_takes_an_unknown_step_for_another(emulated):
    workload = matmul(2, 2, 2).model_copy(update={"epilogue": ("softplus",)})
    with pytest.raises(ValueError, match="no epilogue step 'softplus'"):
        expected(workload, [np.ones((2, 2), np.float16)] * 2)
    with pytest.raises(ValueError, match="no epilogue step 'softplus'"):
        Oracle(emulated, workload, 2, [0, 0])


@pytest.mark.parametrize(
    "name",
    [
        "wgmma-transposed", "wgmma-cp-async-narrow", "wgmma-repacked", "wgmma-tfloat32", "mma-int4-widened",
        "gate-wgmma-swap", "dynamic-batched-km", "dynamic-images-nchw", "dynamic-invariant",
        "weights-uint8-skewed-gate", "weights-mma-nvfp4", "scaled-mma", "grouped-wgmma-weights",
        "moe-wgmma-weights", "moe-mma-scaled", "parts-wgmma", "parts-gate-swap", "parts-weights",
        "parts-weights-gate", "parts-dynamic", "w8a8-wgmma-swap-split", "w8a8-wgmma-parts-gate",
        "w8a8-invariant", "w8a8-mma-split", "w8a8-direct", "w8a8-moe-wgmma", "w8a8-moe-wgmma-by-pair",
        "w8a8-moe-unscaled", "moe-invariant", "dgrad-empty-phases", "wgrad-stencil",
    ],
)  # fmt: skip
def test_a_sound_kernel_passes_the_full_check_on_slices_too(gpu, built_for, monkeypatch, name):
    for module in (tensors, verification):
        monkeypatch.setattr(module, "PERIOD", 13)
    monkeypatch.setitem(tensors.draw_inputs.__kwdefaults__, "period", 13)
    monkeypatch.setattr(weights, "_PERIOD_ROWS", 24)
    chosen = DIRECTED[name]
    check = verification.verify(gpu, chosen.workload, built_for(chosen, name), chosen.sizes)
    assert check.error_to_bound <= 1
    assert ("batch_invariant" in check.passed) == name.endswith("-invariant")


@pytest.mark.usefixtures("bench")
def test_experts_are_checked_and_timed_on_the_routing_that_is_asked_for(monkeypatch, tmp_path):
    chosen, asked, draw = DIRECTED["grouped-mma-one-short-tile"], [], tensors.draw_routing
    monkeypatch.setattr(tensors, "draw_routing", lambda *given: asked.append(given[2]) or draw(*given))
    built = build(chosen.workload, chosen.plans, chosen.device, tmp_path)
    [timing] = bench_module.CudaBench(0, "skewed").contest(chosen.workload, [built], vendor=True).timings
    assert 1000 <= timing.latency_us < 2000 and set(asked) == {"skewed"}


@pytest.mark.parametrize("name", ["grouped-mma-one-short-tile", "moe-mma"])
def test_a_contest_of_experts_also_times_a_skewed_routing(bench, monkeypatch, tmp_path, name):
    chosen, timed, medians_us = DIRECTED[name], [], bench._timer.medians_us
    built = build(chosen.workload, chosen.plans, chosen.device, tmp_path)
    monkeypatch.setattr(bench_module, "BRISK", QUICK)
    at = next(at for at, each in enumerate(chosen.workload.inputs) if each.dtype == "int32")
    argument, size = chosen.workload.inputs[at], chosen.workload.max_size

    def noting(replays, pace):
        timed.append({bench._gpu.read(each[at], argument.bytes_at(size)) for each in replays[0][1].sets})
        return medians_us(replays, pace)

    monkeypatch.setattr(bench._timer, "medians_us", noting)
    timings = bench.contest(chosen.workload, [built, built], vendor=False).timings
    assert all(each.latency_skewed_us for each in timings)
    # A later trial is checked against the uniform routing's reference again.
    assert bench.trial(chosen.workload, built).latency_skewed_us is None
    routes = [tensors.draw_routing(chosen.workload, size, each) for each in ("uniform", "skewed", "uniform")]
    assert timed == [{each[argument.name].tobytes()} for each in routes] and timed[0] != timed[1]


def test_the_full_check_catches_a_kernel_that_ignores_a_stride(bench, monkeypatch, tmp_path):
    chosen, honest = case(matmul(20, 16, 64), "mma_direct"), Kernel.stride
    monkeypatch.setattr(
        Kernel, "stride", lambda self, size: honest(self, Linear(128) if size == Stride(0, 1) else size)
    )
    with pytest.raises(WrongResultError, match="column slices at m = 20 gave different bits"):
        bench.verify(chosen.workload, build(chosen.workload, chosen.plans, chosen.device, tmp_path))


def test_the_full_check_catches_buckets_that_sum_in_different_orders(bench, tmp_path):
    workload = matmul({"min": 1, "max": 24}, 16, 256, out="float32")
    parts = [
        case(workload.with_span(1, 8), "mma_direct", warps_k=4),
        case(workload.with_span(9, 24), "mma_direct"),
    ]
    chosen = Case(workload, tuple(part.candidates[0] for part in parts))
    built = build(workload, chosen.plans, chosen.device, tmp_path)
    assert bench.verify(workload, built, chosen.sizes).error_to_bound <= 1
    with pytest.raises(WrongResultError, match="bits at m = 1 differ from its bits at m = 24"):
        bench.verify(workload.model_copy(update={"batch_invariant": True}), built, chosen.sizes)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong_value", r"1 of 512 elements are wrong; out\[1, 3\]"),
        ("unwritten", "of 512 elements are wrong"),
    ],
)
def test_a_trial_catches_a_wrong_output(bench, sabotaged, fault, words):
    with pytest.raises(WrongResultError, match=words):
        bench.trial(WORKLOAD, sabotaged(fault))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("past_the_end", "wrote after out"),
        ("before_the_start", "wrote before out"),
        ("changes_input", "changed an input"),
    ],
)
def test_the_full_check_catches_a_stray_write(bench, sabotaged, fault, words):
    with pytest.raises(WrongResultError, match=words):
        bench.verify(WORKLOAD, sabotaged(fault))


@pytest.mark.parametrize(("fault", "words"), [("illegal_access", "out of bounds"), ("endless", "deadlock")])
def test_the_emulator_reports_what_would_stop_a_card(bench, sabotaged, fault, words):
    with pytest.raises(CudaError, match=words):
        bench.trial(WORKLOAD, sabotaged(fault))


def test_a_time_under_the_roofline_is_refused(bench, sabotaged, monkeypatch):
    monkeypatch.setattr(timer.Timer, "floor_us", lambda *_: 1e6)
    with pytest.raises(WrongResultError, match="under the roofline"):
        bench.trial(WORKLOAD, sabotaged("none"))


def test_a_disturbed_timing_is_repeated_until_patience_ends(bench, sabotaged, monkeypatch):
    built, disturbances = sabotaged("none"), [False, True]
    with monkeypatch.context() as patch:
        patch.setattr(timer.Timer, "_disturbed", lambda _: disturbances.pop())
        assert bench.trial(WORKLOAD, built).latency_us > 0
    assert not disturbances
    # Now every tick of the emulator's clock looks like another process's turn.
    monkeypatch.setattr(timer, "_INTERRUPTION_NS", 1)
    monkeypatch.setattr(timer, "_PATIENCE_S", 0)
    with pytest.raises(HostFaultError, match="another process"):
        bench.trial(WORKLOAD, built)


def test_a_range_keeps_one_reference_while_other_jobs_take_turns(bench):
    workload = matmul({"min": 1, "max": 24}, 16, 64)
    _, largest = bench._data(workload.with_span(9, 24))
    for n in range(24, 104, 8):
        bench._data(matmul({"min": 1, "max": 8}, n, 64))
    assert bench._data(workload.with_span(1, 8))[1] is largest
    assert bench._data(workload.with_span(25, 32))[1].size == 32


def test_other_ranges_references_give_way_to_a_large_workload(bench):
    _, first = bench._data(matmul({"min": 9, "max": 24}, 16, 64))
    bench._make_room(matmul(65536, 65536, 65536))
    assert bench._data(matmul({"min": 1, "max": 8}, 16, 64))[1] is not first


def test_a_finished_job_gives_its_workspace_back(bench, tmp_path):
    case = DIRECTED["direct-warps-k"]
    built = build(case.workload, case.plans, case.device, tmp_path)
    bench.trial(case.workload, built)
    assert bench._scratch.size >= built.workspace_bytes
    bench.verify(case.workload, built)
    assert bench._scratch.size < built.workspace_bytes


@pytest.mark.gpu
def test_an_illegal_access_and_an_endless_loop_each_cost_one_trial(real_gpu, tmp_path):
    fixtures = Path(__file__).parent / "fixtures"
    # Each replacement child would spend seconds importing PyTorch for vendor times.
    (tmp_path / "torch.py").write_text("raise ImportError")
    with (
        installed(tmp_path, fixtures, {"sabotage": "sabotage:TEMPLATE"}),
        Runner(Slot(real_gpu.device, 0), tmp_path / "cache", run_seconds=3) as runner,
    ):
        runner.warm()
        batches = [
            runner.start([Candidate(workload=WORKLOAD, schedule={"template": "sabotage", "fault": fault})])
            for fault in ("illegal_access", "none", "endless", "none")
        ]
        trials = [trial for batch in batches for trial in runner.measure(batch)]
    assert [trial.status for trial in trials] == ["crashed", "ok", "timeout", "ok"], trials
    assert "illegal" in trials[0].reason


HOG = """
import time
from warptune_tuner.measure.cuda.gpu import Gpu
gpu, end = Gpu(0), time.monotonic() + 30
gpu.ask("watch", 1, 1000)
print("busy", flush=True)
while time.monotonic() < end:
    gpu.ask("watch", 1, 100_000_000)
"""


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_noticed(real_gpu, monkeypatch):
    clock = timer.Timer(real_gpu)
    replay = lambda: real_gpu.launch("watch", 1, 10_000, real_gpu.report.address), timer.Sweep([[]], 1, True)
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE, text=True) as hog:
        try:
            assert hog.stdout.readline() == "busy\n"
            with monkeypatch.context() as patch, pytest.raises(HostFaultError, match="another process"):
                patch.setattr(timer, "_PATIENCE_S", 0.3)
                clock.medians_us([replay], QUICK)
        finally:
            hog.kill()
    assert clock.medians_us([replay], QUICK)[0] > 0


@pytest.mark.parametrize(("is_long", "launches"), [(False, 5), (True, 3)])
def test_only_short_calls_get_a_round_to_warm_up(emulated, is_long, launches):
    launched = []
    replay = lambda: launched.append(1), timer.Sweep([[]], 1, True, is_long)
    timer.Timer(emulated).medians_us([replay], timer.BRISK)
    assert len(launched) == launches
