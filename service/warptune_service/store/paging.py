"""Cursors. A cursor is the sequence number of a page's last row, so new rows shift no page."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from warptune_schemas.problem import InvalidRequestError
from warptune_service.store.database import Database

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000


def fetch_page(
    connection: sa.Connection,
    query: sa.Select[*tuple[Any, ...]],
    seq: sa.Column[int],
    limit: int,
    cursor: str | None,
    *,
    newest_first: bool,
) -> tuple[Sequence[Any], str | None]:
    """One page of rows, and the cursor of the next if there is one."""
    if not 1 <= limit <= MAX_LIMIT:
        raise InvalidRequestError("limit", f"must be from 1 to {MAX_LIMIT}, not {limit}")
    if cursor:
        if not re.fullmatch(r"[0-9]{1,18}", cursor):
            raise InvalidRequestError("cursor", "must be the `next` of an earlier page")
        query = query.where(seq < int(cursor) if newest_first else seq > int(cursor))
    rows = connection.execute(query.order_by(seq.desc() if newest_first else seq).limit(limit + 1)).all()
    return rows[:limit], str(rows[limit - 1].seq) if len(rows) > limit else None


def every_row(database: Database, query: sa.Select[*tuple[Any, ...]], seq: sa.Column[int]) -> Iterator[Any]:
    """Oldest first, a page at a time, so that a slow reader holds no connection."""
    cursor = None
    while True:
        with database.read() as connection:
            rows, cursor = fetch_page(connection, query, seq, MAX_LIMIT, cursor, newest_first=False)
        yield from rows
        if cursor is None:
            return
