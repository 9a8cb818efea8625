"""A layer with steps that need further outputs: its own, or those of the layer before it.

Only the backend makes these, for one size, and only where the plain layer has been timed too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import LayerKey, NoPlanError, workload_of


@dataclass(frozen=True)
class FusedKey(LayerKey):
    """Its inputs are the kernel's, without any epsilon."""

    epsilons: tuple[float, ...] = ()

    def constants(self, device: torch.device) -> Tensor | None:
        if not self.epsilons:
            return None
        # Four values apart, as each must be aligned to 16 bytes.
        return torch.tensor([[each] * 4 for each in self.epsilons], dtype=torch.float32, device=device)[:, :1]

    @cached_property
    def _epsilon_places(self) -> list[int]:
        return [at for at, each in enumerate(self.workload.inputs) if each.name.startswith("epsilon")]

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: Tensor | None) -> Sequence[Tensor]:
        assert constants is not None
        arguments = list(inputs)
        for at, epsilon in zip(self._epsilon_places, constants.unbind(), strict=True):
            arguments.insert(at, epsilon)
        return arguments


def fused_key(
    key: LayerKey, first: str | None = None, last: str | None = None, epsilon: float | None = None,
    **fields: object,
) -> FusedKey:  # fmt: skip
    """The key with a step before or after its own. Raises `NoPlanError` if no kernel can have them."""
    if isinstance(key, FusedKey):
        own = key.epsilons
    elif key.copies_weights or key.constants(torch.device("meta")) is not None:
        raise NoPlanError("its kernel takes operands that the graph does not have")
    else:
        own = ()
    steps = [*filter(None, [first]), *key.workload.steps, *filter(None, [last])]
    workload = workload_of(**key.workload.model_dump() | fields | {"epilogue": steps})
    added = () if epsilon is None else (epsilon,)
    # No fallback is needed, as a graph takes the plain layer wherever this has no kernel.
    return FusedKey(workload, is_required=True, epsilons=added + own if first else own + added)
