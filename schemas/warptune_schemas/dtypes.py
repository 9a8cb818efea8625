"""Element types and their spellings."""

from typing import Literal

DType = Literal[
    "float16", "bfloat16", "tfloat32", "float8_e4m3fn", "float8_e5m2",
    "int8", "uint8", "int4", "uint4", "int1",
]  # fmt: skip
OutDType = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "int8"]

BITS = {
    "float32": 32, "tfloat32": 32, "int32": 32, "float16": 16, "bfloat16": 16,
    "float8_e4m3fn": 8, "float8_e5m2": 8, "int8": 8, "uint8": 8, "int4": 4, "uint4": 4, "int1": 1,
    "bool": 8, "int64": 64,
}  # fmt: skip
INTEGER_RANGE = {
    "int32": (-(2**31), 2**31 - 1), "int8": (-128, 127), "uint8": (0, 255),
    "int4": (-8, 7), "uint4": (0, 15), "int1": (0, 1),
}  # fmt: skip

_ALIASES = {
    "fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16", "tf32": "tfloat32",
    "fp32": "float32", "f32": "float32", "float": "float32",
    "e4m3": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "fp8_e5m2": "float8_e5m2",
    "i32": "int32", "i8": "int8", "s8": "int8", "u8": "uint8", "i4": "int4", "s4": "int4", "u4": "uint4",
    "b1": "int1",
}  # fmt: skip


def canonical_dtype(spelling: str) -> str:
    """`torch.float16`, `FP16` and `half` all give `float16`. An unknown name is returned as it is."""
    name = spelling.strip().lower()
    for prefix in ("torch.", "numpy.", "np."):
        name = name.removeprefix(prefix)
    return _ALIASES.get(name, name)


def is_integer(dtype: str) -> bool:
    return dtype in INTEGER_RANGE


def is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def is_subbyte(dtype: str) -> bool:
    return BITS[dtype] < 8


def storage_dtype(dtype: str) -> str:
    """The dtype of the tensors that hold `dtype`."""
    return "int32" if is_subbyte(dtype) else "float32" if dtype == "tfloat32" else dtype


def default_result(dtype: str) -> str:
    """The dtype of a product of such inputs, unless the workload names another."""
    return "int32" if is_integer(dtype) else "bfloat16" if is_fp8(dtype) else storage_dtype(dtype)


def item_bytes(dtype: str) -> int:
    """Of one stored element: for a sub-byte type, a whole word."""
    return BITS[storage_dtype(dtype)] // 8


def storage_length(dtype: str, length: int) -> int:
    """The extent of a tensor axis that holds `length` values: sub-byte ones are packed in words."""
    return -(-length * BITS[dtype] // 32) if is_subbyte(dtype) else length
