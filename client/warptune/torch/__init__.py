"""Tuned kernels inside PyTorch models."""

from warptune_runtime.errors import MissingExtraError

try:
    import torch  # noqa: F401
except ImportError as missing:
    raise MissingExtraError("warptune.torch", "torch") from missing

from warptune.torch.optimizer import from_pretrained, optimize
from warptune_runtime.torch import (
    CheckpointError,
    Decision,
    MissError,
    MissWarning,
    PackError,
    Report,
    as_op,
    compiled_report,
    load_kernels,
    load_pack,
    save_pack,
)

__all__ = [
    "CheckpointError", "Decision", "MissError", "MissWarning", "PackError", "Report",
    "as_op", "compiled_report", "from_pretrained", "load_kernels", "load_pack", "optimize", "save_pack",
]  # fmt: skip
