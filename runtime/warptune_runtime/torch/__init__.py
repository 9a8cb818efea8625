"""Runs a PyTorch model's layers on tuned kernels. Importing it defines the op that exported programs call."""

from warptune_runtime.errors import CheckpointError, MissError, MissWarning, PackError
from warptune_runtime.torch.ops import as_op
from warptune_runtime.torch.packs.loading import load_kernels, load_pack
from warptune_runtime.torch.packs.saving import save_pack
from warptune_runtime.torch.report import Decision, Report
from warptune_runtime.torch.weights.checkpoints import load_checkpoint

__all__ = [
    "CheckpointError", "Decision", "MissError", "MissWarning", "PackError", "Report",
    "as_op", "load_checkpoint", "load_kernels", "load_pack", "save_pack",
]  # fmt: skip
