"""Every configuration of the Triton matmul that suits a workload, as entrants for a race."""

import functools
import itertools

import ml_dtypes
import numpy as np
import torch
from benchmarks.peers import triton_kernels as kernels
from benchmarks.peers.operands import Operands
from benchmarks.peers.racing import Entrant
from benchmarks.peers.triton_kernels import Config, Form
from torch import Tensor

from warptune_schemas.workload import Matmul

_K_MULTIPLE = 256
"""Quantised weights and their activations are padded to this beforehand, so that tiles divide each half."""
_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def form_of(workload: Matmul) -> Form:
    fixed = workload.weights and workload.weights.format.group_size
    return Form(workload.dtype, workload.weight_dtype, fixed or workload.group_size or 0)


def _quantised(form: Form, a: Tensor, n: int) -> tuple[list[Tensor], Tensor]:
    """Random weights as the kernel takes them, and the product that they stand for."""
    a = torch.nn.functional.pad(a, (0, -a.shape[1] % _K_MULTIPLE))
    k, kind = a.shape[1], form.weight_dtype
    draw = functools.partial(torch.randint, dtype=torch.uint8, device=a.device)
    codes, zeros = draw(256 if kind == "int8" else 16, (n, k)), draw(16, (n, k // (form.group_size or k)))
    scales = (1 + torch.rand(zeros.shape, device=a.device)) / 32
    if kind == "mxfp4":
        scales = draw(120, 124, zeros.shape)
        factors = torch.exp2(scales.float() - 127)
    else:
        scales = scales.to(torch.float8_e4m3fn if kind == "nvfp4" else a.dtype)
        factors = scales.float()
    if kind == "int8":
        packed = values = codes.view(torch.int8)
    else:
        packed = codes[:, : k // 2] | codes[:, k // 2 :] << 4
        values = torch.from_numpy(_E2M1).to(a.device)[codes.int()] if kind.endswith("fp4") else codes
    values = values.float().view(*zeros.shape, -1) - {"uint4": zeros[..., None], "int4": 8}.get(kind, 0)
    return [a, packed, scales, zeros], a.float() @ (values * factors[..., None]).view(n, k).T


def launch(form: Form, config: Config, splits: int, a: Tensor, b: Tensor, *scales: Tensor) -> Tensor:
    (m, k), n, fixed = a.shape, len(b), kernels.constants(form, config)
    exact = a.dtype == torch.int8
    out = a.new_empty(m, n, dtype=torch.int32 if exact else a.dtype)
    parts = a.new_empty((splits, m, n) if splits > 1 else 1, dtype=torch.int32 if exact else torch.float32)
    grid, steps = (
        (-(-m // config.tile_m), n // config.tile_n, splits),
        b.shape[1] // fixed["tile_k"] // splits,
    )
    kernels.compiled_matmul(form, config)[grid](
        a, b, *(scales or (b, b)), out, parts, m, n, k, steps, *fixed.values()
    )
    if splits > 1:
        grid = -(-m * n // kernels.SUM_BLOCK), 1, 1
        kernels.compiled_sum(form.dtype, splits)[grid](parts, out, m * n, splits, kernels.SUM_BLOCK)
    return out


def choices(form: Form, m: int, b: Tensor, sms: int) -> list[tuple[Config, int]]:
    """With each configuration's splits of k, of which only those that leave SMs with a few blocks each."""
    chosen = []
    for config, splits in itertools.product(kernels.configs(form), kernels.SPLITS):
        tile_k = kernels.constants(form, config)["tile_k"]
        blocks = -(-m // config.tile_m) * (len(b) // config.tile_n) * splits
        divides = not (len(b) % config.tile_n or b.shape[1] % (tile_k * splits))
        fills = (
            sms // 2 <= blocks <= (8 if form.weight_dtype else 3) * sms and b.shape[1] >= 2 * tile_k * splits
        )
        if divides and config.tile_m <= max(16, m) and (splits == 1 or fills):
            chosen.append((config, splits))
    return chosen


def triton_entrants(operands: Operands, sms: int) -> dict[str, Entrant]:
    form, tensors, expected = form_of(operands.workload), operands.take("a b"), operands.expected
    if form not in kernels.FORMS:
        raise ValueError(f"the Triton matmul has no form for {operands.workload}")
    if form.weight_dtype:
        tensors, product = _quantised(form, tensors[0], operands.workload.n)
        expected = product.detach
    name = "triton {}x{}x{}B warps={} stages={} split={}"
    return {
        name.format(*config, splits): Entrant(
            functools.partial(launch, form, config, splits), tensors, expected
        )
        for config, splits in choices(form, len(tensors[0]), tensors[1], sms)
    }
