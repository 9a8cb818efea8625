"""A workload's fields as text, as a query and a search spell them."""

import json
from typing import Any, get_args

from warptune_schemas.operation import Operation
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.workload import Workload

OPERATIONS: dict[str, type[Operation]] = {
    tag.tag: model for model, tag in map(get_args, get_args(get_args(Workload)[0]))
}
LISTS = ("epilogue", "gate_up_epilogue", "down_epilogue", "widths", "parts")
PAIRS = ("kernel", "stride", "padding", "dilation", "upsample")
_RANGES = {name for model in OPERATIONS.values() for name in model.fields_with_ranges()}


def field_value(name: str, text: str) -> Any:
    """Lists take commas, and a range is `1..4096`. Any value may be JSON."""
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidRequestError(name, "is not valid JSON") from None
    if name in LISTS or (name in PAIRS and "," in text):
        return text.replace(",", " ").split()
    if name in _RANGES and ".." in text:
        low, _, high = text.partition("..")
        return {"min": low, "max": high}
    return text
