"""A layer of a traced graph with the steps after it that one kernel can absorb."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from warptune.inputs.layers import Fields, SkipError, conv_fields, float_dtype, layer, matmul_fields
from warptune.inputs.listing import Skipped
from warptune.torch.regions import LAYERS, Region
from warptune.torch.running import dtype_name, is_channels_last, version
from warptune_schemas.workload import Conv2d, Workload

_ACTIVATIONS: dict[Any, str] = {
    nn.ReLU: "relu", functional.relu: "relu", torch.relu: "relu", "relu": "relu", "relu_": "relu",
    nn.GELU: "gelu", functional.gelu: "gelu", nn.SiLU: "silu", functional.silu: "silu",
    nn.Sigmoid: "sigmoid", functional.sigmoid: "sigmoid", torch.sigmoid: "sigmoid", "sigmoid": "sigmoid",
}  # fmt: skip


class _Observer(fx.Interpreter):  # type: ignore[misc]
    """Runs a graph, and keeps each tensor's shape and strides, and which layers' inputs were overwritten."""

    def __init__(self, graph: Any) -> None:
        super().__init__(graph)
        self.shapes: dict[Any, Any] = {}
        self.devices: dict[Any, Any] = {}
        self._inputs: dict[Any, tuple[Any, int]] = {}

    def run_node(self, node: Any) -> Any:
        if type(self.module_of(node)) in LAYERS and len(node.args) == 1 and node.args[0] in self.env:
            self._inputs[node] = self.env[node.args[0]], version(self.env[node.args[0]])
        result = super().run_node(node)
        if torch.is_tensor(result) and result.layout == torch.strided:
            self.shapes[node] = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device="meta"
            )
            self.devices[node] = result.device
        return result

    def module_of(self, node: Any) -> Any:
        return self.module.get_submodule(node.target) if node.op == "call_module" else None

    def layers(self) -> list[Any]:
        return list(self._inputs)

    def input_stays(self, node: Any) -> bool:
        tensor, then = self._inputs[node]
        return not tensor.is_inference() and version(tensor) == then


class Site:
    """In order: the layer, a batch normalisation, the addition of a residual, an activation."""

    def __init__(self, region: Region, node: Any, seen: _Observer, claimed: set[Any]) -> None:
        self.region, self.nodes = region, [node]
        inner = "" if type(region.module) in LAYERS else node.target
        self.name = ".".join(filter(None, (region.name, inner))) or "model"
        self.layer = seen.module_of(node)
        self.x, self.out, self.device = seen.shapes[node.args[0]], seen.shapes[node], seen.devices[node]
        self.weight, self.bias = self.layer.weight, self.layer.bias
        self.addition: Any = None
        self.activation: str | None = None
        for absorb in (self._absorb_norm, self._absorb_addition, self._absorb_activation):
            users = list(self.nodes[-1].users)
            if len(users) == 1 and users[0] not in claimed and absorb(users[0], seen):
                self.nodes.append(users[0])
        claimed.update(self.nodes)

    def _absorb_norm(self, node: Any, seen: _Observer) -> bool:
        norm = seen.module_of(node)
        kind, axes = (nn.BatchNorm2d, 4) if type(self.layer) is nn.Conv2d else (nn.BatchNorm1d, 2)
        if type(norm) is not kind or norm.running_mean is None or self.out.dim() != axes:
            return False
        with torch.no_grad():
            scale = (norm.running_var.double() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
            centred = (0 if self.bias is None else self.bias) - norm.running_mean.double()
            bias = (centred * scale + (norm.bias if norm.affine else 0)).to(self.weight.dtype)
            weight = (self.weight * scale.view(-1, *[1] * (self.weight.dim() - 1))).to(self.weight.dtype)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            return False
        self.weight, self.bias = weight, bias
        return True

    def _absorb_addition(self, node: Any, seen: _Observer) -> bool:
        is_sum = node.op != "call_module" and node.target in (operator.add, torch.add, "add")
        if not is_sum or node.kwargs or len(node.all_input_nodes) != 2 or len(node.args) != 2:
            return False
        # The kernel then runs where the addition stood, and reads the layer's input only there.
        if not seen.input_stays(self.nodes[0]):
            return False
        tensors = [seen.shapes.get(each) for each in (*node.args, node)]
        if any(each is None or _form(each) != _form(self.out) for each in tensors):
            return False
        self.addition = node
        return True

    def _absorb_activation(self, node: Any, seen: _Observer) -> bool:
        module = seen.module_of(node)
        is_call = node.op in ("call_function", "call_method")
        name = _ACTIVATIONS.get(node.target if is_call else type(module))
        if name is None or node.args != (self.nodes[-1],) or node.kwargs.keys() - {"inplace", "approximate"}:
            return False
        is_tanh = node.kwargs.get("approximate", getattr(module, "approximate", None)) == "tanh"
        self.activation = "gelu_tanh" if is_tanh else name
        return True

    def fields(self) -> Fields:
        steps = ["bias" if self.bias is not None else None, self.addition and "residual", self.activation]
        common = {"dtype": float_dtype(dtype_name(self.x)), "epilogue": list(filter(None, steps))}
        if type(self.layer.weight) is not nn.Parameter or self.weight.dtype != self.x.dtype:
            raise SkipError("its weight is no plain tensor of its input's dtype")
        if type(self.layer) is nn.Linear:
            return matmul_fields(self.x.shape, self.weight.shape, b_is_nk=True) | common
        conv = self.layer
        left, right, top, bottom = conv._reversed_padding_repeated_twice
        if conv.padding_mode != "zeros" or left != right or top != bottom:
            raise SkipError("its padding is not zeros, equal on opposite sides")
        if self.x.dim() != 4:
            raise SkipError("its input has no batch axis")
        fields = conv_fields(
            self.x.shape, self.weight.shape, conv.stride, (top, left), conv.dilation, conv.groups
        )
        return fields | common | {"layout": "nhwc" if is_channels_last(self.x, self.out) else "nchw"}

    def swap(self, fused: "Fused") -> None:
        """Put `fused` in the place of the site's nodes."""
        module, first = self.region.graph, self.nodes[0]
        name = f"warptune_{first.name}"
        module.add_submodule(name, fused)
        residual = [node for node in self.addition.args if node not in self.nodes] if self.addition else []
        with module.graph.inserting_before(self.addition or first):
            replacement = module.graph.call_module(name, (first.args[0], *residual))
        self.nodes[-1].replace_all_uses_with(replacement)
        for node in reversed(self.nodes):
            module.graph.erase_node(node)

    def unfused(self) -> Any:
        """The site's nodes as a module of the input and any residual, as `Fused` is."""
        graph = fx.Graph()
        x = graph.placeholder("x")
        residual = graph.placeholder("residual") if self.addition else None
        copies = {self.nodes[0]: graph.node_copy(self.nodes[0], lambda _: x)}
        for node in self.nodes[1:]:
            copies[node] = graph.node_copy(node, lambda argument: copies.get(argument, residual))
        graph.output(copies[self.nodes[-1]])
        return fx.GraphModule(self.region.graph, graph)


def _form(tensor: Any) -> tuple[object, ...]:
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, strides


class Fused(nn.Module):  # type: ignore[misc]
    """One kernel, with its weights laid out as it takes them."""

    def __init__(self, site: Site, workload: Workload, kernel_id: str) -> None:
        super().__init__()
        self.kernel_id = kernel_id
        self.is_conv = isinstance(workload, Conv2d)
        self.is_channels_last = isinstance(workload, Conv2d) and workload.layout == "nhwc"
        self.out_shape = tuple(site.out.shape)
        self.register_buffer("weight", self._as_argument(site.weight.detach()).contiguous())
        self.register_buffer("bias", None if site.bias is None else site.bias.detach())

    def _as_argument(self, tensor: Any) -> Any:
        if self.is_conv:
            return tensor.permute(0, 2, 3, 1) if self.is_channels_last else tensor
        return tensor.reshape(-1, tensor.shape[-1])

    def forward(self, x: Any, residual: Any = None) -> Any:
        inputs = [self._as_argument(x), self.weight]
        if self.bias is not None:
            inputs.append(self.bias)
        if residual is not None:
            inputs.append(self._as_argument(residual))
        out = torch.ops.warptune.run(self.kernel_id, inputs)
        return out.permute(0, 3, 1, 2) if self.is_channels_last else out.view(self.out_shape)


@dataclass(frozen=True)
class Candidate:
    site: Site
    workload: Workload


def find_sites(region: Region) -> Iterator[Candidate | Skipped]:
    seen = _Observer(region.graph)
    region.call(seen.run)
    claimed: set[Any] = set()
    for node in seen.layers():
        site = Site(region, node, seen, claimed)
        found = layer(site.name, Site.fields, site)
        yield found if isinstance(found, Skipped) else Candidate(site, found[1])
