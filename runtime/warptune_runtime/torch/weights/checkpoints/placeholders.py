"""Stand-ins for the quantised layers while transformers loads the rest. Faults are `ValueError`s."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from warptune_runtime.torch.weights.checkpoints import experts
from warptune_runtime.torch.weights.checkpoints.formats import SCALAR, Format
from warptune_runtime.torch.weights.checkpoints.modules import ExpertLayer
from warptune_runtime.torch.weights.checkpoints.names import Part
from warptune_runtime.torch.weights.checkpoints.reader import Reader
from warptune_runtime.torch.weights.checkpoints.stored import Stored
from warptune_runtime.torch.weights.experts import Projection, QuantisedExperts
from warptune_runtime.torch.weights.linear import QuantisedLinear


class Placeholder(nn.Module):  # type: ignore[misc, unused-ignore]
    marker: torch.Tensor
    """Stands for the layer's bytes while a `device_map` is planned, and then lands on the layer's device."""

    def __init__(self) -> None:
        super().__init__()
        self.nbytes = 0
        self.register_buffer("marker", torch.empty(1, dtype=torch.uint8, device="meta"), persistent=False)


class PendingLinear(Placeholder):
    def __init__(self, layer: nn.Module, stored: Stored, form: Format) -> None:
        super().__init__()
        kind = type(layer)
        if kind.forward not in (nn.Linear.forward, Conv1D.forward) and kind.__name__ != "FalconLinear":
            raise ValueError(f"a quantised {kind.__name__} is not supported")
        # Some models initialise their children's weights by name. These are on the meta device.
        self.weight = layer.get_parameter("weight").data
        self.bias = None if layer.bias is None else layer.get_parameter("bias").data
        self.n, self.k = self.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        self.stored, self.format, self.nbytes = stored, form, stored.nbytes

    def load(self, reader: Reader) -> nn.Module:
        tensors = self.stored.read(self.marker.device)
        weights, bias = reader.read(self.format, tensors, self.n, self.k, self.bias is not None)
        del tensors  # The packed codes need not outlive the unpacked ones.
        return QuantisedLinear(weights, bias, reader.dtype)


class PendingRouter(Placeholder):
    """A child of a router, which multiplies by its own weight and so gets that back in floating point."""

    def __init__(self, router: nn.Module, stored: Stored, form: Format) -> None:
        super().__init__()
        weight = router.get_parameter("weight").data
        del router.weight
        router.weight = weight  # As no parameter, it is not loaded, and stays on the meta device.
        self.stored, self.format, self.nbytes = stored, form, weight.nbytes
        (self.n, self.k), self.dtype = weight.shape, weight.dtype

    def load(self, reader: Reader) -> torch.Tensor:
        tensors = self.stored.read(self.marker.device)
        weights, bias = reader.read(self.format, tensors, self.n, self.k, has_bias=False)
        if bias is not None:
            raise ValueError("its bias is not supported")
        if not (weight := weights.dequantised().to(self.dtype)).isfinite().all():
            raise ValueError(f"one of its weights is not finite in {self.dtype}")
        return weight


class PendingExperts(Placeholder):
    def __init__(self, layer: ExpertLayer) -> None:
        super().__init__()
        self.layer = layer
        self.parts: dict[Part, tuple[Stored, Format]] = {}

    def add(self, part: Part, stored: Stored, form: Format) -> None:
        self.parts[part] = stored, form
        self.nbytes += stored.nbytes

    def load(self, reader: Reader) -> nn.Module:
        layer = self.layer
        return QuantisedExperts(
            self._experts(reader), layer.experts, layer.top_k, layer.gate or "relu2", reader.dtype
        )

    def _experts(self, reader: Reader) -> Iterator[tuple[Projection, Projection]]:
        """Yields each expert's `gate_up` and `down`. Only one expert is unpacked at a time."""
        layer, is_stacked = self.layer, any(part.expert is None for part in self.parts)
        names = (
            ["up", "down"]
            if layer.gate is None
            else ["gate_up", "down"]
            if is_stacked
            else ["gate", "up", "down"]
        )
        self._check_parts(
            {Part(name, None if is_stacked else at) for name in names for at in range(layer.experts)}
        )
        common = experts.Common.of(
            {(reader.as_run(form), self._sizes(name)[1]) for (name, _), (_, form) in self.parts.items()}
        )
        is_kn = is_stacked and self._is_kn()
        for at in range(layer.experts):
            read = [self._read(reader, Part(name, None if is_stacked else at), at, is_kn) for name in names]
            *inputs, down = (Projection(common.restate(weights), bias) for weights, bias in read)
            if layer.gate is None:
                yield experts.ungated(inputs[0], down)
            else:
                gate, up = experts.halves(inputs[0], layer.is_interleaved) if is_stacked else inputs
                yield experts.joined(gate, up, down)

    def _check_parts(self, wanted: set[Part]) -> None:
        for name, at in sorted(wanted - self.parts.keys()):
            which = name if at is None else f"expert {at}, {name}"
            raise ValueError(f"{which}: it is missing, or is not quantised as the others are")
        for part in self.parts.keys() - wanted:
            prefix = self.parts[part][0].prefix
            raise ValueError(
                f"{prefix} is no part of the {self.layer.experts} experts that the config implies"
            )

    def _sizes(self, projection: str) -> tuple[int, int]:
        """Returns its n and k."""
        hidden, intermediate = self.layer.hidden, self.layer.intermediate
        if projection == "down":
            return hidden, intermediate
        return intermediate * (2 if projection == "gate_up" else 1), hidden

    def _is_kn(self) -> bool:
        """Whether the stacks are [expert, k, n], as Llama 4's and Qwen3-VL's are. Only their shapes tell."""
        fits = {}
        for (name, _), (stored, form) in self.parts.items():
            spec, codes = form.tensors(*self._sizes(name)).get("weight"), stored.places.get("weight")
            if spec and codes:
                fits[name] = codes.shape[1:] in spec.shapes, codes.shape[:0:-1] in spec.shapes
        if all(as_it_is for as_it_is, _ in fits.values()) or not all(turned for _, turned in fits.values()):
            return False
        # transformers would transpose only the other stack of such a model, so a file may hold either.
        if not self.layer.is_transposed and (square := [name for name in fits if fits[name][0]]):
            raise ValueError(f"its {square[0]} is square, so nothing tells whether it is transposed too")
        return True

    def _read(self, reader: Reader, part: Part, at: int, is_kn: bool) -> Projection:
        stored, form = self.parts[part]
        places = dict(stored.places)
        for name, place in stored.places.items() if part.expert is None else ():
            if place.shape[:1] == (self.layer.experts,):
                places[name] = place.at(at)
            elif place.shape not in SCALAR:
                raise ValueError(
                    f"its tensors are not stacks of the {self.layer.experts} experts that the config implies"
                )
        tensors = {name: place.read(self.marker.device) for name, place in places.items()}
        if is_kn:
            tensors = {name: each.T if each.dim() == 2 else each for name, each in tensors.items()}
        try:
            return reader.read(form, tensors, *self._sizes(part.projection), self.layer.has_bias)
        except ValueError as error:
            raise ValueError(f"expert {at}, {part.projection}: {error}") from None
