"""Tables of workloads, as people, spreadsheets and other tuners save them."""

import csv
import re
from collections.abc import Iterator
from typing import Any

from warptune.errors import InputFileError
from warptune.inputs.cells import parse_cell
from warptune.inputs.columns import ABOUT, IGNORED, columns_of, fields_named, in_our_words, keys_of
from warptune.inputs.listing import Difference, Remarks
from warptune.inputs.text import KINDS

_BLANKS = {"", "-", "n/a", "na", "#n/a", "null", "nan", "none"}
_DELIMITERS = "\t;|, "
_COMMENT = re.compile(r"```|#(?![A-Z]+[/!?]|\d)")
"""A spreadsheet's #REF! or a row called #1 is no comment."""


class _Sniffer(csv.Sniffer):
    def __init__(self) -> None:
        self.preferred = list(_DELIMITERS)


def read_table(text: str, remarks: Remarks | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's line, and the row as `{workload, count?, name?, group?}`. Adds to `remarks`."""
    remarks = remarks or Remarks()
    lines = [line + "\n" for line in text.split("\n")]
    first = _find_header(lines)
    line = first + 1
    try:
        delimiter = _Sniffer().sniff(re.sub("[\"']", "", lines[first][:4000]), _DELIMITERS).delimiter
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip().strip("\ufeff\u200b") for cell in row] for row in reader)
        headings = next(rows)
        columns, header = columns_of(headings, remarks.notices), list(filter(None, keys_of(headings)))
        line = first + reader.line_num + 1
        for cells in rows:
            filled = [cell for cell in cells if cell]
            is_rule = all(re.fullmatch(r":?[-=]{3,}:?", cell) for cell in filled)
            if not (is_rule or _COMMENT.match(filled[0]) or list(filter(None, keys_of(filled))) == header):
                about, fields = _split(columns, cells, delimiter)
                workload, differences = in_our_words(fields, remarks.notices)
                remarks.differences += [Difference(f"line {line}", reason) for reason in differences]
                yield line, {"workload": workload, **about}
            line = first + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise InputFileError(f"line {line}: {error}") from None


def _find_header(lines: list[str]) -> int:
    """The last line that names fields before the numbers start. A title may name some too."""
    header = None
    for index, line in enumerate(lines[:100]):
        if header is not None and len(re.findall(r"(?:^|[\t;|, ])[^\w\t;|, ]*\d", line[:4000])) > 1:
            break
        if max(fields_named(re.split(gap, line[:4000])) for gap in (r"[\t;|,]", " ")) >= 3:
            header = index
    if header is None:
        raise InputFileError(f"line 1: neither JSON nor a table with a header row; {KINDS}")
    return header


def _split(
    columns: list[str | None], cells: list[str], delimiter: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a row says about its workload, and the rest."""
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
