"""Llama 4's block of experts, for quantised experts."""

import torch
from torch import nn


class Llama4Moe(nn.Module):  # type: ignore[misc, unused-ignore]
    """Sends each token only to the experts that it chose, where transformers sends it to all."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.experts = original.get_submodule("experts")
        self.router = original.get_submodule("router")
        self.shared_expert = original.get_submodule("shared_expert")
        self.top_k: int = vars(original)["top_k"]

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        scores, ids = scores.topk(self.top_k, dim=-1)
        # A score multiplies an expert's input and not its output, so each visit has a row of its own.
        rows, ids = x[:, None] * scores[..., None], ids.reshape(-1, 1)
        routed = self.experts(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))
        return self.shared_expert(x) + routed.view(rows.shape).sum(1), logits
