"""Finds the linear layers whose only use is a gated activation, which their kernel can include."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul


class Gate(NamedTuple):
    block: nn.Module
    activation: str
    """Its name in the block."""
    step: str

    @property
    def is_fused(self) -> bool:
        return isinstance(getattr(self.block, self.activation), _Applied)

    def remove_activation(self) -> None:
        """Call this once the layer's kernel applies it. Blocks may share the module, so it stays as it is."""
        setattr(self.block, self.activation, _Applied())


class _Applied(nn.Module):
    """Stands where an activation was, now that the layer before applies it."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def gates_of(model: nn.Module) -> Iterator[tuple[nn.Module, Gate]]:
    for block in model.modules():
        for name, child in block.named_children():
            if (step := _step_of(child)) and (layer := _sole_input(block, name)) is not None:
                yield layer, Gate(block, name, step)


def _step_of(module: Any) -> str | None:
    if type(module).__name__ == "ActAndMulQuant":
        # vLLM wraps the activations of transformers' models in this, and passes it the next layer too.
        module = module.act
    if type(module) is SiluAndMul:
        return "swiglu"
    return "geglu" if type(module) is GeluAndMul and module.approximate == "tanh" else None


def _sole_input(block: nn.Module, activation: str) -> nn.Module | None:
    """The child whose output goes to the activation and nowhere else, if each is called just once."""
    try:
        # A block may have been given a `forward` of its own, and FX would trace that of its class.
        twin = copy.copy(block)
        twin.__class__ = type("Twin", (type(block),), {"forward": block.forward.__func__})  # type: ignore[attr-defined]
        calls = list(_ChildTracer().trace(twin).find_nodes(op="call_module"))
    except Exception:  # A block that branches on its input keeps its activation.
        return None
    uses = [node for node in calls if node.target == activation]
    if len(uses) != 1 or not uses[0].all_input_nodes:
        return None
    source = output = uses[0].all_input_nodes[0]
    if source.op == "call_function" and source.args[1:] == (0,) and source.name.startswith("getitem"):
        # vLLM's layers return their output and a bias.
        source = source.all_input_nodes[0]
    others = [user for user in source.users if user not in (output, uses[0]) and user.users]
    if (
        [node for node in calls if node.target == source.target] != [source]
        or len(output.users) > 1
        or others
    ):
        return None
    return block.get_submodule(str(source.target))
