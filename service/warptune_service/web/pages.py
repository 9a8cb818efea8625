"""The routes of the pages."""

from collections import Counter
from importlib import resources
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from warptune_schemas.job import Job, JobState, StoredTrial
from warptune_schemas.problem import InvalidRequestError, NotFoundError
from warptune_schemas.record import KernelFilter
from warptune_schemas.workload import describe_error
from warptune_service.advice import how_to_join
from warptune_service.service import Service
from warptune_service.store.paging import MAX_LIMIT
from warptune_service.web import charts
from warptune_service.web.rendering import HEADERS, render
from warptune_tuner.kernels.cuda.arch import handicap

router = APIRouter(include_in_schema=False)

_STATIC = {
    "live.js": "text/javascript", "form.js": "text/javascript", "api.js": "text/javascript",
    "style.css": "text/css", "icon.svg": "image/svg+xml",
}  # fmt: skip
_ROWS = 50


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


@router.get("/")
def home(request: Request) -> Response:
    service = _service(request)
    devices = {worker.hardware.key: worker.arch for worker in service.workers()}
    return render("home.html", jobs=service.jobs(limit=10).items, devices=devices)


@router.get("/ui")
def to_home() -> Response:
    return RedirectResponse("/")


@router.get("/ui/jobs")
def jobs(request: Request, cursor: str | None = None, state: JobState | None = None) -> Response:
    service = _service(request)
    page = service.jobs(state, _ROWS, cursor)
    return render("jobs.html", page=page, state=state, counts=service.store.jobs.counts())


@router.get("/ui/jobs/{job_id}")
def job(request: Request, job_id: str) -> Response:
    service = _service(request)
    found = service.job(job_id)
    reused = service.reused_trials(found)
    trials = reused + _trials(service, found)
    # Only times at one size can be compared, so a range shows its largest bucket.
    size = max((trial.workload.max_size for trial in trials), default=0)
    shown = [trial for trial in trials if trial.workload.max_size == size]
    vendor = found.kernel.vendor_at(size) if found.kernel else None
    early_us = found.vendor_latency_us if size == found.workload.max_size else None
    planned = len(reused) + (found.trials_planned or 0) if not found.done and len(shown) == len(trials) else 0
    return render(
        "job.html",
        job=found,
        size=size,
        reused={trial.id for trial in reused},
        reused_shown=sum(trial.workload.max_size == size for trial in reused),
        library=vendor.library if vendor else "Vendor",
        chart=charts.search_chart(shown, planned, vendor.latency_us if vendor else early_us),
        sizes=charts.range_chart(found.kernel) if found.kernel else None,
        history=service.history(found.kernel.id) if found.kernel else None,
        fastest=sorted((trial for trial in shown if trial.latency_us), key=lambda t: t.latency_us or 0)[:5],
        failed=[trial for trial in trials if trial.status != "ok"],
    )


def _trials(service: Service, job: Job) -> list[StoredTrial]:
    page = service.trials(job.id, MAX_LIMIT)
    trials = page.items
    while page.next:
        page = service.trials(job.id, MAX_LIMIT, page.next)
        trials += page.items
    return trials


@router.get("/ui/models")
def models(request: Request, cursor: str | None = None) -> Response:
    return render("models.html", page=_service(request).models(_ROWS, cursor))


@router.get("/ui/models/{model_id}")
def model(request: Request, model_id: str, size: Annotated[int | None, Query(ge=1)] = None) -> Response:
    service, problem = _service(request), None
    try:
        report = service.model(model_id, size)
    except InvalidRequestError as error:
        report, problem = service.model(model_id), error
    ranged = [layer.workload for layer in report.layers if layer.workload.span]
    unfinished = [layer.job for layer in report.layers if layer.job and not layer.job.done]
    return render(
        "model.html",
        model=report,
        problem=problem,
        unfinished=unfinished,
        waiting=Counter(job.waiting for job in unfinished if job.waiting),
        size=size or max((workload.max_size for workload in ranged), default=None),
        size_name=" or ".join(sorted({workload.size_name for workload in ranged})),
    )


@router.get("/ui/kernels")
def kernels(request: Request, cursor: str | None = None) -> Response:
    service, given = _service(request), request.query_params
    query = {name: text for name in KernelFilter.model_fields if (text := given.get(name, "").strip())}
    try:
        wanted = KernelFilter.model_validate(query)
    except ValidationError as error:
        problem = InvalidRequestError(*describe_error(error.errors()[0]))
        return render("kernels.html", problem.status, query=query, wanted=KernelFilter(), problem=problem)
    page = service.kernels(wanted, _ROWS, cursor)
    return render(
        "kernels.html",
        query=query,
        wanted=wanted,
        problem=None,
        records=page.items,
        pins=service.store.kernels.pins([record.id for record in page.items]),
        later=urlencode(query | {"cursor": page.next}) if page.next else None,
    )


@router.get("/ui/kernels/{kernel_id}")
def kernel(request: Request, kernel_id: str) -> Response:
    service = _service(request)
    record = service.kernel(kernel_id)
    return render(
        "kernel.html",
        record=record,
        history=service.history(kernel_id),
        races=service.store.kernels.has_known_fault(record),
        chart=charts.roofline(record),
        handicap=handicap(record.workload, record.hardware),
        sizes=charts.range_chart(record),
    )


@router.get("/ui/workers")
def workers(request: Request) -> Response:
    service = _service(request)
    return render("workers.html", workers=service.workers(), advice=how_to_join(service.settings))


@router.get("/ui/static/{name}")
def static(name: str) -> Response:
    if name not in _STATIC:
        raise NotFoundError("there is no such file")
    content = (resources.files(__package__) / "static" / name).read_bytes()
    return Response(content, media_type=_STATIC[name], headers=HEADERS)
