"""A second opinion on a GPU kernel: `torch.nn.functional` in float64, on PyTorch's own tensors."""

from functools import lru_cache

import numpy as np
import torch
import tvm_ffi
from torch.nn import functional

from warptune_runtime.reference.draws import unpack
from warptune_runtime.reference.inputs import make_inputs
from warptune_schemas import dtypes
from warptune_schemas.errors import WrongResultError
from warptune_schemas.steps import GRADIENT_STEPS
from warptune_schemas.workload import Conv

_SLICE_ELEMENTS = 2**26
_ACTIVATIONS = {
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_GATES = {"swiglu": "silu", "geglu": "gelu_tanh"}


def to_torch(array, dtype, device):
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.to(device).view(getattr(torch, dtype)).view(array.shape)


def _product(workload, a, b):
    if isinstance(workload, Conv):
        a, b = (x if workload.is_planar else x.movedim(-1, 1) for x in (a, b))
        a = functional.interpolate(a, scale_factor=workload.upsampling) if workload.upsamples else a
        geometry = workload.stride, workload.padding, workload.dilation, workload.groups
        out = getattr(functional, workload.op)(a, b, None, *geometry)
        return out if workload.is_planar else out.movedim(1, -1)
    a, b = a if workload.a_layout == "mk" else a.mT, b.mT if workload.b_layout == "nk" else b
    return a @ (1 - b) + (1 - a) @ b if workload.dtype == "int1" and workload.bit_op == "xor" else a @ b


def expected(workload, values):
    """The result, and the size of the terms behind each element."""
    x, size = _product(workload, *values[:2]), _product(workload, values[0].abs(), values[1].abs())
    planar, operands = isinstance(workload, Conv) and workload.is_planar, iter(values[2:])
    column = (-1, *(1 for _ in x.shape[2:])) if planar else (-1,)
    row = (x.shape[0], 1, *x.shape[2:]) if planar else (*x.shape[:-1], 1) if x.dim() > 3 else (-1, 1)
    for step in workload.steps:
        if step == "clamped_swiglu":
            (gate, x), (gate_size, size) = (each.chunk(2, 1 if planar else -1) for each in (x, size))
            gate, x = gate.clamp(max=7), x.clamp(-7, 7) + 1
            gate = gate * torch.sigmoid(1.702 * gate)
            x, size = gate * x, gate.abs() * (size + 1) + (gate_size * 1.2 + 1) * x.abs()
        elif step in _GATES:
            (gate, x), (gate_size, size) = (each.chunk(2, 1 if planar else -1) for each in (x, size))
            gate = _ACTIVATIONS[_GATES[step]](gate)
            x, size = gate * x, gate.abs() * size + (gate_size * 1.2 + 1) * x.abs()
        elif step == "batch_norm":
            mean, variance, weight, bias, epsilon = (next(operands).reshape(column) for _ in range(5))
            scale = weight / (variance + epsilon).sqrt()
            x, size = (x - mean) * scale + bias, (size + mean.abs()) * scale.abs() + bias.abs()
        elif step in GRADIENT_STEPS:
            _, backward = torch.func.vjp(_ACTIVATIONS[GRADIENT_STEPS[step]], next(operands))
            [x], size = backward(x), size * 1.2
        elif step in _ACTIVATIONS:
            x, size = _ACTIVATIONS[step](x), size * 1.2 + 1
        elif step in ("scale", "row_scale", "tensor_scale"):
            scale = next(operands).reshape(row if step == "row_scale" else column)
            x, size = x * scale, size * scale.abs()
        else:
            term = next(operands).reshape(column) if step == "bias" else next(operands)
            term = term * next(operands) if step == "scaled_residual" else term
            x, size = x + term, size + term.abs()
    return x, size


def assert_close(workload, out, x, size):
    got, result = out.double(), workload.result_dtype
    relative = 2**-9 if workload.dtype == "tfloat32" or dtypes.is_fp8(workload.dtype) else 2**-15
    if dtypes.is_integer(workload.dtype):
        relative = 2**-19 if workload.steps or result != "int32" else 0
    if dtypes.is_integer(result):
        x, rounding = x.clamp(*dtypes.INTEGER_RANGE[result]), 0.5 * bool(relative)
    else:
        limits = torch.finfo(out.dtype)
        x, got = x.clamp(limits.min, limits.max), got.clamp(limits.min, limits.max)
        rounding = (x.abs() + limits.smallest_normal) * limits.eps
    if wrong := int((~((got - x).abs() <= size * relative + rounding)).sum()):
        raise WrongResultError(f"{wrong} of {x.numel()} elements differ from PyTorch's")


def _slices(workload, values, out, elements):
    """Runs of whole images, or of rows, each with the inputs behind it."""
    axis = 0 if isinstance(workload, Conv) else -2
    first_axis = -1 if getattr(workload, "a_layout", None) == "km" else axis
    length = out.shape[axis]
    step = max(1, elements * length // max(out.numel(), values[0].numel()))
    for start in range(0, length, step):
        count = min(step, length - start)
        parts = [values[0].narrow(first_axis, start, count), values[1]]
        for argument, value in zip(workload.inputs[2:], values[2:], strict=True):
            if argument.name.startswith("row_scale"):
                value = value.view(length, -1).narrow(0, start, count)
            elif value.dim() > 1:
                value = value.narrow(axis, start, count)
            parts.append(value)
        yield parts, out.narrow(axis, start, count)


def assert_agrees(workload, values, out, slice_elements=_SLICE_ELEMENTS):
    """A slice at a time, as float64 copies of the largest tensors would not fit on a card."""
    for parts, written in _slices(workload, values, out, slice_elements):
        assert_close(workload, written, *expected(workload, [part.double() for part in parts]))


# Every template takes the same inputs, and the largest are slow to draw.
@lru_cache(maxsize=1)
def random_inputs(workload, device):
    """The tensors as a kernel takes them, and the same with sub-byte values unpacked."""
    k = workload.extents[3]
    arrays = make_inputs(workload, workload.max_size, np.random.default_rng(0))
    tensors = [
        to_torch(array, each.dtype, device) for array, each in zip(arrays, workload.inputs, strict=True)
    ]
    values = list(tensors)
    if dtypes.is_subbyte(workload.dtype):
        values[:2] = (torch.from_numpy(unpack(array, workload.dtype, k)).to(device) for array in arrays[:2])
    return tensors, values


def compare_with_torch(workload, built, device="cuda"):
    workload = workload.at(workload.max_size) if workload.has_formulas else workload
    tensors, values = random_inputs(workload, device)
    shape, dtype = workload.output.shape_at(workload.max_size), getattr(torch, workload.output.dtype)
    out = torch.empty(shape, dtype=dtype, device=device)
    # PyTorch would otherwise hand back the memory that holds the last kernel's right answer.
    out.view(torch.uint8).fill_(255)
    workspace = torch.empty(built.workspace_bytes, dtype=torch.uint8, device=device)
    tvm_ffi.load_module(str(built.library))["run"](*tensors, out, workspace)
    assert_agrees(workload, values, out)
