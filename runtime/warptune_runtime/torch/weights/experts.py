"""An expert layer whose weights are quantised."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from warptune_runtime.errors import ArgumentError
from warptune_runtime.torch import gate
from warptune_runtime.torch.ops import call_op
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
        self,
        experts: Iterator[tuple[Projection, Projection]],
        count: int,
        top_k: int,
        gate: str,
        dtype: torch.dtype,
    ) -> None:
        """Takes each expert's `gate_up` and `down` in turn. Raises `ValueError` if no kernel takes them."""
        stacks: dict[str, torch.Tensor | None] = {}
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
        super().__init__(fields, dtype, fields["top_k"] * max(hidden, 2 * intermediate))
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

    @staticmethod
    def _hold(
        stacks: dict[str, torch.Tensor | None],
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
            parts = weights.prepared(dtype), weights.block_scales(), weights.tensor_scale, held
        except ValueError as error:
            raise ValueError(f"expert {at}: {error}") from None
        for name, part in zip(("prepared", "block_scales", *_STEPS), parts, strict=True):
            if at == 0:
                stacks[prefix + name] = None if part is None else part.new_empty(count, *part.shape)
            stack = stacks[prefix + name]
            if stack is not None and part is not None:
                stack[at] = part
            elif stack is not part:
                raise ValueError(f"only some of its experts' projections have a {name}")

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        x, ids, weights = self._checked(hidden_states, self.hidden), top_k_index, top_k_weights
        if x.dim() != 2 or ids.shape != (x.shape[0], self.top_k) or weights.shape != ids.shape:
            raise ArgumentError(
                f"the experts take [tokens, {self.hidden}], and ids and weights of [tokens, {self.top_k}], "
                f"not {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if (order := self._buffers["order"]) is None:
            return self._run(x, ids, weights)
        rows = x[:, None].expand(-1, self.top_k, -1).gather(-1, order[ids.clamp(0, self.num_experts - 1)])
        return (
            self._run(rows.flatten(0, 1), ids.reshape(-1, 1), weights.reshape(-1, 1)).view(rows.shape).sum(1)
        )

    def _run(self, x: Any, ids: Any, weights: Any) -> Any:
        before, after = [[self._buffers[name] for name in names] for names in self._operands]
        inputs = [x, *before, ids.to(torch.int32), weights.float(), *after]
        if is_dynamo_compiling() or not gate.is_direct(x, weights, None, None, None):
            return call_op(self.op_name, inputs)
        return gate.call(self.launcher, inputs)
