"""The web pages. They read through the same service as the API, and submit through the API itself."""

from warptune_service.web.pages import router

__all__ = ["router"]
