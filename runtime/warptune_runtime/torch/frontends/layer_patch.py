"""The patch of the commonest layers. An eager model waits for the host, so a call does little."""

import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.obstacles import PLAIN
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for
from warptune_runtime.torch.frontends.patches import Patch
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.weights import torchao

_ABSENT = object()
_READERS = ("weight", "bias", "__getattr__", "__getattribute__")


class LayerPatch(Patch):
    """Goes straight to the table, as the way through the dispatcher would double a call's host time."""

    def __init__(self, table: KernelTable, name: str, custom: Callable[..., Any] | None) -> None:
        super().__init__(table, name, custom)
        self._prepared = torchao.PreparedWeight()

    @staticmethod
    def takes(module: nn.Module) -> bool:
        kind: Any = type(module)
        return _shortcut_for(kind, kind.forward) is not None

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(args) == 1 and type(x := args[0]) is Tensor and not module.training:
            kind: Any = type(module)
            own, attributes = private.parameters_of(module), vars(module)
            weight, bias = own.get("weight"), own.get("bias", _ABSENT)
            if (
                (shortcut := _shortcut_for(kind, forward := kind.forward))
                and weight is not None
                and not ("weight" in attributes or "bias" in attributes)
                and type(bias) in PLAIN
                and not private.function_mode_enabled()
            ):
                out = shortcut(self, module, x, weight, bias)
                if type(out) is Miss:
                    return private.without_interception(forward, module, x)
                if out is not None:
                    return out
        return super().run(module, args, kwargs)

    # Each shortcut returns None if the layer's own `forward` may do something else.
    def linear(
        self, layer: nn.Linear, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor | Miss | None:
        if type(functional.linear) is not BuiltinFunctionType:
            return None
        if type(weight) in PLAIN:
            return self.table.run_linear(x, weight, bias, self.name)
        return self._torchao(x, weight, bias) if torchao.is_torchao(weight) and not x.is_nested else None

    def transposed_linear(self, layer: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor | Miss | None:
        return self.table.run_linear(x, weight, bias, self.name, True) if type(weight) in PLAIN else None

    def conv2d(
        self, layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor | Miss | None:
        is_stock = private.has_stock_convolution(layer) and type(functional.conv2d) is BuiltinFunctionType
        if not is_stock or layer.padding_mode != "zeros" or type(weight) not in PLAIN or x.is_nested:
            return None
        call = Conv(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        return self.table.run(call, self.name)

    @private.never_compiled
    def _torchao(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | Miss:
        try:
            return self.table.run(self._prepared.call(x, weight, bias), self.name)
        except NoPlanError as error:
            return self.table.refuse(self.name, miss_for(error))


_SHORTCUTS: dict[str, Callable[..., Tensor | Miss | None]] = {
    "torch.nn.modules.linear.Linear.forward": LayerPatch.linear,
    "transformers.pytorch_utils.Conv1D.forward": LayerPatch.transposed_linear,
    "torch.nn.modules.conv.Conv2d.forward": LayerPatch.conv2d,
}
"""By the name of a class's `forward`."""


@functools.lru_cache(256)
def _shortcut_for(kind: type[nn.Module], forward: object) -> Callable[..., Tensor | Miss | None] | None:
    """None for a class that may compute its parameters as they are read."""
    is_direct = all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in _READERS)
    if not (is_direct and isinstance(forward, FunctionType)):
        return None
    # The function's code identifies it, as a wrapper copies its name.
    return _SHORTCUTS.get(f"{forward.__globals__.get('__name__')}.{forward.__code__.co_qualname}")
