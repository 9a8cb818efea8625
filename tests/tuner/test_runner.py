"""Real children and really faulty kernels."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from tests.tuner.plugging import installed

from warptune_schemas.errors import CompileError, HostFaultError
from warptune_schemas.operation import Range
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Conv2d, Matmul
from warptune_tuner import devices, search
from warptune_tuner.measure.builder import Builder
from warptune_tuner.measure.outcome import NoKernelError, Outcome
from warptune_tuner.measure.pool import BuildPool
from warptune_tuner.measure.process import CancelledError
from warptune_tuner.measure.runner import Runner

SLOT = devices.local_slots("cpu")[0]
WORKLOAD = Matmul(m=24, n=40, k=56, dtype="int8")


def faulty(fault, workload=WORKLOAD):
    return Candidate(workload=workload, schedule={"template": "faulty", "fault": fault})


def rows(low, high):
    return WORKLOAD.model_copy(update={"m": Range(min=low, max=high)})


def gone(processes, seconds=10):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(running, processes))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    source = Path(__file__).parent / "fixtures"
    with installed(tmp_path_factory.mktemp("site"), source, {"faulty": "faulty_template:TEMPLATE"}):
        yield tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def runner(cache):
    with Runner(SLOT, cache) as runner:
        runner.warm()
        yield runner


def test_each_fault_costs_one_trial(runner):
    wanted = {
        "crash": ("crashed", "signal 6"),
        "lazy": ("wrong_result", "960 of 960 elements are wrong"),
        "overrun": ("wrong_result", "wrote outside out"),
        "compiler_raises": ("compile_error", "no such instruction"),
        "compiler_crashes": ("compile_error", "signal 6"),
        "unlisted": ("compile_error", "fault must be one of"),
    }
    *failed, good = runner.measure([*map(faulty, wanted), faulty("none")])
    assert (good.status, good.template_version, good.device) == ("ok", 7, SLOT.device)
    assert good.latency_us > 0
    assert len(failed) == len(wanted)
    for trial in failed:
        status, words = wanted[trial.schedule["fault"]]
        assert (trial.status, trial.latency_us) == (status, None)
        assert words in trial.reason


def test_a_hang_times_out(runner, cache):
    with Runner(SLOT, cache, run_seconds=2) as hasty:
        assert [trial.status for trial in hasty.measure([faulty("hang"), faulty("none")])] == [
            "timeout",
            "ok",
        ]
    with Runner(SLOT, cache, build_seconds=0.5) as hasty:
        (trial,) = hasty.measure([faulty("compiler_hangs")])
    assert (trial.status, "build" in trial.reason) == ("timeout", True)


@pytest.mark.parametrize("fault", ["hang", "compiler_hangs"])
def test_cancel_frees_the_device(runner, fault):
    cancel = threading.Event()
    threading.Timer(1.5, cancel.set).start()
    started = time.monotonic()
    assert list(runner.measure([faulty(fault)], cancel)) == []
    assert time.monotonic() - started < 6.5
    with pytest.raises(CancelledError):
        runner.finish(WORKLOAD, [faulty("none")], cancel=cancel)
    assert [trial.status for trial in runner.measure([faulty("none")])] == ["ok"]


def test_children_killed_from_outside_cost_no_trial(runner):
    list(runner.measure([faulty("none")]))
    os.kill(runner.bench.pid, signal.SIGKILL)
    for builder in psutil.Process(runner.builder.pool._parent.process.pid).children():
        builder.kill()
    fresh = faulty("none", WORKLOAD.model_copy(update={"k": 57}))
    assert [trial.status for trial in runner.measure([faulty("none"), fresh])] == ["ok", "ok"]


def test_builders_whose_parent_has_only_just_died_are_replaced(runner, monkeypatch):
    list(runner.measure([faulty("none", WORKLOAD.model_copy(update={"k": 58}))]))
    parent = runner.builder.pool._parent
    builders = psutil.Process(parent.process.pid).children()
    parent.process.kill()
    assert gone(builders)
    monkeypatch.setattr(parent.process, "poll", lambda: None)
    fresh = faulty("none", WORKLOAD.model_copy(update={"k": 59}))
    assert [trial.status for trial in runner.measure([fresh])] == ["ok"]


def test_finish_falls_to_the_next_finalist(runner):
    with pytest.raises(NoKernelError, match="different bits") as raised:
        runner.finish(WORKLOAD, [faulty("needs_alignment")])
    assert [trial.status for trial in raised.value.rejected] == ["wrong_result"]

    outcome = runner.finish(WORKLOAD, [faulty("crash"), faulty("none")], vendor=True)
    assert [choice.schedule["fault"] for choice in outcome.choices] == ["none"]
    assert [(trial.schedule["fault"], trial.status) for trial in outcome.rejected] == [("crash", "crashed")]
    assert set(outcome.check.passed) == {"reference", "guard_bands", "small_integers", "repeatable"}
    assert Outcome.model_validate_json(outcome.model_dump_json()) == outcome


def test_a_bucket_that_is_wrong_at_its_lower_edge_is_found(runner):
    finalists = [faulty("none", rows(1, 4)), faulty("only_at_largest_m", rows(5, 30))]
    with pytest.raises(NoKernelError) as raised:
        runner.finish(rows(1, 30), finalists)
    assert [trial.workload for trial in raised.value.rejected] == [rows(5, 30)]


def test_the_incumbent_stays_only_if_it_is_faster(runner):
    slow, fast = faulty("slow"), faulty("none")
    assert runner.finish(WORKLOAD, [slow], incumbent=[fast]).incumbent_won
    outcome = runner.finish(WORKLOAD, [fast], incumbent=[slow, faulty("retired")])
    assert outcome.incumbent_us > outcome.choices[0].latency_us
    assert (outcome.incumbent_won, outcome.choices[0].schedule, outcome.rejected) == (
        False,
        fast.schedule,
        [],
    )


def test_a_dynamic_m_is_tuned_end_to_end(runner):
    workload, history = rows(3, 40), []
    while batch := search.propose(workload, SLOT.device, history, trials=1, batch=4, seed=0):
        history += runner.measure(batch)
    outcome = runner.finish(workload, search.finalists(workload, history))
    assert [choice.workload for choice in outcome.choices] == [rows(3, 4), rows(5, 32), rows(33, 40)]
    assert outcome.check.error_to_bound == 0


def test_a_damaged_entry_is_rebuilt_to_the_same_bytes(runner, tmp_path):
    with Builder(tmp_path) as builder:
        first = builder.build(WORKLOAD, [faulty("none")], SLOT.device)
        (library,) = tmp_path.rglob("kernel.so")
        library.write_bytes(library.read_bytes()[:100])
        assert builder.build(WORKLOAD, [faulty("none")], SLOT.device) == first
    assert library.read_bytes() == first.files["kernel.so"]
    assert (first.check, first.choices[0].latency_us) == (None, None)


def test_a_closed_pool_is_never_handed_out(monkeypatch):
    monkeypatch.setattr(BuildPool, "_shared", None)
    closed = BuildPool.acquire()
    with monkeypatch.context() as patch:
        patch.setattr(BuildPool, "_shared", None)
        closed.release()
    pool = BuildPool.acquire()
    assert pool.submit(abs, -1).result() == 1
    pool.release()


def test_a_gpus_deadline_allows_for_the_hosts_check_and_for_any_image_size():
    def seconds(workload):
        return Runner._size_seconds(SimpleNamespace(device=devices.device_for("sm_90")), workload)

    layer = {"m": 200_000, "n": 384, "k": 96, "dtype": "bfloat16"}
    assert seconds(Matmul(**layer, epilogue=["also_gelu"])) > 30 + seconds(Matmul(**layer))
    sides, channels = Range(min=32, max=128), {"in_channels": 8, "out_channels": 8}
    assert 0 < seconds(Conv2d(batch=1, height=sides, width=sides, kernel=3, dtype="float16", **channels)) < 1


def test_buckets_must_cover_the_range(runner):
    for parts in ([rows(1, 4)], [rows(1, 4), rows(6, 30)], [rows(1, 5), rows(5, 30)], [WORKLOAD], []):
        with pytest.raises(CompileError, match="do not cover"):
            runner.builder.build(rows(1, 30), [faulty("none", part) for part in parts], SLOT.device)


def test_a_broken_compiler_is_no_trial_and_close_leaves_no_child(cache, tmp_path):
    (tmp_path / "g++").write_text(
        f'#!/bin/sh\ncase "$1" in -dump*) exec {shutil.which("g++")} "$@";; esac\n'
        "echo no headers >&2; exit 1\n"
    )
    (tmp_path / "g++").chmod(0o755)
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        patch.setattr(BuildPool, "_shared", None)
        with Runner(SLOT, tmp_path) as broken:
            with pytest.raises(HostFaultError, match=r"known-good.*no headers"):
                list(broken.measure([faulty("none")]))
            started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) >= 2
    assert gone(started, seconds=2)


def test_children_die_with_a_killed_parent_even_in_a_hang(cache):
    script = f"""
import threading, time
from tests.tuner.test_runner import SLOT, Runner, faulty
runner = Runner(SLOT, {str(cache)!r})
# Children outlive the thread that asked for them.
thread = threading.Thread(target=lambda: list(runner.measure([faulty("none"), faulty("compiler_raises")])))
thread.start(); thread.join()
pid = runner.bench.pid
trials = runner.measure([faulty("none"), faulty("hang")])
print(next(trials).status, pid == runner.bench.pid, flush=True)
runner.start([faulty("compiler_hangs")])
next(trials)
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE, text=True
    ) as parent:
        try:
            assert parent.stdout.readline() == "ok True\n"
            time.sleep(0.5)
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
    assert len(children) >= 3
    assert gone(children)
