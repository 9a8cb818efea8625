"""`warptune serve`: the API, the job loop, the scheduler and this host's workers."""

import gc
import logging
import os
import signal
import socket
import ssl
import threading
from contextlib import ExitStack, closing

import uvicorn

from warptune_schemas.errors import HostFaultError
from warptune_schemas.problem import InvalidRequestError
from warptune_service.api.app import create_app
from warptune_service.fleet.cluster import Cluster
from warptune_service.jobs.helper import Helper, StallWatch
from warptune_service.jobs.workers import describe_workers
from warptune_service.logs import configure_logs
from warptune_service.memory import return_freed_memory
from warptune_service.service import Service
from warptune_service.settings import Settings, connect_host
from warptune_service.store.tokens import new_secret
from warptune_tuner.measure import process
from warptune_tuner.search.shipped import shipped_archs

log = logging.getLogger(__name__)


class _WorkerProcess:
    """This host's worker process, started again if it dies or freezes. It joins as any other does."""

    def __init__(self, options: tuple[object, ...], stall_seconds: float) -> None:
        self._options, self._stall_seconds = options, stall_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="local worker", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _supervise(self) -> None:
        while not self._closed.is_set():
            try:
                ending = self._run_one()
            except HostFaultError as error:
                ending = f"did not start: {error}"
            if not self._closed.wait(1):
                log.warning("the local worker %s; starting another", ending)

    def _run_one(self) -> str:
        hidden = dict.fromkeys(("WARPTUNE_DATABASE_URL", "WARPTUNE_TOKEN", "PGPASSWORD"), "")
        child = process.Child("warptune_service.fleet.worker", hidden, logs=True)
        # Unlike an argument, this cannot be read by another user.
        process.send(child.connection, *self._options)
        watch = StallWatch(child, self._stall_seconds)
        while not self._closed.wait(0.25) and child.alive:
            if watch.has_stalled():
                child.kill()
                return f"has not run for {self._stall_seconds:.0f} s"
        child.finish(8)
        return child.kill()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise HostFaultError(f"cannot listen on {settings.host} port {settings.port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_certificate(settings: Settings) -> None:
    if settings.tls_cert is None:
        if settings.tls_key:
            raise InvalidRequestError("tls_cert", "must be given with tls_key")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        cause = f"cannot load {settings.tls_cert} and its key: {error.strerror}"
        raise InvalidRequestError("tls_cert", cause) from None


def _start_local_worker(service: Service, url: str, token: str, arch: str | None) -> _WorkerProcess:
    # The driver and NVRTC would stay in this process's memory.
    if not (workers := Helper(idle_seconds=0).call(describe_workers, arch)):
        raise HostFaultError(f"this host has no {arch} device")
    for worker in workers:
        # A request may come before the worker has joined, and must mean its device all the same.
        service.store.devices.add(worker.hardware)
    settings = service.settings
    # An idle worker still sends heartbeats, but they take little time.
    return _WorkerProcess((url, token, arch, settings.tls_cert, settings.home), 3 * settings.lease_seconds)


def _interrupt(_number: int, _frame: object) -> None:
    raise KeyboardInterrupt


def serve(
    settings: Settings | None = None, *, worker: bool = True, arch: str | None = None, api_only: bool = False
) -> None:
    """Serve until SIGINT or SIGTERM. With `api_only`, other servers on the database run the jobs."""
    settings = settings or Settings.from_env()
    _check_certificate(settings)
    configure_logs()
    return_freed_memory()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        scheme, port = "https" if settings.tls_cert else "http", listener.getsockname()[1]
        url, local_token = f"{scheme}://{connect_host(settings.host)}:{port}", new_secret()
        service = stack.enter_context(Service(settings, fleet=True))
        local = None
        if worker and not api_only:
            local = stack.enter_context(closing(_start_local_worker(service, url, local_token, arch)))
        cluster = None
        if not api_only:
            # A fresh database has no priors, and the first job or prediction would wait for a whole fit.
            for each in (*(device.arch for device in service.store.devices.known()), *shipped_archs()):
                service.searcher.prepare(each)
            cluster = stack.enter_context(closing(Cluster(settings, service.store, service.executor.pool)))
        # Jobs are put back and the worker is stopped while the scheduler still runs.
        if local:
            stack.callback(local.close)
        stack.callback(service.stop_jobs)
        app = create_app(service, cluster=cluster, local_token=local_token)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_graceful_shutdown=2,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        server = uvicorn.Server(config)
        app.state.is_closing = lambda: server.should_exit
        # Uvicorn passes a signal on when it has finished, and the rest of the shutdown must still run.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        log.info("serving on %s", url, extra={"url": url, "database": str(service.store.database)})
        # A full collection would walk every imported object, and hold all requests for over 0.1 s.
        gc.collect()
        gc.freeze()
        server.run(sockets=[listener])
