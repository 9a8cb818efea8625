"""Tables of workloads, as people, spreadsheets and other tuners save them."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from warptune.errors import InputFileError
from warptune.inputs.cells import parse_cell
from warptune.inputs.columns import ABOUT, IGNORED, columns_of, fields_named, keys_of
from warptune.inputs.listing import Difference, Remarks
from warptune.inputs.rows import workload_fields
from warptune.inputs.text import KINDS

_BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "nan", "none"}
_DELIMITERS = "\t;|, "
_NUMBER = re.compile(r"(?:^|[\t;|, ])[^\w\t;|, ]*\d")
_RULE = re.compile(r":?[-=]{3,}:?")
_COMMENT = re.compile(r"```|#(?![A-Z]+[/!?]|\d)")
"""A spreadsheet's #REF! or a row called #1 is no comment."""


def read_table(text: str, remarks: Remarks) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's line number, and the row as `{workload, count?, name?, group?}`."""
    lines = [line + "\n" for line in text.split("\n")]
    first, delimiter = _find_header(lines)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip().strip("\ufeff\u200b") for cell in row] for row in reader)
    line = first + 1
    try:
        headings = next(rows)
        columns = columns_of(headings, remarks.notices)
        line = first + reader.line_num + 1
        for cells in rows:
            if _is_data(cells, headings):
                about, fields = _parse_row(columns, cells, delimiter)
                workload, differences = workload_fields(fields, remarks.notices)
                remarks.differences += [Difference(f"line {line}", reason) for reason in differences]
                yield line, {"workload": workload, **about}
            line = first + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InputFileError(f"line {line}: {error}") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the header's index and its delimiter.

    The header is the last line before the numbers that splits into three or more fields' names.
    A title above it may name some too.
    """
    header = None
    for index, line in enumerate(line[:4000] for line in lines[:100]):
        if header and len(_NUMBER.findall(line)) > 1:
            break
        if delimiter := next((each for each in _DELIMITERS if fields_named(line.split(each)) >= 3), None):
            header = index, delimiter
    if header is None:
        raise InputFileError(f"line 1: neither JSON nor a table with a header row; {KINDS}")
    return header


def _is_data(cells: list[str], headings: list[str]) -> bool:
    """False for a blank row, a Markdown rule, a comment and a repeated header."""
    filled = [cell for cell in cells if cell]
    if all(_RULE.fullmatch(cell) for cell in filled) or _COMMENT.match(filled[0]):
        return False
    return list(filter(None, keys_of(filled))) != list(filter(None, keys_of(headings)))


def _parse_row(
    columns: list[str | None], cells: list[str], delimiter: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the row's name, group and count, and then its other fields."""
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
        if column and column != IGNORED and cell.lower() not in _BLANKS:
            fields[column] = cell if column in ("name", "group") else parse_cell(column, cell, delimiter)
    about = {name: fields.pop(name) for name in ABOUT & fields.keys()}
    if "height" in fields and "groups" not in columns and about.get("group", "").isdigit():
        raise ValueError("the column group labels a row; for a grouped convolution call it groups")
    if "weight_dtype" in fields and "group_size" not in columns and about.get("group", "").isdigit():
        raise ValueError("the column group labels a row; for quantised weights call it group_size")
    return about, fields
