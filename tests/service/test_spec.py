"""Requests that schemathesis generates from the OpenAPI spec, valid and not, never get a 5xx."""

import socket
import subprocess
import sys
import threading

import uvicorn
from tests.service.scripted import tune, until

from warptune_service.api.app import create_app


def test_no_generated_request_is_a_server_error(any_database, server, tmp_path):
    station = server.add_worker()
    tune(server.service)
    server.service.executor.pool.remove(station.worker.id)
    app = create_app(server.service)
    # A closing server holds no answer, so a generated `wait` costs no time.
    app.state.is_closing = lambda: True
    web = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        spec = f"http://127.0.0.1:{listener.getsockname()[1]}/openapi.json"
        thread = threading.Thread(target=web.run, args=[[listener]])
        thread.start()
        try:
            until(lambda: web.started)
            command = [sys.executable, "-m", "schemathesis.cli", "run", spec, "--seed=1", "--max-examples=15"]
            command += ["--checks=not_a_server_error", "--phases=fuzzing", "--suppress-health-check=all"]
            command += ["--header", f"Authorization: {server.bearer('admin')['Authorization']}"]
            run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        finally:
            web.should_exit = True
            thread.join()
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(server.service.jobs().items) > 1, "no generated job was accepted"
