"""An expert layer whose weights are quantised."""

from collections.abc import Sequence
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
_AFTER_IDS = (*_STEPS, *(f"down_{step}" for step in _STEPS))


class Projection(NamedTuple):
    weights: QuantisedWeights
    """Its `tensor_scale` has a value for each row."""
    bias: Any


class QuantisedExperts(QuantisedLayer):
    """Takes what transformers' expert layers take. Every projection has the same format."""

    def __init__(
        self, gate_up: Sequence[Projection], down: Sequence[Projection], top_k: int, gate: str, dtype: Any
    ) -> None:
        """Raises `ValueError` for weights that no kernel takes."""
        first = down[0].weights
        hidden, intermediate = first.codes.shape
        self.num_experts, self.top_k, self.hidden = len(down), top_k, hidden
        # Experts that each permute their input in their own way get a row for each token that visits them.
        is_permuted = any(each.weights.order is not None for each in gate_up)
        fields = {
            "op": "moe", "experts": len(down), "top_k": 1 if is_permuted else top_k,
            "hidden": hidden, "intermediate": intermediate, **first.fields(dtype),
        }  # fmt: skip
        super().__init__(fields, dtype)
        fields["gate_up_epilogue"] = [*self._hold("", gate_up), gate]
        fields["down_epilogue"] = self._hold("down_", down)
        in_turn = torch.arange(hidden, device=first.codes.device)
        orders = [in_turn if each.weights.order is None else each.weights.order.long() for each in gate_up]
        self.register_buffer("order", torch.stack(orders) if is_permuted else None)
        self._operands = [
            [name for name in names if self._buffers[name] is not None] for names in (_BEFORE_IDS, _AFTER_IDS)
        ]
        self.attach(None, "")

    @classmethod
    def of_operands(cls, fields: dict[str, Any], operands: dict[str, Tensor], dtype: torch.dtype) -> Self:
        """A layer that holds these arguments of its workload, by their names there."""
        layer = cls.__new__(cls)
        QuantisedLayer.__init__(layer, fields, dtype)
        layer.num_experts, layer.top_k, layer.hidden = fields["experts"], fields["top_k"], fields["hidden"]
        names = [f"held_{name}" if at else "prepared" for at, name in enumerate(operands)]
        for name, tensor in zip([*names, "order"], [*operands.values(), None], strict=True):
            layer.register_buffer(name, tensor)
        count = 4 if "block_scale" in fields else 2
        layer._operands = [names[:count], names[count:]]
        return layer

    def _hold(self, prefix: str, experts: Sequence[Projection]) -> list[str]:
        """Returns the product's steps."""
        parts = []
        for at, (weights, bias) in enumerate(experts):
            try:
                held = None if bias is None else weights.held_bias(bias, self.dtype)
                parts.append(
                    (weights.prepared(self.dtype), weights.block_scales(), weights.tensor_scale, held)
                )
            except ValueError as error:
                raise ValueError(f"expert {at}: {error}") from None
        for name, some in zip(("prepared", "block_scales", *_STEPS), zip(*parts, strict=True), strict=True):
            self.register_buffer(prefix + name, None if some[0] is None else torch.stack(some))
        return [step for step in _STEPS if self._buffers[prefix + step] is not None]

    def key(self) -> LayerKey:
        return MoeKey(workload_of(**self.fields, m=1), is_required=True)  # type: ignore[arg-type]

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
