"""Reads the index of format 1, which tied its kernels to one model's modules. Only the kernels matter now."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from pydantic import BaseModel

from warptune_runtime.kernel import Kernel
from warptune_runtime.torch.dispatch.custom_op import KEYS, encode_key
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import UNBOUNDED, Choice, family_of

_FORMS = {"matmul": "MatmulForm", "conv2d": "ConvForm", "moe": "MoeForm"}
_OF_KEYS = ("epsilon", "is_transposed", "is_interleaved")


class _Served(BaseModel):
    kernel: str
    spans: tuple[tuple[int, int], ...]
    limit: int


class _Entry(BaseModel):
    op: str
    form: dict[str, Any]
    route: _Served | str
    """Or the reason why the layer has no kernel."""


class _Variant(BaseModel):
    """The model in one dtype on one device."""

    allow_tf32: bool | None
    entries: list[_Entry]
    bound: dict[str, str]
    """The kernel of each quantised module."""
    decisions: list[Decision]


class _Index(BaseModel):
    variants: list[_Variant]


def read_index(fields: object, kernel_of: Callable[[str], Kernel]) -> tuple[list[Choice], dict[str, str]]:
    """The choices and the aliases of a `Pack`."""
    choices, aliases = [], {}
    for variant in _Index.model_validate(fields).variants:
        verdicts = {each.workload: (each.reason, each.speedup) for each in variant.decisions}
        routed = [(entry, entry.route) for entry in variant.entries if isinstance(entry.route, _Served)]
        quantised = [
            _Served(kernel=digest, spans=(), limit=0) for digest in dict.fromkeys(variant.bound.values())
        ]
        for entry, served in (*routed, *((None, each) for each in quantised)):
            kernel = kernel_of(served.kernel)
            spans, limit = served.spans, served.limit
            if entry is None or getattr(kernel.workload, "batch_invariant", False):
                spans, limit = ((1, UNBOUNDED),), UNBOUNDED
            choices.append(
                Choice(kernel, spans, limit, variant.allow_tf32, *verdicts.get(kernel.workload, ("", None)))
            )
            form = entry.form if entry else {}
            settings = {name: form[name] for name in _OF_KEYS if form.get(name) is not None}
            key = KEYS[kernel.workload.op](family_of(kernel.workload), entry is None, **settings)
            aliases[_stem(kernel, entry, served)] = encode_key(key)
    return choices, aliases


def _stem(kernel: Kernel, entry: _Entry | None, served: _Served) -> str:
    """The name by which exported programs called the kernel, without its serial number."""
    behaviour = b"SlicingLauncher"
    if entry is not None:
        form = {
            name: tuple(value) if isinstance(value, list) else value for name, value in entry.form.items()
        }
        form["dtype"] = getattr(torch, entry.form["dtype"])
        text = f"{_FORMS[entry.op]}({', '.join(f'{name}={value!r}' for name, value in form.items())})"
        sizes = range(served.limit + 1)
        behaviour = (
            bytes(any(low <= size <= high for low, high in served.spans) for size in sizes) + text.encode()
        )
    return f"{kernel.record.id}_{hashlib.sha256(behaviour).hexdigest()[:12]}"
