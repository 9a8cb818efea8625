"""What a table's headings mean, ours and other tuners', and the fields that their cells make."""

import difflib
import re
from collections.abc import Collection, Sequence
from typing import Any

from warptune.inputs.blas import row_major
from warptune.inputs.nearest import FP8_STAND_INS
from warptune_schemas.dtypes import BITS, canonical_dtype
from warptune_schemas.experts import Moe
from warptune_schemas.weights import FORMATS
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain

FIELDS = {*Matmul.model_fields, *Conv2d.model_fields, *MatmulChain.model_fields, *Moe.model_fields}
ABOUT = {"name", "group", "count"}
IGNORED = "notes"

_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
_PAIRS = ("kernel", "stride", "padding", "dilation")


def _by_heading(headings: dict[str, str]) -> dict[str, str]:
    return {heading: column for column, some in headings.items() for heading in some.split()}


_OWN = {name.replace("_", ""): name for name in FIELDS | ABOUT}
_USUAL = _by_heading({
    "batch": "b bs batchsize batchcount", "count": "calls callcount", "alpha": "alpha", "beta": "beta",
    "dtype": "indtype inputdtype inputtype datatype atype adtype dtypea",
    "b_dtype": "btype bdtype dtypeb", "weight_dtype": "wdtype weighttype",
    "out_dtype": "outputdtype outtype outputtype dtypeout", "transa": "transa", "transb": "transb",
    "bias": "bias hasbias usebias biasvector", "activation": "activationtype",
    "height": "h", "width": "w", "in_channels": "cin", "out_channels": "cout",
    "kernel": "kernelsize", "kernel_h": "kernelh kh", "kernel_w": "kernelw kw",
    "stride_h": "strideh", "stride_w": "stridew", "dilation_h": "dilationh", "dilation_w": "dilationw",
    "padding": "pad", "padding_h": "padh paddingh", "padding_w": "padw paddingw",
    "experts": "numexperts numlocalexperts", "top_k": "numexpertspertok", "hidden": "hiddensize",
    "intermediate": "intermediatesize moeintermediatesize",
})  # fmt: skip
_SECOND_CHOICES = _by_heading({
    "m": "tokens numtokens rows", "n": "outfeatures", "k": "infeatures", "name": "names",
    "dtype": "precision type qdtypew", "out_dtype": "ctype cdtype dtypec",
})  # fmt: skip
"""These may mean something else, so each counts only if no other column has its field."""
_OF_CUDNN = {"n": "batch", "c": "in_channels", "k": "out_channels", "r": "kernel_h", "s": "kernel_w"}
_OF_CUTLASS = {"a": "matrix_a", "b": "matrix_b", "d": "matrix_d"}
_OF_MOE = {"experts", "top_k", "hidden", "intermediate"}
_TELLING = {
    "widths": "matmul_chain", "kernel": "conv2d", "height": "conv2d", "experts": "moe",
    "groups": "grouped_matmul",
}  # fmt: skip
"""The first of these that a row has tells its op."""
_SWAPPED = "the products are column-major, as BLAS states them, so m and n swap"
_SWITCHES = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "0", "0.0"), False
)


def keys_of(headings: Sequence[str]) -> list[str]:
    """Without case and spacing, a data frame's placeholders, or hipblaslt-bench's leading number."""
    return [re.sub(r"^unnamed: .*|^\[\d+\]:|[\W_]", "", heading.strip().lower()) for heading in headings]


def fields_named(headings: Sequence[str]) -> int:
    known = _SECOND_CHOICES | _USUAL | _OWN
    return len({known.get(key) for key in keys_of(headings)} & FIELDS)


def misspelt(name: str, known: Collection[str]) -> str | None:
    """The known name that this one is probably meant as. Ignoring it would change the workload."""
    # With a word more, as in kernelId or GROUP_M, it is the name of something else.
    words = re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:40]).lower())
    alike = [each for each in known if words and each[0] == words[0][0] and each.count("_") >= len(words) - 1]
    return next(iter(difflib.get_close_matches("_".join(words), alike, n=1, cutoff=0.8)), None)


def columns_of(headings: Sequence[str], notices: list[str]) -> list[str | None]:
    """What each column holds. None where the heading is empty."""
    keys = keys_of(headings)
    known = _meanings(set(keys))
    absent = (FIELDS | ABOUT) - {known.get(key) for key in keys} - (_OF_MOE if "n" in keys else set())
    columns: list[str | None] = []
    ignored = []
    for key, heading in zip(keys, headings, strict=True):
        column = known.get(key)
        if column is None and _SECOND_CHOICES.get(key) in absent:
            column = _SECOND_CHOICES[key]
            absent.remove(column)
        if column is None and (meant := misspelt(heading, absent)):
            raise ValueError(f"unknown column {heading!r:.40}; call it {meant}, or notes to ignore it")
        if column and column in columns:
            raise ValueError(f"column {column} is given twice")
        if key and not column and key not in _REMARKS:
            ignored.append(heading[:40])
        columns.append((column or IGNORED) if key else None)
    if ignored:
        notices.append(f"these columns are ignored: {', '.join(ignored)}")
    return columns


def _meanings(keys: set[str]) -> dict[str, str]:
    """Some headings change their meaning with their neighbours. An empty meaning is none."""
    known = _USUAL | _OWN
    if {"atype", "dtype"} <= keys:  # BLAS libraries call the matrices A to D.
        known["dtype"] = "out_dtype"
    if "a" in keys:
        known |= _OF_CUTLASS if _OF_CUTLASS.keys() <= keys and "dtype" not in keys else {"b": ""}
    if {"c", "h", "w", "k"} <= keys and "m" not in keys:
        return known | _OF_CUDNN
    if "weight_dtype" not in map(known.get, keys):
        known["groupsize"] = ""  # Of a tile order, as in Triton.
    if not {known.get(key) for key in keys} >= _OF_MOE:
        # Beside a matmul's own sizes, these describe the model that it is from.
        known |= {key: "" for key, column in known.items() if column in _OF_MOE and "n" in keys}
    if not {"height", "h"} & keys:
        known["kernel"] = ""  # The one that won.
    return known


def in_our_words(fields: dict[str, Any], notices: list[str]) -> tuple[dict[str, Any], list[str]]:
    """A row's workload, and how the row differs from that."""
    for name in _PAIRS:
        if given := [side for side in (f"{name}_h", f"{name}_w") if side in fields]:
            if len(given) == 1 or name in fields:
                raise ValueError(f"{name}: give both {name}_h and {name}_w, or {name} alone")
            fields[name] = [fields.pop(side) for side in given]
    op = next((op for field, op in _TELLING.items() if field in fields), "matmul")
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
    """Whether the row's output is column-major, and has been turned."""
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
