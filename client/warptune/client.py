"""The REST API as methods."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from warptune.errors import ServerError
from warptune.jobs import Model, WorkloadLike, as_workload, checked, tune_on
from warptune_runtime.cards import local_gpus
from warptune_runtime.kernel import Kernel, load
from warptune_runtime.verification.known_faults import refuse_known_fault
from warptune_schemas.bundle import Bundle, BundleError, read_bundle
from warptune_schemas.fleet import Worker
from warptune_schemas.job import (
    BatchRequest,
    BestRequest,
    ImportReport,
    Job,
    JobEvent,
    JobOptions,
    JobRequest,
    JobState,
    Page,
    RevalidateRequest,
    StoredTrial,
    Target,
)
from warptune_schemas.lines import limited_lines
from warptune_schemas.model import ModelReport, ModelSummary
from warptune_schemas.record import History, KernelFilter, KernelRecord
from warptune_schemas.upkeep import Deletion, PruneReport, PruneRequest
from warptune_service.proxies import check_token_is_safe, transport_for

Targeted = TypeVar("Targeted", bound=Target)

_LONG_POLL_SECONDS = 30.0
PASSING_STATUSES = (None, 502, 503, 504)


class Client:
    """A connection to `warptune serve`. `url` and `token` default to WARPTUNE_SERVER and WARPTUNE_TOKEN.

    A token goes to another host only over HTTPS, unless WARPTUNE_ALLOW_HTTP is set.
    While waiting for a job, it outlasts a server that is away for up to `patience` seconds.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 120, patience: float = 60
    ) -> None:
        url = (url or os.environ.get("WARPTUNE_SERVER", "")).strip()
        if not url:
            raise ServerError("no server is named: pass its URL, or set WARPTUNE_SERVER")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        token = (token or os.environ.get("WARPTUNE_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise ServerError("the token holds characters that no token has")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            parsed = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise ServerError(f"{url!r:.80} is not a server's URL: {error}") from None
        if token or parsed.userinfo:
            check_token_is_safe(parsed)
        self._http = httpx.Client(
            base_url=parsed,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=10),
            transport=transport_for(parsed, httpx.HTTPTransport),
        )
        self._timeout, self._patience = timeout, patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def tune(
        self,
        workload: WorkloadLike,
        *,
        trials: int | None = None,
        seconds: float | None = None,
        arch: str | None = None,
        device: str | None = None,
        force: bool = False,
        progress: bool | None = None,
        sizes: Sequence[int] | None = None,
        wait: bool = True,
    ) -> Kernel:
        """The server's best kernel, tuned first if need be. See `warptune.tune`."""
        options = checked(
            JobOptions, trials=trials, seconds=seconds, arch=arch, device=device, force=force, sizes=sizes
        )
        return tune_on(self, workload, options, progress, wait)

    def load(self, kernel_id: str) -> Kernel:
        return load(self.bundle(kernel_id))

    def submit(self, request: JobRequest) -> Job:
        """Start a job and return at once. With no arch, it is for this host's GPU, if there is one."""
        return self._ask(Job, "POST", "/v1/jobs", body=for_own_gpu(request))

    def submit_batch(self, request: BatchRequest) -> list[Job]:
        return self._ask(Page[Job], "POST", "/v1/jobs/batch", body=_batch_for_own_gpu(request)).items

    def add_model(self, request: BatchRequest) -> ModelSummary:
        """Keep a batch's workloads as a model, as `submit_batch` does, but tune nothing."""
        return self._ask(ModelSummary, "POST", "/v1/models", body=_batch_for_own_gpu(request))

    def models(self, *, limit: int = 50, cursor: str | None = None) -> Page[ModelSummary]:
        return self._ask(Page[ModelSummary], "GET", "/v1/models", query={"limit": limit, "cursor": cursor})

    def model(self, model_id: str, size: int | None = None) -> ModelReport:
        """Each layer's time, share and speed-up. A range is taken at `size`, or at its largest."""
        return self._ask(ModelReport, "GET", _model(model_id), query={"size": size})

    def cancel_model(self, model_id: str) -> list[Job]:
        """Cancel the queued and running jobs for a model's workloads, and return them."""
        return self._ask(Page[Job], "DELETE", f"{_model(model_id)}/jobs").items

    def job(self, job_id: str) -> Job:
        return self._ask(Job, "GET", _job(job_id))

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """The job once it has ended, or as it stands after `timeout` seconds."""
        heard = time.monotonic()
        deadline = heard + (float("inf") if timeout is None else timeout)
        while True:
            hold = max(0.0, min(_LONG_POLL_SECONDS, self._timeout / 2, deadline - time.monotonic()))
            try:
                job = self._ask(Job, "GET", _job(job_id), query={"wait": round(hold, 3)})
            except ServerError as error:
                self._pause_or_raise(error, heard, deadline)
                continue
            heard = time.monotonic()
            if job.done or heard >= deadline:
                return job

    def events(self, job_id: str) -> Iterator[JobEvent]:
        """The job each time it advances, until it ends. No trial is given twice."""
        heard, last_trial = time.monotonic(), -1
        while True:
            try:
                for line in self._lines(f"{_job(job_id)}/events"):
                    heard = time.monotonic()
                    if not line.startswith("data:"):
                        continue
                    event = self._parse(JobEvent, line.removeprefix("data:"))
                    fresh = [trial for trial in event.new_trials if trial.id > last_trial]
                    last_trial = max([last_trial, *(trial.id for trial in fresh)])
                    yield event.model_copy(update={"new_trials": fresh})
                    if event.done:
                        return
                raise ServerError(f"{self.url} closed the connection")
            except ServerError as error:
                self._pause_or_raise(error, heard, float("inf"))

    def cancel(self, job_id: str) -> Job:
        return self._ask(Job, "DELETE", _job(job_id))

    def jobs(self, state: JobState | None = None, *, limit: int = 50, cursor: str | None = None) -> Page[Job]:
        return self._ask(
            Page[Job], "GET", "/v1/jobs", query={"state": state, "limit": limit, "cursor": cursor}
        )

    def trials(self, job_id: str, *, limit: int = 50, cursor: str | None = None) -> Page[StoredTrial]:
        query = {"limit": limit, "cursor": cursor}
        return self._ask(Page[StoredTrial], "GET", f"{_job(job_id)}/trials", query=query)

    def best(self, request: BestRequest | WorkloadLike, **options: Any) -> KernelRecord:
        """The best stored record, with no tuning. A workload takes `arch`, `device` and `predict`."""
        if not isinstance(request, BestRequest):
            request = checked(BestRequest, workload=as_workload(request), **options)
        return self._ask(KernelRecord, "POST", "/v1/best", body=for_own_gpu(request))

    def kernels(
        self, where: KernelFilter | None = None, *, limit: int = 50, cursor: str | None = None
    ) -> Page[KernelRecord]:
        query = where.model_dump(exclude_defaults=True) if where else {}
        return self._ask(
            Page[KernelRecord], "GET", "/v1/kernels", query=query | {"limit": limit, "cursor": cursor}
        )

    def kernel(self, kernel_id: str) -> KernelRecord:
        return self._ask(KernelRecord, "GET", _kernel(kernel_id))

    def bundle(self, kernel_id: str) -> bytes:
        content = self._send("GET", f"{_kernel(kernel_id)}/bundle").content
        # Whoever opens a damaged bundle is told of it.
        with contextlib.suppress(BundleError):
            self._accept(read_bundle(content), content)
        return content

    def _accept(self, bundle: Bundle, content: bytes) -> None:
        """An earlier server refuses no fault itself."""
        refuse_known_fault(bundle)

    def source(self, kernel_id: str) -> str:
        return self._send("GET", f"{_kernel(kernel_id)}/source").text

    def history(self, kernel_id: str) -> History:
        return self._ask(History, "GET", f"{_kernel(kernel_id)}/history")

    def pin(self, kernel_id: str) -> History:
        return self._ask(History, "PUT", f"{_kernel(kernel_id)}/pin")

    def unpin(self, kernel_id: str) -> History:
        return self._ask(History, "DELETE", f"{_kernel(kernel_id)}/pin")

    def rollback(self, kernel_id: str) -> History:
        return self._ask(History, "POST", f"{_kernel(kernel_id)}/rollback")

    def delete(self, kernel_id: str, *, dry_run: bool = False) -> Deletion:
        """Remove a kernel with its bundle and its jobs. Needs an admin token."""
        return self._ask(Deletion, "DELETE", _kernel(kernel_id), query={"dry_run": dry_run})

    def prune(self, request: PruneRequest) -> PruneReport:
        """Remove old finished jobs, replaced kernels and retired trials. Needs an admin token."""
        # Rewriting a large database may outlast any timeout.
        response = self._send("POST", "/v1/prune", json=request.model_dump(mode="json"), timeout=None)
        return self._parse(PruneReport, response.text)

    def revalidate(self, request: RevalidateRequest) -> list[Job]:
        return self._ask(Page[Job], "POST", "/v1/revalidate", body=request).items

    def workers(self) -> list[Worker]:
        return self._ask(Page[Worker], "GET", "/v1/workers").items

    def export_lines(self) -> Iterator[str]:
        return (line + "\n" for line in self._lines("/v1/export"))

    def import_lines(self, lines: Iterable[bytes]) -> ImportReport:
        checked_lines = limited_lines(lines)
        content = iter(lambda: b"".join(itertools.islice(checked_lines, 64)), b"")
        headers = {"Content-Type": "application/jsonl"}
        response = self._send("POST", "/v1/import", content=content, headers=headers, timeout=None)
        return self._parse(ImportReport, response.text)

    def _ask(
        self,
        model: type[Model],
        method: str,
        path: str,
        *,
        body: BaseModel | None = None,
        query: Mapping[str, Any] | None = None,
    ) -> Model:
        params = {name: value for name, value in (query or {}).items() if value is not None}
        fields = body.model_dump(mode="json", exclude_none=True) if body else None
        return self._parse(model, self._send(method, path, params=params, json=fields).text)

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            return self._accepted(self._http.request(method, path, **options))
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def _lines(self, path: str) -> Iterator[str]:
        try:
            with self._http.stream("GET", path) as response:
                pending = ""
                # Not iter_lines, which also splits at Unicode's separators inside a JSON string.
                for text in self._accepted(response).iter_text():
                    *lines, pending = (pending + text).split("\n")
                    yield from lines
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def _accepted(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        response.read()
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"{self.url} answered {response.status_code} {response.reason_phrase}"
        if response.status_code == 401 and "WARPTUNE_TOKEN" not in detail:
            detail += " (set WARPTUNE_TOKEN)"
        raise ServerError(detail, response.status_code)

    def _parse(self, model: type[Model], text: str) -> Model:
        try:
            return model.model_validate_json(text)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise ServerError(f"{self.url} does not answer as a warptune server does: {cause}", 200) from None

    def _unreachable(self, error: httpx.HTTPError) -> ServerError:
        return ServerError(f"cannot reach the server at {self.url}: {str(error) or type(error).__name__}")

    def _pause_or_raise(self, error: ServerError, heard: float, deadline: float) -> None:
        """A job outlives a restart of its server, so wait for that to come back."""
        if error.status not in PASSING_STATUSES or time.monotonic() > min(heard + self._patience, deadline):
            raise error
        time.sleep(0.5)


def _job(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _model(model_id: str) -> str:
    return f"/v1/models/{quote(model_id, safe='')}"


def _kernel(kernel_id: str) -> str:
    return f"/v1/kernels/{quote(kernel_id, safe='')}"


def _batch_for_own_gpu(request: BatchRequest) -> BatchRequest:
    return BatchRequest(name=request.name, workloads=[for_own_gpu(item) for item in request.requests()])


def for_own_gpu(request: Targeted) -> Targeted:
    if request.arch or request.device or not (gpus := local_gpus()):
        return request
    return request.model_copy(update={"arch": gpus[0].arch, "device": gpus[0].key})
