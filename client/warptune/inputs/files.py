"""Workload files: JSON, JSON Lines and CSV, told apart by their contents, and ONNX models."""

import codecs
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from warptune.errors import InputFileError
from warptune.inputs.listing import Entry, Listing
from warptune.inputs.tables import FIELDS, read_table
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.fields import Size, without_repeats
from warptune_schemas.workload import parse_workload

Located = tuple[str, Any, str]
"""Where an item stands in its file, the item, and its group."""

_COUNT: TypeAdapter[int] = TypeAdapter(Size)
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//|```).*$", re.MULTILINE)
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_workloads(path: Path, *, dtype: str | None = None, dims: Mapping[str, int] | None = None) -> Listing:
    """Read a file, or standard input for `-`.

    `dtype` replaces a model's own and fills in where a list gives none. `dims` sizes a model's named axes.
    """
    if path.suffix.lower() == ".onnx":
        from warptune.inputs.onnx import onnx_workloads

        return onnx_workloads(path, dtype=dtype, dims=dims)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        entries = tuple(_entry(*located, dtype) for located in _items(_decode(data)))
    except OSError as error:
        raise InputFileError(f"{path}: {error.strerror}") from None
    except InputFileError as error:
        raise InputFileError(f"{path}: {error}") from None
    if not entries:
        raise InputFileError(f"{path}: holds no workload")
    return Listing(entries)


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputFileError("is a spreadsheet or an archive; save it as CSV")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32", errors="replace")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    elif data[:4].count(0) == 2:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputFileError("is not text; give JSON, JSON Lines, CSV, or a model named *.onnx")
    return re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")


def _items(text: str) -> Iterator[Located]:
    bare = _COMMENT_LINE.sub("", text)
    if not bare.strip():
        return
    if not re.match(r"\s*(\{|\[\s*([\[\]{\"0-9]|$))", bare):
        yield from ((f"line {line}", row, "") for line, row in read_table(text))
        return
    values = list(_json_values(bare))
    for line, value in values:
        yield from _flatten(f"line {line}" if len(values) > 1 else "", value)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    end, line, counted = 0, 1, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputFileError(
                f"line {error.lineno}, column {error.colno}: malformed JSON: {error.msg}"
            ) from None
        except RecursionError:
            raise InputFileError(f"line {line}: JSON is nested too deeply") from None
        except ValueError as error:
            raise InputFileError(f"in the JSON that starts on line {line}: {error}") from None
        yield line, value


def _flatten(place: str, value: Any, group: str = "") -> Iterator[Located]:
    def within(part: str) -> str:
        return f"{place}, {part}" if place else part

    if isinstance(value, list):
        for index, item in enumerate(value, 1):
            yield within(f"item {index}"), item, group
    elif not group and _is_groups(value):
        for name, members in value.items():
            yield from _flatten(within(f"group {name!r:.40}"), members, name)
    else:
        yield place, value, group


def _is_groups(value: Any) -> bool:
    if not isinstance(value, dict) or {"op", "workload"} & {name.strip().lower() for name in value}:
        return False
    # A group may be called `batch`, so only a field that holds no workloads marks a workload.
    return not any(
        name.strip().lower() in FIELDS
        and not (isinstance(item, list) and all(isinstance(member, dict) for member in item))
        for name, item in value.items()
    )


def _entry(place: str, item: Any, group: str, dtype: str | None) -> Entry:
    """An item is a workload, or holds one as `workload`, as a kernel record does."""
    prefix = f"{place}: " if place else ""
    about = {name.strip().lower(): value for name, value in item.items()} if isinstance(item, dict) else {}
    if "workload" in about:
        item = about["workload"]
    else:
        about = {}
    if dtype and isinstance(item, dict) and "dtype" not in {name.strip().lower() for name in item}:
        item = {**item, "dtype": dtype}
    try:
        workload = parse_workload(item)
    except InvalidWorkloadError as error:
        raise InputFileError(f"{prefix}{error}") from None
    try:
        count = _COUNT.validate_python(about.get("count", 1))
    except ValidationError:
        raise InputFileError(f"{prefix}count must be 1 or more, not {about['count']!r:.40}") from None
    names = about.get("names") or about.get("name") or []
    names = names if isinstance(names, list) else [names]
    return Entry(workload, count, tuple(map(str, names)), str(about.get("group") or group))
