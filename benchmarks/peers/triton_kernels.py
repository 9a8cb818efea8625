"""A Triton matmul held to `mma.sync`, with 16-bit, int8 or quantised weights, and its configurations.

    python -m benchmarks.peers.triton_kernels

That compiles all of them into Triton's cache, on every core. It needs no GPU.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from warptune_runtime.processor import usable_cores

ARCH = 90
SPLITS = (1, 2, 4, 8, 16, 32)
SUM_BLOCK = 512
_TYPES = {"float16": "fp16", "bfloat16": "bf16", "int8": "i8"}


class Form(NamedTuple):
    dtype: str
    weight_dtype: str | None = None
    group_size: int = 0


class Config(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k_bytes: int
    """Of a row of the weights."""
    warps: int
    stages: int


FORMS = (
    Form("float16"), Form("bfloat16"), Form("int8"), Form("bfloat16", "uint4", 128),
    Form("float16", "int4", 128), Form("bfloat16", "int8"), Form("bfloat16", "mxfp4", 32),
    Form("bfloat16", "nvfp4", 16),
)  # fmt: skip
_DENSE = (
    (16, 16, 256, 2, 3), (16, 16, 512, 2, 4), (16, 32, 256, 2, 6), (16, 32, 512, 4, 4), (16, 32, 1024, 4, 4),
    (16, 64, 256, 4, 5), (16, 64, 512, 4, 4), (16, 128, 256, 4, 4), (32, 16, 256, 2, 3), (32, 32, 128, 4, 5),
    (32, 32, 256, 4, 4), (32, 64, 256, 4, 4), (64, 32, 128, 4, 5), (64, 32, 256, 4, 5), (64, 64, 128, 4, 5),
    (64, 64, 256, 4, 4), (64, 128, 128, 4, 4), (64, 128, 256, 8, 4), (64, 256, 128, 8, 4),
    (128, 32, 256, 4, 5), (128, 64, 128, 4, 5), (128, 64, 256, 8, 4), (128, 128, 64, 4, 4),
    (128, 128, 128, 4, 3), (128, 128, 128, 8, 4), (128, 256, 128, 8, 3), (256, 128, 128, 8, 3),
)  # fmt: skip
_QUANTISED = (
    (16, 32, 128, 2, 4), (16, 32, 256, 2, 3), (16, 64, 64, 4, 4), (16, 64, 128, 4, 3), (16, 64, 256, 4, 3),
    (16, 128, 64, 4, 4), (16, 128, 128, 4, 3), (16, 128, 128, 8, 4),
)  # fmt: skip


def configs(form: Form) -> list[Config]:
    return [Config(*each) for each in (_QUANTISED if form.weight_dtype else _DENSE)]


@triton.jit
def _dense(a, b, k, first, steps, rows, columns, live, sums, tile_k: tl.constexpr):
    along = first + tl.arange(0, tile_k)
    a, b = a + rows[:, None] * k + along[None, :], b + columns[None, :] * k + along[:, None]
    for _ in range(steps):
        sums = tl.dot(tl.load(a, live[:, None], 0), tl.load(b), sums, out_dtype=sums.dtype)
        a, b = a + tile_k, b + tile_k
    return sums


@triton.jit
def _weights(codes, scales, zeros, at, form: tl.constexpr, group: tl.constexpr, dtype: tl.constexpr):
    """`at` is where each row's first scale lies."""
    height: tl.constexpr = codes.shape[0]
    count: tl.constexpr = (codes.shape[1] + group - 1) // group
    places = at[:, None] + tl.arange(0, count)[None, :]
    if form == "mxfp4" or form == "nvfp4":
        # In a float16's places an e2m1 is 2^14 times too small, which the scales make up for.
        bits = codes.to(tl.uint16)
        values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(dtype)
        if form == "mxfp4":
            factors = ((tl.load(scales + places).to(tl.uint16) + 14) << 7).to(tl.bfloat16, bitcast=True)
        else:
            factors = (tl.load(scales + places).to(tl.float16).to(tl.float32) * 16384).to(dtype)
    else:
        # In the low bits of this float a code needs no conversion.
        base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
        values = (codes.to(tl.uint16) | base).to(dtype, bitcast=True)
        factors = tl.load(scales + places)
    values = tl.reshape(values, (height, count, codes.shape[1] // count))
    if form == "uint4":
        values -= (tl.load(zeros + places).to(tl.uint16) | base).to(dtype, bitcast=True)[:, :, None]
    elif form == "int4":
        values -= tl.full((1, 1, 1), base + 8, tl.uint16).to(dtype, bitcast=True)
    return tl.reshape(values * factors.to(dtype)[:, :, None], codes.shape)


@triton.jit
def _quantised(
    a, b, scales, zeros, k, first, steps, rows, columns, live, sums,
    tile_k: tl.constexpr, form: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    """The weights are the wide operand. Low nibbles hold the first half of k, and high ones the second."""
    dtype: tl.constexpr = a.dtype.element_ty
    width = k if form == "int8" else tl.multiple_of(k // 2, 16)
    along = first + tl.arange(0, tile_k)
    a, b = a + rows[None, :] * k + along[:, None], b + columns[:, None] * width + along[None, :]
    sums = tl.trans(sums)
    for step in range(steps):
        codes, early = tl.load(b), tl.load(a, live[None, :], 0)
        if form == "int8":
            sums = tl.dot(codes.to(dtype), early, sums)
        else:
            at = columns * (k // group) + (first + step * tile_k) // group
            sums = tl.dot(_weights(codes & 15, scales, zeros, at, form, group, dtype), early, sums)
            weights = _weights(codes >> 4, scales, zeros, at + width // group, form, group, dtype)
            sums = tl.dot(weights, tl.load(a + width, live[None, :], 0), sums)
        a, b = a + tile_k, b + tile_k
    if form == "int8":
        sums *= tl.load(scales + columns).to(tl.float32)[:, None]
    return tl.trans(sums)


@triton.jit
def matmul(
    a, b, scales, zeros, out, parts, m, n, k, steps,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, form: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    """Tiles divide n and k. The grid's last axis splits k, and the sums then go to `parts`."""
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    first, live = tl.program_id(2) * steps * tile_k, rows < m
    sums = tl.zeros((tile_m, tile_n), parts.dtype.element_ty)
    if form is None:
        sums = _dense(a, b, k, first, steps, rows, columns, live, sums, tile_k)
    else:
        sums = _quantised(
            a, b, scales, zeros, k, first, steps, rows, columns, live, sums, tile_k, form, group
        )
    places = rows[:, None] * n + columns[None, :]
    if tl.num_programs(2) == 1:
        tl.store(out + places, sums.to(out.dtype.element_ty), live[:, None])
    else:
        tl.store(parts + tl.program_id(2) * m * n + places, sums, live[:, None])


@triton.jit
def add_parts(parts, out, size, splits: tl.constexpr, block: tl.constexpr):
    places = tl.program_id(0) * block + tl.arange(0, block)
    sums = tl.load(parts + tl.arange(0, splits)[:, None] * size + places[None, :], places[None, :] < size)
    tl.store(out + places, tl.sum(sums, 0).to(out.dtype.element_ty), places < size)


def constants(form: Form, config: Config) -> dict[str, object]:
    """`tile_k` counts elements of the weights as they are stored."""
    tile_k = config.tile_k_bytes // (1 if form.weight_dtype or form.dtype == "int8" else 2)
    tiles = {"tile_m": config.tile_m, "tile_n": config.tile_n, "tile_k": tile_k}
    return tiles | {"form": form.weight_dtype, "group": form.group_size}


def _compile(
    kernel: triton.JITFunction, types: str, fixed: dict[str, object], **options: int
) -> CompiledKernel:
    """A type that ends in `!` is of a value that 16 divides, as every pointer's is."""
    os.environ["DISABLE_MMA_V3"] = "1"
    kinds = types.split()
    aligned = {
        (at,): [["tt.divisibility", 16]] for at, kind in enumerate(kinds) if "*" in kind or "!" in kind
    }
    listed = [kind.rstrip("!") for kind in kinds] + ["constexpr"] * len(fixed)
    source = ASTSource(kernel, dict(zip(kernel.arg_names, listed, strict=True)), fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", ARCH, 32), options)


def _results(dtype: str) -> tuple[str, str]:
    """The types of the output and of the sums."""
    return ("i32", "i32") if dtype == "int8" else (_TYPES[dtype], "fp32")


@functools.cache
def compiled_matmul(form: Form, config: Config) -> CompiledKernel:
    own, (out, parts) = _TYPES[form.dtype], _results(form.dtype)
    codes = {None: own, "int8": "i8"}.get(form.weight_dtype, "u8")
    scales = {"mxfp4": "u8", "nvfp4": "fp8e4nv"}.get(form.weight_dtype, own)
    types = f"*{own} *{codes} *{scales} *u8 *{out} *{parts} i32 i32! i32! i32"
    kernel = _compile(
        matmul, types, constants(form, config), num_warps=config.warps, num_stages=config.stages
    )
    if "wgmma" in kernel.asm["ptx"] or "mma.sync" not in kernel.asm["ptx"]:
        raise RuntimeError(f"Triton {triton.__version__} did not keep to mma.sync for {form} and {config}")
    return kernel


@functools.cache
def compiled_sum(dtype: str, splits: int) -> CompiledKernel:
    out, parts = _results(dtype)
    return _compile(add_parts, f"*{parts} *{out} i32!", {"splits": splits, "block": SUM_BLOCK}, num_warps=4)


def _cache(compiler: Callable[..., CompiledKernel], *arguments: object) -> None:
    """A kernel cannot be sent between processes."""
    compiler(*arguments)


def main() -> None:
    with ProcessPoolExecutor(usable_cores()) as pool:
        jobs = [
            pool.submit(_cache, compiled_matmul, form, each) for form in FORMS[::-1] for each in configs(form)
        ]
        jobs += [
            pool.submit(_cache, compiled_sum, dtype, splits) for dtype in _TYPES for splits in SPLITS[1:]
        ]
        for job in jobs:
            job.result()
    print(f"{len(jobs)} Triton kernels are compiled")


if __name__ == "__main__":
    main()
