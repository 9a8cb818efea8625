"""Tuned kernels inside PyTorch models."""

from warptune.errors import MissingExtraError

try:
    import torch  # noqa: F401
except ImportError as missing:
    raise MissingExtraError("warptune.torch", "torch") from missing

from warptune.torch.ops import as_op
from warptune.torch.optimizing import Decision, Report, optimize

__all__ = ["Decision", "Report", "as_op", "optimize"]
