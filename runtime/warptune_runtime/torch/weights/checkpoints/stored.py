"""Where each module's tensors lie in a checkpoint's files, and one matrix read from them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from safetensors import safe_open

from warptune_runtime.torch.weights.checkpoints.unpacking import Scheme, Tensors, take
from warptune_runtime.torch.weights.experts import Projection

_STACKED = re.compile(r"(.*\.(?:gate_up|down)_proj)(_\w+)?")


@dataclass
class Stored:
    """A linear layer, or with `is_stacked` one projection of all of a layer's experts."""

    prefix: str
    is_stacked: bool
    places: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The file and the key of each tensor, by the name that it would have in a linear layer."""

    def tensors(self, device: Any) -> Tensors:
        found = {}
        for name, (path, key) in self.places.items():
            with safe_open(path, "pt") as file:
                found[name] = file.get_tensor(key).to(device)
        return found


def stored_modules(paths: Sequence[str]) -> list[Stored]:
    """A module may straddle two shards."""
    modules: dict[tuple[str, bool], dict[str, tuple[str, str]]] = defaultdict(dict)
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                prefix, _, name = key.rpartition(".")
                if stacked := _STACKED.fullmatch(key):
                    prefix, name = (
                        stacked[1],
                        "bias" if stacked[2] == "_bias" else f"weight{stacked[2] or ''}",
                    )
                modules[prefix, bool(stacked)][name] = path, key
    return [Stored(*module, places) for module, places in modules.items()]


@dataclass(frozen=True)
class Reader:
    scheme: Scheme
    dtype: Any
    device: Any
    widens: bool
    """Whether activations stay in 16 bits even where a kernel could quantise them."""

    def read(self, tensors: Tensors, n: int, k: int, has_bias: bool) -> Projection:
        """Raises `ValueError`, also for a tensor that is left over."""
        bias = take(tensors, "bias", n) if has_bias or "bias" in tensors else None
        if not has_bias and bias is not None and not bias.any():
            bias = None  # AutoGPTQ gave every layer one.
        weights = self.scheme.read(tensors, n, k)
        for name in ("k_scale", "v_scale") if self.scheme.activations else ():
            tensors.pop(name, None)
        if tensors:
            raise ValueError(f"its {', '.join(sorted(tensors))} is not supported")
        return Projection(weights.widened() if self.widens else weights, bias)
