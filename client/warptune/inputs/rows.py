"""Turns a table's row into a workload's fields. Other tuners spell steps, layouts and types differently."""

import re
from typing import Any

from warptune.inputs.blas import row_major
from warptune.inputs.cells import PAIRS
from warptune.inputs.nearest import FP8_STAND_INS
from warptune_schemas.dtypes import BITS, canonical_dtype
from warptune_schemas.weights import FORMATS

_OP_BY_FIELD = {
    "widths": "matmul_chain", "depth": "conv3d", "kernel": "conv2d", "height": "conv2d",
    "experts": "moe", "groups": "grouped_matmul", "m": "matmul", "head_dim": "attention",
}  # fmt: skip
"""In a row with no op, the first of these fields that it has decides."""
_SWAPPED = "the products are column-major, as BLAS states them, so m and n swap"
_SWITCHES = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "0", "0.0"), False
)


def workload_fields(fields: dict[str, Any], notices: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the fields of the nearest workload, and the ways in which the row differs from it."""
    for name in PAIRS:
        sides = [f"{name}_{axis}" for axis in ("dhw" if "depth" in fields else "hw")]
        if given := [side for side in sides if side in fields]:
            if given != sides or name in fields:
                each = "both" if len(sides) == 2 else f"{sides[0]},"
                raise ValueError(f"{name}: give {each} {name}_h and {name}_w, or {name} alone")
            fields[name] = [fields.pop(side) for side in given]
    op = next((op for field, op in _OP_BY_FIELD.items() if field in fields), "matmul")
    if fields.setdefault("op", op).lower() in ("gemm", "linear", "mm", "bmm"):
        fields["op"] = "matmul"
    _gather_steps(fields)
    if _gather_layouts(fields) and _SWAPPED not in notices:
        notices.append(_SWAPPED)
    return fields, _gather_types(fields)


def _gather_steps(fields: dict[str, Any]) -> None:
    own = [step.lower() for step in fields.get("epilogue", [])]
    alpha, beta = _factor("alpha", fields.pop("alpha", "1")), _factor("beta", fields.pop("beta", "0"))
    steps = ["tensor_scale"] * (alpha != 1) + ["residual" if beta == 1 else "scaled_residual"] * (beta != 0)
    steps += ["bias"] * _switch("bias", fields.pop("bias", "no"))
    steps = [step for step in steps if step not in own] + own
    if "activation" in fields and "widths" not in fields:
        steps.append(fields.pop("activation"))
    if steps:
        fields["epilogue"] = steps


def _gather_layouts(fields: dict[str, Any]) -> bool:
    """Return whether the row's output is column-major, so that its operands were swapped."""
    flips = {name: fields.pop(name).lower() for name in sorted(fields.keys() & {"transa", "transb"})}
    if re.fullmatch("[nt]{2}", fields.get("layout", ""), re.IGNORECASE):
        raise ValueError(
            f"layout: {fields['layout']} may be meant in rows or in columns; give a_layout and b_layout"
        )
    if "matrix_d" in fields:
        flips = _matrices(fields)
    if flips and set(flips.values()) <= {"n", "t"} and {"m", "n", "k"} <= fields.keys():
        sizes = fields["m"], fields["n"], fields["k"]
        fields |= row_major(*sizes, flips.get("transa") == "t", flips.get("transb") == "t")
        return True
    for name, text in flips.items():
        field, layouts = ("a_layout", ("mk", "km")) if name == "transa" else ("b_layout", ("kn", "nk"))
        fields[field] = layouts[_switch(name, text)]
    return False


def _matrices(fields: dict[str, Any]) -> dict[str, str]:
    """CUTLASS's profiler gives each matrix as `f16:column`. Returns what transA and transB would be."""
    by_columns = []
    for name, field in (("a", "dtype"), ("b", "b_dtype"), ("d", "out_dtype")):
        text = fields.pop(f"matrix_{name}", "")
        fields[field], _, order = text.lower().partition(":")
        if order not in ("row", "column"):
            raise ValueError(f"{name.upper()}: must be a type and an order, as in f16:row, not {text!r:.40}")
        by_columns.append(order == "column")
    a, b, out = by_columns
    words = ("t", "n") if out else ("false", "true")
    return {"transa": words[a], "transb": words[b]}


def _gather_types(fields: dict[str, Any]) -> list[str]:
    differences = []
    _gather_weights(fields)
    other = canonical_dtype(fields.pop("b_dtype", ""))
    if other and other != (own := canonical_dtype(fields.get("dtype", "")) or other):
        differences.append(f"it multiplies {own} and {other}, where the workload has one type for both")
    for name in ("dtype", "out_dtype"):
        if stand_in := FP8_STAND_INS.get(own := canonical_dtype(fields.get(name, ""))):
            fields[name] = stand_in
            differences.append(f"its {name} is {own}, where the workload's is {stand_in}")
    return differences


def _gather_weights(fields: dict[str, Any]) -> None:
    """Other tuners give the weights' type even where it is only that of the second operand."""
    weights, own = (canonical_dtype(fields.get(name, "")) for name in ("weight_dtype", "dtype"))
    is_quantised = weights in FORMATS and own in ("float16", "bfloat16", "")
    if weights in BITS and not is_quantised and "b_dtype" not in fields:
        fields["b_dtype"] = fields.pop("weight_dtype")


def _factor(column: str, text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{column}: must be a number, not {text!r:.40}") from None


def _switch(column: str, text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError(f"{column}: must be true or false, not {text!r:.40}")
    return _SWITCHES[text.lower()]
