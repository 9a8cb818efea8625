"""Tokens. Only their hashes are stored."""

import hashlib
import secrets
import time
from collections.abc import Collection

import sqlalchemy as sa

from warptune_schemas.fleet import Scope, Token
from warptune_schemas.problem import NotFoundError
from warptune_service.store.database import Database
from warptune_service.store.tables import tokens


def digest(secret: str) -> str:
    # A secret holds 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def token_id(secret: str) -> str:
    return digest(secret)[:12]


def new_secret() -> str:
    return "wt_" + secrets.token_hex(32)


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, scope: Scope, name: str) -> str:
        secret = new_secret()
        values = {"id": token_id(secret), "digest": digest(secret), "scope": scope, "name": name}
        with self._database.write() as connection:
            connection.execute(tokens.insert().values(**values, created_at=time.time()))
        return secret

    def all(self) -> list[Token]:
        with self._database.read() as connection:
            rows = connection.execute(sa.select(tokens).order_by(tokens.c.created_at)).mappings()
            return [Token.model_validate(dict(row)) for row in rows]

    def revoke(self, id_or_secret: str) -> Token:
        meant = (tokens.c.id == id_or_secret) | (tokens.c.digest == digest(id_or_secret))
        revoked_at = sa.func.coalesce(tokens.c.revoked_at, time.time())
        statement = tokens.update().where(meant).values(revoked_at=revoked_at).returning(tokens)
        with self._database.write() as connection:
            row = connection.execute(statement).mappings().first()
        if row is None:
            raise NotFoundError("there is no token with that id or secret")
        return Token.model_validate(dict(row))

    def revoked(self, ids: Collection[str]) -> set[str]:
        query = sa.select(tokens.c.id).where(tokens.c.id.in_(ids), tokens.c.revoked_at.is_not(None))
        with self._database.read() as connection:
            return set(connection.scalars(query))
