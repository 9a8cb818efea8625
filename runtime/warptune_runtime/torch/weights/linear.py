"""Layers that hold prepared weights and nothing else, so that only their kernels can run them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from warptune_runtime.errors import ArgumentError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.marker import NO_TABLE, marked
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.ops.base import LayerKey, workload_of
from warptune_runtime.torch.ops.functions import OWN_LAYERS
from warptune_runtime.torch.ops.linear import LinearKey
from warptune_runtime.torch.weights.matrix import QuantisedWeights

_NO_MATRIX = "a quantised layer holds no weight matrix"


class _NoMatrixError(ArgumentError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` still works on a weight."""


class _Weight(NamedTuple):
    """What models ask of a layer's weight in order to convert its input."""

    shape: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def __torch_function__(cls, func: Callable[..., object], *_: object) -> None:
        raise ArgumentError(f"{_NO_MATRIX} to pass to {func.__name__}")

    def __getattr__(self, name: str) -> Any:
        raise _NoMatrixError(
            f"{_NO_MATRIX}, so there is no weight.{name}. An adapter cannot be merged into it or read it: "
            "use a plain LoRA adapter, and leave it unmerged"
        )


class QuantisedLayer(nn.Module):
    """It runs once its model has kernels, and stays on the device of its buffer `prepared`."""

    ATTACHED = ("table", "_table_name", "_name")
    """The attributes that `attach` sets."""
    prepared: Tensor

    def __init__(self, fields: dict[str, Any], dtype: torch.dtype) -> None:
        """`fields` are its workload's but for m."""
        nn.Module.__init__(self)  # `nn.Linear` would allocate a weight.
        self.fields, self.dtype = fields, dtype
        self.attach(None, "")
        self.eval()

    def attach(self, table: KernelTable | None, name: str) -> None:
        self.table, self._name = table, name
        # Dynamo would guard on the table's identity, in Python, at each call.
        self._table_name, self._format = table.name if table else NO_TABLE, json.dumps(self.fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.attach(self.table, self._name)

    def key(self) -> LayerKey:
        raise NotImplementedError

    def _checked(self, x: Tensor, features: int) -> Tensor:
        if x.dtype != self.dtype:
            if not torch.is_autocast_enabled(x.device.type):
                raise ArgumentError(f"this quantised layer was loaded for {self.dtype}, not {x.dtype}")
            x = x.to(self.dtype)
        if x.dim() == 0 or x.shape[-1] != features:
            raise ArgumentError(f"this layer takes {features} features, not shape {list(x.shape)}")
        return x

    def _run(self, function: str, *args: Any) -> Tensor:
        """`function` is one of `OWN_LAYERS`."""
        if private.is_compiler_at_work() or self.table is None:
            out: object = marked(self._table_name, function, *args)
        else:
            out = self.table.run(OWN_LAYERS[function](*args), self._name)
        assert isinstance(out, Tensor)
        return out

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The kernel fixes every dtype, so `half()` and its like may only move the tensors."""
        device = function(self.prepared.new_empty(0)).device
        super()._apply(lambda tensor: tensor.to(device), recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.fields.items() if value and name != "op")


def linear_operands(
    weights: QuantisedWeights, bias: Tensor | None, dtype: torch.dtype
) -> tuple[dict[str, Any], dict[str, Tensor | None]]:
    """The fields of the layer's workload but m, and its operands by name, in the kernel's order.

    Raises `ValueError` for weights that no kernel takes.
    """
    (n, k), factor = weights.codes.shape, weights.output_scales()
    scale = "scale" if weights.in_rows else "tensor_scale"
    steps = [scale] * (factor is not None) + ["bias"] * (bias is not None)
    return {"op": "matmul", "n": n, "k": k, **weights.fields(dtype), "epilogue": steps}, {
        "prepared": weights.prepared(dtype),
        "block_scales": weights.block_scales(),
        "input_scale": weights.input_scale,
        scale: None if factor is None else factor.to(weights.codes.device).float().flatten(),
        "bias": None if bias is None else weights.held_bias(bias, dtype),
    }


class QuantisedLinear(QuantisedLayer, nn.Linear):
    """`x @ weight.T + bias`. It is an `nn.Linear` because peft wraps only the classes that it knows."""

    def __init__(self, weights: QuantisedWeights, bias: Tensor | None, dtype: torch.dtype) -> None:
        """Raises `ValueError` for weights that no kernel takes."""
        fields, operands = linear_operands(weights, bias, dtype)
        self._hold(fields, operands | {"order": weights.order}, dtype)

    @classmethod
    def of_operands(cls, fields: dict[str, Any], operands: dict[str, Tensor], dtype: torch.dtype) -> Self:
        """A layer that holds these arguments of its workload, by their names there."""
        layer = cls.__new__(cls)
        layer._hold(
            {"epilogue": []} | fields,
            {"prepared" if name == "b" else name: each for name, each in operands.items()},
            dtype,
        )
        return layer

    def _hold(self, fields: dict[str, Any], tensors: dict[str, Tensor | None], dtype: torch.dtype) -> None:
        super().__init__(fields, dtype)
        self.out_features, self.in_features = fields["n"], fields["k"]
        for name, tensor in ({"bias": None, "order": None} | tensors).items():
            self.register_buffer(name, tensor)
        self._scales = [name for name in tensors if "scale" in name and tensors[name] is not None]

    @property
    def weight(self) -> _Weight:  # type: ignore[override]
        return _Weight((self.out_features, self.in_features), self.dtype, self.prepared.device)

    def key(self) -> LayerKey:
        return LinearKey(workload_of(**self.fields, m=1), is_required=True)

    def forward(self, input: Tensor) -> Tensor:
        own, x = private.buffers_of(self), self._checked(input, self.in_features)
        if own["order"] is not None:
            x = x.index_select(-1, own["order"])
        scales = [own[name] for name in self._scales]
        return self._run("quantised_linear", x, self._format, own["prepared"], own["bias"], *scales)


def quantised_layers(model: nn.Module) -> dict[str, QuantisedLayer]:
    return {name or "model": part for name, part in model.named_modules() if isinstance(part, QuantisedLayer)}
