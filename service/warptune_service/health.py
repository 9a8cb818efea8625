"""Health checks for containers: `python -m warptune_service.health server` or `worker`."""

import sys
import time

import httpx

from warptune_service.settings import Settings, connect_host

HEARTBEAT_SECONDS = 2


def server_is_healthy(settings: Settings) -> bool:
    url = (
        f"{'https' if settings.tls_cert else 'http'}://{connect_host(settings.host)}:{settings.port}/healthz"
    )
    try:
        # The certificate names the public host, and this request carries no secret.
        return httpx.get(url, verify=False, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def worker_is_healthy(settings: Settings) -> bool:
    """A worker opens no port to ask, so it touches a file for as long as it is joined."""
    path = settings.heartbeat_file
    return path is not None and path.exists() and time.time() - path.stat().st_mtime < 5 * HEARTBEAT_SECONDS


if __name__ == "__main__":
    check = {"server": server_is_healthy, "worker": worker_is_healthy}[sys.argv[1]]
    sys.exit(0 if check(Settings.from_env()) else 1)
