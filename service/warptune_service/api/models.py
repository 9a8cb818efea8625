"""The routes of models."""

from typing import Annotated

from fastapi import APIRouter, Query

from warptune_schemas.job import BatchRequest, Job, Page
from warptune_schemas.model import ModelReport, ModelSummary
from warptune_service.api.common import Cursor, Limit, TheService
from warptune_service.store.paging import DEFAULT_LIMIT

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.post("", status_code=201)
def add_model(body: BatchRequest, service: TheService) -> ModelSummary:
    """Keep a batch as a model, without submitting its jobs."""
    return service.add_model(body)


@router.get("")
def list_models(
    service: TheService, limit: Limit = DEFAULT_LIMIT, cursor: Cursor = None
) -> Page[ModelSummary]:
    """Newest first."""
    return service.models(limit, cursor)


@router.get("/{model_id}")
def get_model(
    model_id: str,
    service: TheService,
    size: Annotated[int | None, Query(ge=1, description="Where to take each range; its largest")] = None,
) -> ModelReport:
    """Each layer's time, share and speed-up, by the kernels that are served now."""
    return service.model(model_id, size)


@router.delete("/{model_id}/jobs")
def cancel_jobs(model_id: str, service: TheService) -> Page[Job]:
    """Cancel the queued and running jobs for the model's workloads. Their trials are kept."""
    return Page[Job](items=service.cancel_model(model_id))
