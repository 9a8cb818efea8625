"""What the routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request

from warptune_service.service import Service
from warptune_service.store.paging import MAX_LIMIT


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Cursor = Annotated[str | None, Query(description="The `next` of the page before")]
