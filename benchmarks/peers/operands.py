"""Random operands for other libraries, on our kernels' routing, and what they should compute."""

import functools

import torch
from torch import Tensor

from warptune_runtime.reference.inputs import draw_routing
from warptune_runtime.reference.routing import Routing, group_rows
from warptune_schemas.experts import Moe
from warptune_schemas.workload import Attention, Workload


class Operands:
    """Weights are not quantised here: each library does that in its own way."""

    def __init__(self, workload: Workload, routing: Routing = "uniform", device: str = "cuda") -> None:
        self.workload, self.device = workload, device
        drawn = draw_routing(workload, workload.max_size, routing)
        self.tensors = {
            each.name: torch.from_numpy(drawn[each.name]).to(device)
            if each.name in drawn
            else self._random(each.name, each.dtype, each.shape)
            for each in workload.dequantised().inputs
        }
        self.expected = functools.cache(functools.partial(_expected, workload, self.tensors))

    def _random(self, name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        if dtype == "int8":
            return torch.randint(-128, 128, shape, dtype=torch.int8, device=self.device)
        if name.endswith("scales"):
            return torch.rand(shape, device=self.device) + 0.5
        if dtype.startswith("float8"):
            return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(getattr(torch, dtype))
        values = torch.randn(shape, dtype=getattr(torch, dtype), device=self.device)
        return values if name in ("a", "x", "q", "k", "v") else values.mul_(shape[-1] ** -0.5)

    def take(self, names: str) -> list[Tensor]:
        return [self.tensors[name] for name in names.split()]


def _layer(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in expert_ids.unique().tolist():
        tokens, slots = torch.where(expert_ids == expert)
        gate, up = (x[tokens].float() @ gate_up[expert].float().T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ down[expert].float().T
        out.index_add_(0, tokens, result * expert_weights[tokens, slots, None])
    return out


def _attention(attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(1, 2).float() for each in (q, k, v)),
        is_causal=attention.causal,
        scale=attention.scale,
        enable_gqa=True,
    )
    return out.transpose(1, 2)


def _expected(workload: Workload, tensors: dict[str, Tensor]) -> Tensor:
    """In float32."""
    if isinstance(workload, Moe):
        return _layer(**tensors)
    if isinstance(workload, Attention):
        return _attention(workload, **tensors)
    a, b = tensors["a"].float(), tensors["b"]
    if workload.routed:
        groups = group_rows(tensors["offsets"].cpu().numpy(), len(a))
        return torch.cat([a[rows] @ weights.float().T for rows, weights in zip(groups, b, strict=True)])
    if block := workload.block_scale:
        a = a * tensors["a_scales"].repeat_interleave(block, 1)[:, : workload.k]
        scales = tensors["b_scales"].repeat_interleave(block, 0).repeat_interleave(block, 1)
        b = b.float() * scales[: workload.n, : workload.k]
    return a @ b.float().T
