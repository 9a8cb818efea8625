"""Runs a PyTorch model's layers on tuned kernels. Importing it defines the op that exported programs call."""

from warptune_runtime.errors import CheckpointError, MissError, MissWarning, PackError
from warptune_runtime.torch.dispatch.custom_op import as_op
from warptune_runtime.torch.dispatch.report import Decision, Report
from warptune_runtime.torch.frontends.backend import compiled_report
from warptune_runtime.torch.pack.load import load_kernels, load_pack
from warptune_runtime.torch.pack.save import save_pack
from warptune_runtime.torch.weights.checkpoints import load_checkpoint

__all__ = [
    "CheckpointError", "Decision", "MissError", "MissWarning", "PackError", "Report",
    "as_op", "compiled_report", "load_checkpoint", "load_kernels", "load_pack", "save_pack",
]  # fmt: skip
