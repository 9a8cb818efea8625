"""Rounding rows of 16-bit activations to 8 bits on the CPU, with one scale for each row."""

from typing import Any

from tvm import tirx

from warptune_schemas.quantisable import GREATEST_FIXED_SCALE, LARGEST_CODE, LEAST_ROW_SCALE
from warptune_tuner.kernels.cpu.ir import Body, Expr, index
from warptune_tuner.kernels.cpu.numbers import decode, encode, u32
from warptune_tuner.kernels.cpu.operands import Loader, Put, Span, largest_magnitude
from warptune_tuner.kernels.gemm import Gemm


def store_row_scales(body: Body, gemm: Gemm, a: Loader, rows: Span, fixed: Expr | None, scales: Any) -> None:
    """Write the scale of each of `rows`, which is NaN for a row that cannot be quantised."""
    least, greatest, limit = (
        tirx.const(value, "float32")
        for value in (LEAST_ROW_SCALE, GREATEST_FIXED_SCALE, LARGEST_CODE[gemm.dtype])
    )
    with body.loop("row", rows.count) as row:
        largest = largest_magnitude(body, a, rows.start + row, Span(index(0), index(gemm.k)))
        is_sound = largest < u32(0x7F800000)
        if fixed is None:
            scale = tirx.max(tirx.reinterpret("float32", largest) / limit, least)
        else:
            scale, is_sound = fixed, tirx.all(is_sound, tirx.abs(fixed) >= least, tirx.abs(fixed) <= greatest)
        body.store(scales, row, tirx.Select(is_sound, scale, tirx.const(float("nan"), "float32")))


def codes_of(a: Loader, scales: Any, dtype: str) -> Loader:
    """Load the codes of the rows whose scales were stored."""

    def load(body: Body, rows: Span, depth: Span, put: Put) -> None:
        def put_code(row: Expr, at: Expr, value: Expr) -> None:
            put(row, at, decode(encode(body, value / scales[row], dtype), dtype))

        a(body, rows, depth, put_code)

    return load
