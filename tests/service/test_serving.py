"""A whole `warptune serve` over HTTPS: its ports, its own worker, and how it ends."""

import html
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import distributed.comm.utils
import numpy as np
import psutil
import pytest
from tests.service.processes import Fleet, descendants, is_alive
from tests.service.scripted import matmul, until

import warptune
from warptune_service.fleet.certificates import Authority, new_key
from warptune_service.fleet.scheduler import keep_off_the_internet
from warptune_service.health import server_is_healthy, worker_is_healthy
from warptune_service.jobs.priors import edition
from warptune_service.settings import Settings
from warptune_service.store import Store
from warptune_tuner.kernels.space import identity
from warptune_tuner.search import shipped_trials
from warptune_tuner.search.shipped import shipped_archs


def unverified():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def write_certificate(folder):
    private, public = new_key()
    (folder / "key.pem").write_text(private)
    (folder / "cert.pem").write_text(Authority().issue("test", public, timedelta(days=1)))
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    certificate, key = write_certificate(folder)
    with closing(Fleet(folder, tls=unverified())) as fleet:
        fleet.start_server("--arch", "cpu", "--tls-cert", certificate, "--tls-key", key)
        fleet.await_workers(1)
        yield fleet


def test_a_served_bundle_is_exact(fleet, tmp_path):
    job = fleet.http.post("/v1/jobs?wait=120", json={"workload": matmul(7), "trials": 2}).json()
    (tmp_path / "kernel.zip").write_bytes(fleet.http.get(f"/v1/kernels/{job['kernel']['id']}/bundle").content)
    a, b = (np.random.default_rng(rows).integers(-128, 128, (rows, 64), np.int8) for rows in (7, 64))
    np.testing.assert_array_equal(
        warptune.load(tmp_path / "kernel.zip")(a, b), a.astype(int) @ b.astype(int).T
    )
    assert server_is_healthy(Settings(port=fleet.port, tls_cert=fleet.folder / "cert.pem"))


def test_a_gpu_prediction_loads_no_compiler_into_the_server(fleet):
    body = {"workload": matmul(7), "arch": "sm_90", "predict": True}
    assert fleet.http.post("/v1/best", json=body).json()["toolchain"]["nvrtc"]
    loaded = " ".join(region.path for region in psutil.Process(fleet.server.pid).memory_maps())
    assert not [name for name in ("libnvrtc", "libtvm", "libxgboost") if name in loaded]


def test_the_shipped_trials_are_fitted_before_anyone_asks(fleet):
    with closing(Store(fleet.settings.database)) as store:
        for arch in shipped_archs():
            prior = until(lambda arch=arch: store.trials.prior(arch, edition()), seconds=240)
            # A schedule that was timed twice counts once.
            timed = {(each.workload, each.device, identity(each.schedule)) for each in shipped_trials(arch)}
            assert prior.trials == len(timed)


def test_every_port_but_the_apis_demands_our_certificate(fleet, tmp_path):
    listening = [
        connection.laddr
        for process in (psutil.Process(fleet.server.pid), *descendants(fleet.server))
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert [address.ip for address in listening] == ["127.0.0.1"] * 3
    foreign = unverified()
    foreign.load_cert_chain(*write_certificate(tmp_path))
    for address in (address for address in listening if address.port != fleet.port):
        for context in (unverified(), foreign):
            # Dask greets a peer that it accepts, so any byte means failure.
            try:
                with socket.create_connection(address, 10) as plain, context.wrap_socket(plain) as secured:
                    greeting = secured.recv(1)
            except (ssl.SSLError, ConnectionError):
                greeting = b""
            assert greeting == b""


def test_cancelling_frees_the_worker_for_the_next_job(fleet):
    job_id = fleet.begin_job(48, trials=2000)
    assert fleet.http.delete(f"/v1/jobs/{job_id}").json()["state"] == "cancelled"
    until(lambda: fleet.get("/v1/workers")["items"][0]["job"] is None, seconds=5)
    stored = fleet.trials(job_id)
    job = fleet.http.post("/v1/jobs?wait=120", json={"workload": matmul(48), "trials": 1}).json()
    assert (job["state"], fleet.trials(job_id)) == ("succeeded", stored)


def test_a_dead_scheduler_is_replaced(fleet):
    [before] = fleet.get("/v1/workers")["items"]
    fleet.child("scheduler").kill()
    until(lambda: [worker for worker in fleet.get("/v1/workers")["items"] if worker["id"] != before["id"]])


def test_the_scheduler_does_not_look_for_a_public_address(monkeypatch):
    """This and the test of the ports guard the two places where Dask is patched."""
    for name in ("get_ip", "get_ipv6"):
        monkeypatch.setattr(distributed.comm.utils, name, pytest.fail)
    monkeypatch.setattr(distributed.utils, "_get_ip", lambda *_, **__: pytest.fail("Dask looked"))
    keep_off_the_internet()
    assert [distributed.comm.utils.ensure_concrete_host(host) for host in ("0.0.0.0", "::")] == [
        "127.0.0.1",
        "::1",
    ]


def test_a_port_in_use_is_explained(fleet):
    second = fleet.start("serve", "--port", fleet.port, home=fleet.settings.home)
    assert second.wait(60) != 0
    assert "Address already in use" in second.log.read_text() and "Traceback" not in second.log.read_text()


def test_sigterm_leaves_no_process_and_logs_are_json(fleet):
    job_id = fleet.begin_job(40, trials=2000)
    children = descendants(fleet.server)
    fleet.server.terminate()
    assert fleet.server.wait(30) == 0
    until(lambda: not any(map(is_alive, children)), seconds=2)
    events = [json.loads(line) for line in fleet.server.log.read_text().splitlines()]
    assert {"message": "job is back in the queue", "job": job_id}.items() <= next(
        event for event in reversed(events) if "job" in event
    ).items()


def test_revoking_a_token_dismisses_its_worker_and_ctrl_c_ends_the_server(tmp_path):
    with closing(Fleet(tmp_path)) as fleet:
        fleet.start_server("--no-worker")
        worker = fleet.start_worker(heartbeat_file=tmp_path / "heartbeat")
        fleet.await_workers(1)
        until(lambda: worker_is_healthy(Settings(heartbeat_file=tmp_path / "heartbeat")))
        children = [*descendants(worker), *descendants(fleet.server)]
        assert fleet.start("token", "revoke", fleet.token, home=fleet.settings.home).wait(60) == 0
        assert worker.wait(30) != 0
        assert "revoked" in worker.log.read_text()
        fleet.server.send_signal(signal.SIGINT)
        assert fleet.server.wait(30) == 0
        until(lambda: not any(map(is_alive, children)), seconds=2)


def test_a_gpu_worker_joins_and_returns_a_kernel_with_the_vendors_time(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "fixtures/pretend_gpu"), prepend=os.pathsep)
    with closing(Fleet(tmp_path)) as fleet:
        fleet.start_server()
        fleet.await_workers(1)
        job = fleet.http.post("/v1/jobs?wait=120", json={"workload": matmul(7), "trials": 2}).json()
        assert (job["state"], job["arch"], job["kernel"]["vendor"]["speedup"]) == ("succeeded", "sm_90", 2)
        source = fleet.http.get(f"/v1/kernels/{job['kernel']['id']}/source").text
        assert "griddepcontrol.wait" in source


def test_the_command_that_a_waiting_job_advises_runs_as_it_is(tmp_path):
    with closing(Fleet(tmp_path)) as fleet:
        fleet.start_server("--no-worker")
        fleet.get("/v1/jobs")
        job = fleet.http.post("/v1/jobs", json={"workload": matmul(7), "trials": 1}).json()
        [command] = re.findall("`(.*?)`", job["waiting"])
        assert f"<code>{html.escape(command)}</code>" in fleet.http.get(f"/ui/jobs/{job['id']}").text
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "WARPTUNE_HOME": str(tmp_path / "the user's own")}
        with subprocess.Popen(command, shell=True, env=environment, process_group=0) as shell:
            try:
                assert fleet.get(f"/v1/jobs/{job['id']}", wait=120)["state"] == "succeeded"
            finally:
                os.killpg(shell.pid, signal.SIGKILL)
