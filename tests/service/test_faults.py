"""Faults in mid-job, with real processes and real kernels, on SQLite and PostgreSQL."""

import signal
from contextlib import closing, contextmanager

import pytest
from tests.service.processes import Fleet, descendants, is_alive
from tests.service.scripted import until

TRIALS = 10
"""More than one batch."""


@pytest.fixture(scope="module")
def worker_home(tmp_path_factory):
    """Shared, so that the second database's jobs find most of their builds cached."""
    return tmp_path_factory.mktemp("worker")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def fleet(request, tmp_path_factory, worker_home):
    url = request.getfixturevalue("postgresql").new_database() if request.param == "postgresql" else None
    with closing(Fleet(tmp_path_factory.mktemp("fleet"), url, worker_home=worker_home)) as fleet:
        fleet.start_server("--no-worker")
        fleet.worker = fleet.start_worker()
        yield fleet


@contextmanager
def in_mid_job(fleet, m):
    """After the fault, the job must finish with every trial once, and with those that it had before."""
    job_id = fleet.begin_job(m, TRIALS)
    before = fleet.trials(job_id)
    yield job_id
    job = fleet.get(f"/v1/jobs/{job_id}", wait=120)
    trials = fleet.trials(job_id)
    assert (job["state"], job["trials_done"], job["error"]) == ("succeeded", TRIALS, None)
    assert len({str(sorted(trial["schedule"].items())) for trial in trials}) == len(trials) == TRIALS
    assert trials[: len(before)] == before
    assert fleet.get("/v1/kernels", m=m)["items"] == [job["kernel"]]


def await_requeue(fleet, job_id):
    waiting = until(lambda: fleet.get(f"/v1/jobs/{job_id}")["waiting"] not in (None, "waiting for its turn"))
    assert waiting and fleet.get("/v1/workers")["items"] == []


def test_a_killed_worker(fleet):
    with in_mid_job(fleet, 8) as job_id:
        children = descendants(fleet.worker)
        fleet.worker.kill()
        await_requeue(fleet, job_id)
        fleet.worker = fleet.start_worker()
    assert not any(map(is_alive, children))


def test_a_frozen_worker(fleet):
    with in_mid_job(fleet, 12) as job_id:
        fleet.worker.send_signal(signal.SIGSTOP)
        try:
            await_requeue(fleet, job_id)
        finally:
            fleet.worker.send_signal(signal.SIGCONT)


def test_a_killed_server(fleet):
    with in_mid_job(fleet, 16) as job_id:
        children = descendants(fleet.server)
        fleet.server.kill()
        fleet.server.wait()
        fleet.start_server("--no-worker")
    until(lambda: f'"job succeeded", "job": "{job_id}"' in fleet.server.log.read_text())
    assert not any(map(is_alive, children))


def test_a_database_restart(fleet, request):
    if fleet.settings.database_url is None:
        pytest.skip("SQLite has no server to restart")
    postgresql = request.getfixturevalue("postgresql")
    with in_mid_job(fleet, 20) as job_id:
        postgresql.crash()
        try:
            assert fleet.http.get(f"/v1/jobs/{job_id}").status_code == 503
            assert fleet.http.get("/v1/best?op=matmul&m=20&n=64&k=64&dtype=int8").status_code == 503
            assert fleet.http.get("/healthz").status_code == 200
            until(lambda: "cannot dispatch" in fleet.server.log.read_text())
        finally:
            postgresql.start()
    assert fleet.get("/v1/best", op="matmul", m=20, n=64, k=64, dtype="int8")["origin"] == "measured"
