"""Connections, transactions and migrations, alike for SQLite and PostgreSQL."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warptune_schemas.problem import InvalidRequestError, ServiceError, StorageError, UnavailableError

REVISION = "0003"
"""The newest migration. Knowing it spares most starts the import of Alembic."""

MIGRATIONS = Path(__file__).with_name("migrations")
POSTGRESQL_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 30_000}
_LOCK_ID = int.from_bytes(b"warptune")
_BUSY_SECONDS = 30
_OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""


def parse_url(location: str | Path) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    raise InvalidRequestError(
        "WARPTUNE_DATABASE_URL", "must be postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH"
    )


def describe_url(url: sa.URL) -> str:
    """A database's name for messages, without its password."""
    return str(url.database) if url.drivername == "sqlite" else url.set(query={}).render_as_string()


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # Two processes that switch a new file to WAL at once are refused without the usual wait.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


class Database:
    def __init__(self, location: str | Path) -> None:
        self.url = parse_url(location)
        self.is_sqlite = self.url.drivername == "sqlite"
        self.engine = self._sqlite_engine() if self.is_sqlite else self._postgresql_engine()
        # SQLite makes a second writer sleep and retry; a lock hands over at once.
        self._writer = threading.Lock() if self.is_sqlite else nullcontext()
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def _sqlite_engine(self) -> sa.Engine:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise StorageError(
                f"this Python has SQLite {sqlite3.sqlite_version}, and warptune needs 3.35 or later; "
                "use a newer Python, or name a PostgreSQL database in WARPTUNE_DATABASE_URL"
            )
        try:
            Path(str(self.url.database)).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot make the folder of the database {self}: {error.strerror}") from None
        options = {"timeout": _BUSY_SECONDS, "isolation_level": None}
        engine = sa.create_engine(self.url, connect_args=options, pool_size=8, max_overflow=-1)
        sa.event.listen(engine, "connect", _prepare_sqlite)
        return engine

    def _postgresql_engine(self) -> sa.Engine:
        return sa.create_engine(
            self.url, connect_args=POSTGRESQL_TIMEOUTS, pool_size=8, max_overflow=8, pool_pre_ping=True
        )

    def __str__(self) -> str:
        return describe_url(self.url)

    def close(self) -> None:
        self.engine.dispose()

    def explain(self, error: BaseException) -> ServiceError:
        """A driver's error in the user's terms."""
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, sqlite3.Error):
            lasting = getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY
        else:
            lasting = getattr(error, "sqlstate", None) in ("53100", "42501", "XX001", "XX002")
        if lasting:
            return StorageError(f"cannot use the database {self}: {cause}")
        return UnavailableError(f"the database {self} is not answering: {cause}")

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except sa.exc.DBAPIError as error:
            raise self.explain(error.orig or error) from error
        except sa.exc.TimeoutError as error:
            raise UnavailableError(f"every connection to the database {self} is busy") from error

    @contextmanager
    def write(self, *, alone: bool = False) -> Iterator[sa.Connection]:
        """One transaction. Those that are `alone` run one after another, across processes."""
        with self._writer, self.read() as connection, connection.begin():
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif alone:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_ID)))
            yield connection

    def size_bytes(self) -> int:
        query = "SELECT pg_database_size(current_database())"
        if self.is_sqlite:
            query = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
        with self.read() as connection:
            return int(connection.exec_driver_sql(query).scalar_one())

    def compact(self, tables: Sequence[sa.Table]) -> None:
        """Return the space of these tables' deleted rows to the file system, by rewriting them."""
        with self._writer, self.read() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                return
            connection.execution_options(isolation_level="AUTOCOMMIT")
            # Every other query queues behind a rewrite that waits, as it would for a running pg_dump.
            connection.exec_driver_sql("SET lock_timeout = '5s'")
            try:
                connection.exec_driver_sql(
                    f"VACUUM (FULL, ANALYZE) {', '.join(each.name for each in tables)}"
                )
            finally:
                connection.exec_driver_sql("RESET lock_timeout")

    def _revision(self) -> str | None:
        with self.read() as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
            return revision

    def _migrate(self) -> None:
        revision = self._revision()
        if revision == REVISION:
            return
        if revision is not None and not any(
            path.name.partition("_")[0] == revision for path in (MIGRATIONS / "versions").iterdir()
        ):
            raise StorageError(
                f"the database {self} has revision {revision}, and this release knows up to {REVISION}; "
                "upgrade warptune"
            )
        from alembic import command, config

        with self.write(alone=True) as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, "head")


def insert_new(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> int:
    """Insert the rows that break no unique key, and count them."""
    if not rows:
        return 0
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    statement = insert(table).on_conflict_do_nothing().returning(*table.primary_key)
    return len(connection.execute(statement, rows).all())
