"""Every error leaves as an RFC 9457 problem document or, for a page, as a page."""

import re
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from warptune_runtime.errors import CheckError
from warptune_schemas.errors import (
    CompileError,
    HostFaultError,
    InvalidWorkloadError,
    UnsupportedWorkloadError,
    WarptuneError,
)
from warptune_schemas.problem import (
    AmbiguousDeviceError,
    FieldProblem,
    InvalidRequestError,
    Problem,
    ServiceError,
)
from warptune_schemas.workload import describe_errors
from warptune_service.web.rendering import render

MEDIA_TYPE = "application/problem+json"
_MAX_FIELDS = 20
_PAGES = re.compile(r"/(ui(/|$)|$)")
_STATUSES = {
    CheckError: 409,
    InvalidWorkloadError: 422,
    UnsupportedWorkloadError: 422,
    CompileError: 422,
    HostFaultError: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "1"}}


def _encodable(text: str) -> str:
    """Messages quote the request, which may hold lone surrogates."""
    return text.encode(errors="replace").decode()


def problem(
    status: int, detail: str, fields: list[tuple[str, str]] | None = None, devices: list[str] | None = None
) -> Problem:
    errors = [FieldProblem(field=_encodable(field), cause=_encodable(cause)) for field, cause in fields or ()]
    return Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=_encodable(detail),
        errors=errors or None,
        devices=devices,
    )


def answer(scope: Scope, found: Problem) -> Response:
    # A program that is turned away at the door gets the same document at every path.
    is_for_program = found.status in (401, 403) and "text/html" not in Headers(scope=scope).get("accept", "")
    if _PAGES.match(scope["path"]) and not is_for_program:
        response = render("error.html", found.status, problem=found)
    else:
        response = Response(found.model_dump_json(exclude_none=True), found.status, media_type=MEDIA_TYPE)
    response.headers.update(_HEADERS.get(found.status, {}))
    return response


def problem_for(error: WarptuneError) -> Problem:
    status = error.status if isinstance(error, ServiceError) else _STATUSES.get(type(error), 500)
    fields = None
    if isinstance(error, InvalidWorkloadError | InvalidRequestError):
        fields = error.problems[:_MAX_FIELDS]
    elif isinstance(error, UnsupportedWorkloadError):
        fields = [("workload", str(error))]
    return problem(
        status, str(error), fields, error.devices if isinstance(error, AmbiguousDeviceError) else None
    )


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(WarptuneError)
    async def _ours(request: Request, error: WarptuneError) -> Response:
        return answer(request.scope, problem_for(error))

    @app.exception_handler(RequestValidationError)
    async def _invalid(request: Request, error: RequestValidationError) -> Response:
        # The first part of a location says only "body" or "query".
        items = [{**item, "loc": item["loc"][1:]} for item in error.errors()[:_MAX_FIELDS]]
        problems = [(field or "body", cause) for field, cause in describe_errors(items)]
        return answer(request.scope, problem_for(InvalidWorkloadError(problems)))

    @app.exception_handler(HTTPException)
    async def _http(request: Request, error: HTTPException) -> Response:
        detail = f"{error.detail}: {request.method} {request.scope['path']:.200}"
        if error.status_code == 404 and _PAGES.match(path := request.scope["path"]):
            detail = f"there is no page at {path:.200}"
        response = answer(request.scope, problem(error.status_code, detail))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def _unexpected(request: Request, _error: Exception) -> Response:
        return answer(request.scope, problem(500, "the server failed; its log has the cause"))
