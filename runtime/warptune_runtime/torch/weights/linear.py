"""Layers that hold prepared weights and nothing else, so that only their kernels can run them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from warptune_runtime.errors import ArgumentError
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch import gate
from warptune_runtime.torch.coverage import Tally
from warptune_runtime.torch.ops import call_op, name_of
from warptune_runtime.torch.routes import Launcher
from warptune_runtime.torch.weights.matrix import QuantisedWeights
from warptune_schemas.weights import LAYOUT_VERSION
from warptune_schemas.workload import Workload, parse_workload

SLICE_ROWS = 8
"""Slices start at multiples of this, which keeps them aligned however long a row is."""
_OPERANDS = ("prepared", "block_scales", "tensor_scale", "bias")
_autocast_enabled = torch._C._is_any_autocast_enabled


class SlicingLauncher(Launcher):
    """Takes any number of rows: those beyond the kernel's range go in further launches."""

    def __init__(self, kernel: Kernel, tally: Tally) -> None:
        super().__init__(kernel)
        self.tally, self.limit = tally, kernel.workload.max_size

    def launch(self, inputs: Sequence[Any], out: Any, workspace: Any) -> None:
        rows = out.shape[0]
        if rows > self.limit:
            self.launch_slices(inputs, out, workspace, self.limit // SLICE_ROWS * SLICE_ROWS)
        elif rows:
            super().launch(inputs, out, workspace)
        self.tally.served += 1


class _Weight(NamedTuple):
    """What models ask of a layer's weight in order to convert its input."""

    shape: tuple[int, int]
    dtype: Any
    device: Any

    @classmethod
    def __torch_function__(cls, func: Any, *_: object) -> Any:
        raise ArgumentError(f"a quantised layer holds no weight matrix to pass to {func.__name__}")


class QuantisedLayer(nn.Module):  # type: ignore[misc]
    """It runs once it has been given a launcher, and stays on the device of its buffer `prepared`."""

    def __init__(self, fields: dict[str, Any], dtype: Any, width: int) -> None:
        """`fields` are its workload's but for m. `width` is the most values that any tensor has for a row."""
        super().__init__()
        self.launcher: SlicingLauncher | None = None
        self.fields, self.dtype, self.width, self.op_name = fields, dtype, width, ""
        self.layout_version = LAYOUT_VERSION if "weight_dtype" in fields else None
        self.eval()

    def workload(self, max_rows: int, batch_invariant: bool = False) -> Workload:
        fields = {**self.fields, "m": {"min": 1, "max": max(max_rows, SLICE_ROWS)}}
        return parse_workload(fields | ({"batch_invariant": batch_invariant} if "n" in fields else {}))

    def attach(self, launcher: SlicingLauncher) -> None:
        if self.layout_version not in (None, version := launcher.kernel.manifest.weight_layout):
            raise ArgumentError(f"the kernel takes weight layout {version}, not {self.layout_version}")
        self.launcher, self.op_name = launcher, name_of(launcher)

    def _checked(self, x: Any, features: int) -> Any:
        if x.dtype != self.dtype:
            if not _autocast_enabled():
                raise ArgumentError(f"this quantised layer was loaded for {self.dtype}, not {x.dtype}")
            x = x.to(self.dtype)
        if x.dim() == 0 or x.shape[-1] != features:
            raise ArgumentError(f"this layer takes {features} features, not shape {list(x.shape)}")
        if self.launcher is None:
            raise ArgumentError("this quantised layer has no kernel yet")
        return x

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.launcher is not None:
            self.op_name = name_of(self.launcher)

    def _apply(self, function: Callable[[Any], Any], recurse: bool = True) -> Any:
        """The kernel fixes every dtype, so `half()` and its like may only move the tensors."""
        device = function(self.prepared.new_empty(0)).device
        return super()._apply(lambda tensor: tensor.to(device), recurse)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.fields.items() if value and name != "op")


class QuantisedLinear(QuantisedLayer):
    """`x @ weight.T + bias`."""

    def __init__(self, weights: QuantisedWeights, bias: Any, dtype: Any) -> None:
        """Raises `ValueError` for weights that no kernel takes."""
        (n, k), factor, device = weights.codes.shape, weights.tensor_scale, weights.codes.device
        steps = ["tensor_scale"] * (factor is not None) + ["bias"] * (bias is not None)
        super().__init__(
            {"op": "matmul", "n": n, "k": k, **weights.fields(dtype), "epilogue": steps}, dtype, max(n, k)
        )
        self.out_features, self.in_features = n, k
        self.register_buffer("prepared", weights.prepared(dtype))
        self.register_buffer("block_scales", weights.block_scales())
        self.register_buffer("tensor_scale", None if factor is None else factor.to(device).float().reshape(1))
        self.register_buffer("bias", None if bias is None else weights.held_bias(bias, dtype))
        self.register_buffer("order", weights.order)
        self._operands = [name for name in _OPERANDS if self._buffers[name] is not None]

    @property
    def weight(self) -> _Weight:
        return _Weight((self.out_features, self.in_features), self.dtype, self.prepared.device)

    def forward(self, input: Any) -> Any:
        own, x = self._buffers, self._checked(input, self.in_features)
        launcher: Any = self.launcher
        if own["order"] is not None:
            x = x.index_select(-1, own["order"])
        operands, shape = [own[name] for name in self._operands], (*x.shape[:-1], self.out_features)
        if is_dynamo_compiling() or not gate.is_direct(x, operands[0], None, None, None):
            return call_op(self.op_name, [x.reshape(-1, self.in_features), *operands]).view(shape)
        out = x.new_empty(shape)
        workspace = launcher.kept_workspace(out) if launcher.needs_workspace else None
        try:
            launcher.run_folded(x, *operands, out, workspace)
        except ValueError:
            # Nothing was launched: the rows are too many or none, or are not dense.
            launcher.launch([launcher.rows_of(x), *operands], out.view(-1, self.out_features), workspace)
        else:
            launcher.tally.served += 1
        return out


def quantised_layers(model: Any) -> dict[str, QuantisedLayer]:
    return {name or "model": part for name, part in model.named_modules() if isinstance(part, QuantisedLayer)}
