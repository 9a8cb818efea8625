"""Settings. Each field can be set by `WARPTUNE_` and its name in capitals."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from warptune_runtime.home import default_home
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.workload import describe_error


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def connect_host(host: str) -> str:
    """How a URL on this machine names a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host


def _names(value: Any) -> Any:
    return value.lower().replace(",", " ").split() if isinstance(value, str) else value


AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    home: AbsolutePath = Field(default_factory=default_home)
    database_url: str | None = Field(None, repr=False)
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    cluster_port: int = Field(0, ge=0, le=65535)
    """Where workers reach the scheduler; 0 takes any free port."""
    tls_cert: AbsolutePath | None = None
    tls_key: AbsolutePath | None = None
    require_token: bool = False
    """Ask for tokens on loopback too, even from requests that show no sign of a proxy."""
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    """Host names that are accepted beside loopback ones where no token is needed."""
    allow_http: bool = False
    """Let a client or a worker send its token to another host without TLS."""
    heartbeat_file: AbsolutePath | None = None
    """A worker touches this file every few seconds while it is joined."""
    max_queue: int = Field(2000, ge=1)
    jobs_per_worker: int = Field(8, ge=1)
    """How many jobs take turns on one device."""
    lease_seconds: float = Field(10, ge=1)
    """How long a silent server keeps its jobs, and a silent worker or child process its place."""
    task_seconds: float = Field(3600, ge=1)
    """How long a worker may go on with a task without giving a result."""

    @classmethod
    def from_env(cls, **overrides: object) -> Self:
        """The environment's settings, under those overrides that are not None."""
        values: dict[str, object] = {
            name: text for name in cls.model_fields if (text := os.environ.get(f"WARPTUNE_{name.upper()}"))
        }
        values |= {name: value for name, value in overrides.items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            field, cause = describe_error(error.errors()[0])
            raise InvalidRequestError(f"{field} (WARPTUNE_{field.upper()})", cause) from None

    @property
    def cache_dir(self) -> Path:
        return self.home / "cache"

    @property
    def database(self) -> str | Path:
        """A URL, or the path of the SQLite file."""
        return self.database_url or self.home / "warptune.db"

    @property
    def needs_tokens(self) -> bool:
        return self.require_token or not is_loopback(self.host)
