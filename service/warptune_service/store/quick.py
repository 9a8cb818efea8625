"""The two look-ups that run on the event loop: a thread and SQLAlchemy would cost more than the query."""

import asyncio
import sqlite3
from collections.abc import Sequence
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.fleet import Scope
from warptune_service.store.database import POSTGRESQL_TIMEOUTS, Database
from warptune_service.store.devices import read_device
from warptune_service.store.tokens import digest

_BESTS = """
SELECT devices.spec, kernels.record, EXISTS (SELECT 1 FROM devices WHERE known AND arch <> 'cpu')
FROM bests
JOIN kernels ON kernels.id = bests.kernel_id
JOIN devices ON devices.id = bests.device_id
WHERE bests.workload_key = ?
"""
_SCOPE = "SELECT scope FROM tokens WHERE digest = ? AND revoked_at IS NULL"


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


class _Postgresql:
    """One connection is enough: each query is a single probe of an index."""

    def __init__(self, database: Database) -> None:
        import psycopg

        self._driver = psycopg
        self._database = database
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._connecting = asyncio.Lock()

    async def _connect(self) -> Any:
        async with self._connecting:
            if self._connection is None or self._connection.closed:
                _, found = self._database.engine.dialect.create_connect_args(self._database.url)
                options: dict[str, Any] = {**found, **POSTGRESQL_TIMEOUTS, "context": None}
                self._connection = await self._driver.AsyncConnection.connect(
                    **options, autocommit=True, prepare_threshold=0
                )
            return self._connection

    async def _fetch(self, query: str, value: str) -> Sequence[Any]:
        cursor = await (await self._connect()).execute(query.replace("?", "%s"), (value,))
        rows: Sequence[Any] = await cursor.fetchall()
        return rows

    async def rows(self, query: str, value: str) -> Sequence[Any]:
        try:
            try:
                return await self._fetch(query, value)
            except self._driver.OperationalError:
                # The database may have restarted since the last query.
                return await self._fetch(query, value)
        except self._driver.Error as error:
            raise self._database.explain(error) from error

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()


class QuickReads:
    def __init__(self, database: Database) -> None:
        self._source = _Sqlite(database) if database.is_sqlite else _Postgresql(database)

    async def bests(self, workload_key: str) -> tuple[dict[Device, str], bool]:
        """Each device's best record as JSON, and, if there is any, whether a GPU is known."""
        rows = await self._source.rows(_BESTS, workload_key)
        return {read_device(spec): record for spec, record, _ in rows}, bool(rows and rows[0][2])

    async def scope(self, secret: str) -> Scope | None:
        rows = await self._source.rows(_SCOPE, digest(secret))
        return rows[0][0] if rows else None

    async def close(self) -> None:
        await self._source.close()
