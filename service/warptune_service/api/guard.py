"""What stands before every route: the Host and Origin checks, tokens, and the limits on a body."""

import base64
import binascii
import json
import re
import secrets
from collections.abc import AsyncIterator
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune_schemas import fleet
from warptune_schemas.errors import WarptuneError
from warptune_schemas.fields import without_repeats
from warptune_schemas.problem import ForbiddenError, MalformedError, TooLargeError, UnauthorizedError
from warptune_service.advice import server_url
from warptune_service.api.problems import answer, problem_for
from warptune_service.fleet.joining import JOIN_PATH
from warptune_service.settings import Settings, is_loopback
from warptune_service.store.quick import QuickReads
from warptune_service.store.tokens import token_id

MAX_BODY_BYTES = 2**20
MAX_NESTING = 16
MAX_FIELDS = 64
"""Of one object. Each unknown field makes an error, and 70,000 of those stall the server for a second."""
IMPORT_PATH = "/v1/import"

_GRANTS: dict[str, set[str]] = {
    "read": {"read"},
    "tune": {"read", "tune"},
    "worker": {"worker"},
    "admin": {"read", "tune", "worker", "admin"},
}
_TUNING = re.compile(r"/v1/(jobs(/.*)?|revalidate|models(/[^/]*/jobs)?)", re.DOTALL)
_FORWARDING = re.compile(rb"forwarded|^via$|^x-envoy-|(real|client|connecting)-ip")
"""Matches the names of the headers that proxies and tunnels add, such as X-Forwarded-For and X-Real-IP."""
_UNKNOWN_TOKEN = (
    "the token is unknown or has been revoked. A token is valid only in the database where it was created, "
    "so create it with the server's WARPTUNE_HOME or WARPTUNE_DATABASE_URL"
)


def _needed_scope(method: str, path: str) -> fleet.Scope:
    """A route that changes anything is the administrator's, unless it is listed here."""
    if method in ("GET", "HEAD", "OPTIONS") or path == "/v1/best":
        return "read"
    if path == JOIN_PATH:
        return "worker"
    return "tune" if _TUNING.fullmatch(path) else "admin"


def _is_forwarded(scope: Scope) -> bool:
    return any(_FORWARDING.search(name) for name, _ in scope["headers"])


def require(scope: Scope, needed: fleet.Scope) -> None:
    granted = scope["state"]["granted"]
    if needed in _GRANTS.get(granted, ()):
        return
    if scope["state"]["token_id"] is None:
        subject = "a request through a proxy" if _is_forwarded(scope) else "this"
        raise UnauthorizedError(f"{subject} needs a token with the scope {needed}, in Authorization: Bearer")
    raise ForbiddenError(f"this needs a token with the scope {needed}, and yours has {granted}")


@lru_cache(maxsize=64)
def _place(url: str) -> tuple[str, int | None]:
    """Host and port. All names of loopback are one host."""
    try:
        parts = urlsplit(url)
        host = "" if "@" in parts.netloc else parts.hostname or ""
        return "localhost" if is_loopback(host) else host, parts.port
    except ValueError:
        return "", None


def _secret(headers: Headers) -> str | None:
    """A bearer token or, as a browser can send no other kind, the password of Basic authentication."""
    if (header := headers.get("authorization")) is None:
        return None
    kind, _, value = header.strip().partition(" ")
    if kind.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except (binascii.Error, ValueError):
            return ""
    return value.strip() if kind.lower() == "bearer" else ""


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _check_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(pairs) > MAX_FIELDS:
        raise MalformedError(f"an object is limited to {MAX_FIELDS} fields, and one has {len(pairs)}")
    return without_repeats(pairs)


def _check_json(body: bytes) -> None:
    too_deep = MalformedError(f"the body's nesting is limited to {MAX_NESTING} levels")
    try:
        level = [json.loads(body, object_pairs_hook=_check_object, parse_constant=_refuse_constant)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise MalformedError(f"the body is not valid JSON: {error}") from None
    for _ in range(MAX_NESTING):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)
        )
        level = [child for container in containers for child in container]
    if any(type(item) in (dict, list) for item in level):
        raise too_deep


async def read_limited(request: Request, limit: int) -> AsyncIterator[bytes]:
    too_large = TooLargeError(f"the body is limited to {limit} bytes")
    declared, size = request.headers.get("content-length", ""), 0
    if declared.isdecimal() and int(declared[:20]) > limit:
        raise too_large
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        yield chunk


async def _checked_body(scope: Scope, receive: Receive) -> Receive:
    body = b"".join([chunk async for chunk in read_limited(Request(scope, receive), MAX_BODY_BYTES)])
    if body:
        _check_json(body)
    # `curl -d` labels its JSON a form. Forged forms are stopped by their Origin, not by this label.
    headers = [header for header in scope["headers"] if header[0] != b"content-type"]
    scope["headers"] = [*headers, (b"content-type", b"application/json")]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, quick: QuickReads, local_token: str | None) -> None:
        self._app, self._quick, self._local_token = app, quick, local_token
        self._needs_tokens = settings.needs_tokens
        self._hosts = {"localhost", *settings.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, path = Headers(scope=scope), scope["path"]
        # A proxy connects over loopback on behalf of callers who may be anywhere.
        needs_token = self._needs_tokens or _is_forwarded(scope)
        try:
            self._check_place(headers, needs_token)
            if path != "/healthz":
                await self._identify(scope, _secret(headers), needs_token)
                require(scope, _needed_scope(scope["method"], path))
            if scope["method"] in ("POST", "PUT") and path != IMPORT_PATH:
                receive = await _checked_body(scope, receive)
        except ClientDisconnect:
            return
        except WarptuneError as error:
            response = answer(scope, problem_for(error))
            if response.status_code == 401 and "text/html" in headers.get("accept", ""):
                response.headers["WWW-Authenticate"] = 'Basic realm="warptune: give a token as the password"'
            await response(scope, receive, send)
            return
        if scope["app"].state.cluster:
            # Only this caller is told the URL, so it need not be trusted.
            scheme = "https" if headers.get("x-forwarded-proto") == "https" else scope["scheme"]
            server_url.set(f"{scheme}://{headers.get('host', 'localhost')}")
        await self._app(scope, receive, send)

    def _check_place(self, headers: Headers, needs_token: bool) -> None:
        """Keep other sites' pages from using a browser's access to this server."""
        host = _place(f"//{headers.get('host', '')}")
        if not needs_token and host[0] not in self._hosts:
            raise ForbiddenError(f"the Host {headers.get('host')!r:.80} is not this server's")
        origin = headers.get("origin")
        if origin is not None and (not host[0] or _place(origin) != host):
            raise ForbiddenError(f"the Origin {origin!r:.80} is not this server's")
        if headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-dest") != "document":
            raise ForbiddenError("another site's page may link to this server, but not call it")

    async def _identify(self, scope: Scope, secret: str | None, needs_token: bool) -> None:
        granted: fleet.Scope | None
        if secret is None:
            granted = None if needs_token else "tune"
        elif self._local_token and secrets.compare_digest(secret.encode(), self._local_token.encode()):
            granted = "worker"
        elif (granted := await self._quick.scope(secret)) is None:
            raise UnauthorizedError(_UNKNOWN_TOKEN)
        scope.setdefault("state", {}).update(granted=granted, token_id=token_id(secret) if secret else None)
