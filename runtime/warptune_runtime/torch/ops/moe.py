"""Layers of experts, with plain or quantised weights."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import (
    Call,
    LayerKey,
    NoPlanError,
    Plan,
    Runner,
    dtype_name,
    fixed,
    is_like,
    workload_of,
)
from warptune_runtime.torch.ops.epilogue import GATES
from warptune_schemas.experts import Moe

_GROUPED_MM_ALIGNMENT = 8
_FIRST_WITH_GROUPED_MM = (9, 0)


class Experts(NamedTuple):
    """Each token through the experts that `ids` names, summed with `weights`."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    matrices: tuple[Tensor, ...]
    """`gate_up` and `down`, then any block scales."""
    vectors: tuple[Tensor, ...]
    """The operands of the steps after each product."""
    gate: str = ""
    is_transposed: bool = False
    is_interleaved: bool = False
    """Whether gating and gated features alternate."""
    format: str = ""
    """For quantised weights, the fields of the workload but m, as JSON. It replaces the last three fields."""

    @property
    def is_required(self) -> bool:
        return bool(self.format)

    def tensors(self) -> Sequence[Tensor | None]:
        return *self[:3], *self.matrices, *self.vectors

    def signature(self) -> Hashable:
        x, down = self.x, self.matrices[1]
        return x.shape, x.dtype, x.device, self.ids.shape, down.shape, down.dtype, len(self.vectors), self[5:]

    def autocast(self) -> "Experts":
        return self

    def fields(self) -> dict[str, object]:
        """Those of its workload, but for m."""
        if self.format:
            return dict(json.loads(self.format))
        experts, *sizes = fixed(self.matrices[1].shape)
        hidden, intermediate = sizes[:: -1 if self.is_transposed else 1]
        bias = ["bias"] * bool(self.vectors)
        return {
            "op": "moe", "experts": experts, "top_k": int(self.ids.shape[-1]), "hidden": hidden,
            "intermediate": intermediate, "dtype": dtype_name(self.matrices[1].dtype),
            "gate_up_epilogue": [*bias, self.gate], "down_epilogue": bias,
            "b_layout": "kn" if self.is_transposed else "nk", "interleaved": self.is_interleaved,
        }  # fmt: skip

    def plans(self) -> Sequence[Plan]:
        x, ids = self.x, self.ids
        if x.dtype not in (torch.float16, torch.bfloat16):
            raise NoPlanError("expert layers have kernels for float16 and bfloat16 only")
        if not self.format and not all(is_like(each, x) for each in (*self.matrices, *self.vectors)):
            raise NoPlanError("the experts and their input differ in dtype or device")
        is_routing = x.dim() == ids.dim() == 2 and ids.shape == self.weights.shape
        if not is_routing or x.shape != (ids.shape[0], (fields := self.fields())["hidden"]):
            raise NoPlanError("the experts' arguments are not of shapes [tokens, hidden] and [tokens, top_k]")
        keys = [MoeKey(workload_of(**fields, m=1), self.is_required)]
        if self.is_transposed or self.is_interleaved:
            keys.append(MoeKey(keys[0].workload.in_rows(), False, self.is_transposed, self.is_interleaved))
        return [ExpertsPlan(key, x.shape[0], tuple(self.x.shape)) for key in keys]

    def unfused(self) -> Sequence[Call]:
        return [self]

    def on_pytorch(self) -> Tensor:
        x, ids, weights, biases = self.x, self.ids, self.weights, self.vectors
        gate_up, down = (each if self.is_transposed else each.mT for each in self.matrices)
        is_known = (ids >= 0) & (ids < len(down))
        ranked, order = ids.flatten().clamp(0, len(down) - 1).sort()
        rows = _grouped(x[order // ids.shape[1]], gate_up, ranked)
        rows = rows + biases[0][ranked] if biases else rows
        rows = GATES[self.gate](
            *((rows[:, ::2], rows[:, 1::2]) if self.is_interleaved else rows.chunk(2, dim=-1))
        )
        rows = _grouped(rows, down, ranked)
        rows = torch.empty_like(rows).index_copy_(0, order, rows + biases[1][ranked] if biases else rows)
        terms = torch.where(is_known[..., None], rows.view(*ids.shape, -1) * weights[..., None], 0)
        return terms.sum(1).to(x.dtype)


def _grouped(rows: Tensor, matrices: Tensor, ranked: Tensor) -> Tensor:
    """Each row times the matrix that `ranked`, which is sorted, names for it."""
    is_aligned = not any(size % _GROUPED_MM_ALIGNMENT for size in matrices.shape[1:])
    if _is_capturing(rows) and not (is_aligned and _has_grouped_kernel(rows)):
        # The other ways read the groups' sizes on the host, which a CUDA graph cannot hold.
        out = rows.new_zeros(len(rows), matrices.shape[2])
        for expert, matrix in enumerate(matrices):
            out = torch.where((ranked == expert)[:, None], rows @ matrix, out)
        return out
    bounds = torch.arange(len(matrices), dtype=ranked.dtype, device=ranked.device)
    ends = torch.searchsorted(ranked, bounds, right=True, out_int32=True)
    if is_aligned:
        return functional.grouped_mm(rows, matrices, offs=ends)
    runs = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([run @ matrix for run, matrix in zip(runs, matrices, strict=True)])


def _is_capturing(rows: Tensor) -> bool:
    return rows.is_cuda and torch.cuda.is_current_stream_capturing()


def _has_grouped_kernel(rows: Tensor) -> bool:
    return (
        rows.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(rows.device) == _FIRST_WITH_GROUPED_MM
    )


@dataclass(frozen=True)
class MoeKey(LayerKey):
    """Its inputs are in the kernel's order, with the weights as the model holds them.

    The last two fields are for a pack whose kernel needs the weights rearranged. None is tuned that way.
    """

    workload: Moe
    is_transposed: bool = False
    is_interleaved: bool = False

    @property
    def copies_weights(self) -> bool:
        return self.is_transposed or self.is_interleaved

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: Tensor | None) -> Sequence[Tensor]:
        """No copy is kept, as it would miss a later change to the weights."""
        if not self.copies_weights:
            return inputs
        x, gate_up, down, ids, weights, *biases = inputs
        if self.is_transposed:
            gate_up, down = gate_up.mT, down.mT
        if self.is_interleaved:
            gate_up, *biases[:1] = [
                torch.cat([each[:, ::2], each[:, 1::2]], 1) for each in (gate_up, *biases[:1])
            ]
        return [x, gate_up.contiguous(), down.contiguous(), ids, weights, *biases]

    def sample_inputs(self, size: int, device: torch.device) -> list[Tensor]:
        x, gate_up, down, ids, *rest = super().sample_inputs(size, device)
        ids.copy_(torch.arange(ids.numel()).view(ids.shape) % self.workload.experts)
        return [
            x,
            *(each.mT.contiguous() if self.is_transposed else each for each in (gate_up, down)),
            ids,
            *rest,
        ]

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        x, gate_up, down, ids, weights, *biases = inputs
        layer = self.workload
        how = (
            layer.gate_up_epilogue[-1],
            self.is_transposed or layer.b_layout == "kn",
            self.is_interleaved or layer.interleaved,
        )
        result = Experts(x, ids, weights, (gate_up, down), tuple(biases), *how).on_pytorch()
        return result if out is None else out.copy_(result)


@dataclass
class ExpertsPlan(Plan):
    def run(self, call: Experts, runner: Runner) -> Tensor:  # type: ignore[override]
        x, ids, weights = map(runner.dense, (call.x, call.ids.to(torch.int32), call.weights.float()))
        return runner([x, *call.matrices, ids, weights, *call.vectors], self.shape)
