"""Errors of loading and calling."""

from warptune_schemas.errors import WarptuneError


class ArgumentError(WarptuneError, ValueError):
    """A tensor does not fit the kernel that it was passed to."""


class CheckError(WarptuneError):
    """A kernel has a known fault, failed its first check on this host, or could not be checked."""


class MissError(WarptuneError, RuntimeError):
    """A layer of a model that was optimised with `strict=True` would have run on PyTorch."""


class MissWarning(UserWarning):
    """A layer of an optimised model ran on PyTorch, for a reason not met before."""


class PackError(WarptuneError, ValueError):
    """A pack is damaged, of a later format, or for another model or device."""


class CheckpointError(WarptuneError, ValueError):
    """A checkpoint is damaged, or is quantised in a way that no kernel takes."""


class EngineVersionError(WarptuneError, RuntimeError):
    """This version of vLLM lacks a hook that the plug-in needs."""


class MissingExtraError(WarptuneError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(f"{purpose} needs the {extra} package: pip install {extra}")
