"""The words of a search for kernels, as SQL. They take the spellings that a request takes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, get_args

import sqlalchemy as sa
from pydantic import TypeAdapter

from warptune_schemas import dtypes
from warptune_schemas.device import canonical_arch
from warptune_schemas.record import Origin
from warptune_schemas.steps import Step
from warptune_service.spelling import LISTS, OPERATIONS, PAIRS, field_value
from warptune_service.store.tables import devices, kernels

Condition = sa.ColumnElement[bool]

_WHOLE_WORDS = {*dtypes.BITS, *get_args(Step), *OPERATIONS}
_LAYOUTS = dict.fromkeys(("nhwc", "nchw", "ndhwc", "ncdhw"), "layout")
_LAYOUTS |= {"mk": "a_layout", "km": "a_layout", "nk": "b_layout", "kn": "b_layout"}
_IN_WORKLOAD = r'"workload":\{([^{}]|\{[^{}]*\})*'
"""From the start of a record's workload to any of its fields."""


def word_conditions(text: str) -> Iterator[Condition]:
    """One for each word. They read `kernels` and `devices`."""
    for word in re.sub(r"\s*=\s*", "=", text.lower().replace("\u00d7", "x")).split():
        if word := word.strip(","):
            yield _condition(word)


def _condition(word: str) -> Condition:
    name, assigns, value = word.partition("=")
    # What is no field, value or arch is looked for as it stands.
    with suppress(ValueError):
        if assigns:
            return _field(name, value) | _in_range(name, value)
        return devices.c.arch == canonical_arch(word)
    if word in _LAYOUTS:
        return _field(_LAYOUTS[word], word)
    if word in get_args(Origin):
        return kernels.c.origin == word
    if re.fullmatch("[0-9a-f]{8,}", word):
        return _in_label(word) | kernels.c.id.startswith(word)
    return _in_label("->".join(map(dtypes.canonical_dtype, word.split("->"))))


def _in_label(word: str) -> Condition:
    """A name or a number must be whole: int8 is no uint8, and 64 no 640. Other text may be part of a word."""
    word = "float8" if word == "fp8" else word
    if word in _WHOLE_WORDS:
        before = after = "[^a-z0-9_]"
    else:
        before = "[^a-wyz0-9_]" * word[:1].isdigit()
        after = "[^a-wyz0-9]" * word[-1:].isdigit()
    return _holds(kernels.c.label, word, before and f"(^|{before})", after and f"({after}|$)")


def _holds(column: sa.Column[str], text: str, before: str, after: str = "") -> Condition:
    # SQLite runs a regular expression in Python, so LIKE goes first.
    pattern = before + re.sub(r"[][\\.^$*+?{}()|]", r"\\\g<0>", text) + after
    return column.contains(text, autoescape=True) & column.regexp_match(pattern)


@cache
def _adapter(op: str, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(OPERATIONS[op].model_fields[name].rebuild_annotation())


def _field(name: str, text: str) -> Condition:
    """Raises ValueError unless some operation takes this value for this field."""
    if name == "arch":
        return devices.c.arch == canonical_arch(text)
    if name == "device":
        return _in_label(text)
    if name == "size" and text.isdecimal():
        return sa.false()  # It is always a range, so only `_in_range` can find a number.
    if name in ("m", "n", "k") and re.fullmatch("[0-9]{1,18}", text):
        # A moe's row holds the sizes of its first product, which are not its fields.
        tokens = kernels.c.label.regexp_match(rf"^moe (\[\d+\.\.)?{int(text)}\]?x")
        is_equal = (kernels.c.op != "moe") & (kernels.c[name] == int(text))
        return is_equal | ((kernels.c.op == "moe") & tokens) if name == "m" else is_equal
    if name in (*PAIRS, *LISTS):
        text = re.sub(r"(?<=\d)x|\+", ",", text.strip("()"))
    found = []
    for op, model in OPERATIONS.items():
        with suppress(ValueError):
            if name in model.model_fields:
                value = _adapter(op, name).validate_python(field_value(name, text))
                found.append((kernels.c.op == op) & _equals(op, name, value))
    if not found:
        raise ValueError(name)
    return sa.or_(*found)


def _in_range(name: str, text: str) -> Condition:
    """Whether a workload's field is a range that holds this size."""
    if not re.fullmatch("[1-9][0-9]{0,17}", text):
        return sa.false()
    start, size = f'"{name}":{{"min":', int(text)
    starts_in_time = _holds(kernels.c.record, start, _IN_WORKLOAD, f"({_numbers_below(size + 1)}),")
    ends_early = _holds(kernels.c.record, start, _IN_WORKLOAD, rf'[0-9]+,"max":({_numbers_below(size)})\}}')
    return starts_in_time & ~ends_early


def _numbers_below(limit: int) -> str:
    """A regular expression: the two databases share no way to compare a number inside JSON text."""
    digits = str(limit)
    # A smaller number is shorter, or has a lower digit in the first place where the two differ.
    lower = [
        f"{digits[:place]}[0-{int(digit) - 1}][0-9]{{{len(digits) - place - 1}}}"
        for place, digit in enumerate(digits)
        if digit != "0"
    ]
    return "|".join([f"[0-9]{{0,{len(digits) - 1}}}", *lower])


def _equals(op: str, name: str, value: Any) -> Condition:
    """A record's workload is in its canonical spelling, which leaves defaults out."""
    if name in ("op", "dtype"):
        return kernels.c[name] == str(value)
    unset = ~_holds(kernels.c.record, f'"{name}":', _IN_WORKLOAD)
    if value == OPERATIONS[op].model_fields[name].default:
        return unset
    stored = value[0] if name in PAIRS and len(set(value)) == 1 else value
    text = json.dumps(stored, separators=(",", ":"), default=dict)
    named = _holds(kernels.c.record, f'"{name}":{text}', _IN_WORKLOAD, "[,}]")
    if name == "out_dtype":
        inputs = [each for each in get_args(dtypes.DType) if dtypes.default_result(each) == value]
        return named | (kernels.c.dtype.in_(inputs) & unset)
    if (op, name) == ("attention", "kv_heads"):
        return named | (_equals(op, "heads", value) & unset)
    return named
