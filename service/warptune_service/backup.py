"""Copies the database as it stands at one moment, while servers go on using it."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import sqlalchemy as sa

from warptune_runtime.saving import replacing
from warptune_schemas.problem import InvalidRequestError, NotFoundError, StorageError
from warptune_service.store.database import describe_url, parse_url


def back_up(location: str | Path, file: Path) -> str:
    """Write `file` whole or not at all, and return the database's name.

    The database is not opened as a `Store`, which would create or upgrade it before it was copied.
    """
    url = parse_url(location)
    if file.exists() and not file.is_file():
        raise InvalidRequestError(str(file), "is not a regular file")
    if url.drivername == "sqlite":
        _copy_sqlite(Path(str(url.database)).resolve(), file.resolve())
    else:
        with replacing(file) as stream:
            _dump_postgresql(url, stream)
    return describe_url(url)


def _copy_sqlite(source: Path, file: Path) -> None:
    if not source.is_file():
        raise NotFoundError(f"there is no database at {source}; set the server's WARPTUNE_HOME")
    # SQLite would apply a log that it found beside the copy to the copy.
    if str(file) in (str(source), f"{source}-wal", f"{source}-shm") or Path(f"{file}-wal").exists():
        raise InvalidRequestError(str(file), "belongs to a database that is in use; name another file")
    try:
        with replacing(file) as stream, closing(sqlite3.connect(source, timeout=30)) as connection:
            connection.execute("VACUUM INTO ?", [stream.name])
            os.fsync(stream.fileno())
    except sqlite3.Error as error:
        raise StorageError(f"cannot copy {source} to {file}: {error}") from None


def _dump_postgresql(url: sa.URL, stream: BinaryIO) -> None:
    if not shutil.which("pg_dump"):
        raise StorageError("backing up PostgreSQL needs pg_dump, as in Debian's postgresql-client")
    # Other users can read a command's arguments, but not its environment.
    password = url.password or url.query.get("password")
    environment = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    query = url.difference_update_query(["password"]).query
    public = sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database, query)
    command = ["pg_dump", "--format=custom", "--no-password", f"--dbname={public}"]
    dump = subprocess.run(command, env=environment, stdout=stream, stderr=subprocess.PIPE, text=True)
    if dump.returncode:
        raise StorageError(f"cannot back up {describe_url(url)}: {dump.stderr.strip()}")
    os.fsync(stream.fileno())
