"""How to join a worker, in commands that run as they are given."""

import shlex
from contextvars import ContextVar

from warptune_service.settings import Settings, is_loopback

server_url: ContextVar[str | None] = ContextVar("server_url", default=None)
"""This server as the present caller reached it. None if it takes no workers."""


def how_to_join(settings: Settings, arch: str | None = None) -> str:
    """Commands stand between backticks."""
    if (url := server_url.get()) is None:
        return "join one to a server that runs this database's jobs"
    worker = f"warptune worker --server {shlex.quote(url)}" + (f" --arch {arch}" if arch else "")
    create, where = "warptune token create --scope worker", "on the server's host"
    # The token must be stored in the server's database. Its URL may hold a password, so that is not shown.
    if settings.database_url:
        where += ", with the server's WARPTUNE_DATABASE_URL set"
    else:
        create = f"WARPTUNE_HOME={shlex.quote(str(settings.home))} {create}"
    if is_loopback(settings.host):
        return (
            f"{where}, run `WARPTUNE_TOKEN=$({create}) {worker}`. "
            "Other hosts can join only a server that was started with --host"
        )
    steps = (
        f"{where}, run `{create}`. Then, on the device's host, "
        f"put that token in WARPTUNE_TOKEN and run `{worker}`"
    )
    if url.startswith("http:"):
        steps += (
            ". This server has no TLS, so another host also needs WARPTUNE_ALLOW_HTTP=1 to send the token"
        )
    return steps
