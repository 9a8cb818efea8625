"""The two products of a linear layer's backward pass."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import (
    LayerKey,
    Plan,
    Product,
    Runner,
    dtype_name,
    fixed,
    static_of,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.conv_backward import ConvWgradKey
from warptune_runtime.torch.ops.linear import Linear, is_transposed
from warptune_runtime.torch.options import Options
from warptune_schemas.workload import Matmul


def linear_gradients(call: Linear, dy: Tensor, weight_dtype: torch.dtype) -> tuple[Product, Product]:
    """The products that give the gradients of the layer's input and of its weight."""
    left, right = (call.x, dy) if call.is_kn else (dy, call.x)
    if transposes := is_transposed(call.weights[0]):
        left, right = right, left
    dgrad = Linear(dy, call.weights, (None,), not call.is_kn)
    return dgrad, LinearWgrad(left, right, weight_dtype, transposes)


class LinearWgrad(NamedTuple):
    """`x.T @ other`, summed over all their leading axes. It reads both as they lie."""

    x: Tensor
    other: Tensor
    dtype: torch.dtype
    """Of the result. A float32 parameter gets the sums as they are, with no rounding to 16 bits between."""
    transposes: bool
    """Whether to return a transposed view, because the weight is one."""

    def tensors(self) -> Sequence[Tensor]:
        return self.x, self.other

    def plans(self) -> Sequence[Plan]:
        rows, (m, n) = math.prod(self.x.shape[:-1]), fixed([self.x.shape[-1], self.other.shape[-1]])
        types = {"dtype": workload_dtype(self.x), "out_dtype": dtype_name(self.dtype)}
        pixel = {"batch": 1, "height": 1, "width": 1, "kernel": 1}
        workload = workload_of(op="conv2d_wgrad", in_channels=n, out_channels=m, **pixel, **types)
        # A pack that was saved from symbolic shapes has only this one, which serves static shapes too.
        for_any_rows = LinearWgradPlan(AnyRowsWgradKey(workload), rows, (m, n))
        if (k := static_of(rows)) is None:
            return [for_any_rows]
        workload = workload_of(op="matmul", m=1, n=n, k=k, a_layout="km", b_layout="kn", **types)
        return [LinearWgradPlan(LinearWgradKey(workload), m, (m, n)), for_any_rows]

    def matrices(self) -> list[Tensor]:
        return [each.reshape(-1, each.shape[-1]) for each in self.tensors()]

    def on_pytorch(self) -> Tensor:
        left, right = self.matrices()
        out = (left.t() @ right).to(self.dtype)
        return out.t() if self.transposes else out


@dataclass(frozen=True)
class LinearWgradKey(LayerKey):
    """Its size is the number of the weight's rows, which `max_rows` does not limit."""

    workload: Matmul

    is_size_fixed = True

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        return max([default or 1, *sizes])

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        return _on_pytorch(self, inputs, out)


@dataclass(frozen=True)
class AnyRowsWgradKey(ConvWgradKey):
    """A matmul's k cannot vary, so a varying number of rows is a batch of images of one pixel."""

    too_large = LayerKey.too_large

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        return LayerKey.max_size(self, options, sizes, default)

    def allows_tf32(self, device: torch.device) -> bool:
        return LayerKey.allows_tf32(self, device)

    def trusts_vendor_time(self, is_faster: bool) -> bool:
        """The vendor's time is cuDNN's, and PyTorch would call cuBLAS."""
        return False

    def flatten(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [each.reshape(-1, 1, 1, each.shape[-1]) for each in inputs]

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        return _on_pytorch(self, inputs, out)


def _on_pytorch(key: LayerKey, inputs: Sequence[Tensor], out: Tensor | None) -> Tensor:
    result = LinearWgrad(inputs[0], inputs[1], getattr(torch, key.workload.result_dtype), False).on_pytorch()
    return result if out is None else out.copy_(result.view(out.shape))


@dataclass
class LinearWgradPlan(Plan):
    def run(self, call: LinearWgrad, runner: Runner) -> Tensor:  # type: ignore[override]
        out = runner(list(map(runner.dense, call.matrices())), self.shape)
        return out.t() if call.transposes else out
