"""A layer with steps that need further outputs: its own, or those of the layer before it.

The backend and the vLLM plug-in make these, and take the plain layer wherever there is no kernel for one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warptune_runtime.torch.ops.base import LayerKey, NoPlanError, workload_of

ENGINE_SIZES = (1, 16, 64)
"""The numbers of tokens at which vLLM's fusions are tuned and compared. They serve up to the last."""


@dataclass(frozen=True)
class FusedKey(LayerKey):
    """Its inputs are the kernel's, without any epsilon and without `zeros`."""

    epsilons: tuple[float, ...] = ()
    zeros: tuple[str, ...] = ()
    """The names of the operands that the model does not have, such as a LayerNorm's bias."""

    def constants(self, device: torch.device) -> dict[int, Tensor] | None:
        """By their places among the kernel's inputs."""
        epsilons = iter(self.epsilons)
        return {
            at: torch.full(
                each.shape, 0 if each.name in self.zeros else next(epsilons),
                dtype=getattr(torch, each.dtype), device=device,
            )
            for at, each in enumerate(self.workload.inputs)
            if each.name in self.zeros or each.name.startswith("epsilon")
        } or None  # fmt: skip

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: dict[int, Tensor]) -> Sequence[Tensor]:
        arguments = list(inputs)
        for at, constant in constants.items():
            arguments.insert(at, constant)
        return arguments


def fused_key(
    key: LayerKey, first: str | None = None, last: str | None = None, epsilon: float | None = None,
    zeros: tuple[str, ...] = (), **fields: object,
) -> FusedKey:  # fmt: skip
    """The key with a step before or after its own. Raises `NoPlanError` if no kernel can have them."""
    if isinstance(key, FusedKey):
        own, zeros = key.epsilons, key.zeros + zeros
    elif key.copies_weights or key.constants(torch.device("meta")) is not None:
        raise NoPlanError("its kernel takes operands that the graph does not have")
    else:
        own = ()
    steps = [*filter(None, [first]), *key.workload.steps, *filter(None, [last])]
    workload = workload_of(**key.workload.model_dump() | fields | {"epilogue": steps})
    added = () if epsilon is None else (epsilon,)
    return FusedKey(workload, is_required=True, epsilons=added + own if first else own + added, zeros=zeros)


def before_rms_norm(key: LayerKey) -> FusedKey:
    """The layer with the residual after it, and the first half of the RMSNorm after that."""
    return fused_key(fused_key(key, last="residual"), last="rms_weight")


def after_rms_norm(key: LayerKey, epsilon: float) -> FusedKey:
    """The layer with the second half of the RMSNorm before it, so its rows come unnormalised."""
    dtype = getattr(key.workload, "quantise_from", None) or key.workload.dtype
    if dtype != "bfloat16" or getattr(key.workload, "fixed_scale", False):
        raise NoPlanError("its rows could overflow float16, or a fixed scale")
    return fused_key(key, first="rms_scale", epsilon=epsilon)


def writing_codes(key: LayerKey) -> FusedKey:
    return fused_key(key, last="to_fp8")


def reading_codes(key: LayerKey) -> FusedKey:
    """The layer with FP8 codes for its input. Its fixed scale then multiplies the sums."""
    if key.workload.dtype != "float8_e4m3fn" or not getattr(key.workload, "fixed_scale", False):
        raise NoPlanError("it does not round its input to FP8 by a fixed scale")
    return fused_key(key, first="tensor_scale", quantise_from=None, fixed_scale=False)
