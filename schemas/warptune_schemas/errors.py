"""Errors whose message is meant for the user."""


class WarptuneError(Exception):
    """The base of every error that warptune raises on purpose."""


class InvalidWorkloadError(WarptuneError, ValueError):
    """A workload breaks the contract. `problems` pairs each field with its cause."""

    def __init__(self, problems: list[tuple[str, str]]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(f"{field}: {cause}" if field else cause for field, cause in self.problems)


class UnsupportedWorkloadError(WarptuneError, ValueError):
    """A valid workload cannot run on this device."""


class HostFaultError(WarptuneError):
    """The machine is at fault (no compiler, an unusable or busy GPU), not a schedule."""


class WrongResultError(WarptuneError):
    """A kernel failed a check."""


class CompileError(WarptuneError):
    """A schedule could not be compiled."""
