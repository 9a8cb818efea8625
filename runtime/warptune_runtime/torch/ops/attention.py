"""`scaled_dot_product_attention`, whose tensors are [batch, heads, tokens, features]."""

import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.nn import functional

from warptune_runtime.torch.ops.base import (
    MAX_ROWS,
    Call,
    LayerKey,
    NoPlanError,
    Plan,
    Runner,
    autocast,
    autocast_bias,
    dtype_name,
    example_of,
    fixed,
    is_like,
    static_of,
    workload_of,
)
from warptune_runtime.torch.ops.conv import MAX_BATCH
from warptune_runtime.torch.options import Options
from warptune_schemas import attention as schema
from warptune_schemas.operation import Range

_SHORT_KEYS, _MOST_KEYS_PER_QUERY = 512, 8
_MOST_CACHE_BYTES = 2**30


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    """For one token, the queries that share a head can be that head's rows."""
    batch, heads, _, width = query.shape
    rows = query.reshape(batch, key.shape[1], heads // key.shape[1], width)
    out = functional.scaled_dot_product_attention(rows, key, value, **settings)
    return out.reshape(out.shape[0], heads, 1, out.shape[3])


class Attention(NamedTuple):
    """`key` and `value` may have fewer heads than the queries, which are `x`."""

    x: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    is_causal: bool = False
    scale: float | None = None

    @property
    def is_required(self) -> bool:
        return False

    def tensors(self) -> Sequence[Tensor | None]:
        return self[:4]

    def signature(self) -> Hashable:
        return *((each.shape, each.dtype) for each in self[:4] if each is not None), self.x.device, self[4:]

    def autocast(self) -> Self:
        x, key, value = map(autocast, self[:3])
        return self._replace(x=x, key=key, value=value, mask=autocast_bias(self.mask))

    def lengths(self) -> dict[str, int]:
        """They may be symbolic."""
        return {"batch": self.x.shape[0], "queries": self.x.shape[2], "keys": self.key.shape[2]}

    def fields(self) -> dict[str, object]:
        """Those of its workload, but for the dtype and the `lengths`."""
        x, key, value, mask = self[:4]
        if not x.dim() == key.dim() == value.dim() == 4 or not guard_or_false(x.shape[0] == key.shape[0]):
            raise NoPlanError("its attention's tensors are not all [batch, heads, tokens, features]")
        is_alike = all(map(guard_or_false, map(operator.eq, key.shape, value.shape)))
        if not (is_alike and is_like(key, x) and is_like(value, x)):
            raise NoPlanError("its attention's keys and values differ in shape or in dtype")
        if mask is not None and (self.is_causal or mask.dim() > 4 or mask.dtype not in (torch.bool, x.dtype)):
            raise NoPlanError("its attention's mask comes with is_causal, or has another dtype or more axes")
        heads, kv_heads, head_dim = fixed((x.shape[1], key.shape[1], x.shape[3]))
        return {
            "op": "attention", "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim,
            "causal": self.is_causal, "softmax_scale": self.scale,
            "mask": None if mask is None else "bool" if mask.dtype == torch.bool else "additive",
        }  # fmt: skip

    def plans(self) -> Sequence[Plan]:
        """The first has ranges only where the call's sizes are symbolic. The second has all, as in a pack."""
        fields, lengths = self.fields(), self.lengths()
        examples = {name: example_of(length) for name, length in lengths.items()}
        own = AttentionKey(workload_of(**fields, **examples | {"batch": 1}, dtype=dtype_name(self.x.dtype)))
        varying = [name for name, length in lengths.items() if static_of(length) is None]
        if varying not in ([], ["batch"]):
            own = AttentionKey(own.workload.with_sizes(examples)).with_ranges(varying)
        if own.exceeds(examples):
            raise NoPlanError(own.too_large)
        shape = tuple(self.x.shape)
        return [
            AttentionPlan(
                key, math.prod(lengths[name] for name in key.workload.size_fields or ["batch"]), shape
            )
            for key in dict.fromkeys([own, own.for_any_length()])
            if not key.exceeds(examples)
        ]

    def unfused(self) -> Sequence[Call]:
        return [self]

    def on_pytorch(self) -> Tensor:
        """In a form that PyTorch's fused kernels take. The mask has four axes."""
        x, key, value, mask = self[:4]
        group = x.shape[1] // key.shape[1]
        if mask is not None and (mask.shape[3] == 1 or mask.stride(3) != 1):
            mask = mask.expand(*mask.shape[:3], key.shape[2]).contiguous()
        if mask is not None and group > 1:
            if x.shape[2] == mask.shape[1] == 1:
                return attend_in_groups(x, key, value, attn_mask=mask, scale=self.scale)
            key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
        return functional.scaled_dot_product_attention(
            x, key, value, mask, is_causal=self.is_causal, scale=self.scale, enable_gqa=group > 1
        )


@dataclass(frozen=True)
class AttentionKey(LayerKey):
    """Its inputs have the workload's axes. Its size is the batch, or with ranges, their product."""

    workload: schema.Attention

    too_large: ClassVar[str] = (
        "its attention has more sequences, queries or keys than its kernels are tuned for"
    )
    is_optional: ClassVar[bool] = True
    takes_strides: ClassVar[bool] = True

    def with_ranges(self, names: Iterable[str]) -> Self:
        ranged = self.workload.model_copy(update=dict.fromkeys(names, Range(min=1, max=1)))
        return replace(self, workload=ranged.for_any_size())

    def for_any_length(self) -> Self:
        """Decoding keeps a kernel of its own."""
        return self.with_ranges(["batch", "keys", *["queries"] * (self.workload.queries != 1)])

    def exceeds(self, lengths: dict[str, int]) -> bool:
        """A kernel for any lengths is timed on equal ones. Few queries and many keys would leave SMs idle."""
        ranges = self.workload.ranges
        if {"queries", "keys"} <= ranges.keys() and lengths["keys"] > max(
            _SHORT_KEYS, _MOST_KEYS_PER_QUERY * lengths["queries"]
        ):
            return True
        return any(lengths[name] > schema.LONGEST[name] for name in ranges)

    def is_beyond(self, inputs: Sequence[Tensor]) -> bool:
        (batch, queries, *_), keys = inputs[0].shape, inputs[1].shape[1]
        return self.exceeds({"batch": batch, "queries": queries, "keys": keys})

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        """By default, no call has more scores than one sequence of `max_rows`, or a cache of over 1 GiB."""
        least, rows = self.workload.at(1), options.max_rows or MAX_ROWS
        (batch, queries, keys), names = least.lengths, self.workload.size_fields or ["batch"]
        ends = {"batch": options.max_batch or MAX_BATCH, "queries": rows, "keys": rows}
        most = min(math.prod(ends[name] for name in names), rows**2 // (batch * queries * keys))
        if "queries" not in names:
            most = min(most, _MOST_CACHE_BYTES // (4 * batch * keys * least.key_heads * least.head_dim))
        return max([1, default or most, *sizes])

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        x, key, value = (each.transpose(1, 2) for each in inputs[:3])
        workload = self.workload
        call = Attention(
            x, key, value, inputs[3] if workload.mask else None, workload.causal, workload.softmax_scale
        )
        result = call.on_pytorch().transpose(1, 2)
        return result if out is None else out.copy_(result)


@dataclass
class AttentionPlan(Plan):
    def run(self, call: Attention, runner: Runner) -> Tensor:  # type: ignore[override]
        inputs = [each.transpose(1, 2) for each in call[:3]]
        if call.mask is not None:
            inputs.append(call.mask[(None,) * (4 - call.mask.dim())])
        return runner(inputs, inputs[0].shape).transpose(1, 2)
