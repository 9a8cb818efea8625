"""The best kernel of a workload: the route that callers hit most, so a hit never leaves the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import unquote_plus

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from warptune_runtime.verification.known_faults import is_suspect
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.job import BestRequest
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.record import KernelRecord
from warptune_schemas.workload import describe_errors
from warptune_service.api.guard import require
from warptune_service.spelling import LISTS, OPERATIONS, PAIRS, field_value
from warptune_service.targets import matching, only

router = APIRouter(prefix="/v1", tags=["kernels"])


class DirectRoute(APIRoute):
    """For an endpoint that takes a request and returns a response: FastAPI's parsing would be wasted."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


_OPTIONS = ("arch", "device", "predict")
_FIELDS = {name: None for model in OPERATIONS.values() for name in model.model_fields}
_PARAMETERS = [
    {"name": name, "in": "query", "required": name in ("op", "dtype"), "schema": {"type": "string"}}
    for name in (*_FIELDS, *_OPTIONS)
]


def _read_query(query: str) -> BestRequest:
    fields: dict[str, Any] = {}
    escaped = "%" in query or "+" in query
    for pair in filter(None, query.split("&")):
        name, _, text = pair.partition("=")
        if escaped:
            name, text = unquote_plus(name), unquote_plus(text)
        name = name.lower()
        value = text if name in _OPTIONS else field_value(name, text)
        if name not in fields:
            fields[name] = value
        elif name in LISTS and isinstance(value, list) and isinstance(fields[name], list):
            fields[name] += value
        elif name in PAIRS:
            fields[name] = [fields[name], value]
        else:
            raise InvalidRequestError(name[:60], "is given twice")
    options = {name: fields.pop(name) for name in _OPTIONS if name in fields}
    try:
        return BestRequest(workload=fields, **options)
    except ValidationError as error:
        problems = describe_errors(error.errors())
        raise InvalidWorkloadError(
            [(name.removeprefix("workload."), cause) for name, cause in problems]
        ) from None


def _may_race(record: str) -> bool:
    """The text rules out nearly every record, which saves parsing it at each hit."""
    has_direct_store = '"direct"' in record.partition('"buckets"')[0]
    return has_direct_store and is_suspect(KernelRecord.model_validate_json(record))


async def _best(request: Request, wanted: BestRequest) -> Response:
    state = request.app.state
    if state.service.fleet:
        records, knows_gpu = await state.quick.bests(wanted.workload.key)
        device = only(matching(records, wanted, knows_gpu=knows_gpu))
        if device and not _may_race(records[device]):
            return Response(records[device], media_type="application/json")
    if wanted.predict:
        require(request.scope, "tune")
    record = await run_in_threadpool(state.service.best, wanted)
    return Response(record.model_dump_json(), media_type="application/json")


async def get_best(request: Request) -> Response:
    """The workload's fields are the query. Lists take commas, and a range is `1..4096`."""
    return await _best(request, _read_query(request.scope["query_string"].decode(errors="replace")))


def add_get_route(app: FastAPI) -> None:
    """Call this first: routes are tried in order, and one outside a router is reached soonest."""
    app.router.add_api_route(
        "/v1/best",
        get_best,
        response_model=KernelRecord,
        tags=["kernels"],
        openapi_extra={"parameters": _PARAMETERS},
        route_class_override=DirectRoute,
    )


@router.post("/best", response_model=KernelRecord)
async def post_best(body: BestRequest, request: Request) -> Response:
    """The best measured kernel; with `predict`, a predicted one if there is none."""
    return await _best(request, body)
