"""The Dask scheduler's own process. It reads its settings from standard input and prints its port."""

import asyncio
import json
import os
import sys
from typing import Any

import distributed.comm.utils
from distributed import Scheduler, SchedulerPlugin

from warptune_service.children import exit_with_parent
from warptune_service.fleet.engine import MEMBERS_TOPIC, configure_dask, security
from warptune_service.logs import configure_logs


class _Scheduler(Scheduler):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Dask's would listen without authentication, even with the dashboard off."""


class _Members(SchedulerPlugin):
    """Publishes each worker's address by its name, whenever one comes or goes."""

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        scheduler.log_event(MEMBERS_TOPIC, {each.name: each.address for each in scheduler.workers.values()})

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self.add_worker(scheduler, worker)


async def _serve(options: dict[str, Any]) -> None:
    scheduler = _Scheduler(
        host=options["host"],
        port=options["port"],
        protocol="tls",
        security=security("scheduler", *options["credentials"]),
        dashboard=False,
        extensions={},
        plugins=[_Members()],
        worker_ttl=options["lease_seconds"],
    )
    try:
        await scheduler
    except (OSError, RuntimeError) as error:
        print(json.dumps({"error": str(error.__cause__ or error)}), flush=True)
        return
    print(json.dumps({"port": scheduler.port}), flush=True)
    while True:
        # Dask looks only once per lease, which would double the wait for a frozen worker.
        await asyncio.sleep(1)
        await scheduler.check_worker_ttl()


def _main() -> None:
    if not (line := sys.stdin.buffer.readline()):
        return
    exit_with_parent(lambda: os._exit(0))
    configure_logs()
    configure_dask()
    # Given a wildcard host, Dask would open a socket toward a public address to learn its own.
    vars(distributed.comm.utils).update(get_ip=lambda: "127.0.0.1", get_ipv6=lambda: "::1")
    asyncio.run(_serve(json.loads(line)))


if __name__ == "__main__":
    _main()
