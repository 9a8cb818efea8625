"""The vendor's ways to compute a `matmul`: PyTorch's own call, and cuBLASLt."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from warptune_schemas import dtypes
from warptune_schemas.workload import Matmul, Workload
from warptune_tuner.measure.cuda.gpu import Gpu
from warptune_tuner.measure.cuda.vendor.cublaslt import cublaslt_ways
from warptune_tuner.measure.cuda.vendor.norms import before_a_norm
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way, tensor_at
from warptune_tuner.measure.cuda.vendor.quantiser import compiled_quantiser
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor, in_16_bits, with_fields
from warptune_tuner.measure.cuda.vendor.ways import Way

log = logging.getLogger(__name__)


def _matmul(workload: Matmul) -> Callable[..., Any] | None:
    steps, dtype, result = workload.steps, workload.dtype, workload.result_dtype
    one = torch.ones((), device="cuda")

    def oriented(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda a, b, *rest: function(
            a.mT if workload.a_layout == "km" else a, b.mT if workload.b_layout == "nk" else b, *rest
        )

    def scaled(a: Any, b: Any, *rest: Any) -> Any:
        scales = dict(zip(steps, rest, strict=False))
        rows, columns = (scales["row_scale"][:, None], scales["scale"][None]) if steps else (one, one)
        return torch._scaled_mm(a, b, rows, columns, out_dtype=rest[-1].dtype, out=rest[-1])

    def activated(a: Any, b: Any, bias: Any, out: Any) -> Any:
        return torch._addmm_activation(bias, a, b, use_gelu=steps[1] == "gelu_tanh", out=out)

    if workload.block_scale:
        return None if steps else _block_scaled()
    if dtypes.is_fp8(dtype):
        return oriented(scaled) if sorted(steps) in ([], ["row_scale", "scale"]) else None
    if dtype == "int8":
        return (
            oriented(lambda a, b, out: torch._int_mm(a, b, out=out))
            if not steps and result == "int32"
            else None
        )
    if result != dtypes.storage_dtype(dtype):
        return None
    forms: dict[tuple[str, ...], Callable[..., Any]] = {
        (): lambda a, b, out: torch.matmul(a, b, out=out),
        ("bias",): lambda a, b, bias, out: torch.addmm(bias, a, b, out=out),
        ("bias", "relu"): activated,
        ("bias", "gelu_tanh"): activated,
    }
    return oriented(forms[steps]) if steps in forms else None


def _row_quantiser(workload: Matmul) -> Callable[[Sequence[int]], tuple[Any, ...]]:
    """Return a call that takes the workload's addresses, and returns the codes and any scales it found."""
    a = workload.inputs[0]
    # `_whole` sets this too, and a change after the first call would compile the quantiser again.
    torch.backends.cuda.matmul.allow_tf32 = True
    compiled = compiled_quantiser(a, workload.dtype, workload.fixed_scale)

    def call(addresses: Sequence[int]) -> tuple[Any, ...]:
        fixed = tensor_at(addresses[2], "float32", (1,)) if workload.fixed_scale else None
        return compiled(tensor_at(addresses[0], a.dtype, a.shape), workload.dtype, fixed)

    return call


def _fast_accumulation_ways(workload: Matmul) -> list[Way]:
    """`torch._scaled_mm` with its short fp8 sums, which is how torchao calls it after quantising."""
    forms = ("row_scale", "scale"), ("row_scale", "scale", "bias"), ("tensor_scale", "tensor_scale")
    if not dtypes.is_fp8(workload.dtype) or workload.steps not in forms or workload.b_layout != "nk":
        return []

    def run(a: Any, b: Any, of_a: Any, of_b: Any, *rest: Any) -> Any:
        bias, out = rest[0] if len(rest) > 1 else None, rest[-1]
        scales = of_a[:, None], of_b[None]
        return torch._scaled_mm(a, b.T, *scales, bias, out_dtype=out.dtype, use_fast_accum=True, out=out)

    return [pytorch_way("PyTorch", workload, run)]


def _block_scaled() -> Callable[..., Any]:
    """PyTorch takes the activations' scales column by column, and is not charged for turning them."""
    turned: list[Any] = []

    def run(a: Any, b: Any, a_scales: Any, b_scales: Any, out: Any) -> Any:
        # Every set of tensors has the same values, and the first call is not captured.
        if not turned:
            turned.append(a_scales.T.contiguous().T)
        return torch._scaled_mm(a, b.T, turned[0], b_scales.T, out_dtype=out.dtype, out=out)

    return run


def _whole(gpu: Gpu, workload: Matmul, sample: Sequence[int]) -> list[Way]:
    """Only those that compute the whole workload in one call."""
    torch.backends.cuda.matmul.allow_tf32 = True
    function = _matmul(workload)
    return ([pytorch_way("PyTorch", workload, function)] if function else []) + cublaslt_ways(
        gpu, workload, sample
    )


def _after_quantising(race: Race, workload: Matmul, sample: Sequence[int]) -> list[Way]:
    """One compiled kernel quantises the rows, and then the codes are multiplied in each of the ways."""
    steps = "tensor_scale" if workload.fixed_scale else "row_scale", *workload.steps
    quantise = _row_quantiser(workload)
    try:
        of_codes = with_fields(workload, quantise_from=None, fixed_scale=False, epilogue=steps)
        quantised = quantise(sample)
    except (RuntimeError, ValueError) as error:
        log.warning("%s has no vendor time, as PyTorch could not quantise it: %.500s", workload, error)
        return []

    def with_codes(tensors: Sequence[Any], addresses: Sequence[int]) -> list[int]:
        codes, *scales = (each.data_ptr() for each in tensors)
        return [codes, addresses[1], *scales, *addresses[2:]]

    def both(product: Way, addresses: Sequence[int]) -> Any:
        tensors = quantise(addresses)
        return product.call(with_codes(tensors, addresses))

    products = _fast_accumulation_ways(of_codes) + _ways(race, of_codes, with_codes(quantised, sample))
    return [Way(f"compiled quantising + {each.library}", partial(both, each)) for each in products]


def _ways(race: Race, workload: Matmul, sample: Sequence[int]) -> list[Way]:
    if workload.further_outputs:
        heads = workload.rotary_heads
        settings = (heads.query_heads, heads.kv_heads, heads.is_normed) if heads else ()
        return before_a_norm(workload, sample, partial(_ways, race), *settings)
    if workload.quantises_rows:
        return _after_quantising(race, workload, sample)
    return race.with_pointwise(workload, sample, partial(_whole, race.gpu))


def _unquantised(workload: Matmul) -> tuple[Workload, str]:
    """After a whole RMSNorm, the vendor's product needs no `rms_scale`."""
    if "rms_scale" in workload.steps:
        plain = with_fields(workload, epilogue=[step for step in workload.steps if step != "rms_scale"])
        wide, note = _unquantised(plain)
        return wide, note * (wide != plain) + " (no rms_scale)"
    if workload.quantises_rows:
        return workload, ""
    dtype = workload.quantise_from
    return in_16_bits(workload, dtype=dtype) if dtype else workload.dequantised(), " (16-bit weights)"


def _in_bytes(workload: Matmul) -> tuple[Workload, str]:
    """No library multiplies sub-byte values, so int8 stands in."""
    if dtypes.is_subbyte(workload.dtype):
        return with_fields(workload, dtype="int8", bit_op="xor"), " (int8)"
    return workload, ""


VENDOR = Vendor(_ways, _unquantised, _in_bytes)
