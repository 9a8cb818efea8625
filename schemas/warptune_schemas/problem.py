"""RFC 9457 problem documents, and the errors of the service that they carry."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import BaseModel

from warptune_schemas.errors import WarptuneError


class FieldProblem(BaseModel):
    field: str
    cause: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] | None = None
    devices: list[str] | None = None
    """With status 409, the devices that the request matches."""


class ServiceError(WarptuneError):
    """An error with an HTTP status."""

    status: ClassVar[int] = 500


class MalformedError(ServiceError, ValueError):
    status = 400


class UnauthorizedError(ServiceError):
    status = 401


class ForbiddenError(ServiceError):
    status = 403


class NotFoundError(ServiceError, LookupError):
    status = 404


class ConflictError(ServiceError):
    status = 409


class AmbiguousDeviceError(ConflictError):
    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__(devices)
        self.devices = sorted(devices)

    def __str__(self) -> str:
        return "the request matches several devices; name one as device: " + "; ".join(self.devices)


class TooLargeError(ServiceError):
    status = 413


class InvalidRequestError(ServiceError, ValueError):
    status = 422

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.problems = [(field, cause)]

    def __str__(self) -> str:
        return ": ".join(self.problems[0])


class QueueFullError(ServiceError):
    status = 429


class UnavailableError(ServiceError):
    """The database cannot be reached; the same request may work later."""

    status = 503


class StorageError(ServiceError):
    """The database is full, damaged, or not one that this release can use."""

    status = 507
