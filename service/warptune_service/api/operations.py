"""The routes of the fleet, of monitoring, and of pruning, export and import."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from warptune_schemas.fleet import Worker
from warptune_schemas.job import ImportReport, Page
from warptune_schemas.problem import InvalidRequestError, MalformedError, UnavailableError
from warptune_schemas.upkeep import PruneReport, PruneRequest
from warptune_service.api.common import TheService
from warptune_service.api.guard import IMPORT_PATH, read_limited
from warptune_service.fleet.joining import JOIN_PATH, Admission, JoinRequest

MAX_IMPORT_BYTES = 2**30
_STALL_SECONDS = 120
_JSON_LINES = {"content": {"text/plain": {"schema": {"type": "string", "description": "JSON Lines"}}}}

health = APIRouter(tags=["operations"])
router = APIRouter(tags=["operations"])


@health.get("/healthz")
async def healthz(request: Request) -> dict[str, str]:
    """Liveness, the scheduler's included. It needs no token, and does not ask the database."""
    if (cluster := request.app.state.cluster) and not cluster.is_answering:
        raise UnavailableError("the scheduler is not answering, and is being replaced")
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/workers")
def list_workers(service: TheService) -> Page[Worker]:
    return Page[Worker](items=service.workers())


@router.post(JOIN_PATH, include_in_schema=False)
def join(body: JoinRequest, request: Request, service: TheService) -> Admission:
    if request.app.state.cluster is None:
        raise UnavailableError("this process serves the API only; join a server that runs the scheduler")
    admission: Admission = request.app.state.cluster.admit(body, request.state.token_id)
    service.searcher.prepare(body.worker.hardware.arch)
    return admission


@router.post("/v1/prune")
def prune(body: PruneRequest, request: Request, service: TheService) -> PruneReport:
    """Remove old finished jobs, replaced kernels and retired trials. A best or pinned kernel always stays."""
    if request.query_params:
        # Ignoring `?dry_run=true` would remove what the caller only wanted listed.
        raise InvalidRequestError("query", "is not read; give dry_run and the other fields in the body")
    return service.prune(body)


@router.get("/v1/export", response_class=StreamingResponse, responses={200: _JSON_LINES})
def export(service: TheService) -> StreamingResponse:
    """Every record and trial, as JSON Lines. No binary is included."""

    def chunks() -> Iterator[str]:
        lines = service.export_lines()
        while chunk := "".join(islice(lines, 500)):
            yield chunk

    return StreamingResponse(chunks(), media_type="text/plain")


class _Upload(io.RawIOBase):
    """A request's body as a file for another thread, so that a bad line is refused as it arrives."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._loop, self._chunk = chunks, asyncio.get_running_loop(), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._chunk.readinto(buffer)):
            try:
                chunk = asyncio.run_coroutine_threadsafe(self._next(), self._loop).result(_STALL_SECONDS)
            except (ClientDisconnect, TimeoutError):
                raise MalformedError("the upload stopped before its end") from None
            if chunk is None:
                break
            self._chunk = io.BytesIO(chunk)
        return size

    async def _next(self) -> bytes | None:
        return await anext(self._chunks, None)


@router.post(IMPORT_PATH, openapi_extra={"requestBody": _JSON_LINES})
async def import_(request: Request, service: TheService) -> ImportReport:
    """Add an export's records and trials: all of them or, after a bad line, none."""
    upload = io.BufferedReader(_Upload(read_limited(request, MAX_IMPORT_BYTES)))
    return await run_in_threadpool(service.import_lines, upload)
