"""A layer as its source describes it, and the nearest workload to that.

Readers say what a layer is. Only this module knows what a workload cannot express, and words each difference.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from warptune.inputs.layers import Fields, SkipError, float_dtype, matmul_fields
from warptune.inputs.listing import Difference, Entry, Finding, Skipped
from warptune_schemas import dtypes
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.quantisable import SCALE_BLOCK
from warptune_schemas.weights import FORMATS
from warptune_schemas.workload import parse_workload

BROADCAST = "an operand is broadcast over the batch, where the workload has a matrix for each product"
BLOCKS = f"{SCALE_BLOCK}x{SCALE_BLOCK}"
TRANSPOSED = "its experts' weights must be transposed, as the workload's are [n, k]"
PERMUTED = "with desc_act it first permutes its input, which the workload does not"
FP8_STAND_INS = {"float8_e4m3fnuz": "float8_e4m3fn", "float8_e5m2fnuz": "float8_e5m2"}
_OUT_STAND_INS = {"uint8": "int8", "float8_e5m2": "float8_e4m3fn"} | dict.fromkeys(
    FP8_STAND_INS, "float8_e4m3fn"
)


@dataclass(frozen=True)
class Weights:
    """Weights that are stored in fewer bits, and widened to the layer's dtype to be multiplied."""

    dtype: str
    group_size: int | None = None

    def __str__(self) -> str:
        return self.dtype + (f" in groups of {self.group_size}" if self.group_size else "")


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int | None
    """How many of them each row visits, if that is known."""


@dataclass
class Layer:
    fields: Fields
    """The op, its sizes and its layouts."""
    dtype: str
    """Of the first operand."""
    b_dtype: str | None = None
    out_dtype: str | None = None
    steps: list[str] = field(default_factory=list)
    weights: Weights | None = None
    block_scale: str | None = None
    """The blocks of weights that share a scale, such as 128x128."""
    quantise_from: str | None = None
    """The type of an input that the layer itself quantises: in blocks, or without `block_scale` by rows."""
    fixed_scale: bool = False
    experts: Experts | None = None
    differences: list[str] = field(default_factory=list)
    """Those that only its reader can know."""

    @property
    def channels(self) -> int:
        """The length of its bias."""
        return int(self.fields["n" if self.fields["op"] == "matmul" else "out_channels"])

    def scale(self, alpha: float) -> None:
        if alpha != 1:
            self.steps.append("tensor_scale")

    def add(self, shape: Sequence[int], beta: float = 1) -> None:
        """A GEMM's `+ beta * C`, where C has this shape and is broadcast over the output."""
        if beta == 0:
            return
        size, columns = math.prod(shape), shape[-1] if shape else 1
        if size == columns:
            self.steps.append("bias")
            if size != self.fields["n"]:
                self.differences.append("it adds one number, which must be repeated to make the bias")
            if beta != 1:
                self.differences.append(f"its bias must be multiplied by beta = {beta:g} beforehand")
            return
        self.steps.append("residual" if beta == 1 else "scaled_residual")
        if size != self.fields["batch"] * self.fields["m"] * self.fields["n"]:
            what = "a column" if columns == 1 else "a smaller tensor"
            self.differences.append(f"it adds {what}, which must be broadcast to make the residual")


def matmul_layer(
    a: Sequence[int], b: Sequence[int], dtype: str, a_is_km: bool = False, b_is_nk: bool = False
) -> Layer:
    """A product of tensors of these shapes, broadcast as `numpy.matmul` does."""
    layer = Layer(matmul_fields(a, b, a_is_km, b_is_nk), dtype)
    if min(math.prod(a[:-2]), math.prod(b[:-2])) < layer.fields["batch"]:
        layer.differences.append(BROADCAST)
    return layer


def findings(name: str, describe: Callable[[], Layer], dtype: str | None = None) -> Iterator[Finding]:
    """A layer's entry and its differences, or why it is skipped. `dtype` replaces its floating-point type."""
    try:
        layer = describe()
        fields, differences = _nearest(layer, dtype)
        workload = parse_workload(fields)
    except (SkipError, InvalidWorkloadError) as error:
        yield Skipped(name, str(error))
        return
    yield Entry(workload, 1, (name,))
    yield from (Difference(name, reason) for reason in dict.fromkeys(differences))


def _nearest(layer: Layer, replacement: str | None) -> tuple[Fields, list[str]]:
    differences = list(layer.differences)
    if layer.fields["op"] == "moe":
        return layer.fields, differences
    if layer.fields["op"] == "attention":
        dtype = float_dtype(dtypes.canonical_dtype(replacement or layer.dtype))
        return layer.fields | {"dtype": dtype}, differences
    fields: Fields = layer.fields | {"epilogue": layer.steps} | _types(layer, replacement, differences)
    if layer.experts:
        is_quantised = bool(layer.weights or layer.block_scale or layer.quantise_from)
        fields = _grouped(fields, layer.experts, is_quantised, differences)
    is_packed = dtypes.BITS.get(fields["dtype"], 8) < 8 and fields["op"] == "matmul"
    if is_packed and (fields.get("a_layout", "mk"), fields.get("b_layout", "nk")) != ("mk", "nk"):
        fields |= {"a_layout": "mk", "b_layout": "nk"}
        differences.append(f"an operand must be transposed, as {fields['dtype']} is packed along k")
    if layer.weights:
        fields |= _weight_fields(layer.weights, fields, differences)
    if layer.block_scale == BLOCKS and dtypes.is_fp8(fields["dtype"]) and _is_quantisable(fields):
        source = layer.quantise_from if layer.quantise_from in ("float16", "bfloat16") else None
        fields |= {"block_scale": SCALE_BLOCK, "quantise_from": source, **_in_rows(fields)}
    elif layer.block_scale:
        differences.append(f"it has a scale for each block ({layer.block_scale}), which the workload lacks")
    elif layer.quantise_from and fields["dtype"] == layer.dtype:
        fields |= {"quantise_from": layer.quantise_from, "fixed_scale": layer.fixed_scale, **_in_rows(fields)}
        fields["out_dtype"] = layer.out_dtype
    return fields, differences


def _grouped(fields: Fields, experts: Experts, is_quantised: bool, differences: list[str]) -> Fields:
    """A row is multiplied once for each expert that it visits."""
    if fields["b_layout"] == "kn" and not is_quantised:
        differences.append(TRANSPOSED)
    own = {name: value for name, value in fields.items() if name not in ("a_layout", "b_layout", "batch")}
    rows, visits = fields["m"], experts.top_k or 1
    rows = rows | {"max": rows["max"] * visits} if isinstance(rows, dict) else rows * visits
    return own | {"op": "grouped_matmul", "m": rows, "groups": experts.count}


def _is_quantisable(fields: Fields) -> bool:
    return bool(
        not fields["op"].startswith("conv")
        and (fields.get("batch", 1), fields.get("a_layout", "mk")) == (1, "mk")
    )


def _in_rows(fields: Fields) -> Fields:
    """Quantised weights are rearranged as they are loaded, so their layout in the model does not matter."""
    return {"b_layout": "nk"} if fields["op"] == "matmul" else {}


def _weight_fields(weights: Weights, fields: Fields, differences: list[str]) -> Fields:
    plain = f"its weights are {weights}, where the workload's are {fields['dtype']}"
    size = weights.group_size if (weights.group_size or 0) < fields.get("k", 0) else None
    form = FORMATS.get(weights.dtype)
    if not (form and _is_quantisable(fields)) or (
        size and (size % 16 or form.group_size not in (None, size))
    ):
        differences.append(plain)
        return {}
    if fields["dtype"] not in ("float16", "bfloat16"):
        differences.append(
            plain + "; --dtype float16 lists them as they are" * (fields["dtype"] == "tfloat32")
        )
        return {}
    # Each expert has a scale of its own.
    scale = "tensor_scale" if fields["op"] == "matmul" else "scale"
    steps = [scale] * (weights.dtype == "nvfp4") + fields["epilogue"]
    return {"weight_dtype": weights.dtype, "group_size": size, "epilogue": steps, **_in_rows(fields)}


def _types(layer: Layer, replacement: str | None, differences: list[str]) -> Fields:
    a, b, out = layer.dtype, layer.b_dtype or layer.dtype, layer.out_dtype
    if replacement and "int" not in a:
        dtype = dtypes.canonical_dtype(replacement)
        return {"dtype": dtype, "out_dtype": "float16" if dtypes.is_integer(dtype) and layer.steps else None}
    if a != b and {a, b} != {"int8", "uint8"} and not (dtypes.is_fp8(a) and dtypes.is_fp8(b)):
        raise SkipError(f"no workload multiplies {a} by {b}")
    dtype = "int8" if {a, b} == {"int8", "uint8"} else FP8_STAND_INS.get(a, a)
    if {a, b} != {dtype}:
        differences.append(f"it multiplies {a} by {b}, where the workload has {dtype} for both")
    if float_dtype(dtype) not in dtypes.BITS or dtype == "int32":
        raise SkipError(f"no workload multiplies {dtype}")
    if out in _OUT_STAND_INS:
        differences.append(f"its output is {out}, where the workload's is {_OUT_STAND_INS[out]}")
        out = _OUT_STAND_INS[out]
    return {"dtype": float_dtype(dtype), "out_dtype": out}
