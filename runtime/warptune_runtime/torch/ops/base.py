"""What the ops have in common.

A `Call` is one use of a layer, with its tensors. It makes a `Plan`, which names the kernel that it needs by a
`LayerKey` and a size, and arranges the tensors for that kernel. Nothing keeps a tensor between calls.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from warptune_runtime.torch import private
from warptune_runtime.torch.options import Options
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.workload import Workload, parse_workload

MAX_ROWS = 8192
MISMATCHED = "its operands are not a matrix or filter, an input and a bias that fit each other"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class NoPlanError(Exception):
    """No kernel can compute a call. The message is the reason, and names a kind of call rather than sizes."""


@dataclass(frozen=True)
class LayerKey:
    """What a layer computes, apart from its size: its rows, or a convolution's images."""

    workload: Workload
    """At size 1."""
    is_required: bool = False
    """Whether only a kernel can run the layer, because its weights are in a kernel's own layout."""

    too_large: ClassVar[str] = "the call has more rows than max_rows"
    is_size_fixed: ClassVar[bool] = False
    """Whether a layer always has the same size, even in a graph whose shapes vary."""
    is_optional: ClassVar[bool] = False
    """Whether a miss is only counted, and neither warns nor raises."""
    takes_strides: ClassVar[bool] = False
    """Whether its kernels read inputs of any strides, if their last axis is contiguous."""
    timing_step: ClassVar[int] = 1
    """Where a record has no vendor time, the least factor between two sizes that are timed beside PyTorch."""

    def max_size(self, options: Options, sizes: Iterable[int], default: int | None = None) -> int:
        """The largest size to tune for, given those of the examples."""
        return options.max_rows or max([default or MAX_ROWS, *sizes])

    @property
    def first_step_operand(self) -> int:
        """Its place among the workload's inputs."""
        return len(self.workload.inputs) - len(self.workload.step_arguments)

    def for_any_size(self) -> Self | None:
        """If the key is for one size of image, that of the same layer for every size."""
        return None

    def is_beyond(self, inputs: Sequence[Tensor]) -> bool:
        """With several sizes, whether one is too large for any kernel, whatever their product."""
        return False

    def allows_tf32(self, device: torch.device) -> bool:
        """Whether PyTorch's own settings let it round this layer's float32 inputs."""
        # `allow_tf32` raises once `fp32_precision` has been set, whereas setting the former sets the latter.
        return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def trusts_vendor_time(self, is_faster: bool) -> bool:
        """Whether a record's vendor time settles which is faster, the kernel or what PyTorch would run."""
        return True

    @property
    def copies_weights(self) -> bool:
        return False

    def constants(self, device: torch.device) -> Any:
        """Any tensors that `kernel_inputs` needs. Filling one at each call would take a launch."""
        return None

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: Any) -> Sequence[Tensor]:
        """The kernel's arguments, from those that a plan passes."""
        return inputs

    def flatten(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs with one axis for the size, where a plan may pass several."""
        return inputs

    def sample_inputs(self, size: int, device: torch.device) -> list[Tensor]:
        """What a plan would pass at this size, for timing."""
        arguments = self.workload.up_to(size).at(size).inputs
        return [
            torch.ones(each.shape_at(size), dtype=getattr(torch, each.dtype), device=device)
            for each in arguments
            if each.name != "epsilon"
        ]

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        """Compute with PyTorch what the kernel would, from the flattened inputs."""
        raise NotImplementedError


class Runner(Protocol):
    """Runs a plan's kernel: at once, or as an op that a tracer records."""

    op_name: str | None
    """How a graph names the kernel. None if it runs at once."""

    def dense(self, tensor: Tensor) -> Tensor:
        """The tensor with row-major strides. A compiler is left to see to that itself."""

    def rows(self, tensor: Tensor) -> Tensor:
        """The same, except that a matmul reads a slice of columns where it lies."""

    def __call__(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor: ...


class Tracer(Runner, Protocol):
    """A runner that has an `op_name`."""

    def convolve(self, inputs: Sequence[Tensor], is_planar: bool) -> Tensor:
        """Record a channels-last kernel's call, on operands whose axes are in PyTorch's order."""


class Rival(Protocol):
    """What a kernel has to beat, where that is not its key's fallback."""

    def __call__(self, runner: Runner, size: int) -> tuple[Callable[[], object], Callable[[], object]]:
        """Two functions to time: the layer on PyTorch, and on the kernel."""


@dataclass
class Plan(ABC):
    """How to run all calls that have one signature. While PyTorch traces, its sizes may be symbolic."""

    key: LayerKey
    size: int
    shape: tuple[int, ...]
    """Of the call's result."""

    @abstractmethod
    def run(self, call: "Product", runner: Runner) -> Tensor: ...

    def rival(self, call: "Product") -> Rival | None:
        return None


class Product(Protocol):
    """What one kernel computes: a layer's result, or one of its gradients."""

    @property
    def x(self) -> Tensor: ...

    def tensors(self) -> Sequence[Tensor | None]: ...

    def plans(self) -> Sequence[Plan]:
        """The ways to run it, best first. Raises `NoPlanError` if there is none."""

    def on_pytorch(self) -> Tensor: ...


class Call(Product, Protocol):
    """Each is a named tuple, so that a graph can hold it with nodes in place of its tensors."""

    @property
    def is_required(self) -> bool: ...

    def signature(self) -> Hashable:
        """All that its plans depend on and a kernel does not check. It is made at every eager call."""

    def autocast(self) -> Self: ...

    def unfused(self) -> Sequence["Call"]:
        """Its products alone, with no epilogue."""


def given_fields(fields: Any) -> dict[str, Any]:
    """Those of a named tuple's optional fields that do not have their defaults."""
    defaults = fields._field_defaults
    values = {name: getattr(fields, name) for name in defaults}
    # A tensor is never compared, as that would be an op.
    return {
        name: value
        for name, value in values.items()
        if value is not defaults[name] and (isinstance(value, Tensor | tuple) or value != defaults[name])
    }


def workload_of(**fields: object) -> Any:
    """The workload of the class that `op` names."""
    try:
        return parse_workload(fields)
    except InvalidWorkloadError as error:
        raise NoPlanError(str(error)) from None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def workload_dtype(x: Tensor) -> str:
    if x.dtype not in FLOATS:
        raise NoPlanError(f"its dtype is {dtype_name(x.dtype)}")
    return "tfloat32" if x.dtype == torch.float32 else dtype_name(x.dtype)


def fixed(sizes: Iterable[int]) -> tuple[int, ...]:
    """A kernel is built for these sizes, so a compiler has to guard on any that is symbolic."""
    return tuple(map(operator.index, sizes))


def is_like(tensor: Tensor, x: Tensor) -> bool:
    return tensor.dtype == x.dtype and tensor.device == x.device


def is_vector(tensor: object, length: int, x: Tensor) -> bool:
    return (
        isinstance(tensor, Tensor) and tensor.dim() == 1 and tensor.shape[0] == length and is_like(tensor, x)
    )


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, channels: int) -> None:
    if not is_like(weight, x) or not (bias is None or is_vector(bias, channels, x)):
        raise NoPlanError(MISMATCHED)


def autocast(tensor: Tensor) -> Tensor:
    """An operand of a product, as autocast would hand it over."""
    kind = tensor.device.type
    if tensor.dtype not in FLOATS or kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return tensor
    if tensor.dtype == (dtype := torch.get_autocast_dtype(kind)):
        return tensor
    if kind == "cuda" and type(tensor) is torch.nn.Parameter:
        return private.without_interception(private.autocast_copy, tensor)
    return tensor.to(dtype)


def autocast_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else autocast(bias)


def example_of(size: int | torch.SymInt) -> int:
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def static_size(plan: Plan) -> int | None:
    """None if it is symbolic. The op then chooses at each call, so no bucket's edge becomes a guard."""
    return static_of(plan.size)


def static_of(size: int | torch.SymInt) -> int | None:
    return size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size
