"""A field's value from the text of a cell or a flag."""

import json
import re
from typing import Any

PAIRS = ("kernel", "stride", "padding", "dilation", "upsample")
_RANGES = {"m", "batch", "depth", "height", "width", "size", "queries", "keys"}
_NUMBERS = {
    "m", "n", "k", "batch", "group_size", "height", "width", "in_channels", "out_channels", "groups", "count",
    "block_scale", "experts", "top_k", "hidden", "intermediate", "heads", "kv_heads", "queries", "keys",
    "head_dim", "depth",
}  # fmt: skip


def parse_cell(field: str, text: str, delimiter: str = ",") -> Any:
    """A field's value from text: `3x3`, `bias+relu`, `1..4096`, `4,096`. Flags are read the same way."""
    text = re.sub(r"""^(?:="(.*)"|'(.*?)'?)$""", r"\1\2", text.strip())
    if field in _RANGES and text.startswith("{"):
        try:
            return json.loads(text.replace("'", '"'))
        except (ValueError, RecursionError):
            raise ValueError(f"{field}: {text!r:.40} is no range; write it as 1..4096") from None
    if field in _RANGES and (ends := re.fullmatch(r"\[?(\d+)\s*(?:\.\.\.?|[-\u2013:]|to)\s*(\d+)\]?", text)):
        return {"min": ends[1], "max": ends[2]}
    if field in _NUMBERS:
        return _number(field, text, delimiter)
    if field.endswith("epilogue"):
        return re.findall(r"[^\s,;|+>\[\]()'\"]+", text)
    if field in PAIRS or field in ("widths", "parts"):
        parts = re.findall(r"[^\s,;|+>xX\u00d7\[\]()'\"]+", text.replace("->", " "))
        if field in PAIRS and delimiter != "," and re.fullmatch(r"\d+,0+", text) and int(parts[0]):
            raise ValueError(
                f"{field}: {text!r} could be one number or two; write {parts[0]} or {parts[0]}x0"
            )
        return parts[0] if field in PAIRS and len(parts) == 1 else parts
    # AMD's libraries mark a real type, as in bf16_r.
    return text.removesuffix("_r") if field.endswith("dtype") else text


def _number(field: str, text: str, delimiter: str) -> str:
    """Without its thousands separators. What is no number is left for the workload to refuse."""
    if scientific := re.fullmatch(r"([1-9])(?:[.,]|(?=[eE]))(\d*)[eE]\+?(\d\d?)", text):
        # A spreadsheet shows 4096 as 4.10E+03, so only a number with all its digits can be trusted.
        first, digits, power = scientific[1], scientific[2], int(scientific[3])
        if len(digits) < power:
            raise ValueError(f"{field}: {text!r} may have lost digits; write it in full")
        return f"{first}{digits[:power]}.{digits[power:]}"
    grouped = re.fullmatch(r"([1-9]\d{0,2})([,.'\u2019_\s])(\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text)
    if not grouped:
        return re.sub(r"^(\d+),0+$", r"\1", text)
    whole = grouped[1] + grouped[3].replace(grouped[2], "")
    # A file split by commas has decimal points. In any other, either mark may be the decimal one.
    may_be_decimal = grouped[2] == "." or (grouped[2] == "," and delimiter != ",")
    if may_be_decimal and len(text) == len(grouped[1]) + 4 and (grouped[3] == "000" or delimiter == ","):
        raise ValueError(f"{field}: {text!r} could be a decimal or {whole}; write it with digits only")
    return whole
