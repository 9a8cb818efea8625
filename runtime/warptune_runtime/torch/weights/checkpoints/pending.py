"""Stand-ins for the quantised layers while transformers loads the rest. Faults are `ValueError`s."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from warptune_runtime.torch.ops.expert_layers import arrangement_of, top_k_of
from warptune_runtime.torch.private import is_experts
from warptune_runtime.torch.weights.checkpoints import joining
from warptune_runtime.torch.weights.checkpoints.stored import Reader, Stored
from warptune_runtime.torch.weights.experts import Projection, QuantisedExperts
from warptune_runtime.torch.weights.linear import QuantisedLinear

PROJECTIONS = ("gate", "up", "down")


class PendingLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, stored: Stored) -> None:
        super().__init__()
        kind = type(layer)
        if kind.forward not in (nn.Linear.forward, Conv1D.forward) and kind.__name__ != "FalconLinear":
            raise ValueError(f"a quantised {kind.__name__} is not supported")
        self.n, self.k = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        self.stored, self.has_bias = stored, layer.bias is not None
        # Some models initialise their children's weights by name. These are on the meta device.
        self.weight, self.bias = layer.weight.data, layer.bias.data if self.has_bias else None

    def load(self, reader: Reader) -> QuantisedLinear:
        tensors = self.stored.tensors(reader.device)
        return QuantisedLinear(*reader.read(tensors, self.n, self.k, self.has_bias), reader.dtype)


class PendingExperts(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any) -> None:
        super().__init__()
        how = (
            arrangement_of(layer) if is_experts(type(layer)) else "it is not one of transformers' stock kind"
        )
        if isinstance(how, str) or not (top_k := top_k_of(layer.config)):
            cause = how if isinstance(how, str) else "its config does not say how many a token visits"
            raise ValueError(f"a quantised {type(layer).__name__} is not supported: {cause}")
        self.how, self.top_k = how, top_k
        self.count, self.hidden, self.intermediate = how.sizes(layer.down_proj)
        self.stored: dict[tuple[str, int | None], Stored] = {}
        """By projection and expert. A stack of every expert's `gate_up` or `down` has no number."""

    def load(self, reader: Reader) -> QuantisedExperts:
        if self.stored.keys() == {("gate_up", None), ("down", None)}:
            projections = self._from_stacks(reader)
        else:
            projections = [self._one(reader, name, at) for at in range(self.count) for name in PROJECTIONS]
            if len(self.stored) > len(projections):
                raise ValueError(f"it has more than the {self.count} experts that the config implies")
        if len({each.bias is None for each in projections}) > 1:
            raise ValueError("only some of its experts' projections have a bias")
        projections, experts = joining.alike(projections), []
        while projections:
            experts.append(joining.joined(*projections[:3]))
            del projections[:3]
        gate_up, down = zip(*experts, strict=True)
        return QuantisedExperts(gate_up, down, self.top_k, self.how.gate, reader.dtype)

    def _read(self, reader: Reader, tensors: dict[str, Any], name: str, at: int) -> Projection:
        n, k = (self.hidden, self.intermediate)[:: 1 if name == "down" else -1]
        try:
            return reader.read(tensors, 2 * n if name == "gate_up" else n, k, self.how.has_bias)
        except ValueError as error:
            raise ValueError(f"expert {at}, {name}: {error}") from None

    def _one(self, reader: Reader, name: str, at: int) -> Projection:
        if (name, at) not in self.stored:
            raise ValueError(f"expert {at}, {name}: it is missing, or is not quantised as the others are")
        return self._read(reader, self.stored[name, at].tensors(reader.device), name, at)

    def _from_stacks(self, reader: Reader) -> list[Projection]:
        stacks = {name: stored.tensors(reader.device) for (name, _), stored in self.stored.items()}
        if any(each.shape[:1] != (self.count,) for tensors in stacks.values() for each in tensors.values()):
            raise ValueError(
                f"its tensors are not stacks of the {self.count} experts that the config implies"
            )
        projections: list[Projection] = []
        for at in range(self.count):
            gate_up, down = (
                self._read(reader, {key: each[at] for key, each in stacks[name].items()}, name, at)
                for name in ("gate_up", "down")
            )
            projections += [*joining.halves(gate_up, self.how.is_interleaved), down]
        return projections
