"""The items of a workload file, from JSON or a table's rows, and the entries that they make."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from warptune.errors import InputFileError
from warptune.inputs.columns import FIELDS, misspelt
from warptune.inputs.listing import Entry, Listing, Remarks
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.fields import Size, without_repeats
from warptune_schemas.job import Job
from warptune_schemas.record import KernelRecord
from warptune_schemas.workload import Workload, parse_workload

Located = tuple[str, Any, str]
"""Where an item stands in its file, the item, and its group."""

_COUNT: TypeAdapter[int] = TypeAdapter(Size)
_SIZES: TypeAdapter[list[int]] = TypeAdapter(list[Size])
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_ABOUT = {"workload", "count", "name", "names", "group", "sizes"}
_OF_RECORDS = {*KernelRecord.model_fields, *Job.model_fields, "path"}
"""What our own commands print beside a workload."""


def json_values(text: str) -> Iterator[tuple[int, Any]]:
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


def flatten(place: str, value: Any, group: str = "") -> Iterator[Located]:
    def within(part: str) -> str:
        return f"{place}, {part}" if place else part

    if isinstance(value, list):
        for index, item in enumerate(value, 1):
            yield within(f"item {index}"), item, group
    elif not group and _is_groups(value):
        for name, members in value.items():
            yield from flatten(within(f"group {name!r:.40}"), members, name)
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


def listing_of(items: Iterable[Located], dtype: str | None, remarks: Remarks) -> Listing:
    entries = []
    ignored: dict[str, None] = {}
    for place, item, group in items:
        try:
            entries.append(_entry(item, group, dtype, ignored))
        except InputFileError as error:
            raise InputFileError(f"{place}: {error}" if place else str(error)) from None
    if ignored:
        remarks.notices.append(f"these fields beside a workload are ignored: {', '.join(ignored):.400}")
    return Listing(tuple(entries), (), tuple(remarks.differences), tuple(remarks.notices))


def _entry(item: Any, group: str, dtype: str | None, ignored: dict[str, None]) -> Entry:
    """An item is a workload, or holds one as `workload`, as a kernel record does."""
    about = {name.strip().lower(): value for name, value in item.items()} if isinstance(item, dict) else {}
    if "workload" in about:
        item = about["workload"]
    elif about:
        # Not `group`, which may be a convolution's `groups` misspelt.
        about = {name: about[name] for name in about.keys() & {"count", "name"}}
        item = {name: value for name, value in item.items() if name.strip().lower() not in about}
    is_untyped = isinstance(item, dict) and "dtype" not in {name.strip().lower() for name in item}
    try:
        workload = parse_workload({**item, "dtype": dtype} if dtype and is_untyped else item)
    except InvalidWorkloadError as error:
        hint = " (--dtype gives one)" * (is_untyped and not dtype and "dtype:" in str(error))
        raise InputFileError(f"{error}{hint}") from None
    strays = [name for name in about if name not in _ABOUT and name not in _OF_RECORDS]
    if faults := [fault for name in strays if (fault := _fault(name, about[name], workload))]:
        raise InputFileError("; ".join(faults))
    ignored |= dict.fromkeys(strays)
    try:
        count = _COUNT.validate_python(about.get("count", 1))
    except ValidationError:
        raise InputFileError(f"count must be 1 or more, not {about['count']!r:.40}") from None
    names = about.get("names") or about.get("name") or []
    names = names if isinstance(names, list) else [names]
    return Entry(
        workload, count, tuple(map(str, names)), str(about.get("group") or group), _sizes(about, workload)
    )


def _sizes(about: dict[str, Any], workload: Workload) -> tuple[int, ...]:
    """Those of them that lie in the workload's range."""
    try:
        sizes = _SIZES.validate_python(about.get("sizes") or [])
    except ValidationError:
        raise InputFileError(
            f"sizes must be a list of numbers of 1 or more, not {about['sizes']!r:.40}"
        ) from None
    return tuple(size for size in sizes if workload.span and workload.span.min <= size <= workload.span.max)


def _fault(name: str, value: Any, workload: Workload) -> str | None:
    """Why a field beside a workload cannot be ignored. A result, or a copy of one of its fields, can."""
    own = type(workload).model_fields.keys()
    if name not in own:
        meant = misspelt(name, _ABOUT | own)
        return meant and f"{name:.40}: unknown field; call it {meant}, or remove it"
    try:
        if parse_workload(workload.model_dump(mode="json") | {name: value}) == workload:
            return None
    except InvalidWorkloadError:
        pass
    return f'{name}: stands beside "workload", and belongs inside it'
