"""CSV as people and spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from warptune.errors import InputFileError
from warptune_schemas.workload import Conv2d, Matmul, MatmulChain

FIELDS = {*Matmul.model_fields, *Conv2d.model_fields, *MatmulChain.model_fields}
_ABOUT = {"name", "group", "count"}
_REMARKS = {"note", "notes", "comment", "comments", "remark", "remarks", "description"}
_COLUMNS = {name.replace("_", ""): name for name in FIELDS | _ABOUT | _REMARKS}
_PAIRS = {"kernel", "stride", "padding", "dilation"}
_NUMBERS = {"m", "n", "k", "batch", "height", "width", "in_channels", "out_channels", "groups", "count"}
_BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "nan", "none"}
_DELIMITERS = ",;\t| "
_COMMENT = re.compile(r"```|#(?![A-Z]+[/!?]|\d)")
"""A spreadsheet's #REF! or a row called #1 is no comment."""

Row = tuple[int, list[str]]


def read_table(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's line, and the row as `{workload, count?, name?, group?}`."""
    delimiter, header_line = _find_header(text)
    rows = _rows(text, delimiter, header_line)
    columns = _columns(*next(rows))
    for line, cells in rows:
        filled = [cell for cell in cells if cell]
        is_rule = all(re.fullmatch(r":?[-=]{3,}:?", cell) for cell in filled)
        if (
            is_rule
            or _COMMENT.match(filled[0])
            or [_column(c) for c in filled] == list(filter(None, columns))
        ):
            continue
        try:
            yield line, _item(columns, cells, delimiter)
        except ValueError as error:
            raise InputFileError(f"line {line}: {error}") from None


def _rows(text: str, delimiter: str, first_line: int) -> Iterator[Row]:
    body = text.split("\n", first_line - 1)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for cells in reader:
            yield line, [cell.strip().strip("\ufeff\u200b") for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputFileError(f"line {line}: {error}") from None


def _column(heading: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[\W_]", "", heading.lower()))


def _find_header(text: str) -> tuple[str, int]:
    """The delimiter and line of the first row that is mostly field names."""
    for line, content in enumerate(text.split("\n", 100)[:100], 1):
        for delimiter in _DELIMITERS:
            cells = [cell for cell in content[:4000].split(delimiter) if cell.strip(" \"'#")]
            known = {_column(cell) for cell in cells} & FIELDS
            # A title such as "sizes: m, n, k" names fields too, but neither an op nor a dtype.
            is_title = not known & {"op", "dtype"} and not all(map(_column, cells))
            names_fields = len(known) >= 3 and 2 * len(known) >= len(cells)
            if names_fields and not is_title and not _is_followed_by_header(text, line):
                return delimiter, line
    raise InputFileError("line 1: neither JSON nor a table with a header row, such as: op,m,n,k,dtype")


def _is_followed_by_header(text: str, line: int) -> bool:
    following = text.split("\n", line)[line:]
    first = following[0].lstrip(_DELIMITERS + "\n").partition("\n")[0] if following else ""
    return len({_column(word) for word in re.split(r"[,;\t| ]", first)} & FIELDS) >= 4


def _columns(line: int, headings: list[str]) -> list[str | None]:
    """The field of each column; None where the heading is empty."""
    columns: list[str | None] = []
    for heading in headings:
        column = _column(heading)
        if column is None and heading.strip("#") and not heading.startswith("Unnamed: "):
            raise InputFileError(
                f"line {line}: unknown column {heading!r:.40}; remarks go in a column called notes"
            )
        if column and column in columns:
            raise InputFileError(f"line {line}: column {column} is given twice")
        columns.append(column)
    return columns


def _item(columns: list[str | None], cells: list[str], delimiter: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for index, cell in enumerate(cells):
        column = columns[index] if index < len(columns) else None
        # A data frame writes its row numbers first, under no heading.
        is_row_number = index == 0 and cell.isdigit()
        if column is None and cell and not is_row_number:
            raise ValueError(
                f"cell {index + 1} ({cell!r:.40}) is under no heading; "
                f"put quotes round a value that contains {delimiter!r}"
            )
        if column and column not in _REMARKS and cell.lower() not in _BLANKS:
            fields[column] = cell if column in ("name", "group") else parse_cell(column, cell, delimiter)
    about = {name: fields.pop(name) for name in _ABOUT & fields.keys()}
    if "op" not in fields:
        fields["op"] = "matmul_chain" if "widths" in fields else "conv2d" if "kernel" in fields else "matmul"
    if "kernel" in fields and "groups" not in columns and about.get("group", "").isdigit():
        raise ValueError("the column group labels a row; for a grouped convolution call it groups")
    return {"workload": fields, **about}


def parse_cell(field: str, text: str, delimiter: str = ",") -> Any:
    """A field's value from text: `3x3`, `bias+relu`, `1..4096`, `4,096`. Flags are read the same way."""
    text = re.sub(r"""^(?:="(.*)"|'(.*?)'?)$""", r"\1\2", text.strip())
    if field == "m" and text.startswith("{"):
        try:
            return json.loads(text.replace("'", '"'))
        except (ValueError, RecursionError):
            raise ValueError(f"m: {text!r:.40} is no range; write it as 1..4096") from None
    if field == "m" and (ends := re.fullmatch(r"\[?(\d+)\s*(?:\.\.\.?|[-\u2013:]|to)\s*(\d+)\]?", text)):
        return {"min": ends[1], "max": ends[2]}
    if field in _NUMBERS:
        return _number(field, text, delimiter)
    if field == "epilogue":
        return re.findall(r"[^\s,;|+>\[\]()'\"]+", text)
    if field in _PAIRS or field == "widths":
        parts = re.findall(r"[^\s,;|+>xX\u00d7\[\]()'\"]+", text.replace("->", " "))
        if field in _PAIRS and delimiter != "," and re.fullmatch(r"\d+,0+", text) and int(parts[0]):
            raise ValueError(
                f"{field}: {text!r} could be one number or two; write {parts[0]} or {parts[0]}x0"
            )
        return parts[0] if field in _PAIRS and len(parts) == 1 else parts
    return text


def _number(field: str, text: str, delimiter: str) -> str:
    """Without its thousands separators. What is no number is left for the workload to refuse."""
    if scientific := re.fullmatch(r"([1-9])[.,](\d*)[eE]\+?(\d\d?)", text):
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
