"""The routes of the pages."""

import functools
import json
import math
from collections.abc import Callable
from datetime import UTC
from http import HTTPStatus
from importlib import resources
from typing import Any, ParamSpec, get_args
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from warptune_schemas import dtypes
from warptune_schemas.arguments import DYNAMIC
from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import Job, StoredTrial
from warptune_schemas.problem import InvalidRequestError, NotFoundError, ServiceError
from warptune_schemas.record import KernelFilter
from warptune_schemas.workload import Activation, Step, describe_error
from warptune_service.service import Service
from warptune_service.web import charts

Parameters = ParamSpec("Parameters")

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_STATIC = {"app.js": "text/javascript", "style.css": "text/css", "icon.svg": "image/svg+xml"}
_SOURCE_CHARACTERS = 200_000


def _figure(value: float | None) -> str:
    """At least three digits, and never an exponent."""
    if not value:
        return "-" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "figure": _figure,
    "tick": lambda value: f"{value:,.8f}".rstrip("0").rstrip("."),
    "moment": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    "shape": lambda shape: ", ".join("m" if extent == DYNAMIC else str(extent) for extent in shape),
    "as_json": lambda model: json.dumps(model.model_dump(mode="json")),
}
_templates.globals |= {
    "frame": charts,
    "input_dtypes": get_args(dtypes.DType),
    "output_dtypes": get_args(dtypes.OutDType),
    "steps": get_args(Step),
    "activations": get_args(Activation),
    "is_integer": dtypes.is_integer,
}


def _render(template: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(template).render(values), status, _HEADERS)


def _page(path: str) -> Callable[[Callable[Parameters, Response]], Callable[Parameters, Response]]:
    """A route whose refusals are pages too."""

    def register(route: Callable[Parameters, Response]) -> Callable[Parameters, Response]:
        @functools.wraps(route)
        def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Response:
            try:
                return route(*args, **kwargs)
            except ServiceError as error:
                return _render("error.html", error.status, title=HTTPStatus(error.status).phrase, error=error)

        router.get(path)(guarded)
        return route

    return register


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


@_page("/")
def home(request: Request) -> Response:
    service = _service(request)
    devices = {worker.hardware.key: worker.arch for worker in service.workers()}
    return _render("home.html", jobs=service.jobs(limit=10).items, devices=devices)


@_page("/ui/jobs")
def jobs(request: Request, cursor: str | None = None) -> Response:
    return _render("jobs.html", page=_service(request).jobs(limit=50, cursor=cursor))


@_page("/ui/jobs/{job_id}")
def job(request: Request, job_id: str) -> Response:
    service = _service(request)
    found = service.job(job_id)
    trials = _trials(service, found)
    # Only times at one m can be compared, so a dynamic m shows its largest bucket.
    largest = max((trial.workload.extents[1] for trial in trials), default=0)
    shown = [trial for trial in trials if trial.workload.extents[1] == largest]
    vendor = found.kernel.vendor if found.kernel else None
    vendor_us = vendor.latency_us if vendor else found.vendor_latency_us
    planned = found.trials_planned if not found.done and len(shown) == len(trials) else 0
    return _render(
        "job.html",
        job=found,
        library=vendor.library if vendor else "Vendor",
        chart=charts.search_chart(
            shown, planned or 0, vendor_us if largest == found.workload.extents[1] else None
        ),
        bucket=shown[0].workload if shown and shown[0].workload != found.workload else None,
        fastest=sorted((trial for trial in shown if trial.latency_us), key=lambda t: t.latency_us or 0)[:5],
        failed=[trial for trial in trials if trial.status != "ok"],
    )


def _trials(service: Service, job: Job) -> list[StoredTrial]:
    page = service.trials(job.id, limit=1000)
    trials = page.items
    while page.next:
        page = service.trials(job.id, limit=1000, cursor=page.next)
        trials += page.items
    return trials


@_page("/ui/kernels")
def kernels(request: Request, cursor: str | None = None) -> Response:
    query = {
        name: text
        for name in KernelFilter.model_fields
        if (text := request.query_params.get(name, "").strip())
    }
    try:
        page = _service(request).kernels(KernelFilter.model_validate(query), limit=50, cursor=cursor)
    except ValidationError as error:
        problem = InvalidRequestError(*describe_error(error.errors()[0]))
        return _render("kernels.html", problem.status, query=query, problem=problem)
    later = urlencode(query | {"cursor": page.next}) if page.next else None
    return _render("kernels.html", query=query, problem=None, records=page.items, later=later)


@_page("/ui/kernels/{kernel_id}")
def kernel(request: Request, kernel_id: str) -> Response:
    service = _service(request)
    record = service.kernel(kernel_id)
    try:
        source = service.source(kernel_id)
    except WarptuneError as error:
        source = f"The source cannot be generated here: {error}"
    return _render(
        "kernel.html",
        record=record,
        history=service.history(kernel_id),
        chart=charts.roofline(record),
        source=source[:_SOURCE_CHARACTERS],
        source_is_cut=len(source) > _SOURCE_CHARACTERS,
    )


@_page("/ui/workers")
def workers(request: Request) -> Response:
    return _render("workers.html", workers=_service(request).workers())


@_page("/ui/static/{name}")
def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFoundError("there is no such file")
    content = (resources.files(__package__) / "static" / name).read_bytes()
    return Response(content, media_type=_STATIC[name], headers=_HEADERS)
