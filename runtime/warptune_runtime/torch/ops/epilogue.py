"""The steps after a product that its kernel can include."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch.ops.base import LayerKey, NoPlanError, is_like, is_vector

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, x: functional.silu(gate) * x,
    "geglu": lambda gate, x: functional.gelu(gate, approximate="tanh") * x,
    "clamped_swiglu": lambda gate, x: _swish(gate.clamp(max=7)) * (x.clamp(-7, 7) + 1),
}
_UNFIT = "the steps after it have operands that its kernel cannot read"


def _swish(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x * 1.702)


class Epilogue(NamedTuple):
    """The steps, in the order in which they apply."""

    norm: tuple[Tensor, ...] = ()
    """A batch normalisation's mean, variance, weight and bias."""
    epsilon: float | None = None
    addend: Tensor | None = None
    activation: str | None = None

    def signature(self) -> Hashable:
        addend = self.addend
        return self.epsilon, addend is None or (addend.shape, addend.dtype), self.activation

    def steps(self, shape: Sequence[int], size_axes: int, x: Tensor) -> list[str]:
        """The names of the steps, for a result of this shape whose first `size_axes` make up its size.

        An addend may be broadcast along those axes, as one kernel has to serve the sizes at which it is
        broadcast and those at which it is not.
        """
        steps = []
        if self.norm:
            if size_axes != 1 or not all(is_vector(each, shape[1], x) for each in self.norm):
                raise NoPlanError(_UNFIT)
            steps.append("batch_norm")
        if (addend := self.addend) is not None:
            if not isinstance(addend, Tensor) or not is_like(addend, x) or addend.dim() != len(shape):
                raise NoPlanError(_UNFIT)
            for axis, (given, wanted) in enumerate(zip(addend.shape, shape, strict=True)):
                if not ((axis < size_axes and given == 1) or given == wanted):
                    raise NoPlanError(_UNFIT)
            steps.append("residual")
        return [*steps, self.activation] if self.activation else steps

    def fixed_epsilon(self) -> float | None:
        """A key holds its value, so a compiler has to guard on it."""
        return None if self.epsilon is None else float(self.epsilon)

    def on_pytorch(self, out: Tensor) -> Tensor:
        if self.norm:
            out = functional.batch_norm(out, *self.norm[:2], *self.norm[2:], eps=self.epsilon or 0)  # type: ignore[misc, arg-type]
        if self.addend is not None:
            out = out + self.addend
        return ACTIVATIONS[self.activation](out) if self.activation else out


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class EpilogueKey(LayerKey):
    """The key of a layer that may have an epilogue. Its inputs lack a normalisation's epsilon."""

    epsilon: float | None = None

    def constants(self, device: torch.device) -> Tensor | None:
        if self.epsilon is None:
            return None
        return torch.tensor([self.epsilon], dtype=torch.float32, device=device)

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: Tensor | None) -> Sequence[Tensor]:
        if constants is None:
            return inputs
        at = len(inputs) - ("residual" in self.workload.steps)
        return [*inputs[:at], constants, *inputs[at:]]

    def epilogue_of(self, inputs: Sequence[Tensor]) -> Epilogue:
        """The epilogue whose operands are the last of these inputs."""
        steps, rest = self.workload.steps, list(inputs)
        addend = rest.pop() if "residual" in steps else None
        norm = tuple(rest[-4:]) if "batch_norm" in steps else ()
        return Epilogue(
            norm, self.epsilon, addend, next((step for step in steps if step in ACTIVATIONS), None)
        )
