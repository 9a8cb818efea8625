"""Nothing that stops answering can hold a job for good."""

import os
import resource
import signal
import subprocess
import threading
import time
from contextlib import closing

import psutil
import pytest
from tests.service.processes import WARPTUNE, Fleet, is_alive
from tests.service.scripted import CPU, matmul, request, serving, tune, until

from warptune_schemas.errors import HostFaultError
from warptune_schemas.problem import NotFoundError
from warptune_service.fleet.cluster import RemoteWorker
from warptune_service.jobs import searching
from warptune_service.jobs.helper import Helper
from warptune_service.jobs.searcher import ServerSearcher
from warptune_service.jobs.workers import Task, describe_workers
from warptune_tuner import search


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with closing(Fleet(tmp_path_factory.mktemp("stalls"))) as fleet:
        fleet.start_server("--arch", "cpu")
        yield fleet


def run_job(fleet, m):
    fleet.get("/v1/jobs")
    body = {"workload": matmul(m), "arch": "cpu", "trials": 1}
    return fleet.http.post("/v1/jobs?wait=90", json=body).json()


@pytest.mark.parametrize(("module", "m"), [("scheduler", 2), ("helper", 4), ("worker", 6)])
def test_a_frozen_child_of_the_server_is_replaced(fleet, module, m):
    assert run_job(fleet, m)["state"] == "succeeded"
    frozen = fleet.child(module)
    frozen.suspend()
    if module == "scheduler":
        until(lambda: fleet.http.get("/healthz").status_code == 503)
    assert run_job(fleet, m + 1)["state"] == "succeeded"
    assert not is_alive(frozen)
    assert fleet.http.get("/healthz").status_code == 200


def test_a_worker_that_is_out_of_memory_fails_the_job_with_the_cause(fleet):
    fleet.child("worker").kill()
    fleet.await_workers(0), fleet.await_workers(1)
    worker = fleet.child("worker")
    worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + 2**21, resource.RLIM_INFINITY))
    job = run_job(fleet, 9)
    assert job["state"] == "failed"
    assert "thread" in job["error"] or "memory" in job["error"].lower()


def test_a_task_that_a_worker_never_answers_ends_as_its_fault():
    class Mute:
        def submit(self, *_, **__):
            return self

        def add_done_callback(self, _):
            pass

    reports, worker = [], RemoteWorker(Mute(), describe_workers("cpu")[0], 8, "token")
    worker.start(Task(candidates=[]), reports.append)
    for _ in range(3):
        worker.tick(patience=3)
    assert not reports
    worker.tick(patience=3)
    assert [(report.fault, "no word" in report.cause) for report in reports] == [("host", True)]


def test_a_task_with_no_result_in_time_moves_or_fails(settings, script):
    released = threading.Event()

    def hang_on_first(runner, _candidate):
        if runner.ordinal == 0:
            released.wait()

    script.before_trial = hang_on_first
    with serving(settings.model_copy(update={"task_seconds": 1})) as server:
        try:
            server.add_worker()
            job = server.service.wait(server.service.submit(request()).id, timeout=20)
            assert job.state == "failed" and "WARPTUNE_TASK_SECONDS" in job.error
            server.add_worker()
            assert tune(server.service).trials_done == 4
        finally:
            released.set()


def test_a_host_out_of_memory_is_not_the_jobs_fault(server, script):
    def fail_on_first(runner, _candidate):
        if runner.ordinal == 0:
            raise MemoryError

    script.before_trial = fail_on_first
    server.add_worker(), server.add_worker()
    assert tune(server.service, trials=8).trials_done == 8


def test_a_helper_passes_errors_on_and_says_how_it_ended():
    with closing(Helper(stall_seconds=1)) as helper:
        with pytest.raises(NotFoundError, match="gone"):
            helper.call(exec, "from warptune_schemas.problem import NotFoundError as E; raise E('gone')")
        with pytest.raises(HostFaultError, match="exited with status 7"):
            helper.call(os._exit, 7)
        with pytest.raises(HostFaultError, match="has not run for 1 s"):
            helper.call(time.sleep, 600)


def test_a_fit_gives_way_to_a_search_and_outlives_its_process(service, settings, monkeypatch):
    tune(service, trials=32)
    advance, turns = searching.advance_fit, []
    searcher = ServerSearcher(service.store, settings, lambda: False)
    call = searcher._child.call

    def meddle(function, *args, **kwargs):
        if function is advance:
            turns.append(call(os.getpid))
            if len(turns) == 1:
                assert call(searching.predict, search.Prior().dumps(), request().workload, CPU)
                os.kill(turns[0], signal.SIGKILL)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(searcher._child, "call", meddle)
    with closing(searcher):
        fitted = searcher._priors.refit("cpu")
    assert turns[0] != turns[-1]
    assert (fitted.content, 32) == searching.fit("cpu", service.store.trials.newest("cpu", 100)[0])


def test_a_frozen_helper_does_not_block_a_large_request():
    with closing(Helper(stall_seconds=1)) as helper:
        frozen = psutil.Process(helper.call(os.getpid))
        frozen.send_signal(signal.SIGSTOP)
        assert helper.call(len, bytes(2**24)) == 2**24
        assert not is_alive(frozen)


def test_builders_that_die_at_their_start_say_how(settings, tmp_path, monkeypatch):
    (tmp_path / "tvm.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    # Builders are shared within a process, and another test's may be running.
    flags = "tune matmul --m 8 --n 8 --k 8 --dtype int8 --arch cpu --trials 1"
    environment = os.environ | {"WARPTUNE_HOME": str(settings.home)}
    ran = subprocess.run([*WARPTUNE, *flags.split()], env=environment, capture_output=True, text=True)
    assert ran.returncode == 1 and "the builders do not start: exited with status 9" in ran.stderr
