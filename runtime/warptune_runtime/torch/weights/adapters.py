"""Refuses a peft adapter for quantised experts, which peft would leave out with only a warning."""

from torch import nn

from warptune_runtime.errors import ArgumentError
from warptune_runtime.torch.weights.experts import QuantisedExperts

_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class _AdapterCheck:
    """A hook before a layer of experts. peft tells a layer nothing, so it reads the model's own settings."""

    def __init__(self, model: nn.Module, layers: list[str]) -> None:
        self.model = model
        self.stacks = [f".{layer}.{stack}" for layer in layers for stack in _STACKS]

    def __call__(self, *_: object) -> None:
        for name, config in getattr(self.model, "peft_config", {}).items():
            for target in getattr(config, "target_parameters", None) or ():
                if any(stack.endswith(f".{target}") for stack in self.stacks):
                    raise ArgumentError(
                        f"the adapter {name!r} changes {target} of the experts, which are quantised and take "
                        "no adapter; target only linear layers, or merge it before quantising"
                    )


def refuse_adapters_of_experts(model: nn.Module) -> None:
    """Makes a call of the model raise for as long as it has such an adapter."""
    layers = [name for name, part in model.named_modules() if isinstance(part, QuantisedExperts)]
    if layers:
        model.get_submodule(layers[0]).register_forward_pre_hook(_AdapterCheck(model, layers))
