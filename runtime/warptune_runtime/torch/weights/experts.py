"""An expert layer whose weights are quantised."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from warptune_runtime.errors import ArgumentError
from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import LayerKey, workload_of
from warptune_runtime.torch.ops.moe import MoeKey
from warptune_runtime.torch.weights.linear import QuantisedLayer
from warptune_runtime.torch.weights.matrix import QuantisedWeights

_STEPS = ("scale", "bias")
_BEFORE_IDS = ("prepared", "down_prepared", "block_scales", "down_block_scales")
_VECTORS = ("input_scale", *_STEPS)
_AFTER_IDS = (*_VECTORS, *(f"down_{name}" for name in _VECTORS))


class Projection(NamedTuple):
    weights: QuantisedWeights
    """Its `tensor_scale` has a value for each row."""
    bias: Tensor | None


class QuantisedExperts(QuantisedLayer):
    """Takes what transformers' expert layers take. Every projection has the same format."""

    def __init__(
        self,
        experts: Iterator[tuple[Projection, Projection]],
        count: int,
        top_k: int,
        gate: str,
        dtype: torch.dtype,
    ) -> None:
        """Takes each expert's `gate_up` and `down` in turn. Raises `ValueError` if no kernel takes them."""
        stacks: dict[str, Tensor | None] = {}
        orders = {}
        for at, (gate_up, down) in enumerate(experts):
            self._hold(stacks, "", gate_up, dtype, at, count)
            self._hold(stacks, "down_", down, dtype, at, count)
            if gate_up.weights.order is not None:
                orders[at] = gate_up.weights.order.long()
        hidden, intermediate = down.weights.codes.shape
        first, second = (
            [step for step in _STEPS if stacks[prefix + step] is not None] for prefix in ("", "down_")
        )
        # Experts that each permute their input in their own way get a row for each token that visits them.
        fields = {
            "op": "moe", "experts": count, "top_k": 1 if orders else top_k,
            "hidden": hidden, "intermediate": intermediate, **down.weights.fields(dtype),
            "gate_up_epilogue": [*first, gate], "down_epilogue": second,
        }  # fmt: skip
        super().__init__(fields, dtype)
        self.num_experts, self.top_k, self.hidden = count, top_k, hidden
        for name, stack in stacks.items():
            self.register_buffer(name, stack)
        in_turn = torch.arange(hidden, device=down.weights.codes.device)
        self.register_buffer(
            "order", torch.stack([orders.get(at, in_turn) for at in range(count)]) if orders else None
        )
        self._operands = [
            [name for name in names if self._buffers[name] is not None] for names in (_BEFORE_IDS, _AFTER_IDS)
        ]

    @classmethod
    def of_operands(cls, fields: dict[str, Any], operands: dict[str, Tensor], dtype: torch.dtype) -> Self:
        """A layer that holds these arguments of its workload, by their names there."""
        layer = cls.__new__(cls)
        QuantisedLayer.__init__(layer, fields, dtype)
        layer.num_experts, layer.top_k, layer.hidden = fields["experts"], fields["top_k"], fields["hidden"]
        names = [f"held_{name}" if at else "prepared" for at, name in enumerate(operands)]
        for name, tensor in zip([*names, "order"], [*operands.values(), None], strict=True):
            layer.register_buffer(name, tensor)
        count = 4 if fields.get("block_scale") else 2
        layer._operands = [names[:count], names[count:]]
        return layer

    @staticmethod
    def _hold(
        stacks: dict[str, Tensor | None],
        prefix: str,
        projection: Projection,
        dtype: torch.dtype,
        at: int,
        count: int,
    ) -> None:
        """Writes one expert's tensors into their stacks, which the first expert allocates."""
        weights, bias = projection
        try:
            held = None if bias is None else weights.held_bias(bias, dtype)
            fixed = None if weights.input_scale is None else weights.input_scale[0]
            parts = weights.prepared(dtype), weights.block_scales(), fixed, weights.output_scales(), held
        except ValueError as error:
            raise ValueError(f"expert {at}: {error}") from None
        for name, part in zip(("prepared", "block_scales", *_VECTORS), parts, strict=True):
            if at == 0:
                stacks[prefix + name] = None if part is None else part.new_empty(count, *part.shape)
            stack = stacks[prefix + name]
            if stack is not None and part is not None:
                stack[at] = part
            elif stack is not part:
                raise ValueError(f"only some of its experts' projections have a {name}")

    def key(self) -> LayerKey:
        return MoeKey(workload_of(**self.fields, m=1), is_required=True)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = self._checked(hidden_states, self.hidden), top_k_index, top_k_weights
        if x.dim() != 2 or ids.shape != (x.shape[0], self.top_k) or weights.shape != ids.shape:
            raise ArgumentError(
                f"the experts take [tokens, {self.hidden}], and ids and weights of [tokens, {self.top_k}], "
                f"not {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if (order := private.buffers_of(self)["order"]) is None:
            return self._route(x, ids, weights)
        rows = x[:, None].expand(-1, self.top_k, -1).gather(-1, order[ids.clamp(0, self.num_experts - 1)])
        return (
            self._route(rows.flatten(0, 1), ids.reshape(-1, 1), weights.reshape(-1, 1))
            .view(rows.shape)
            .sum(1)
        )

    def _route(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        own = private.buffers_of(self)
        matrices, vectors = [[own[name] for name in names] for names in self._operands]
        return self._run("quantised_experts", x, ids, weights, matrices, vectors, self._format)
