"""The routes of stored kernels."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from warptune_schemas.job import Page
from warptune_schemas.record import History, KernelFilter, KernelRecord
from warptune_schemas.upkeep import Deletion
from warptune_service.api.common import TheService
from warptune_service.store.paging import DEFAULT_LIMIT, MAX_LIMIT

router = APIRouter(prefix="/v1/kernels", tags=["kernels"])

_UNCHANGING = {"Cache-Control": "private, max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}


class KernelQuery(KernelFilter):
    limit: int = Field(DEFAULT_LIMIT, ge=1, le=MAX_LIMIT)
    cursor: str | None = Field(None, description="The `next` of the page before")


@router.get("")
def list_kernels(query: Annotated[KernelQuery, Query()], service: TheService) -> Page[KernelRecord]:
    """Newest first."""
    return service.kernels(query, query.limit, query.cursor)


@router.get("/{kernel_id}")
def get_kernel(kernel_id: str, service: TheService) -> KernelRecord:
    return service.kernel(kernel_id)


class DeleteQuery(BaseModel):
    # A misspelt dry_run must not be taken for a deletion.
    model_config = ConfigDict(extra="forbid")

    dry_run: bool = Field(False, description="Report what would be removed, and remove nothing")


@router.delete("/{kernel_id}")
def delete_kernel(kernel_id: str, query: Annotated[DeleteQuery, Query()], service: TheService) -> Deletion:
    """Remove a kernel with its bundle and its jobs. If it is the best, the one before it takes its place."""
    return service.delete(kernel_id, dry_run=query.dry_run)


@router.get(
    "/{kernel_id}/bundle", response_class=Response, responses={200: {"content": {"application/zip": {}}}}
)
def get_bundle(kernel_id: str, service: TheService) -> Response:
    """The zip that `warptune.load` takes. Its bytes never change."""
    content = service.bundle(kernel_id)
    headers = _UNCHANGING | {"Content-Disposition": f'attachment; filename="{kernel_id}.zip"'}
    return Response(content, headers=headers, media_type="application/zip")


@router.get("/{kernel_id}/source", response_class=PlainTextResponse)
def get_source(kernel_id: str, service: TheService) -> PlainTextResponse:
    """The generated CUDA; for `cpu`, LLVM IR."""
    return PlainTextResponse(service.source(kernel_id), headers=_UNCHANGING)


@router.get("/{kernel_id}/history")
def get_history(kernel_id: str, service: TheService) -> History:
    """Every kernel with this one's workload and device."""
    return service.history(kernel_id)


@router.put("/{kernel_id}/pin")
def pin(kernel_id: str, service: TheService) -> History:
    """Serve this kernel, whatever is tuned later."""
    return service.pin(kernel_id)


@router.delete("/{kernel_id}/pin")
def unpin(kernel_id: str, service: TheService) -> History:
    """Let a later winner replace the best of this kernel's workload and device."""
    return service.unpin(kernel_id)


@router.post("/{kernel_id}/rollback")
def roll_back(kernel_id: str, service: TheService) -> History:
    """For this kernel's workload and device, serve the measured kernel before the present best."""
    return service.rollback(kernel_id)
