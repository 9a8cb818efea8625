"""The custom ops that stand for a kernel's call wherever PyTorch traces, and the names that they take.

A route's name spells out its key, so an exported program finds its kernels in any pack that has them.
"""

import base64
import dataclasses
import functools
import hashlib
import importlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from warptune_runtime.errors import ArgumentError
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.launcher import Callee, Launcher
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.ops.attention import AttentionKey
from warptune_runtime.torch.ops.base import LayerKey, Product
from warptune_runtime.torch.ops.conv import ConvKey, channels_last_format
from warptune_runtime.torch.ops.conv_backward import ConvWgradKey
from warptune_runtime.torch.ops.conv_transpose import ConvDgradKey
from warptune_runtime.torch.ops.linear import LinearKey
from warptune_runtime.torch.ops.linear_backward import LinearWgradKey
from warptune_runtime.torch.ops.moe import MoeKey
from warptune_schemas.workload import Workload

KEYS: dict[str, type[LayerKey]] = {
    "matmul": LinearKey,
    "conv2d": ConvKey,
    "conv3d": ConvKey,
    "conv2d_dgrad": ConvDgradKey,
    "conv2d_wgrad": ConvWgradKey,
    "moe": MoeKey,
    "attention": AttentionKey,
}
"""By the op of the workload."""

_callees: dict[str, Callee] = {}
_finders: list[Callable[[str, torch.device], Route | None]] = []

# Not `torch.library.custom_op`, whose wrappers cost more host time than many a kernel takes.
_library = torch.library.Library("warptune", "DEF")
_library.define("run(str kernel, Tensor[] inputs) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.define(
    "convolve(str kernel, Tensor[] inputs, bool is_planar) -> Tensor", tags=[torch.Tag.flexible_layout]
)
_library.define(
    "run_fused(str kernel, Tensor[] inputs, bool? is_planar) -> Tensor[]", tags=[torch.Tag.flexible_layout]
)
_library.define(
    "run_cached(str kernel, Tensor[] inputs, Tensor(a!) keys, Tensor(b!) values) -> (Tensor, Tensor)",
    tags=[torch.Tag.flexible_layout],
)
_library.define("run_into(str kernel, Tensor[] inputs, Tensor(a!)[] further) -> Tensor")
_library.define("no_gradient(Tensor gradient, Tensor like) -> Tensor")
# Has Inductor write a tensor to memory once, instead of recomputing it at each use.
_library.define("stored(Tensor tensor) -> Tensor", tags=[torch.Tag.flexible_layout])


@functools.cache
def code_version() -> str:
    """A checksum of this package's code, which PyTorch's compile caches cannot see."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def key_class(workload: Workload) -> type[LayerKey]:
    return LinearWgradKey if getattr(workload, "a_layout", None) == "km" else KEYS[workload.op]


def encode_key(key: LayerKey) -> str:
    fields = {field.name: getattr(key, field.name) for field in dataclasses.fields(key)[1:]}
    given = {"workload": key.workload.model_dump(mode="json"), **fields}
    return base64.urlsafe_b64encode(json.dumps(given, separators=(",", ":")).encode()).decode()


def decode_key(text: str) -> LayerKey:
    """Raises ValueError or LookupError for any other text."""
    fields = json.loads(base64.urlsafe_b64decode(text))
    return TypeAdapter(KEYS[fields["workload"]["op"]]).validate_python(fields)


def name_of(route: Route, owner: str) -> str:
    """Register the route for the life of the process. A program's second start gives it the same name.

    `owner` tells apart the models that share a kernel, as each counts its own calls.
    """
    kernels = [choice.kernel.record.id for choice in route.choices]
    build = hashlib.sha256(
        repr((owner, route.device, kernels, route.workspace_bytes, code_version())).encode()
    )
    _callees[name := f"{encode_key(route.key)}.{build.hexdigest()[:12]}"] = route
    return name


def add_finder(finder: Callable[[str, torch.device], Route | None]) -> None:
    """Let programs that another process traced look up their routes. The latest finder is asked first."""
    _finders.insert(0, finder)


def callee_named(name: str, device: torch.device) -> Callee:
    if callee := _callees.get(name) or next(filter(None, (find(name, device) for find in _finders)), None):
        return callee
    raise ArgumentError(
        f"a kernel is not loaded for {device}: before running an exported program, pass its model's "
        "pack to warptune_runtime.torch.load_kernels, or its kernel to as_op"
    )


def _new_output(callee: Callee, first: Tensor) -> Tensor:
    return first.new_empty(callee.out_shape(first.shape), dtype=getattr(torch, callee.output.dtype))


def run_op(name: str, inputs: Sequence[Tensor]) -> Tensor:
    callee = callee_named(name, inputs[0].device)
    out = _new_output(callee, inputs[0])
    # torch.compile's CUDA graphs forbid an allocation that outlives the call, as a kept workspace does.
    callee.launch(inputs, out, out.new_empty(max(1, callee.workspace_bytes), dtype=torch.uint8))
    return out


def _trace(name: str, inputs: Sequence[Tensor]) -> Tensor:
    publish(name, callee := callee_named(name, inputs[0].device))
    return _new_output(callee, inputs[0])


def publish(name: str, callee: Callee) -> None:
    """Let Inductor's code call it directly, whether that code is new or comes from a cache."""
    # Inductor takes seconds to import, which only a program that traces should pay.
    with private.without_dispatch_modes():
        importlib.import_module("warptune_runtime.torch.passes.lowering").publish(name, callee)


def published_name(route: Route, table_name: str) -> str:
    """The name by which a graph calls the route."""
    publish(name := name_of(route, table_name), route)
    return name


def route_named(name: str, device: torch.device) -> Route:
    route = callee_named(name, device)
    assert isinstance(route, Route)
    return route


def _convolve(name: str, inputs: Sequence[Tensor], is_planar: bool) -> Tensor:
    """A channels-last kernel, on operands whose axes are in PyTorch's order."""
    operands = [each.movedim(1, -1) if each.dim() > 3 else each for each in inputs]
    out: Tensor = torch.ops.warptune.run.default(name, operands).movedim(-1, 1)
    return out.clone(memory_format=torch.contiguous_format if is_planar else channels_last_format(out))


def _run_fused(name: str, inputs: Sequence[Tensor], is_planar: bool | None) -> list[Tensor]:
    """`run`, or with `is_planar`, `convolve`. The kernel's further outputs follow the result."""
    first = inputs[0]
    further = [
        first.new_empty(each.shape_at(first.shape[0]), dtype=getattr(torch, each.dtype))
        for each in callee_named(name, first.device).further_outputs
    ]
    if is_planar is None:
        return [torch.ops.warptune.run.default(name, [*inputs, *further]), *further]
    return [_convolve(name, [*inputs, *further], is_planar), *further]


def _run_cached(name: str, inputs: Sequence[Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """`run` for a joined q, k and v that writes to the caches. The rotated queries follow the result."""
    shape = callee_named(name, keys.device).further_outputs[0].shape_at(len(keys))
    queries = keys.new_empty(shape)
    return torch.ops.warptune.run.default(name, [*inputs, queries, keys, values]), queries


def _run_into(name: str, inputs: Sequence[Tensor], further: Sequence[Tensor]) -> Tensor:
    """`run` with further outputs that the caller made. A compiler must know that they are written."""
    out: Tensor = torch.ops.warptune.run.default(name, [*inputs, *further])
    return out


def _refuse_gradient(*_: object) -> None:
    raise RuntimeError(
        "a warptune kernel has no gradient; call it under torch.no_grad(), or detach its result"
    )


class _WithoutGradient(torch.autograd.Function):
    """Its backward pass raises when it runs, and not when a compiler traces it."""

    @staticmethod
    def forward(context: Any, op: Callable[[list[Tensor]], Tensor], *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return op(list(inputs))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[torch.ops.warptune.no_gradient(gradients[0], like) for like in context.saved_tensors]


def _under_autograd(op: private.OpOverload, keys: Any, name: str, inputs: list[Tensor], *rest: Any) -> Any:
    """An exported program calls the op itself, and PyTorch would only warn of its missing gradient."""
    if private.forward_ad_active():
        _refuse_gradient()
    if torch.is_grad_enabled() and private.any_requires_grad(inputs):
        return _WithoutGradient.apply(lambda tensors: op(name, tensors, *rest), *inputs)
    return private.run_below_autograd(op, keys, name, inputs, *rest)


for _name, _real, _fake in (
    ("run", run_op, _trace),
    ("convolve", _convolve, _convolve),
    ("run_into", _run_into, _run_into),
):
    _op = getattr(torch.ops.warptune, _name).default
    _library.impl(_op, _real, "CompositeExplicitAutograd")
    _library.impl(_op, functools.partial(_under_autograd, _op), "Autograd", with_keyset=True)
    torch.library.register_fake(_op, _fake, lib=_library)
for _name, _composite in (("run_fused", _run_fused), ("run_cached", _run_cached)):
    _library.impl(_name, _composite, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warptune::{_name}", _composite, lib=_library)
_library.impl("stored", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("warptune::stored", torch.empty_like, lib=_library)
_library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("warptune::no_gradient", lambda _, like: torch.empty_like(like), lib=_library)


class OpRunner:
    """Runs a plan as a call of the op."""

    def __init__(self, key: LayerKey, name: str) -> None:
        self._key = key
        self.op_name: str | None = name

    def dense(self, tensor: Tensor) -> Tensor:
        return tensor

    rows = dense

    def __call__(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        out: Tensor = torch.ops.warptune.run.default(self.op_name, list(self._key.flatten(inputs)))
        return out.view(shape)

    def convolve(self, inputs: Sequence[Tensor], is_planar: bool) -> Tensor:
        out: Tensor = torch.ops.warptune.convolve(self.op_name, inputs, is_planar)
        return out


class FusedRunner(OpRunner):
    """Runs a plain layer's plan on a kernel with more steps, whose operands go around the layer's own."""

    def __init__(
        self, key: LayerKey, name: str, before: Sequence[Tensor], after: Sequence[Tensor],
        caches: Sequence[Tensor], rows: Sequence[Tensor],
    ) -> None:  # fmt: skip
        super().__init__(key, name)
        self._before, self._after, self._caches, self._rows = before, after, caches, rows
        self.further: list[Tensor] = []
        """The further outputs that it made, once it has run."""

    def _run(self, inputs: Sequence[Tensor], is_planar: bool | None) -> Tensor:
        at = self._key.first_step_operand
        operands = [*inputs[:at], *self._before, *inputs[at:], *self._after]
        if self._caches:
            results = torch.ops.warptune.run_cached.default(self.op_name, operands, *self._caches)
        else:
            results = torch.ops.warptune.run_fused.default(self.op_name, operands, is_planar)
        out: Tensor = results[0]
        self.further = list(results[1:])
        return out

    def __call__(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        out = self._run(self._key.flatten([*self._rows, *inputs[len(self._rows) :]]), None)
        self.further = [each.view(shape) if each.shape == out.shape else each for each in self.further]
        return out.view(shape)

    def convolve(self, inputs: Sequence[Tensor], is_planar: bool) -> Tensor:
        return self._run(inputs, is_planar)


def run_named(product: Product, name: str) -> Tensor:
    """Run a product as a call of the op, on the route of this name."""
    route = callee_named(name, product.x.device)
    assert isinstance(route, Route)
    [plan] = [plan for plan in product.plans() if plan.key == route.key]
    return plan.run(product, OpRunner(plan.key, name))


def as_op(kernel: Kernel) -> Callable[..., Tensor]:
    """The kernel as a function of tensors that `torch.compile` can trace. Differentiating it raises."""
    _callees.setdefault(name := kernel.record.id, Launcher(kernel.open()))
    read = kernel.workload.further_places.start

    def call(*inputs: Tensor) -> Tensor:
        if private.forward_ad_active():
            _refuse_gradient()
        if further := list(inputs[read:]):
            out: Tensor = torch.ops.warptune.run_into(name, list(inputs[:read]), further)
        else:
            out = torch.ops.warptune.run(name, list(inputs))
        return out

    return call
