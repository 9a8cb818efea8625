"""The patch of the commonest layers. An eager model waits for the host, so a repeated call does little."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Miss
from warptune_runtime.torch.dispatch.obstacles import PLAIN
from warptune_runtime.torch.dispatch.route import SLOWER, EagerRunner
from warptune_runtime.torch.dispatch.table import KernelTable, miss_for
from warptune_runtime.torch.frontends.patches import Patch
from warptune_runtime.torch.ops.base import Call, NoPlanError
from warptune_runtime.torch.ops.conv import Conv
from warptune_runtime.torch.ops.linear import Linear, LinearPlan
from warptune_runtime.torch.weights import torchao

_ABSENT = object()
_MAX_OUTCOMES = 512


def _read_linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Call | None:
    return Linear(x, (weight,), (bias,)) if type(functional.linear) is types.BuiltinFunctionType else None


def _read_transposed_linear(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Call | None:
    return Linear(x, (weight,), (bias,), True)


def _read_conv2d(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Call | None:
    is_stock = private.has_stock_convolution(layer) and type(functional.conv2d) is types.BuiltinFunctionType
    if not is_stock or layer.padding_mode != "zeros":
        return None
    return Conv(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


_READERS = {
    "torch.nn.modules.linear.Linear.forward": _read_linear,
    "transformers.pytorch_utils.Conv1D.forward": _read_transposed_linear,
    "torch.nn.modules.conv.Conv2d.forward": _read_conv2d,
}
"""By the name of a class's `forward`, what makes its call from a layer, its input, weight and bias."""


@functools.cache
def _reader_of(forward: Any) -> Callable[..., Call | None] | None:
    """The function's code tells, as a wrapper copies its name."""
    is_function = isinstance(forward, types.FunctionType)
    return (
        _READERS.get(f"{forward.__globals__['__name__']}.{forward.__code__.co_qualname}")
        if is_function
        else None
    )


class _Outcome(NamedTuple):
    """What became of a linear layer's call."""

    runner: EagerRunner | None
    shape: tuple[int, ...]
    miss: Miss | None


class LayerPatch(Patch):
    """Goes straight to the table, as the way through the dispatcher would double a call's host time."""

    def __init__(self, table: KernelTable, name: str, custom: Callable[..., Any] | None) -> None:
        super().__init__(table, name, custom)
        self._prepared = torchao.PreparedWeight()
        self._outcomes: dict[tuple[object, ...], _Outcome] = {}

    @staticmethod
    def takes(module: nn.Module) -> bool:
        return _reader_of(type(module).forward) is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outcomes": {}}

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if len(args) != 1 or type(x := args[0]) is not Tensor or x.is_nested or module.training:
            return super().run(module, args, kwargs)
        own, forward = private.parameters_of(module), type(module).forward
        weight: Any = own.get("weight")
        bias: Any = own.get("bias", _ABSENT)
        kind = x.shape, x.dtype, type(weight), type(bias), forward, functional.linear
        if outcome := self._outcomes.get(kind):
            runner, shape, miss = outcome
            if miss and not private.autocast_enabled():
                self.table.coverage.miss(self.name, miss)
                if _reader_of(forward) is _read_linear:
                    return private.without_interception(functional.linear, x, weight, bias)
                return private.without_interception(forward, module, x)
            if runner and private.is_undisturbed(x, weight, bias):
                out = runner.launch((x, weight) if bias is None else (x, weight, bias), shape)
                if out is not None:
                    return out
        read = _reader_of(forward)
        if read is None or type(bias) not in PLAIN or private.function_mode_enabled():
            return super().run(module, args, kwargs)
        if read is _read_linear and torchao.is_torchao(weight):
            out = self._run_torchao(x, weight, bias)
        elif weight is not None and type(weight) in PLAIN and (call := read(module, x, weight, bias)):
            out = self._run(call, kind)
        else:
            return super().run(module, args, kwargs)
        return private.without_interception(forward, module, x) if out is None else out

    @private.never_compiled
    def _run(self, call: Call, kind: tuple[object, ...]) -> Tensor | None:
        self._outcomes.pop(kind, None)
        if len(self._outcomes) >= _MAX_OUTCOMES:
            self._outcomes.clear()
        out = self.table.run(call, self.name)
        # Whether float32 may be rounded can change between calls.
        if (
            isinstance(call, Linear)
            and call.x.dtype != torch.float32
            and private.is_undisturbed(*call.tensors())
        ):
            match self.table.outcome_of(call):
                case Miss(reason) as miss if reason == SLOWER:
                    self._outcomes[kind] = _Outcome(None, (), miss)
                case (LinearPlan(transposes_weight=False) as plan, runner):
                    self._outcomes[kind] = _Outcome(runner, plan.shape, None)
        return out if isinstance(out, Tensor) else None

    @private.never_compiled
    def _run_torchao(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        try:
            out = self.table.run(self._prepared.call(x, weight, bias), self.name)
        except NoPlanError as error:
            out = self.table.refuse(self.name, miss_for(error))
        return out if isinstance(out, Tensor) else None
