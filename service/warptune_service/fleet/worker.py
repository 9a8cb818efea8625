"""`warptune worker`: one Dask worker for each of this host's devices, which joins and rejoins by itself."""

import asyncio
import logging
import os
import queue
import signal
import ssl
import sys
import threading
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import distributed
import httpx

from warptune_schemas.errors import HostFaultError, WarptuneError
from warptune_schemas.problem import InvalidRequestError, UnauthorizedError
from warptune_service.fleet import engine
from warptune_service.fleet.certificates import new_key
from warptune_service.fleet.joining import JOIN_PATH, Admission, JoinRequest, versions
from warptune_service.health import HEARTBEAT_SECONDS
from warptune_service.jobs.workers import LocalWorker, Report, Stop, Task
from warptune_service.logs import configure_logs
from warptune_service.proxies import check_token_is_safe, transport_for
from warptune_service.settings import Settings, connect_host
from warptune_tuner.devices import local_slots
from warptune_tuner.measure import process

log = logging.getLogger("warptune_service.fleet.worker")

_TASK_SLOTS = 32
"""Ample, so that a task that cancels never waits. The worker decides what runs at once."""
_LONGEST_RETRY_SECONDS = 2.0


class JoinRefusedError(WarptuneError):
    """Asking again would not help."""


class _DaskWorker(distributed.Worker):
    def __init__(self, worker: LocalWorker, address: str, **options: Any) -> None:
        # Nothing connects to a worker, so the port that Dask insists on stays on loopback.
        fixed: dict[str, Any] = {
            "host": "127.0.0.1",
            "protocol": "tls",
            "dashboard": False,
            "memory_limit": 0,
            "extensions": {},
        }
        super().__init__(address, nthreads=_TASK_SLOTS, death_timeout=15, **(fixed | options))
        self._local = worker
        self._calls_lock = threading.Lock()
        self._stops: dict[str, Stop] = {}
        self._abandoned: deque[str] = deque(maxlen=_TASK_SLOTS * 4)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Dask's would listen without authentication, even with the dashboard off."""

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        self._local.stop_all()
        kwargs["executor_wait"] = False
        return await super().close(*args, **kwargs)

    def perform(self, call_id: str, task: str) -> None:
        """Reports are sent from this thread, so that Dask tells the server of any failure to send one."""
        reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        with self._calls_lock:
            self._stops[call_id] = self._local.start(Task.model_validate_json(task), reports.put)
            if call_id in self._abandoned:
                self._stops[call_id]()
        try:
            report = None
            while report is None or report.trial:
                try:
                    report = reports.get(timeout=engine.TICK_SECONDS)
                except queue.Empty:
                    report = None
                self._send(call_id, report.model_dump_json() if report else "")
        finally:
            self._stops.pop(call_id)()

    def _send(self, call_id: str, report: str) -> None:
        # A task that was stopped by our leaving has no result: the server learns of the loss instead.
        if self.status == distributed.Status.running:
            message = {"worker_id": self.name, "call_id": call_id, "report": report}
            self.log_event(engine.REPORTS_TOPIC, message)

    def abandon(self, call_id: str) -> None:
        with self._calls_lock:
            self._abandoned.append(call_id)
            if stop := self._stops.get(call_id):
                stop()


async def _join(http: httpx.AsyncClient, worker: LocalWorker, public_key: str) -> Admission:
    request = JoinRequest(
        versions=versions(),
        worker=worker.info,
        batch=worker.batch,
        public_key=public_key,
    )
    response = await http.post(JOIN_PATH, json=request.model_dump(mode="json"))
    if response.is_success:
        with suppress(ValueError):
            return Admission.model_validate_json(response.content)
    try:
        cause = response.json()["detail"]
    except (ValueError, LookupError, TypeError):
        cause = f"status {response.status_code}; is it a warptune server?"
    if response.is_server_error:
        raise ConnectionError(cause)
    raise JoinRefusedError(f"{http.base_url} refused this worker: {cause}")


async def _serve_once(http: httpx.AsyncClient, worker: LocalWorker, settings: Settings) -> None:
    """Join, and work until the connection ends."""
    private_key, public_key = new_key()
    admission = await _join(http, worker, public_key)
    dask_worker: Any = _DaskWorker(
        worker,
        f"tls://{connect_host(http.base_url.host)}:{admission.port}",
        name=admission.worker_id,
        security=engine.security("worker", admission.authority, admission.certificate, private_key),
        local_directory=str(settings.home / "scratch"),
    )
    try:
        try:
            await dask_worker
        except (OSError, RuntimeError, ValueError) as error:
            raise ConnectionError(
                f"no scheduler at port {admission.port}: {error.__cause__ or error}"
            ) from None
        log.info("joined", extra={"worker": worker.info.name, "device": worker.info.device})
        while dask_worker.status == distributed.Status.running:
            if settings.heartbeat_file:
                settings.heartbeat_file.touch()
            with suppress(TimeoutError):
                await asyncio.wait_for(dask_worker.finished(), HEARTBEAT_SECONDS)
    finally:
        await dask_worker.close(timeout=2)


async def _serve(http: httpx.AsyncClient, worker: LocalWorker, settings: Settings) -> None:
    delay, last_cause = 0.1, ""
    while True:
        try:
            await _serve_once(http, worker, settings)
            delay, cause = 0.1, "the connection ended"
        except (httpx.TransportError, OSError) as error:
            delay, cause = min(2 * delay, _LONGEST_RETRY_SECONDS), str(error) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                raise JoinRefusedError(
                    f"{http.base_url}: {cause}; name its authority in SSL_CERT_FILE"
                ) from None
        if cause != last_cause:
            log.warning("will join again: %s", cause, extra={"worker": worker.info.name})
        last_cause = cause
        await asyncio.sleep(delay)


async def _serve_all(http: httpx.AsyncClient, workers: list[LocalWorker], settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with http:
        tasks = [asyncio.create_task(_serve(http, worker, settings)) for worker in workers]
        tasks.append(asyncio.create_task(stop.wait()))  # type: ignore[arg-type]
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


def _http_client(
    server: str, token: str | None, verify: ssl.SSLContext | bool, beside_server: bool
) -> httpx.AsyncClient:
    try:
        url = httpx.URL(server if "://" in server else f"http://{server}")
    except httpx.InvalidURL as error:
        raise InvalidRequestError("server", str(error)) from None
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError("server", f"must be an http or https URL, not {server!r}")
    if not token or not (token := token.strip()).isascii():
        raise UnauthorizedError(
            "joining needs a token: run `warptune token create --scope worker` on the server, "
            "and put it in WARPTUNE_TOKEN here"
        )
    if not beside_server:
        check_token_is_safe(url)
    headers = {"Authorization": f"Bearer {token}"}
    transport = transport_for(url, httpx.AsyncHTTPTransport, verify, direct=beside_server)
    return httpx.AsyncClient(base_url=url, headers=headers, timeout=15, transport=transport)


def run_worker(
    server: str,
    token: str | None = None,
    *,
    arch: str | None = None,
    settings: Settings | None = None,
    verify: ssl.SSLContext | bool = True,
    beside_server: bool = False,
) -> None:
    """Work for a server until SIGINT or SIGTERM. Raises if it refuses this worker.

    With `beside_server`, the address is this host's own, so no proxy is used and the token stays here.
    """
    http = _http_client(server, token or os.environ.get("WARPTUNE_TOKEN"), verify, beside_server)
    settings = settings or Settings.from_env()
    if not (slots := local_slots(arch)):
        raise HostFaultError(f"this host has no {arch} device")
    configure_logs()
    engine.configure_dask()
    with ExitStack() as stack:
        workers = []
        for slot in slots:
            workers.append(LocalWorker(slot, settings.cache_dir))
            stack.callback(workers[-1].close)
            workers[-1].warm()
        asyncio.run(_serve_all(http, workers, settings))


def _main() -> None:
    """The worker that `warptune serve` starts beside itself."""
    server, token, arch, certificate, home = process.only_request(
        process.connect_to_parent(), lambda: os.kill(os.getpid(), signal.SIGTERM)
    )
    verify: ssl.SSLContext | bool = True
    if certificate:
        # Trust the server's own certificate, whatever name is on it.
        verify = ssl.create_default_context(cafile=certificate)
        verify.check_hostname = False
        verify.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        run_worker(server, token, arch=arch, settings=Settings(home=home), verify=verify, beside_server=True)
    except WarptuneError as error:
        log.error("the local worker stopped: %s", error)
        sys.exit(1)


if __name__ == "__main__":
    _main()
