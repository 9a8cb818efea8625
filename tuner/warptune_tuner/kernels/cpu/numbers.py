"""Conversions between stored types and float32. LLVM has no fp8, so it and bfloat16 travel as bits."""

import math

from tvm import tirx

from warptune_schemas import dtypes
from warptune_tuner.kernels.cpu.ir import Body, Expr


def memory_dtype(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else "uint8" if dtypes.is_fp8(dtype) or dtype == "bool" else dtype


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


def u32(value: int) -> Expr:
    return tirx.const(value, "uint32")


def _half(bits: Expr) -> Expr:
    return tirx.reinterpret("float16", bits.astype("uint16")).astype("float32")


def decode(stored: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", stored.astype("uint32") << u32(16))
    if dtype == "float8_e5m2":
        return _half(stored.astype("uint32") << u32(8))
    if dtype == "float8_e4m3fn":
        bits = stored.astype("uint32")
        magnitude = bits & u32(0x7F)
        # Placed in a float16, the exponent is 8 short of its bias.
        value = _half((magnitude << u32(7)) | ((bits & u32(0x80)) << u32(8))) * _float(256)
        return tirx.Select(tirx.EQ(magnitude, u32(0x7F)), _float(float("nan")), value)
    return stored.astype("float32")


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Shift right, rounding to nearest even."""
    odd = (bits >> u32(count)) & u32(1)
    return (bits + u32(2 ** (count - 1) - 1) + odd) >> u32(count)


def encode(body: Body, value: Expr, dtype: str) -> Expr:
    """Round a float32 to nearest even. Integers and fp8 saturate; sub-byte values come as int8."""
    value = body.let(value)
    bits, is_nan = tirx.reinterpret("uint32", value), tirx.isnan(value)
    if dtype == "bfloat16":
        return tirx.Select(is_nan, u32(0x7FC0), _drop_bits(bits, 16)).astype("uint16")
    if dtype == "float8_e4m3fn":
        size = body.let(tirx.min(tirx.abs(value), _float(448)))
        normal = _drop_bits(tirx.reinterpret("uint32", size), 20) - u32((127 - 7) << 3)
        subnormal = tirx.nearbyint(size * _float(512)).astype("int32").astype("uint32")
        code = tirx.Select(size < _float(2**-6), subnormal, normal) | ((bits >> u32(24)) & u32(0x80))
        return tirx.Select(is_nan, u32(0x7F), code).astype("uint8")
    if dtypes.is_integer(dtype):
        # float32 cannot hold the top of int32.
        wide = "float64" if dtype == "int32" else "float32"
        low, high = (tirx.const(end, wide) for end in dtypes.INTEGER_RANGE[dtype])
        whole = tirx.nearbyint(tirx.Select(is_nan, _float(0), value)).astype(wide)
        return tirx.max(tirx.min(whole, high), low).astype("int32" if dtype == "int32" else "int8")
    return value.astype(dtype)


class Functions:
    """The epilogue's functions, from the C library."""

    def relu(self, x: Expr) -> Expr:
        return tirx.Select(x < _float(0), _float(0), x)

    def at_most(self, x: Expr, limit: float) -> Expr:
        return tirx.Select(x > _float(limit), _float(limit), x)

    def normal_cdf(self, x: Expr) -> Expr:
        return (tirx.call_pure_extern("float32", "erff", x * math.sqrt(0.5)) + 1.0) * 0.5

    def normal_density(self, x: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "expf", x * x * -0.5) * (2 * math.pi) ** -0.5

    def rsqrt(self, x: Expr) -> Expr:
        return _float(1) / tirx.sqrt(x)

    def sigmoid(self, x: Expr) -> Expr:
        return _float(1) / (_float(1) + tirx.call_pure_extern("float32", "expf", -x))
