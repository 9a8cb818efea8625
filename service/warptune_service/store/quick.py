"""The two look-ups that run on the event loop: a thread and SQLAlchemy would cost more than the query."""

import asyncio
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from warptune_schemas.device import Device
from warptune_schemas.fleet import Scope
from warptune_service.store.database import POSTGRESQL_TIMEOUTS, Database
from warptune_service.store.devices import read_device
from warptune_service.store.tokens import digest

if TYPE_CHECKING:
    from psycopg.pq.abc import PGconn, PGresult

_BESTS = """
SELECT devices.spec, kernels.record, (SELECT COUNT(*) FROM devices WHERE known AND arch <> 'cpu')
FROM bests
JOIN kernels ON kernels.id = bests.kernel_id
JOIN devices ON devices.id = bests.device_id
WHERE bests.workload_key = ?
"""
_SCOPE = "SELECT scope FROM tokens WHERE digest = ? AND revoked_at IS NULL"
_LINKS = 8
_NAMES = {_BESTS: b"bests", _SCOPE: b"scope"}


class _Sqlite:
    """In WAL mode a reader waits for no writer, so these queries do not stall the loop."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection = sqlite3.connect(str(database.url.database), check_same_thread=False)

    async def rows(self, query: str, value: str) -> Sequence[Any]:
        try:
            return self._connection.execute(query, (value,)).fetchall()
        except sqlite3.Error as error:
            raise self._database.explain(error) from error

    async def close(self) -> None:
        self._connection.close()


class _Link:
    """Prepared statements on one connection, through libpq's own calls, which cost less than a cursor."""

    def __init__(self, database: Database) -> None:
        import psycopg

        self._driver = psycopg
        self._database = database
        self._connection: psycopg.AsyncConnection[Any] | None = None

    async def rows(self, query: str, value: str) -> Sequence[Any]:
        try:
            if self._connection:
                # The database may have restarted since the last query.
                with suppress(self._driver.OperationalError):
                    return await self._fetch(query, value)
            return await self._fetch(query, value)
        except self._driver.Error as error:
            raise self._database.explain(error) from error

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def _connect(self) -> "PGconn":
        if self._connection is None:
            _, found = self._database.engine.dialect.create_connect_args(self._database.url)
            options: dict[str, Any] = {**found, **POSTGRESQL_TIMEOUTS, "context": None}
            self._connection = await self._driver.AsyncConnection.connect(**options, client_encoding="utf8")
            for query, name in _NAMES.items():
                self._connection.pgconn.send_prepare(name, query.replace("?", "$1").encode())
                await self._result(self._connection.pgconn)
        return self._connection.pgconn

    async def _fetch(self, query: str, value: str) -> Sequence[Any]:
        try:
            link = await self._connect()
            link.send_query_prepared(_NAMES[query], [value.encode()])
            result = await self._result(link)
        except BaseException:
            # An answer may still be on its way, and must not be taken for the next query's.
            await self.close()
            raise
        columns = range(result.nfields)
        return [
            [(result.get_value(row, at) or b"").decode() for at in columns] for row in range(result.ntuples)
        ]

    async def _result(self, link: "PGconn") -> "PGresult":
        while link.flush():
            await asyncio.sleep(0)
        results: list[PGresult] = []
        while True:
            while link.is_busy():
                await _readable(link.socket)
                link.consume_input()
            if (result := link.get_result()) is None:
                return results[0]
            if result.status == self._driver.pq.ExecStatus.FATAL_ERROR:
                raise self._driver.OperationalError(result.error_message.decode(errors="replace"))
            results.append(result)


async def _readable(socket: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(socket, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(socket)


class _Postgresql:
    """A few connections, opened as needed, so that one request's round trip does not hold up the next."""

    def __init__(self, database: Database) -> None:
        self._links = [_Link(database) for _ in range(_LINKS)]
        self._idle = list(self._links)
        self._room = asyncio.Semaphore(_LINKS)

    async def rows(self, query: str, value: str) -> Sequence[Any]:
        async with self._room:
            link = self._idle.pop()
            try:
                return await link.rows(query, value)
            finally:
                self._idle.append(link)

    async def close(self) -> None:
        for link in self._links:
            await link.close()


class QuickReads:
    def __init__(self, database: Database) -> None:
        self._source = _Sqlite(database) if database.is_sqlite else _Postgresql(database)

    async def bests(self, workload_key: str) -> tuple[dict[Device, str], bool]:
        """Each device's best record as JSON, and, if there is any, whether a GPU is known."""
        rows = await self._source.rows(_BESTS, workload_key)
        return {read_device(spec): record for spec, record, _ in rows}, bool(rows and int(rows[0][2]))

    async def scope(self, secret: str) -> Scope | None:
        rows = await self._source.rows(_SCOPE, digest(secret))
        return rows[0][0] if rows else None

    async def close(self) -> None:
        await self._source.close()
