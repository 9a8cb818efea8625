"""The GPU bench must catch every kind of bad kernel, and survive it."""

import subprocess
import sys
from pathlib import Path

import pytest
from tests.cuda.cases import DIRECTED
from tests.cuda.fixtures.sabotage import TEMPLATE, WORKLOAD
from tests.tuner.plugging import installed

from warptune_schemas.errors import HostFaultError, WrongResultError
from warptune_schemas.trial import Candidate
from warptune_tuner.devices import Slot
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.measure.cuda import bench as bench_module
from warptune_tuner.measure.cuda import timer, vendor
from warptune_tuner.measure.cuda.driver import CudaError
from warptune_tuner.measure.runner import Runner

QUICK = timer.Pace(most_sets=3, replay_us=1, rounds=1)


@pytest.fixture
def bench(emulated, monkeypatch):
    monkeypatch.setattr(vendor, "import_torch", lambda: False)
    monkeypatch.setattr(bench_module, "BRIEF", QUICK)
    monkeypatch.setattr(bench_module, "CAREFUL", QUICK)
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
    "name", ["wgmma-fp8-quantised", "mma-conv-nchw", "direct-xor-complemented", "chain-int8"]
)
def test_the_reference_on_the_device_accepts_what_numpy_accepts(bench, tmp_path, name):
    case = DIRECTED[name]
    built = build(case.workload, case.plans, case.device, tmp_path)
    assert bench.verify(case.workload, built).error_to_bound <= 1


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
