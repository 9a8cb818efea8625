"""The vendor's way to compute a `moe`: the layer from `torch._grouped_mm`, uncompiled."""

from collections.abc import Sequence
from typing import Any

import torch

from warptune_schemas.experts import Moe
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor
from warptune_tuner.measure.cuda.vendor.ways import Way
from warptune_tuner.ops.grouped_matmul.vendor import can_group, in_bfloat16


def expert_layer(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, *_: Any) -> Any:
    ordered, order = ids.flatten().sort()
    ends = torch.searchsorted(ordered, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[rows].view(*ids.shape, -1) * weights[..., None]).sum(1).to(x.dtype)


def _ways(race: Race, layer: Moe, sample: Sequence[int]) -> list[Way]:
    plain = (layer.gate_up_epilogue, layer.down_epilogue) == (("swiglu",), ()) and layer == layer.in_rows()
    return [pytorch_way("PyTorch, eager", layer, expert_layer)] if plain and can_group(layer) else []


VENDOR = Vendor(_ways, in_bfloat16)
