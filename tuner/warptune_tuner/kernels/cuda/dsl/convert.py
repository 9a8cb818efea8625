"""Conversions to and from float32, and the functions that epilogue steps call."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from warptune_schemas import dtypes
from warptune_tuner.kernels.cuda.dsl import ir, isa
from warptune_tuner.kernels.cuda.dsl.ir import Expr, T, u32

_LOG2_TAIL = (-0.00052044855, 0.00739746355, -0.0525611639, -0.459254712, -1.15109134, -1.0)
"""A polynomial in |x|, fitted so that its power of two is within 4e-7 of the normal distribution's tail.

It falls for ever, so a large |x| needs no clamp.
"""


class GpuFunctions:
    def relu(self, x: Expr) -> Expr:
        if isa.on_turing():
            x = ir.let(x)
            return ir.select(x <= 0, T.float32(0), x)
        return isa.result("max.NaN.f32", x, T.float32(0), dtype="float32")

    def at_most(self, x: Expr, limit: float) -> Expr:
        if isa.on_turing():
            x = ir.let(x)
            return ir.select(x > limit, T.float32(limit), x)
        return isa.result("min.NaN.f32", x, T.float32(limit), dtype="float32")

    def normal_cdf(self, x: Expr) -> Expr:
        """It takes a third of the instructions of `erf`."""
        x = ir.let(x)
        size = T.call_pure_extern("float32", "fabsf", x)
        power = reduce(lambda total, term: total * size + term, _LOG2_TAIL[1:], T.float32(_LOG2_TAIL[0]))
        tail = isa.result("ex2.approx.ftz.f32", power, dtype="float32")
        return ir.select(x > 0, 1.0 - tail, tail)

    def normal_density(self, x: Expr) -> Expr:
        bell = isa.result("ex2.approx.ftz.f32", x * x * (-0.5 * math.log2(math.e)), dtype="float32")
        return bell * (2 * math.pi) ** -0.5

    def rsqrt(self, x: Expr) -> Expr:
        # Not inline PTX, which the compiler would repeat for every row of a column.
        return T.call_pure_extern("float32", "rsqrtf", x)

    def sigmoid(self, x: Expr) -> Expr:
        power = isa.result("ex2.approx.ftz.f32", x * -math.log2(math.e), dtype="float32")
        return isa.result("rcp.approx.ftz.f32", power + 1.0, dtype="float32")


def to_int32(word: Expr, dtype: str, place: int = 0) -> Expr:
    """The `place`th byte of a word."""
    if dtype == "uint8":
        return ir.cast("int32", (word >> u32(8 * place)) & u32(255))
    return ir.cast("int32", word << u32(24 - 8 * place)) >> 24


def to_float(word: Expr, dtype: str, place: int = 0) -> Expr:
    """The `place`th element of a word."""
    if dtype in ("float32", "tfloat32"):
        return isa.as_float(word)
    if dtype == "int32":
        return ir.cast("float32", ir.cast("int32", word))
    if dtype == "int8":
        return ir.cast("float32", to_int32(word, dtype, place))
    if dtype == "bfloat16":
        return isa.as_float(word & u32(0xFFFF0000) if place else word << u32(16))
    if dtype == "float8_e5m2":
        # It is the upper byte of a float16.
        word, place = (word >> u32(8 * place)) << u32(8), 0
    if dtype == "float8_e4m3fn":
        pair, place = divmod(place, 2)
        word = isa.result("cvt.rn.f16x2.e4m3x2", ir.cast("uint16", word >> u32(16 * pair)))
    return isa.result("cvt.f32.f16", ir.cast("uint16", word >> u32(16 * place)), dtype="float32")


def join(elements: Sequence[tuple[Expr, int]], item_bytes: int) -> list[Expr]:
    """As consecutive words: elements that are each a word, and a place in it."""
    if item_bytes == 4:
        return [word for word, _ in elements]
    bits, per_word = 8 * item_bytes, 4 // item_bytes
    moved = [
        ((word >> u32(bits * place)) & u32(2**bits - 1)) << u32(bits * (index % per_word))
        for index, (word, place) in enumerate(elements)
    ]
    return [reduce(operator.or_, moved[at : at + per_word]) for at in range(0, len(moved), per_word)]


def to_integer(value: Expr) -> Expr:
    """To nearest even, saturating."""
    return isa.result("cvt.rni.s32.f32", value, dtype="int32")


def pack_integers(low: Expr, high: Expr, bits: int, above: Expr = 0) -> Expr:
    """Two values rounded and saturated to `bits` each, with `above` shifted up over them."""
    return isa.result(f"cvt.pack.sat.s{bits}.s32.b32", to_integer(high), to_integer(low), u32(above))


def pack_pair(low: Expr, high: Expr, dtype: str) -> list[Expr]:
    """Two float32 values as `dtype`: two words, one word, or the low half of one."""
    if dtype == "float32":
        return [isa.as_word(low), isa.as_word(high)]
    if dtype == "int32":
        return [u32(to_integer(low)), u32(to_integer(high))]
    if dtype == "int8":
        return [pack_integers(low, high, 8)]
    if dtype == "float8_e4m3fn":
        return [u32(isa.result("cvt.rn.satfinite.e4m3x2.f32", high, low, dtype="uint16"))]
    if isa.on_turing():
        first, second = (u32(isa.result("cvt.rn.f16.f32", x, dtype="uint16")) for x in (low, high))
        return [isa.result("prmt.b32", first, second, u32(0x5410))]
    return [isa.result(f"cvt.rn.{'f16x2' if dtype == 'float16' else 'bf16x2'}.f32", high, low)]


def pack(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """One value, or an even number, as consecutive words. They are float32, or `dtype` already."""
    if values[0].ty.dtype == dtype:
        return [isa.as_word(value) for value in values]
    pairs = zip(values[::2], values[1::2] or values, strict=True)
    words = [word for low, high in pairs for word in pack_pair(low, high, dtype)]
    return join([(word, 0) for word in words], 2) if dtypes.BITS[dtype] == 8 else words[: len(values)]


def widen_nibbles(word: Expr, dtype: str, exact: bool) -> tuple[Expr, Expr]:
    """Eight 4-bit values as two words of bytes: the even ones, and the odd ones.

    Unless `exact`, a signed value lands in the top of its byte, which needs no sign extension.
    Products then come out 256 times too large, and the sum is shifted back once.
    """
    if dtype == "int4" and not exact:
        return (word << u32(4)) & u32(0xF0F0F0F0), word & u32(0xF0F0F0F0)
    even, odd = word & u32(0x0F0F0F0F), (word >> u32(4)) & u32(0x0F0F0F0F)
    if dtype == "int4":
        even, odd = (((part ^ u32(0x08080808)) + u32(0x78787878)) ^ u32(0x80808080) for part in (even, odd))
    return even, odd


def nibble_shift(dtype: str, k: int) -> int:
    """The bits by which `widen_nibbles` may scale a sum of `k` products: 0 if it would overflow."""
    return 8 if dtype == "int4" and k * 128 * 128 < 2**31 else 0
