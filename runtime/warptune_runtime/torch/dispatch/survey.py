"""What a model's layers ask of a table's sources."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from warptune_runtime.torch.dispatch.coverage import Place, names_of
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Request
from warptune_runtime.torch.ops.base import Call, LayerKey, Plan, Product, example_of


class Need(NamedTuple):
    """One layer's use of a kernel."""

    layer: str
    key: LayerKey
    device: torch.device
    size: int


@dataclass
class Survey:
    """What the layers ask for while a model runs, in order of calling."""

    requests: dict[tuple[LayerKey, torch.device], Request] = field(default_factory=dict)
    layers: dict[Need | Decision, None] = field(default_factory=dict)
    """A `Decision` is for a layer that no kernel can serve."""
    _first_images: dict[tuple[LayerKey, str], LayerKey] = field(default_factory=dict)

    def request(self, call: Product, plan: Plan, is_exact: bool = False, caller: str | None = None) -> None:
        device, is_exact = call.x.device, is_exact or plan.key.is_size_fixed
        request = self.requests.setdefault((plan.key, device), Request(plan.key, device, set(), is_exact))
        request.sizes.add(example_of(plan.size))
        request.rival = request.rival or plan.rival(call)
        if caller:
            request.callers[caller] = 1

    def note(self, call: Call, plan: Plan, layer: Place) -> None:
        """A fused call also asks for its products alone, which serve once a hook or an adapter is added."""
        for name in names_of(layer):
            self.layers[Need(name, plan.key, call.x.device, example_of(plan.size))] = None
        self.request(call, plan, caller="+".join(names_of(layer)))
        for part in call.unfused():
            self.request(part, part.plans()[0])
        if wider := plan.key.for_any_size():
            self._request_any_size(wider, call, plan, "+".join(names_of(layer)))

    def _request_any_size(self, key: LayerKey, call: Call, plan: Plan, caller: str) -> None:
        """The kernel is a spare, unless one layer has been called with several sizes of image."""
        device = call.x.device
        request = self.requests.setdefault((key, device), Request(key, device, is_spare=True))
        request.sizes.add(example_of(plan.size) * key.workload.size_of(plan.key.workload))
        if self._first_images.setdefault((key, caller), plan.key) != plan.key:
            request.is_spare, request.callers[caller] = False, 1

    def include(self, other: "Survey") -> None:
        """Take on another survey's requests, and none of its layers."""
        for place, request in other.requests.items():
            self.requests.setdefault(place, replace(request, callers=Counter())).sizes.update(request.sizes)

    def drop(self, kind: type[LayerKey]) -> list[Need]:
        """Withdraw the requests with this kind of key, and return the uses that they were for."""
        needs = [each for each in self.layers if isinstance(each, Need) and isinstance(each.key, kind)]
        for need in needs:
            del self.layers[need]
        self.requests = {
            place: each for place, each in self.requests.items() if not isinstance(place[0], kind)
        }
        return needs

    def refuse(self, layer: Place, reason: str) -> None:
        self.layers |= dict.fromkeys(Decision(name, None, False, reason) for name in names_of(layer))
