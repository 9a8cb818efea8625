"""Templates into responses."""

import html
import json
import math
import re
from datetime import UTC
from typing import Any, get_args

import jinja2
from fastapi import Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from warptune_schemas import dtypes
from warptune_schemas.job import JobState
from warptune_schemas.steps import Activation, Step
from warptune_schemas.weights import WeightDType
from warptune_service.spelling import OPERATIONS
from warptune_service.web import charts

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def _figure(value: float | None) -> str:
    """At least three digits, and never an exponent."""
    if not value:
        return "-" if value is None else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def _gain(speedup: float | None) -> str:
    """A loss is never rounded up to a draw."""
    return "-" if speedup is None else f"{min(speedup, 0.99) if speedup < 1 else speedup:.2f}\u00d7"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "figure": _figure,
    "gain": _gain,
    "tick": lambda value: f"{value:,.8f}".rstrip("0").rstrip("."),
    "moment": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    "as_json": lambda model: json.dumps(model.model_dump(mode="json")),
    "commands": lambda text: Markup(re.sub("`([^`]+)`", r"<code>\1</code>", html.escape(text))),
}
_templates.globals |= {
    "frame": charts,
    "operations": tuple(OPERATIONS),
    "input_dtypes": get_args(dtypes.DType),
    "output_dtypes": get_args(dtypes.OutDType),
    "weight_dtypes": get_args(WeightDType),
    "steps": get_args(Step),
    "activations": get_args(Activation),
    "states": get_args(JobState),
    "is_integer": dtypes.is_integer,
}


def render(template: str, status: int = 200, **values: Any) -> Response:
    return HTMLResponse(_templates.get_template(template).render(values), status, HEADERS)
