"""The vendor's ways to compute `attention`: each fused backend of PyTorch's own call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warptune_schemas.workload import Attention
from warptune_tuner.kernels.views import round_up
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way, tensor_at
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor
from warptune_tuner.measure.cuda.vendor.ways import Way

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "PyTorch's efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}


def _attend(attention: Attention, backend: SDPBackend, bias: Any, *tensors: Any) -> Any:
    """With a mask, only cuDNN shares heads. For one token, the others can take a group's heads as rows."""
    q, k, v = (each.transpose(1, 2) for each in tensors[:3])
    shape, has_one_token = q.shape, attention.queries == 1 and not attention.causal
    if bias is not None and has_one_token and backend != SDPBackend.CUDNN_ATTENTION:
        q = q.reshape(len(q), attention.key_heads, attention.group, attention.head_dim)
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=bias,
            is_causal=attention.causal,
            scale=attention.softmax_scale,
            enable_gqa=q.shape[1] > k.shape[1],
        )
    return out.reshape(shape)


def _bias(attention: Attention, address: int) -> Any:
    """The mask as PyTorch's kernels read it. A compiled model converts it once for all its layers."""
    argument = attention.inputs[3]
    mask = tensor_at(address, argument.dtype, argument.shape_at(attention.max_size))
    *leading, keys = mask.shape
    aligned = mask.new_empty(*leading, round_up(keys, 8), dtype=getattr(torch, attention.dtype))[..., :keys]
    return aligned.copy_(torch.where(mask, 0, -torch.inf) if attention.mask == "bool" else mask)


def _ways(race: Race, attention: Attention, sample: Sequence[int]) -> list[Way]:
    bias = _bias(attention, sample[3]) if attention.mask else None
    return [
        pytorch_way(name, attention, partial(_attend, attention, each, bias))
        for name, each in _BACKENDS.items()
    ]


VENDOR = Vendor(_ways, as_output=lambda out: out.transpose(1, 2).contiguous())
