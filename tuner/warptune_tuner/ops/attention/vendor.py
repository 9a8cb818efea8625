"""The vendor's ways to compute `attention`: each fused backend of PyTorch's own call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warptune_schemas.workload import Attention
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor
from warptune_tuner.measure.cuda.vendor.ways import Way

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention": SDPBackend.FLASH_ATTENTION,
    "PyTorch's efficient attention": SDPBackend.EFFICIENT_ATTENTION,
}


def _attend(attention: Attention, backend: SDPBackend, *tensors: Any) -> Any:
    q, k, v = (each.transpose(1, 2) for each in tensors[:3])
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=tensors[3] if attention.mask else None,
            is_causal=attention.causal,
            scale=attention.softmax_scale,
            enable_gqa=attention.group > 1,
        )


def _ways(race: Race, attention: Attention, _: Sequence[int]) -> list[Way]:
    return [
        pytorch_way(name, attention, partial(_attend, attention, each)) for name, each in _BACKENDS.items()
    ]


VENDOR = Vendor(_ways, as_output=lambda out: out.transpose(1, 2).contiguous())
