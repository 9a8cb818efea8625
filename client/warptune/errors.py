"""Errors of the Python interface and the command line."""

from warptune_schemas.errors import WarptuneError


class InputFileError(WarptuneError, ValueError):
    """A workload file or a model cannot be read. The message gives the place and the cause."""


class ServerError(WarptuneError):
    """A server refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class OfflineWarning(UserWarning):
    """The server could not be reached, so kernels that this host had fetched were used."""


class TuningError(WarptuneError):
    """A job ended without a kernel."""
