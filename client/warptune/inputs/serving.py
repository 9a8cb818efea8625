"""How a transformers model will be served, which decides the shapes of its layers."""

from dataclasses import dataclass

from warptune.errors import InputFileError


@dataclass(frozen=True)
class Serving:
    engine: str | None = None
    """None stands for transformers itself."""
    ranks: int = 1
    expert_parallel: bool = False
    """Whether each rank has whole experts, rather than a part of every one."""

    def __post_init__(self) -> None:
        if self.engine not in (None, "vllm"):
            raise InputFileError(f"--engine must be vllm, not {self.engine!r:.40}")
        if self.ranks < 1:
            raise InputFileError(f"the number of ranks must be 1 or more, not {self.ranks}")

    def refuse_other_input(self) -> None:
        """Call this for an input that is no transformers config."""
        if self.ranks > 1 or self.expert_parallel:
            raise InputFileError("is no transformers config, so it cannot be sharded by tensor parallelism")
        if self.engine:
            raise InputFileError("is no transformers config, so --engine does not apply to it")


ALONE = Serving()
