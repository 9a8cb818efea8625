"""Every error leaves as an RFC 9457 problem document."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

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
from warptune_schemas.workload import describe_error

MEDIA_TYPE = "application/problem+json"
_MAX_FIELDS = 20
_STATUSES = {InvalidWorkloadError: 422, UnsupportedWorkloadError: 422, CompileError: 422, HostFaultError: 503}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "1"}}


def _encodable(text: str) -> str:
    """Messages quote the request, which may hold lone surrogates."""
    return text.encode(errors="replace").decode()


def problem(
    status: int, detail: str, fields: list[tuple[str, str]] | None = None, devices: list[str] | None = None
) -> Response:
    errors = [FieldProblem(field=_encodable(field), cause=_encodable(cause)) for field, cause in fields or ()]
    document = Problem(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=_encodable(detail),
        errors=errors or None,
        devices=devices,
    )
    return Response(document.model_dump_json(exclude_none=True), status, _HEADERS.get(status), MEDIA_TYPE)


def problem_for(error: WarptuneError) -> Response:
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
    async def _ours(_request: Request, error: WarptuneError) -> Response:
        return problem_for(error)

    @app.exception_handler(RequestValidationError)
    async def _invalid(_request: Request, error: RequestValidationError) -> Response:
        # The first part of a location says only "body" or "query".
        items = [{**item, "loc": item["loc"][1:] or item["loc"]} for item in error.errors()[:_MAX_FIELDS]]
        return problem_for(InvalidWorkloadError([describe_error(item) for item in items]))

    @app.exception_handler(HTTPException)
    async def _http(request: Request, error: HTTPException) -> Response:
        response = problem(
            error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}"
        )
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def _unexpected(_request: Request, _error: Exception) -> Response:
        return problem(500, "the server failed; its log has the cause")
