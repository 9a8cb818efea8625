"""Where the work is done: in this process, or on a server."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager

from warptune.jobs import Backend


def open_backend(server: str | None = None) -> AbstractContextManager[Backend]:
    """A client of `server` or of WARPTUNE_SERVER; with neither, the local database and devices."""
    if server := server or os.environ.get("WARPTUNE_SERVER"):
        from warptune.client import Client

        return Client(server)
    from warptune_service.service import Service

    return Service()


def open_tuner(
    server: str | None = None, say: Callable[[str], None] | None = None
) -> AbstractContextManager[Backend]:
    """As `open_backend`, but a lost server's kernels come from this host. It warns, or calls `say`."""
    if server := server or os.environ.get("WARPTUNE_SERVER"):
        from warptune.offline import RememberingClient

        return RememberingClient(server, say)
    return open_backend()
