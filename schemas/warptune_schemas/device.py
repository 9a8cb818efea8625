"""Devices and architectures."""

import re

from pydantic import BaseModel, ConfigDict


def canonical_arch(spelling: str) -> str:
    """`cpu` or `sm_NN`. `sm_90a`, `SM90` and `9.0` are spellings of `sm_90`."""
    name = spelling.strip().lower()
    if name == "cpu":
        return name
    match = re.fullmatch(r"sm_?([0-9]{1,2})([0-9])[af]?|([0-9]{1,2})\.([0-9])", name)
    if not match:
        raise ValueError(f"arch must be cpu or like sm_90, not {spelling!r:.40}")
    return "sm_" + "".join(filter(None, match.groups()))


class Device(BaseModel):
    """A model of processor. Equal `key`s mean that times are comparable."""

    model_config = ConfigDict(frozen=True)

    arch: str
    name: str
    cores: int
    """Streaming multiprocessors, or the threads that a CPU kernel may use."""
    memory_bytes: int
    l2_bytes: int = 0
    shared_bytes: int = 0
    """The most shared memory that one block may have."""
    isa: str = ""
    """A CPU's instruction set, by LLVM's name for it."""

    @property
    def is_gpu(self) -> bool:
        return self.arch != "cpu"

    @property
    def capability(self) -> int:
        """90 for sm_90; 0 for a CPU."""
        return int(self.arch.removeprefix("sm_")) if self.is_gpu else 0

    @property
    def key(self) -> str:
        return f"{self.name} ({self.cores} SMs)" if self.is_gpu else f"{self.name} ({self.isa})"
